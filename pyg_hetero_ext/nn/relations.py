"""One convolution step over all edge types; ``to_hetero`` and ``HeteroConv`` share it."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GCNConv, MessagePassing
from torch_geometric.typing import EdgeType

from pyg_hetero_ext.engine.batches import Batches, Relation
from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.plan import edge_values, unplanned
from pyg_hetero_ext.nn.base import FusedConv
from pyg_hetero_ext.nn.hooks import has_hooks, is_intercepted
from pyg_hetero_ext.nn.rules import REPLAYABLE, RULES

BATCHED = "batched"


class RelationCall(NamedTuple):
    edge_type: EdgeType
    conv: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def convolve(tape: Tape, calls: list[RelationCall], summed: bool) -> dict[Any, Any]:
    """The outputs by (destination type, the edge types in that output), in the calls' order.

    Each edge type has its own, unless they may be ``summed`` on the way. The tape's report says
    how each edge type was run.
    """
    relations, found, how = [], {}, {}
    for call in calls:
        kind, term = call.edge_type, _term(tape, call)
        how[kind] = term if isinstance(term, str) else BATCHED
        if isinstance(term, str):
            found[kind], tape.is_void = ((kind,), _run_alone(call)), True
        else:
            relations.append(Relation(kind, kind[2] if summed else kind, term))
    for (_, kinds), out in Batches(tape, relations).run().items():
        found[kinds[0]] = (kinds, out)
    tape.report = how
    return {(kind[2], found[kind][0]): found[kind][1] for kind in how if kind in found}


def describe(how: Mapping[EdgeType, str]) -> str:
    counts = Counter(how.values())
    return "; ".join(
        f"{count} of {len(how)} edge types "
        + (reason if reason == BATCHED else f"run alone: {reason}")
        for reason, count in counts.items()
    )


def _term(tape: Tape, call: RelationCall) -> Any:
    conv = call.conv
    rule = RULES.get(type(conv))
    if rule is None:
        return f"there is no rule for {type(conv).__name__}"
    if has_hooks(conv) or (isinstance(conv, MessagePassing) and is_intercepted(conv)):
        return "it has hooks or an explainer's mask"
    if not torch.compiler.is_compiling() and rule not in REPLAYABLE:
        tape.is_void = True
    return rule(conv, *call.args, **call.kwargs)


def _run_alone(call: RelationCall) -> Any:
    conv, args, kwargs = call.conv, call.args, call.kwargs
    if not isinstance(conv, FusedConv):
        args, kwargs = (
            tuple(map(unplanned, args)),
            {name: unplanned(v) for name, v in kwargs.items()},
        )
    if isinstance(conv, GCNConv) and call.edge_type[0] != call.edge_type[2]:
        return _bipartite_gcn(conv, *args, **kwargs)
    return conv(*args, **kwargs)


def variant(conv: Module, **attributes: Any) -> Module:
    """``conv`` with other settings; parameters, hooks and masks stay shared."""
    twin = copy.copy(conv)
    twin.__dict__.update(attributes)
    if "propagate" in conv.__dict__:  # PyG binds one to the instance while it explains.
        twin.propagate = conv.__dict__["propagate"].__func__.__get__(twin)
    return twin


def _bipartite_gcn(conv: Any, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
    """GCN knows one set of nodes, so the destinations are appended to the sources."""
    if isinstance(x, Tensor):
        return conv(x, edge_index, edge_weight)
    x_src = densify(x[0])
    size = (x_src.size(-2), x[1].size(-2))
    adjacency = read_adjacency("edge_index", edge_index, x_src.device)
    weight = edge_values(edge_index, adjacency, edge_weight)
    if conv.normalize:
        edges = Edges()
        edges.add("edge_index", adjacency, *size)
        coefficients = edges.coefficients("sym", x_src.dtype, weight).to(x_src.dtype)
        weight = coefficients if weight is None else weight * coefficients
    src, dst = adjacency.pairs()
    nodes = torch.nn.functional.pad(x_src, (0, 0, 0, size[1]))
    out = variant(conv, normalize=False)(nodes, torch.stack([src, dst + size[0]]), weight)
    return out[..., size[0] :, :]
