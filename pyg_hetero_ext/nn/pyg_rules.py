"""The rules for PyG's own linear layers."""

from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.checks import check_edge_weight
from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.formats import Adjacency, read_adjacency
from pyg_hetero_ext.graph.plan import edge_values, unplanned
from pyg_hetero_ext.nn.linear import apply_linear, linear_weight
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS, built_in_rule, not_linear, pair
from pyg_hetero_ext.nn.semantic_attention import order_free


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


@built_in_rule(pyg.SAGEConv)
def _sage(conv: Any, x: Any, edge_index: Any, size: Any = None) -> LinearTerm | str:
    own = conv.lin_r if conv.root_weight else None
    reason = "normalize=True" if conv.normalize else not_linear(conv, x, size, conv.lin_l, own)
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


@built_in_rule(pyg.GraphConv)
def _graph_conv(
    conv: Any, x: Any, edge_index: Any, edge_weight: Tensor | None = None, size: Any = None
) -> LinearTerm | str:
    if reason := not_linear(conv, x, size, conv.lin_rel, conv.lin_root):
        return reason
    adjacency = read_adjacency("edge_index", edge_index, pair(x)[0].device)
    weight = _weights(edge_index, adjacency, edge_weight)
    return _neighbours_and_self(conv, pair(x), adjacency, weight, conv.lin_rel, conv.lin_root)


@built_in_rule(pyg.GCNConv)
def _gcn(conv: Any, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> LinearTerm | str:
    if reason := not_linear(conv, x, None, conv.lin):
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
