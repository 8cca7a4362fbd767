"""The graph transformer layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn as pyg

from pyg_hetero_ext.engine.terms import PairTerm
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.nn.gat_term import check_edge_attr
from pyg_hetero_ext.nn.inherited import InheritedConv, inherits
from pyg_hetero_ext.nn.linear import apply_linear
from pyg_hetero_ext.nn.pair_terms import not_paired, projection
from pyg_hetero_ext.nn.rules import pair


def _gated(lin_skip: Any, lin_beta: Any, out: Tensor, x_dst: Tensor) -> Tensor:
    """``lin_beta`` reads ``[out, own, out - own]``, which is never put together here."""
    own = apply_linear(lin_skip, "x", x_dst)
    of_out, of_own, of_difference = lin_beta.weight.view(3, -1)
    logit = out @ (of_out + of_difference) + own @ (of_own - of_difference)
    return torch.lerp(out, own, logit.sigmoid().unsqueeze(1).to(out.dtype))


def _transformer(
    conv: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Tensor | None = None,
    return_attention_weights: Any = None,
) -> PairTerm | str:
    if return_attention_weights is not None:
        return "attention weights are returned"
    linears = (conv.lin_query, conv.lin_key, conv.lin_value, conv.lin_skip, conv.lin_beta)
    if reason := not_paired(conv, x, edge_index, edge_attr, *linears):
        return reason
    if conv.lin_edge is None and edge_attr is not None:
        return "edge_attr is given without edge_dim"
    if conv.lin_edge is not None and edge_attr is None:
        raise ValueError(f"The layer has edge_dim={conv.edge_dim}, but edge_attr is None")
    x_src, x_dst = pair(x)
    adjacency = read_adjacency("edge_index", edge_index, x_src.device, conv.flow)
    edge = root = bias = finish = None
    if edge_attr is not None:
        edge = projection(conv.lin_edge, check_edge_attr(edge_attr, adjacency), "edge_attr")
    if conv.root_weight and conv.lin_beta is not None:
        finish = partial(_gated, conv.lin_skip, conv.lin_beta)
    elif conv.root_weight:
        _, root, bias = projection(conv.lin_skip, x_dst)
    return PairTerm(
        adjacency,
        projection(conv.lin_query, x_dst),
        projection(conv.lin_key, x_src),
        projection(conv.lin_value, x_src),
        conv.heads,
        conv.out_channels,
        conv.out_channels**-0.5,
        edge=edge,
        dropout=conv.dropout if conv.training else 0.0,
        concat=conv.concat,
        root=root,
        bias=bias,
        finish=finish,
    )


@inherits(pyg.TransformerConv, _transformer)
class TransformerConv(InheritedConv, pyg.TransformerConv):
    """PyG's ``TransformerConv`` (Shi et al., arXiv:2009.03509), fused."""

    def forward(  # type: ignore[override]
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        return self._run(x, edge_index, (edge_attr,), return_attention_weights)
