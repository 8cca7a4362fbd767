"""``out[i] = sum over edges j -> i of c * x[j] @ W[relation]``, for features or node ids."""

from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.checks import check_shape
from pyg_hetero_ext.kernels.segments import Rows, Side, products
from pyg_hetero_ext.ops.degree import edge_coefficients
from pyg_hetero_ext.ops.multilinear import Multilinear
from pyg_hetero_ext.ops.operator import Call, Operands
from pyg_hetero_ext.ops.precision import for_product, sum_dtype
from pyg_hetero_ext.ops.project import densify, sparse_product, sparse_weight_grad
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.plan.graph import NORMS, TO_EDGES, Graph
from pyg_hetero_ext.plan.relational import RelationalPlan, build_plan, build_source_plan


def relational_product(
    graph: Graph,
    x: Tensor,
    weight: Tensor,
    norm: str = "sum",
    edge_weight: Tensor | None = None,
    features: Features | None = None,
    transposed: bool = False,
) -> Tensor:
    """``weight`` is [relations, in, out] or [relations, blocks, block in, block out].

    If ``transposed``, its last two axes are swapped.
    """
    product = _transposed_product if transposed else _product
    weight = for_product(weight)
    graph, edge_weight = _normalise(graph, norm, edge_weight, weight.dtype)
    if features is None or weight.dim() == 4:
        return product(graph, for_product(densify(x)), weight, edge_weight)
    return product(graph, x, weight, edge_weight, features=features)


def relational_lookup(
    graph: Graph,
    table: Tensor,
    comp: Tensor | None,
    norm: str = "sum",
    edge_weight: Tensor | None = None,
) -> Tensor:
    """``table`` is [relations, ids, out], or [bases, ids, out] with ``comp`` [relations, bases]."""
    table = for_product(table)
    graph, edge_weight = _normalise(graph, norm, edge_weight, table.dtype)
    return _lookup(
        graph, table, None if comp is None else comp.to(sum_dtype(table.dtype)), edge_weight
    )


def _normalise(
    graph: Graph, norm: str, edge_weight: Tensor | None, dtype: torch.dtype
) -> tuple[Graph, Tensor | None]:
    """The plan holds the coefficients, unless they depend on the weights."""
    if edge_weight is not None:
        edge_weight = edge_weight.to(sum_dtype(dtype))
        if norm == "sym":
            norm, edge_weight = "sum", edge_weight * edge_coefficients(graph, norm, edge_weight)
    float64 = int(dtype == torch.float64)
    return graph.with_options(norm=NORMS.index(norm), float64=float64), edge_weight


def _with_unit(plan: RelationalPlan, edge_weight: Tensor | None) -> Tensor | None:
    """Entries that copy a slot carry the edge number after the last, whose weight is one."""
    if edge_weight is None:
        return None
    check_shape("edge_weight", edge_weight, plan.src.num_edges)
    return F.pad(edge_weight, (0, 1), value=1)


def _edge_weight_grad(backend: ModuleType, *ends: tuple[Side, Tensor, Tensor]) -> Tensor:
    """From each side's slots and nodes; every edge lies in the sums of exactly one side."""
    dtype = sum_dtype(ends[0][1].dtype)
    grad = ends[0][1].new_empty(ends[0][0].num_edges, dtype=dtype)
    for side, slots, nodes in ends:
        matrix = side.collect
        assert matrix.edge is not None
        summed = slots[side.first_summed : side.first_summed + matrix.num_rows]
        dots = backend.sddmm(matrix, summed, nodes)
        grad.scatter_(0, matrix.edge.long(), dots if matrix.value is None else dots * matrix.value)
    return grad


def _spread(
    backend: ModuleType,
    call: Call,
    plan: RelationalPlan,
    slots: Tensor,
    unit_weight: Tensor | None,
    grad: Tensor,
) -> Operands:
    """The edge weights' derivative and the output, from the products of source slots."""
    return (
        _edge_weight_grad(backend, (plan.dst, slots, grad)) if call.flags[2] else None,
        backend.spmm(plan.dst.spread, slots, unit_weight) if call.flags[3] else None,
    )


def _product_partials(
    transposed: bool,
    backend: ModuleType,
    call: Call,
    x: Tensor,
    weight: Tensor,
    edge_weight: Tensor,
    grad: Tensor,
) -> Operands:
    wants_x, wants_weight, wants_edges, wants_out = call.flags
    if call.features is not None:
        if call.features.matrix(weight.dtype) is not None:
            return _sparse_partials(backend, call, weight, edge_weight, grad, transposed)
        x = x.to(weight.dtype).contiguous()
    plan = call.graph.plan(build_plan)
    unit_weight = _with_unit(plan, edge_weight)
    wanted = (wants_x or wants_edges, wants_weight, wants_out or wants_edges)
    left, right = Rows(x, plan.src, unit_weight), Rows(grad, plan.dst, unit_weight)
    to_src, outer, to_dst = products(
        backend, plan.segments, left, weight, right, wanted, transposed
    )
    ends = ((plan.src, to_src, x), (plan.dst, to_dst, grad))
    return (
        backend.spmm(plan.src.spread, to_src, unit_weight) if wants_x else None,
        outer,
        _edge_weight_grad(backend, *ends) if wants_edges else None,
        backend.spmm(plan.dst.spread, to_dst, unit_weight) if wants_out else None,
    )


def _sparse_partials(
    backend: ModuleType,
    call: Call,
    weight: Tensor,
    edge_weight: Tensor | None,
    grad: Tensor,
    transposed: bool,
) -> Operands:
    assert call.features is not None
    plan = call.graph.plan(build_source_plan)
    matrix, unit_weight = (
        call.features.slot_matrix(weight.dtype, plan),
        _with_unit(plan, edge_weight),
    )
    to_weight = None
    if call.flags[1]:
        to_slots = backend.spmm(plan.dst.collect, grad, unit_weight)
        to_weight = sparse_weight_grad(backend, matrix, weight, to_slots, transposed)
    if not any(call.flags[2:]):
        return None, to_weight, None, None
    slots = sparse_product(backend, matrix, weight, transposed)
    return None, to_weight, *_spread(backend, call, plan, slots, unit_weight, grad)


def _lookup_partials(
    backend: ModuleType,
    call: Call,
    table: Tensor,
    comp: Tensor | None,
    edge_weight: Tensor,
    grad: Tensor,
) -> Operands:
    plan = call.graph.plan(build_source_plan)
    unit_weight = _with_unit(plan, edge_weight)
    wanted = (*call.flags[:2], any(call.flags[2:]))
    to_slots = backend.spmm(plan.dst.collect, grad, unit_weight) if any(wanted[:2]) else None
    to_table = to_comp = slots = None
    if comp is not None:
        to_table, to_comp, slots = backend.basis_products(
            plan.lookup, table, comp, to_slots, wanted
        )
    else:
        matrix = plan.lookup.table_rows(0)
        if wanted[0]:
            to_table = backend.spmm(matrix.transposed, to_slots).resize_(table.shape)
        if wanted[2]:
            slots = backend.spmm(matrix, table.flatten(0, 1))
    rest = (None, None) if slots is None else _spread(backend, call, plan, slots, unit_weight, grad)
    return to_table, to_comp, *rest


def _allocate(graph: Graph, weight: Tensor, axis: int = -1) -> Tensor:
    rows = graph.num_edges() if graph.options.view == TO_EDGES else graph.options.num_dst
    return weight.new_empty(rows, weight.size(axis) * (weight.size(1) if weight.dim() == 4 else 1))


_product = Multilinear(
    "relational", partial(_product_partials, False), lambda g, _, w, __: _allocate(g, w)
)
_transposed_product = Multilinear(
    "relational_transposed",
    partial(_product_partials, True),
    lambda g, _, w, __: _allocate(g, w, -2),
)
_lookup = Multilinear("lookup", _lookup_partials, lambda g, table, *_: _allocate(g, table))
