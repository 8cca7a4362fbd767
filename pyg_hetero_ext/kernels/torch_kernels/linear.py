"""The jobs of a linear call, one after another, from sparse products and matmuls.

``kit`` is the module that supplies ``spmm``, ``sddmm`` and ``matmul``.
"""

from collections.abc import Sequence
from itertools import pairwise
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, count_up
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import (
    DST,
    ONES,
    ROWS,
    SRC,
    SRC_SLOTS,
    Job,
    Layout,
    Scales,
    crosses,
    fixed_side,
)
from pyg_hetero_ext.kernels.memo import memoised

if TYPE_CHECKING:
    from pyg_hetero_ext.graph.topology import Topology


@memoised
def _from_nodes(
    topology: "Topology", first: int, stop: int, side: int, node_side: int, num_nodes: int
) -> Csr:
    """[the relations' slots on ``side``, the nodes on ``node_side``]."""
    start, end = topology.starts[side][first], topology.starts[side][stop]
    if side == node_side:
        node = topology.nodes(side)[start:end]
        return Csr(count_up(0, end - start + 1, node), node, num_nodes)
    whole, entries = (
        topology.matrix(side),
        slice(*topology.edge_starts[first : stop + 1 : stop - first]),
    )
    assert whole.edge is not None
    col = topology.nodes(node_side).index_select(0, whole.col[entries])
    return Csr(
        whole.ptr[start : end + 1] - entries.start, col, num_nodes, None, whole.edge[entries]
    )


class _Route:
    """How one job's slots are reached from its two ends."""

    def __init__(
        self, kit: ModuleType, job: Job, topology: Any, scales: Scales, weight: Any, sparse: bool
    ) -> None:
        self.kit, self.job, self.topology, self.weight = kit, job, topology, weight
        self.scale, self.cuts = None, None
        if job.writes == ROWS:
            return
        self.relations = (job.relation, job.relation + job.count)
        cuts = [row[job.relation : job.relation + job.count + 1] for row in topology.starts]
        side = fixed_side(job)
        if side is None:
            fewer = cuts[SRC][-1] - cuts[SRC][0] < cuts[DST][-1] - cuts[DST][0]
            side = SRC if sparse or fewer else DST
        self.side, self.slots = side, slice(cuts[side][0], cuts[side][-1])
        self.cuts = [cut - cuts[side][0] for cut in cuts[side]]
        scale = (scales.src, scales.dst)[side]
        if scale is not None and not crosses(job):
            self.scale = scale[self.slots, None]

    def matrix(self, kind: int, num_nodes: int) -> Csr:
        return _from_nodes(self.topology, *self.relations, self.side, kind, num_nodes)

    def gather(self, kind: int, table: Any) -> Any:
        if kind >= SRC_SLOTS:
            return table if kind == ROWS else table[self.slots]
        if kind != self.side:
            return self.kit.spmm(self.matrix(kind, table.size(0)), table, self.weight)
        node = self.topology.nodes(kind)[self.slots]
        return table.select(node) if isinstance(table, Csr) else table.index_select(0, node)

    def scaled(self, rows: Tensor) -> Tensor:
        return rows if self.scale is None else rows * self.scale.to(rows.dtype)

    def add(self, kind: int, rows: Tensor, total: Tensor) -> None:
        if kind >= SRC_SLOTS:
            (total if kind == ROWS else total[self.slots]).add_(rows)
        else:
            weight = None if kind == self.side else self.weight
            total += self.kit.spmm(self.matrix(kind, total.size(0)).transposed, rows, weight)

    def stacked(self, rows: Csr) -> Csr:
        """Sparse rows, each in the columns of its relation: [slots, relations * width]."""
        if self.job.count == 1:
            return rows
        relation = self.topology.slot_relations(self.side)[self.slots] - self.job.relation
        col = rows.col.add(relation.index_select(0, rows.rows()), alpha=rows.num_cols)
        return Csr(rows.ptr, col, self.job.count * rows.num_cols, rows.value)

    def multiply(self, rows: Any, weight: Tensor | None) -> Tensor:
        """``weight`` is [relations, blocks, inputs, outputs]."""
        if weight is None:
            return rows
        if isinstance(rows, Csr):
            return self.kit.spmm(self.stacked(rows), weight.flatten(0, 2).contiguous())
        parts = [
            self.kit.matmul(part, blocks[0])
            if blocks.size(0) == 1
            else torch.bmm(_by_block(part, blocks.size(0)), blocks).transpose(0, 1).flatten(1)
            for part, blocks in zip(self._by_relation(rows), weight.unbind())
        ]
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    def outer(self, left: Any, right: Tensor) -> Tensor:
        """The gradient of ``multiply``'s weight."""
        if isinstance(left, Csr):
            found = self.kit.spmm(self.stacked(left).transposed, right)
            return found.view(self.job.count, *self.job.shape)
        blocks = self.job.shape[0]
        pairs = zip(self._by_relation(left), self._by_relation(right))
        return torch.stack([_by_block(a, blocks).mT @ _by_block(b, blocks) for a, b in pairs])

    def _by_relation(self, rows: Tensor) -> Sequence[Tensor]:
        return [rows] if self.cuts is None else rows.split([b - a for a, b in pairwise(self.cuts)])


def _by_block(rows: Tensor, blocks: int) -> Tensor:
    return rows.unflatten(1, (blocks, -1)).transpose(0, 1)


def _weight(job: Job, operands: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
    if not job.weights:
        return None
    first, *rest = (operands[at] for at in job.weights)
    total = sum(rest, first).to(dtype)
    blocks, inputs, outputs = job.shape
    if job.transposed:
        return total.view(job.count, blocks, outputs, inputs).mT
    return total.view(job.count, blocks, inputs, outputs)


def _coefficients(topology: Any, scales: Scales, edge_weight: Tensor | None) -> Tensor | None:
    """Each edge's whole factor, in the caller's order."""
    for side, scale in enumerate((scales.src, scales.dst)):
        if scale is not None:
            factor = scale.index_select(0, topology.edge_slots()[side])
            edge_weight = factor if edge_weight is None else edge_weight * factor
    return edge_weight


def _cast(table: Any, dtype: torch.dtype) -> Any:
    return table if isinstance(table, Csr) else table.to(dtype).flatten(1)


def linear_forward(
    kit: ModuleType,
    layout: Layout,
    topology: "Topology | None",
    operands: Sequence[Any],
    rows: Sequence[int],
    dtype: torch.dtype,
    scales: Scales,
    edge_weight: Tensor | None,
) -> list[Tensor]:
    """The outputs of the layout's jobs, in ``dtype``. Each may be edited in place.

    Args:
        operands: contiguous float tensors of any dtype; a source's rows may have several axes. One that needs no gradient and meets
            weights of one block may be a ``Csr``, whose values are float32 or float64.
        rows: each output's rows.
        edge_weight: [edges] in the caller's order, float32 or float64; for jobs along edges.
    """
    like = operands[layout.jobs[0].source if layout.jobs else 0]
    like = like.value if isinstance(like, Csr) else like
    outputs = [like.new_zeros(size, dtype=dtype) for size in zip(rows, layout.widths)]
    crossing = any(map(crosses, layout.jobs))
    coefficient = _coefficients(topology, scales, edge_weight) if crossing else None
    for job in layout.jobs:
        weight = _weight(job, operands, dtype)
        if job.reads == ONES:
            assert weight is not None
            outputs[job.target] += weight.view(-1)
            continue
        source = _cast(operands[job.source], dtype)
        route = _Route(kit, job, topology, scales, coefficient, isinstance(source, Csr))
        products = route.multiply(route.gather(job.reads, source), weight)
        route.add(job.writes, route.scaled(products), outputs[job.target])
    return outputs


def linear_backward(
    kit: ModuleType,
    layout: Layout,
    topology: "Topology | None",
    operands: Sequence[Any],
    grads: Sequence[Any],
    needs: tuple[bool, ...],
    dtype: torch.dtype,
    scales: Scales,
    edge_weight: Tensor | None,
    wants_edges: bool = False,
) -> tuple[list[Tensor | None], Tensor | None]:
    """The gradients of the operands, and of ``edge_weight``; no two of them overlap.

    An operand gets ``None`` unless it is marked in ``needs`` and one of the layout's jobs reads it.
    The gradient of an edge that no job crosses is undefined.

    Args:
        grads: contiguous, by output; may be ``None`` where no job writes.
    """
    found: list[Any] = [None] * len(operands)
    crossing = any(map(crosses, layout.jobs))
    coefficient = _coefficients(topology, scales, edge_weight) if crossing else None
    to_edges = torch.zeros_like(edge_weight) if wants_edges and edge_weight is not None else None
    for job in layout.jobs:
        grad, wanted = grads[job.target].to(dtype), [at for at in job.weights if needs[at]]
        if job.reads == ONES:
            outer = grad.sum(0, dtype=sum_dtype(dtype)) if wanted else None
        else:
            source, weight = _cast(operands[job.source], dtype), _weight(job, operands, dtype)
            route = _Route(kit, job, topology, scales, coefficient, isinstance(source, Csr))
            left = route.gather(job.reads, source) if wanted or wants_edges else None
            right = route.scaled(route.gather(job.writes, grad))
            outer = route.outer(left, right) if wanted else None
            flipped = None if weight is None else weight.mT
            if needs[job.source]:
                if found[job.source] is None:
                    found[job.source] = torch.zeros_like(operands[job.source], dtype=dtype)
                route.add(job.reads, route.multiply(right, flipped), found[job.source].flatten(1))
            if to_edges is not None and crosses(job):
                near, far = (left, grad) if route.side == job.reads & 1 else (right, source)
                products = route.multiply(near, weight if near is left else flipped)
                matrix = route.matrix(1 - route.side, far.size(0))
                assert matrix.edge is not None
                to_edges[matrix.edge] = kit.sddmm(matrix, products, far).to(to_edges.dtype)
        for at in wanted:
            assert outer is not None
            own = outer.mT if job.transposed and job.reads != ONES else outer
            found[at] = torch.empty_like(operands[at])
            found[at].view(own.shape).copy_(own)
    return found, None if to_edges is None else _coefficients(topology, scales, to_edges)
