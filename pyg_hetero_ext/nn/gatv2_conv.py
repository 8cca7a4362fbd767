"""The GATv2 layer."""

from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg

from pyg_hetero_ext.engine.terms import PairTerm
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.nn.gat_term import check_edge_attr, explicit_edges
from pyg_hetero_ext.nn.inherited import InheritedConv, inherits
from pyg_hetero_ext.nn.linear import linear_weight
from pyg_hetero_ext.nn.pair_terms import not_paired, projection
from pyg_hetero_ext.nn.rules import pair


def _gatv2(
    conv: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Tensor | None = None,
    return_attention_weights: Any = None,
) -> PairTerm | str:
    if edge_attr is not None and conv.lin_edge is None:
        raise ValueError("edge_attr is given, but the layer was built without edge_dim")
    if return_attention_weights:
        return "attention weights are returned"
    if reason := not_paired(conv, x, edge_index, edge_attr, conv.lin_l, conv.lin_r, conv.res):
        return reason
    x_src, x_dst = pair(x)
    shares = conv.share_weights and isinstance(x, Tensor)
    key, query = (
        projection(conv.lin_l, x_src),
        projection(conv.lin_l if shares else conv.lin_r, x_dst),
    )
    adjacency, edge = read_adjacency("edge_index", edge_index, x_src.device, conv.flow), None
    if edge_attr is not None:
        edge_attr = check_edge_attr(edge_attr, adjacency)
        if conv.add_self_loops:
            counts = (x_src.size(0), x_dst.size(0))
            edge_attr = explicit_edges(conv, edge_index, edge_attr, counts)[1]
        edge = projection(conv.lin_edge, edge_attr, "edge_attr")  # type: ignore[arg-type]
    return PairTerm(
        adjacency,
        query,
        key,
        None,
        conv.heads,
        conv.out_channels,
        conv.negative_slope,
        edge=edge,
        vector=conv.att,
        dropout=conv.dropout if conv.training else 0.0,
        concat=conv.concat,
        root=None if conv.res is None else linear_weight(conv.res, "x", x_dst),
        bias=conv.bias,
        self_loops=conv.add_self_loops,
    )


@inherits(pyg.GATv2Conv, _gatv2)
class GATv2Conv(InheritedConv, pyg.GATv2Conv):
    """PyG's ``GATv2Conv`` (Brody et al., arXiv:2105.14491), fused."""

    def forward(  # type: ignore[override]
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        return self._run(x, edge_index, (edge_attr,), return_attention_weights or None)
