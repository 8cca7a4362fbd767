"""The GraphSAGE layer."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg

from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.nn.inherited import InheritedConv, inherits
from pyg_hetero_ext.nn.linear import apply_linear
from pyg_hetero_ext.nn.linear_terms import neighbours_and_self, unweighted_edges
from pyg_hetero_ext.nn.rules import not_linear, pair


def _unit_rows(out: Tensor, _: Tensor) -> Tensor:
    return F.normalize(out)


def _sage(conv: Any, x: Any, edge_index: Any, size: Any = None) -> LinearTerm | str:
    own = conv.lin_r if conv.root_weight else None
    if reason := not_linear(conv, x, size, conv.lin_l, own):
        return reason
    x_src, x_dst = pair(x)
    if conv.project:
        x_src = apply_linear(conv.lin, "x", x_src).relu()
    edges, finish = unweighted_edges(edge_index, x_src), _unit_rows if conv.normalize else None
    return neighbours_and_self(conv, (x_src, x_dst), edges, conv.lin_l, own, finish)


@inherits(pyg.SAGEConv, _sage)
class SAGEConv(InheritedConv, pyg.SAGEConv):
    """PyG's ``SAGEConv``, fused for the sum and the mean."""

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        return self._run(x, edge_index, (), size)
