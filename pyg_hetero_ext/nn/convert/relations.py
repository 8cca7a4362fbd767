"""One convolution step over all edge types; ``to_hetero`` and ``HeteroConv`` share it."""

import copy
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GCNConv, MessagePassing
from torch_geometric.typing import EdgeType

from pyg_hetero_ext.nn.convert.rules import RULES
from pyg_hetero_ext.nn.support.base import FusedConv, is_intercepted
from pyg_hetero_ext.nn.support.lazy import has_hooks
from pyg_hetero_ext.nn.terms.attention import add_attention, attention_batches
from pyg_hetero_ext.nn.terms.linear import LinearTerm, add_linear
from pyg_hetero_ext.nn.terms.totals import Job, Totals
from pyg_hetero_ext.nn.terms.weighted import weigh_sparse_relations
from pyg_hetero_ext.ops.degree import edge_coefficients
from pyg_hetero_ext.ops.precision import sum_dtype
from pyg_hetero_ext.ops.project import densify
from pyg_hetero_ext.plan.adjacency import edge_values, read_adjacency, unplanned
from pyg_hetero_ext.plan.graph import Graph, Options

BATCHED = "batched"


class RelationCall(NamedTuple):
    edge_type: EdgeType
    conv: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def convolve(
    calls: list[RelationCall], summed: bool
) -> tuple[dict[str, list[Any]], dict[EdgeType, str]]:
    """The outputs for each destination type, and how each edge type was run.

    There is one output per edge type, in order, unless they may be ``summed`` on the way.
    """
    linear: list[Job] = []
    attention: list[Job] = []
    how, alone = {}, {}
    for call in calls:
        term = _term(call)
        how[call.edge_type] = term if isinstance(term, str) else BATCHED
        if isinstance(term, str):
            alone[call.edge_type] = _run_alone(call)
            continue
        group: Hashable = call.edge_type[2] if summed else call.edge_type
        jobs = linear if isinstance(term, LinearTerm) else attention
        jobs.append(Job.of(call.edge_type, group, term))
    totals = Totals()
    weighted, attention = weigh_sparse_relations(totals, attention)
    add_linear(totals, linear + weighted)
    add_attention(totals, attention_batches(totals, attention))
    results = {**totals.finish(), **alone}
    outputs: dict[str, list[Any]] = {}
    for call in calls:
        found = outputs.setdefault(call.edge_type[2], [])
        for key in (call.edge_type, call.edge_type[2]):
            if key in results:
                found.append(results.pop(key))
    return outputs, how


def describe(how: Mapping[EdgeType, str]) -> str:
    counts = Counter(how.values())
    return "; ".join(
        f"{count} of {len(how)} edge types "
        + (reason if reason == BATCHED else f"run alone: {reason}")
        for reason, count in counts.items()
    )


def _term(call: RelationCall) -> Any:
    conv = call.conv
    rule = RULES.get(type(conv))
    if rule is None:
        return f"there is no rule for {type(conv).__name__}"
    watched = isinstance(conv, MessagePassing) and (
        is_intercepted(conv) or (conv.aggr_module is not None and has_hooks(conv.aggr_module))
    )
    if watched or has_hooks(conv):
        return "it has hooks or an explainer's mask"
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
        graph = Graph(Options(*size))
        graph.add("edge_index", adjacency, size)
        weight = x_src.new_ones(adjacency.num_edges()) if weight is None else weight
        weight = weight * edge_coefficients(graph, "sym", weight.to(sum_dtype(x_src.dtype))).to(
            x_src.dtype
        )
    src, dst = adjacency.endpoints()
    nodes = torch.nn.functional.pad(x_src, (0, 0, 0, size[1]))
    out = variant(conv, normalize=False)(nodes, torch.stack([src, dst + size[0]]), weight)
    return out[..., size[0] :, :]
