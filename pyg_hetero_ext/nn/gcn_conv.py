"""The graph convolution of Kipf and Welling, and LightGCN's, which is the same without weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.graph.plan import Plan, unplanned
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.nn.base import variant
from pyg_hetero_ext.nn.blocks import bipartite, hop_of, kept_rows, whole_edges, whole_symmetric
from pyg_hetero_ext.nn.inherited import InheritedConv, inherits
from pyg_hetero_ext.nn.linear import linear_weight
from pyg_hetero_ext.nn.linear_terms import weighted_edges
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS, built_in_rule, not_linear, pair
from pyg_hetero_ext.nn.semantic_attention import order_free

# PyG's layers that scale by the degrees of both ends, and know only one set of nodes.
BY_DEGREES = (pyg.GCNConv, pyg.LGConv)


def _loops(conv: Any) -> tuple[bool, bool]:
    """Whether self-loops weigh double, and whether they are added."""
    return (conv.improved, conv.add_self_loops) if isinstance(conv, pyg.GCNConv) else (False, False)


@built_in_rule(pyg.LGConv)
def _gcn(conv: Any, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> LinearTerm | str:
    lin, bias = (conv.lin, conv.bias) if isinstance(conv, pyg.GCNConv) else (None, None)
    if reason := not_linear(conv, x, None, lin):
        return reason
    if LINEAR_AGGREGATIONS[type(conv.aggr_module)] != "sum":
        return f"aggr={conv.aggr!r}"
    x_src, x_dst = pair(x)
    (adjacency, weight), norm, loops = weighted_edges(edge_index, edge_weight, x_src), "sum", False
    if conv.normalize and not isinstance(x, Tensor):
        norm = "sym"
    elif conv.normalize:
        if lin is not None and conv.cached:
            return "cached=True"
        if is_sparse(unplanned(edge_index)):
            return "normalising a sparse adjacency"
        loops = _loops(conv)[1]
        if weight is None:
            norm = "gcn"
        else:
            weight = gcn_norm(adjacency.ids, order_free(weight), x.size(0), *_loops(conv))[1]
    matrix = None if lin is None else linear_weight(lin, "x", x_src)
    return LinearTerm(x_src, x_dst, adjacency, matrix, norm, weight, None, bias, loops, True)


@inherits(pyg.GCNConv, _gcn)
class GCNConv(InheritedConv, pyg.GCNConv):
    """PyG's ``GCNConv``, fused. It also takes a pair of features, for a bipartite graph, whose
    edges it scales by the sources' out-degrees and the destinations' in-degrees."""

    def forward(self, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if hop_of(edge_index) is None or not self.normalize:
            return self._run(x, edge_index, (edge_weight,))
        twin, arguments = on_block(self, True, bipartite(x, edge_index), edge_index, edge_weight)
        return twin._convolve(Tape(), *arguments)

    def _forward_as_pyg(self, *arguments: Any) -> Tensor:
        return on_any_graph(pyg.GCNConv.forward, self, *arguments)


def on_block(
    conv: Any, is_one_type: bool, x: Any, edge_index: Plan, edge_weight: Tensor | None = None
) -> tuple[Any, tuple[Any, ...]]:
    """A layer that only applies coefficients, and its arguments, with those of the whole batch."""
    plan, dtype = edge_index, x[0].dtype
    assert plan.hop is not None
    edges: Any = plan
    if is_one_type:
        rows, given = x[1].size(0), None if edge_weight is None else order_free(edge_weight)
        options = (max(plan.hop.bound, rows), *_loops(conv), conv.flow, sum_dtype(dtype))
        pairs, weight = gcn_norm(whole_edges(plan), given, *options)
        kept = pairs[1] < rows
        edges, weight = pairs[:, kept], weight[kept]
    else:
        weight = whole_symmetric(plan, edge_weight, dtype)
        if edge_weight is not None:
            weight = weight * kept_rows("edge_weight", edge_weight, plan)
    return variant(conv, normalize=False), (x, edges, weight.to(dtype))


def on_any_graph(
    forward: Callable[..., Tensor],
    conv: Any,
    x: Any,
    edge_index: Any,
    edge_weight: Tensor | None = None,
) -> Tensor:
    """PyG's ``forward`` knows one set of nodes, so destinations are appended to the sources."""
    if not isinstance(x, (tuple, list)):
        return forward(conv, x, edge_index, edge_weight)
    x_src = densify(x[0])
    size = (x_src.size(-2), x[1].size(-2))
    adjacency, weight = weighted_edges(edge_index, edge_weight, x_src)
    if conv.normalize:
        edges = Edges()
        edges.add("edge_index", adjacency, *size)
        coefficients = edges.coefficients("sym", x_src.dtype, weight).to(x_src.dtype)
        weight = coefficients if weight is None else weight * coefficients
    src, dst = adjacency.pairs()
    nodes = torch.nn.functional.pad(x_src, (0, 0, 0, size[1]))
    out = forward(variant(conv, normalize=False), nodes, torch.stack([src, dst + size[0]]), weight)
    return out[..., size[0] :, :]
