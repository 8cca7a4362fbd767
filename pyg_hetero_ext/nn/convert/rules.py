"""One rule per layer that can be batched: it rewrites a call of the layer as a term."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.checks import check_float
from pyg_hetero_ext.nn.gat_conv import GATConv
from pyg_hetero_ext.nn.rgcn_conv import RGCNConv
from pyg_hetero_ext.nn.semantic_attention import order_free
from pyg_hetero_ext.nn.support.gat import gat_term, why_not_fused
from pyg_hetero_ext.nn.support.lazy import apply_linear, is_plain_linear, linear_weight
from pyg_hetero_ext.nn.support.relational import LINEAR_AGGREGATIONS, check_edge_weight
from pyg_hetero_ext.nn.terms.attention import AttentionTerm
from pyg_hetero_ext.nn.terms.linear import LinearTerm
from pyg_hetero_ext.plan.adjacency import Adjacency, edge_values, read_adjacency, unplanned

Rule = Callable[..., LinearTerm | AttentionTerm | str]
RULES: dict[type, Rule] = {}


def register_rule(layer: type) -> Callable[[Rule], Rule]:
    """A decorator that lets ``to_hetero`` and ``HeteroConv`` batch exactly the class ``layer``.

    The rule takes the layer and the arguments of its ``forward``. It returns a ``LinearTerm`` or
    an ``AttentionTerm`` that equals the call, or a string that says why there is none.
    """

    def register(rule: Rule) -> Rule:
        RULES[layer] = rule
        return rule

    return register


def pair(x: Any) -> tuple[Any, Any]:
    return (x[0], x[1]) if isinstance(x, (tuple, list)) else (x, x)


def _not_matrices(x: Any) -> str | None:
    fits = all([isinstance(t, Tensor) and t.dim() == 2 and t.is_floating_point() for t in pair(x)])
    return None if fits else "the features are not [nodes, features] floats"


def _not_linear(conv: Any, x: Any, size: Any, *linears: Any) -> str | None:
    if type(conv.aggr_module) not in LINEAR_AGGREGATIONS:
        return f"aggr={conv.aggr!r}"
    if conv.flow != "source_to_target" or conv.node_dim not in (0, -2):
        return "flow or node_dim is not the default"
    if size is not None:
        return "size is given"
    if not all([is_plain_linear(linear) for linear in linears]):
        return "a modified linear layer"
    return _not_matrices(x)


def _weights(edges: Any, adjacency: Adjacency, edge_weight: Tensor | None) -> Tensor | None:
    weight = edge_values(edges, adjacency, edge_weight)
    if weight is None:
        return None
    weight = weight.squeeze(1) if weight.dim() == 2 else weight
    check_edge_weight("edge_weight", weight, adjacency.num_edges(), adjacency.ids.device)
    return weight


def _neighbours_and_self(
    conv: Any,
    x: tuple[Tensor, Tensor],
    adjacency: Adjacency,
    weight: Tensor | None,
    near: Any,
    own: Any,
) -> LinearTerm:
    norm = LINEAR_AGGREGATIONS[type(conv.aggr_module)]
    root = None if own is None else linear_weight(own, "x", x[1])
    matrix = linear_weight(near, "x", x[0])
    return LinearTerm(*x, adjacency, matrix, norm, weight, root, near.bias, False, True)


@register_rule(pyg.SAGEConv)
def _sage(conv: Any, x: Any, edge_index: Any, size: Any = None) -> LinearTerm | str:
    own = conv.lin_r if conv.root_weight else None
    reason = "normalize=True" if conv.normalize else _not_linear(conv, x, size, conv.lin_l, own)
    if reason:
        return reason
    x_src, x_dst = pair(x)
    if conv.project:
        x_src = apply_linear(conv.lin, "x", x_src).relu()
    adjacency = read_adjacency("edge_index", edge_index, x_src.device)
    weight = (
        None
        if isinstance(unplanned(edge_index), SparseTensor)
        else _weights(edge_index, adjacency, None)
    )
    return _neighbours_and_self(conv, (x_src, x_dst), adjacency, weight, conv.lin_l, own)


@register_rule(pyg.GraphConv)
def _graph_conv(
    conv: Any, x: Any, edge_index: Any, edge_weight: Tensor | None = None, size: Any = None
) -> LinearTerm | str:
    if reason := _not_linear(conv, x, size, conv.lin_rel, conv.lin_root):
        return reason
    adjacency = read_adjacency("edge_index", edge_index, pair(x)[0].device)
    weight = _weights(edge_index, adjacency, edge_weight)
    return _neighbours_and_self(conv, pair(x), adjacency, weight, conv.lin_rel, conv.lin_root)


@register_rule(pyg.GCNConv)
def _gcn(conv: Any, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> LinearTerm | str:
    if reason := _not_linear(conv, x, None, conv.lin):
        return reason
    if LINEAR_AGGREGATIONS[type(conv.aggr_module)] != "sum":
        return f"aggr={conv.aggr!r}"
    x_src, x_dst = pair(x)
    adjacency = read_adjacency("edge_index", edge_index, x_src.device)
    weight, norm, loops = _weights(edge_index, adjacency, edge_weight), "sum", False
    if conv.normalize and not isinstance(x, Tensor):
        norm = "sym"
    elif conv.normalize:
        if conv.cached:
            return "cached=True"
        if is_sparse(unplanned(edge_index)):
            return "normalising a sparse adjacency"
        loops = conv.add_self_loops
        if weight is None:
            norm = "gcn"
        else:
            weight = gcn_norm(adjacency.ids, order_free(weight), x.size(0), conv.improved, loops)[1]
    matrix = linear_weight(conv.lin, "x", x_src)
    return LinearTerm(x_src, x_dst, adjacency, matrix, norm, weight, None, conv.bias, loops, True)


@register_rule(pyg.GATConv)
@register_rule(GATConv)
def _gat(
    conv: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Tensor | None = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> AttentionTerm | str:
    if return_attention_weights is not None:
        return "attention weights are returned"
    x_src, x_dst = pair(x)
    reason = _not_matrices(x) or why_not_fused(conv)
    return reason or gat_term(conv, x_src, x_dst, edge_index, edge_attr, size)[0]


@register_rule(RGCNConv)
def _rgcn(
    conv: RGCNConv,
    x: Any,
    edge_index: Any,
    edge_type: Any = None,
    edge_weight: Tensor | None = None,
    **extra: Any,
) -> LinearTerm | str:
    if conv.num_relations > 1 or edge_type is not None or extra:
        return "it has relations or arguments of its own"
    if reason := _not_linear(conv, x, None):
        return reason
    x_src, x_dst = pair(x)
    for features in (x_src, x_dst):
        check_float("x", features, conv.weight)
    adjacency = read_adjacency("edge_index", edge_index, x_src.device)
    if edge_weight is not None:
        check_edge_weight("edge_weight", edge_weight, adjacency.num_edges(), x_src.device)
    # With one relation, the in-degree over all relations is the one that the mean uses.
    norm = {"sym": "sym", "node": "mean"}.get(
        conv.norm or "", LINEAR_AGGREGATIONS[type(conv.aggr_module)]
    )
    root = None if conv.root is None else conv.root_weight_for(x_dst)
    weight = torch.squeeze(conv.relation_weights(x_src), 0)
    return LinearTerm(x_src, x_dst, adjacency, weight, norm, edge_weight, root, conv.bias)
