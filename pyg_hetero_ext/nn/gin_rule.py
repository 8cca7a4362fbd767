"""The rule for PyG's ``GINConv``."""

from functools import partial
from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg

from pyg_hetero_ext.engine.terms import LinearTerm
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.nn.linear_terms import unweighted_edges
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS, built_in_rule, not_linear, pair


def _update(conv: Any, out: Tensor, x_dst: Tensor) -> Tensor:
    return conv.nn(out.addcmul(densify(x_dst), 1 + conv.eps))


@built_in_rule(pyg.GINConv)
def _gin(conv: Any, x: Any, edge_index: Any, size: Any = None) -> LinearTerm | str:
    if reason := not_linear(conv, x, size):
        return reason
    adjacency, weight = unweighted_edges(edge_index, pair(x)[0])
    norm = LINEAR_AGGREGATIONS[type(conv.aggr_module)]
    return LinearTerm(*pair(x), adjacency, None, norm, weight, finish=partial(_update, conv))
