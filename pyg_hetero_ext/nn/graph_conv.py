"""The graph convolution of Morris et al."""

from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg

from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.nn.inherited import InheritedConv, inherits
from pyg_hetero_ext.nn.linear_terms import neighbours_and_self, weighted_edges
from pyg_hetero_ext.nn.rules import not_linear, pair


def _graph_conv(
    conv: Any, x: Any, edge_index: Any, edge_weight: Tensor | None = None, size: Any = None
) -> LinearTerm | str:
    if reason := not_linear(conv, x, size, conv.lin_rel, conv.lin_root):
        return reason
    edges = weighted_edges(edge_index, edge_weight, pair(x)[0])
    return neighbours_and_self(conv, pair(x), edges, conv.lin_rel, conv.lin_root)


@inherits(pyg.GraphConv, _graph_conv)
class GraphConv(InheritedConv, pyg.GraphConv):
    """PyG's ``GraphConv``, fused for the sum and the mean."""

    def forward(
        self, x: Any, edge_index: Any, edge_weight: Tensor | None = None, size: Any = None
    ) -> Tensor:
        return self._run(x, edge_index, (edge_weight,), size)
