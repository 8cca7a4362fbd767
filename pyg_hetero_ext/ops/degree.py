"""Per-edge facts about a graph: weighted degrees, normalisations and slots."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_shape
from pyg_hetero_ext.ops.multilinear import Multilinear
from pyg_hetero_ext.ops.operator import Call, Operands, Operator
from pyg_hetero_ext.plan import edges
from pyg_hetero_ext.plan.graph import Graph
from pyg_hetero_ext.tracing import is_traced


def _degree(name: str, build: Callable[[Graph], edges.Groups]) -> Multilinear:
    """Gives each edge the sum of the weights in its group. The map is its own transpose."""

    def partials(backend: ModuleType, call: Call, weight: Tensor, grad: Tensor | None) -> Operands:
        groups = call.graph.plan(build)
        check_shape("edge_weight", weight, groups.members.num_entries)
        return [
            backend.spmm(groups.members, t[:, None]).view(-1).index_select(0, groups.of_edge)
            if wanted and t is not None
            else None
            for wanted, t in zip(call.flags, (grad, weight), strict=True)
        ]

    return Multilinear(name, partials, lambda _, weight: weight.new_empty(weight.shape))


_in_degree = _degree("in_degree", edges.build_in_groups)
_out_degree = _degree("out_degree", edges.build_out_groups)
_node_degree = _degree("node_degree", edges.build_node_groups)


def edge_coefficients(graph: Graph, norm: str, weight: Tensor) -> Tensor:
    """Each edge's ``"sym"`` or ``"node"`` normalisation, which is yet to meet its ``weight``."""
    if norm == "node":
        return 1 / _node_degree(graph, torch.ones_like(weight))
    return _inverse_root(_in_degree(graph, weight)) * _inverse_root(_out_degree(graph, weight))


def _inverse_root(degree: Tensor) -> Tensor:
    empty = degree == 0
    # Filled before the root as well, or the gradient would be 0 * inf.
    return degree.masked_fill(empty, 1).rsqrt().masked_fill(empty, 0)


def slot_edges(graph: Graph) -> tuple[Tensor, int]:
    """[4, edges]: source, destination, relation and destination slot; and a number of slots.

    Traced shapes may not depend on data, so there the slots are padded to one per edge.
    """
    table = _slot_edges(Call(graph))[0]
    return table, table.size(1) if is_traced() else graph.plan(edges.build_slot_edges)[1]


_slot_edges = Operator(
    "slot_edges",
    lambda _, call, __: [call.graph.plan(edges.build_slot_edges)[0].clone()],
    lambda call, _: [call.graph.tensors[0].new_empty(4, call.graph.num_edges(), dtype=torch.long)],
)
