"""Why a model cannot be converted, in its user's terms."""

import operator
import traceback
from pathlib import Path

import torch
import torch_geometric
from torch import Tensor, fx

from pyg_hetero_ext.nn.convert.program import EDGE, Step

_LIBRARIES = [
    Path(p).parent for p in (torch.__file__, torch_geometric.__file__, Path(__file__).parents[1])
]
_CURE = "must move into a sub-module without convolutions, or into a function under torch.fx.wrap."


def is_library(filename: str) -> bool:
    return any(Path(filename).is_relative_to(library) for library in _LIBRARIES)


def tracing_failure(model: str, error: Exception) -> ValueError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not is_library(frame.filename)]
    place = f" at {own[-1].filename}, line {own[-1].lineno}, `{own[-1].line}`" if own else ""
    is_fx = isinstance(error, fx.proxy.TraceError)
    if is_fx and frames[-1].name == "to_bool":
        cause = f"Code that branches on a tensor or its size {_CURE}"
    elif is_fx and frames[-1].name == "iter":
        cause = f"Code that loops over a tensor, or unpacks one with *, {_CURE}"
    elif is_fx or any(name in str(error) for name in ("Proxy", "'Attribute'")):
        cause = (
            "Tensors and their sizes have no values during conversion. Code that needs one as a "
            f"Python number or a NumPy array {_CURE}"
        )
    else:
        cause = "forward itself raised this, when it was called with symbols for its tensors."
    return ValueError(f"Cannot convert {model}{place}: {type(error).__name__}: {error}\n{cause}")


def refuse_data_objects(model: str, program: list[Step]) -> None:
    """An object that holds both nodes and edges belongs to no one type."""
    pending = [s for step in program if step.op == "conv" for s in step.inputs]
    seen = set(pending)
    while pending:
        step = pending.pop()
        pending += [source for source in step.inputs if source not in seen]
        seen.update(step.inputs)
        if step.target not in (getattr, operator.getitem) or not isinstance(step.args[1], str):
            continue
        holder, field = step.args[:2]
        is_object = isinstance(holder, Step) and holder.op == "input" and holder.level != EDGE
        if is_object and ("edge" in field or "adj" in field) and not hasattr(Tensor, field):
            raise ValueError(
                f"Cannot convert {model}: forward reads {field!r} from its argument "
                f"{holder.target!r}, an object that holds a whole graph. Let it take the tensors, "
                "as in forward(x, edge_index), and pass data.x_dict and data.edge_index_dict."
            )
