"""PyG's message, aggregate and update, fused as far as the layer's own code allows."""

import weakref
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.exc import Unsupported
from torch_geometric.nn import MessagePassing

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import check_ranges, check_shape
from pyg_hetero_ext.graph.formats import Adjacency
from pyg_hetero_ext.nn.messages.deferred import Deferral
from pyg_hetero_ext.nn.messages.obstacles import obstacle, of_end, widest
from pyg_hetero_ext.nn.messages.pieces import sum_in_pieces
from pyg_hetero_ext.nn.messages.product import Product
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS
from pyg_hetero_ext.ops.library import apply

FUSED = "fused"
_OF_EDGES = ("index", "edge_index_i", "edge_index_j", "edge_type", "edge_weight")
_TRY_AGAIN_AFTER = 32  # calls, once a message could not be fused: trying costs a little


class Routing(NamedTuple):
    """What a layer needs of ``propagate`` whatever a subclass's methods ask for."""

    scale: Tensor | None = None  # multiplies each edge's message
    replace: Mapping[str, Any] = {}  # stands in for arguments that PyG collects
    for_aggregate: Mapping[str, Any] = {}  # the same, once the messages are made
    has_mask: bool = False  # whether ``scale`` includes the explainer's mask
    takes_product: bool = False  # whether the caller can sum a product of one head itself


class _Note(NamedTuple):
    """How a layer's last messages ran; and, if deferring failed, in what state and how long ago."""

    report: str
    state: Any = None
    calls: int = 0


_notes: "weakref.WeakKeyDictionary[MessagePassing, _Note]" = weakref.WeakKeyDictionary()


def last_report(conv: MessagePassing) -> str | None:
    return _notes[conv].report if conv in _notes else None


def note(conv: MessagePassing, report: str) -> None:
    if not torch.compiler.is_compiling():
        _notes[conv] = _Note(report)


def propagate(
    conv: Any, edge_index: Any, size: Any, kwargs: dict[str, Any], routing: Routing, plain: Any
) -> Any:
    """``plain`` is PyG's own ``propagate``, or ``None`` if that could not follow ``routing``."""
    reason = obstacle(conv, edge_index, kwargs)
    if routing.has_mask:
        reason = "each relation is propagated apart"
    state, in_pieces = (conv.training, conv._explain), getattr(conv, "edgewise", None) is not None
    if reason is None and conv._propagate_forward_pre_hooks:
        reason = "a hook sees the arguments"
    if reason is not None:
        note(conv, f"not fused: {reason}")
    elif (last := _notes.get(conv)) and last.state == state and last.calls < _TRY_AGAIN_AFTER:
        _notes[conv], reason = _Note(last.report, state, last.calls + 1), last.report
    if reason is not None and plain is not None:
        return plain(edge_index, size=size, **kwargs)

    for hook in conv._propagate_forward_pre_hooks.values():
        given = (edge_index, size, kwargs)
        edge_index, size, kwargs = hook(conv, given) or given
    size = conv._check_input(edge_index, size)
    if reason is not None or "x_j" in routing.replace:
        data = _collect(conv, edge_index, size, kwargs, routing, [])
        out = _aggregate(conv, data, routing, _messages(conv, data, routing))
    elif in_pieces and not conv._explain:
        data, out = _run_in_pieces(conv, edge_index, size, kwargs, routing)
    else:
        data, out = _run_deferred(conv, edge_index, size, kwargs, routing)
        if isinstance(out, Product):
            return out
    out = conv.update(out, **conv.inspector.collect_param_data("update", data))
    for hook in conv._propagate_forward_hooks.values():
        changed = hook(conv, (edge_index, size, kwargs), out)
        out = out if changed is None else changed
    return out


def _collect(
    conv: Any, edge_index: Any, size: Any, kwargs: Any, routing: Routing, left_out: list[str]
) -> dict[str, Any]:
    """The arguments of the layer's methods; those ``left_out`` only give the sizes."""
    source_axis = 0 if conv.flow == "source_to_target" else 1
    for name in left_out:
        value = kwargs[name[:-2]]
        ends = (
            enumerate(value)
            if isinstance(value, (tuple, list))
            else [(int(name.endswith("_i")), value)]
        )
        for end, x in ends:
            if isinstance(x, Tensor):
                conv._set_size(size, end ^ source_axis, x)
    names = [name for name in conv._user_args if name not in left_out]
    collected = conv._collect(names, edge_index, size, kwargs)
    data = {name: value for name, value in collected.items() if value is not Parameter.empty}
    data.update(routing.replace)
    return data


def _messages(conv: Any, data: dict[str, Any], routing: Routing) -> Tensor:
    out = _hooked_step(conv, "message", conv.message, data)
    if conv._explain and not routing.has_mask:
        out = conv.explain_message(
            out, **conv.inspector.collect_param_data("explain_message", data)
        )
    return _scaled(out, routing.scale)


def _scaled(messages: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return messages
    return messages * scale.to(messages.dtype).view(-1, *[1] * (messages.dim() - 1))


def _aggregate(conv: Any, data: dict[str, Any], routing: Routing, messages: Tensor) -> Tensor:
    data.update(routing.for_aggregate)
    return _hooked_step(conv, "aggregate", conv.aggregate, data, messages)


def _hooked_step(
    conv: Any, name: str, step: Callable[..., Tensor], data: dict[str, Any], *inputs: Tensor
) -> Tensor:
    arguments = conv.inspector.collect_param_data(name, data)
    for hook in getattr(conv, f"_{name}_forward_pre_hooks").values():
        changed = hook(conv, (arguments,))
        if changed is not None:
            arguments = changed[0] if isinstance(changed, tuple) else changed
    out = step(*inputs, **arguments)
    for hook in getattr(conv, f"_{name}_forward_hooks").values():
        changed = hook(conv, (arguments,), out)
        out = out if changed is None else changed
    return out


def _plain(ids: Tensor) -> Tensor:
    """Without the wrapper of an ``EdgeIndex`` or of one of its rows."""
    return ids if type(ids) is Tensor else ids.as_tensor()  # type: ignore[attr-defined]


def _run_deferred(
    conv: Any, edge_index: Any, size: Any, kwargs: Any, routing: Routing
) -> tuple[dict[str, Any], Any]:
    name, x = widest(conv, kwargs)
    assert x is not None
    data, deferral = _collect(conv, edge_index, size, kwargs, routing, [name]), Deferral()
    data[name] = deferral.stand_in(x, _plain(data["edge_index_j"]))
    try:
        with deferral:
            holder = [_messages(conv, data, routing)]
    except Unsupported:  # A part compiled with fullgraph=True, which refuses stand-ins.
        deferral.give_up("it calls compiled code")
        holder = [_messages(conv, data, routing)]
    except BaseException:
        deferral.give_up("it raised an error")  # The traceback may hold stand-ins.
        raise
    del data[name]
    out = deferral.finish(holder)
    if isinstance(out, Product) and conv.node_dim not in (0, -len(out.shape)):
        out, deferral.obstacle = out.evaluate(), "the edges are not on the axis node_dim"
    if not isinstance(out, Product):
        _notes[conv] = _Note(f"not fused: {deferral.obstacle}", (conv.training, conv._explain))
        return data, _aggregate(conv, data, routing, out)
    stored = deferral.last_reader
    _notes[conv] = _Note(FUSED if stored is None else f"{FUSED}, but {stored} gathers {name}")
    is_simple = out.addend is None and (out.weight is None or out.weight.size(1) == 1)
    if routing.takes_product and is_simple and len(out.shape) == 2:
        return data, out
    # The caller's own tensor is found in the cache of graphs, and a copy of it would not be.
    adjacency = Adjacency(_plain(edge_index), None, conv.flow != "source_to_target")
    if "index" in routing.replace:
        adjacency = Adjacency(torch.stack([out.source, data["index"]]))
    is_mean = LINEAR_AGGREGATIONS[type(conv.aggr_module)] == "mean"
    total = weighted_sum(adjacency, out.x, out.weight, data["dim_size"], is_mean)
    total = total.view(data["dim_size"], *out.shape[1:])
    if out.addend is not None:
        total = total + _aggregate(conv, data, routing, out.addend.view(out.shape))
    return data, total


def weighted_sum(
    edges: Adjacency, x: Tensor, weight: Tensor | None, num_rows: int, is_mean: bool
) -> Tensor:
    """Each destination's sum or mean of its sources' ``x`` times ``weight`` [edges, heads]."""
    wire = ("edge_index", 0, 1, edges.flip, False, False)
    spec = ("weighted_sum", (wire,), x.size(1), 0 if weight is None else weight.size(1), is_mean)
    operands = [x] if weight is None else [x, weight]
    return apply(spec, operands, [edges.ids], [x.size(0), num_rows], x.dtype)[0]


def _run_in_pieces(
    conv: Any, edge_index: Any, size: Any, kwargs: Any, routing: Routing
) -> tuple[dict[str, Any], Tensor]:
    wanted = conv.inspector.get_param_names("message")
    lifted = [name for name in wanted if name in conv._user_args and name.endswith(("_i", "_j"))]
    lifted = [name for name in lifted if isinstance(of_end(conv, kwargs, name), Tensor)]
    data = _collect(conv, edge_index, size, kwargs, routing, lifted)
    count, index, num_rows = edge_index.size(1), _plain(data["index"]), data["dim_size"]
    of_nodes = {n: (of_end(conv, kwargs, n), _plain(data[f"edge_index{n[-2:]}"])) for n in lifted}
    ranges = [("edge_index", "node", ids, x.size(0)) for x, ids in of_nodes.values()]
    check_ranges([*ranges, ("edge_index", "node", index, num_rows)])
    for name in conv.edgewise:
        if name not in wanted:
            raise ValueError(f"edgewise names {name!r}, but message takes {wanted}")
    names = [name for name in wanted if name in (*conv.edgewise, *_OF_EDGES)]
    of_edges = {name: data[name] for name in names if isinstance(data.get(name), Tensor)}
    for name, value in of_edges.items():
        check_shape(name, value, count, *value.shape[1:])
    of_edges = {
        name: _plain(v) if name.endswith("index") or "index_" in name else v
        for name, v in of_edges.items()
    }
    constants = {n: data[n] for n in wanted if n in data and n not in of_edges and n != "ptr"}
    constants.update({"ptr": None} if "ptr" in wanted else {})
    of_edges.update({} if routing.scale is None else {"<scale>": routing.scale})

    def message(**piece: Tensor) -> Tensor:
        scale = piece.pop("<scale>", None)
        return _scaled(conv.message(**constants, **piece), scale)

    x = widest(conv, kwargs)[1]
    assert x is not None
    piece = max(kernels.backend(x.device).POLICY.piece_elements // x.shape[1:].numel(), 1)
    total = sum_in_pieces(message, of_nodes, of_edges, index, num_rows, piece)
    _notes[conv] = _Note(f"run in pieces of {piece:,} edges")
    if LINEAR_AGGREGATIONS[type(conv.aggr_module)] == "mean":
        degree = torch.bincount(index, minlength=num_rows).clamp_(min=1)
        total = total / degree.view(-1, *[1] * (total.dim() - 1))
    return data, total
