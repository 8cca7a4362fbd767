"""What the rules of ``GATv2Conv`` and ``TransformerConv`` share."""

from typing import Any

from torch import Tensor
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.engine.terms import Projection
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.plan import unplanned
from pyg_hetero_ext.nn.linear import is_plain_linear, linear_weight
from pyg_hetero_ext.nn.rules import not_matrices


def projection(linear: Any, x: Tensor, name: str = "x") -> Projection:
    return Projection(x, linear_weight(linear, name, x), linear.bias)


def not_paired(conv: Any, x: Any, edge_index: Any, edge_attr: Any, *linears: Any) -> str | None:
    """Why no ``PairTerm`` equals this call, or ``None``."""
    if type(conv.aggr_module) is not SumAggregation:
        return f"aggr={conv.aggr!r}"
    if not all([is_plain_linear(linear) for linear in (*linears, conv.lin_edge)]):
        return "a modified linear layer"
    if conv.lin_edge is not None and conv.lin_edge.bias is not None:
        return "a modified linear layer"
    if is_sparse(unplanned(edge_index)):
        values = read_adjacency("edge_index", edge_index).values
        are_features = values is not None and (
            values.dim() > 1 or isinstance(unplanned(edge_index), SparseTensor)
        )
        if are_features or edge_attr is not None:
            return "edge features with a sparse adjacency"
    return not_matrices(x)
