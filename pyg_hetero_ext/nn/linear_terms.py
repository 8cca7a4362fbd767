"""What the rules of the linear layers share."""

from typing import Any

from torch import Tensor
from torch_geometric.typing import SparseTensor

from pyg_hetero_ext.checks import check_edge_weight
from pyg_hetero_ext.engine.terms import Finish, LinearTerm
from pyg_hetero_ext.graph.formats import Adjacency, read_adjacency
from pyg_hetero_ext.graph.plan import edge_values, unplanned
from pyg_hetero_ext.nn.linear import linear_weight
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS


def weighted_edges(
    edges: Any, edge_weight: Tensor | None, x: Tensor
) -> tuple[Adjacency, Tensor | None]:
    """The edges and their weights, which a sparse adjacency holds itself."""
    adjacency = read_adjacency("edge_index", edges, x.device)
    weight = edge_values(edges, adjacency, edge_weight)
    if weight is None:
        return adjacency, None
    weight = weight.squeeze(1) if isinstance(weight, Tensor) and weight.dim() == 2 else weight
    check_edge_weight("edge_weight", weight, adjacency.num_edges(), x.device)
    return adjacency, weight


def unweighted_edges(edges: Any, x: Tensor) -> tuple[Adjacency, Tensor | None]:
    """For layers without weights: PyG drops a ``SparseTensor``'s values, but not torch's."""
    if isinstance(unplanned(edges), SparseTensor):
        return read_adjacency("edge_index", edges, x.device), None
    return weighted_edges(edges, None, x)


def neighbours_and_self(
    conv: Any,
    x: tuple[Tensor, Tensor],
    edges: tuple[Adjacency, Tensor | None],
    near: Any,
    own: Any,
    finish: Finish | None = None,
) -> LinearTerm:
    """``near(aggregate of the neighbours) + own(x)``, for two linear layers."""
    norm = LINEAR_AGGREGATIONS[type(conv.aggr_module)]
    root = None if own is None else linear_weight(own, "x", x[1])
    matrix = linear_weight(near, "x", x[0])
    return LinearTerm(*x, edges[0], matrix, norm, edges[1], root, near.bias, False, True, finish)
