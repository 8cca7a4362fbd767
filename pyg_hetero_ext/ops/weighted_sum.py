"""``out[i, head] = sum over edges j -> i of weight[edge, head] * x[j, head]``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_shape
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wire
from pyg_hetero_ext.kernels.csr import Csr, count_up
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import DST, SRC
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.ops.operator import Call, Operator
from pyg_hetero_ext.ops.twin import EdgeList, sum_into


@memoised
def _adjacency(topology: Topology, side: int, num_rows: int, num_cols: int) -> Csr:
    """[the nodes of ``side``, those of the other], for a topology of one relation."""
    slots, node = topology.matrix(side), topology.nodes(side)
    first = torch.searchsorted(node, count_up(0, num_rows + 1, node))
    col = topology.nodes(1 - side).index_select(0, slots.col)
    matrix = Csr(slots.ptr.index_select(0, first), col, num_cols, None, slots.edge)
    matrix.longest = slots.longest
    return matrix


class WeightedSum(Operator, name="weighted_sum"):
    """The operands are ``x`` [sources, heads * channels] and, if ``heads`` is not zero, ``weight``.

    The sizes are the numbers of sources and destinations.
    """

    def __init__(self, wires: Sequence[Wire], width: int, heads: int, is_mean: bool) -> None:
        super().__init__(wires)
        self.outputs, self.uses = [(DST, width)], [[0, 1] if heads else [0]]
        self.heads, self.is_mean = heads, is_mean

    def _sums(self, call: Call, side: int, x: Tensor, operands: list[Any]) -> Tensor:
        matrix = _adjacency(call.topology, side, call.sizes[side], call.sizes[1 - side])
        if not self.heads:
            return call.kit.spmm(matrix, x)
        check_shape("the weights of the messages", operands[1], matrix.num_entries, self.heads)
        return call.kit.head_sums(matrix, x, operands[1].to(sum_dtype(x.dtype)))

    def _degrees(self, call: Call) -> Tensor:
        matrix = _adjacency(call.topology, DST, call.sizes[DST], call.sizes[SRC])
        return matrix.lengths().clamp_(min=1).unsqueeze(1)

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        out = self._sums(call, DST, operands[0], operands)
        return [out.div_(self._degrees(call)) if self.is_mean else out], ()

    def backward(
        self,
        call: Call,
        operands: list[Any],
        saved: Sequence[Tensor],
        grads: Any,
        live: tuple[bool, ...],
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        grad = grads[0] / self._degrees(call) if self.is_mean else grads[0]
        found: list[Tensor | None] = [None] * len(operands)
        if needs[0]:
            found[0] = self._sums(call, SRC, grad, operands)
        if self.heads and needs[1]:
            matrix = _adjacency(call.topology, DST, call.sizes[DST], call.sizes[SRC])
            found[1] = call.kit.head_dots(matrix, grad, operands[0], self.heads)
        return found

    def twin(self, call: Call, graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        src, dst, _, count = graph[0][:4]
        rows = operands[0].index_select(0, src)
        if self.heads:
            rows = (rows.unflatten(1, (self.heads, -1)) * operands[1].unsqueeze(2)).flatten(1)
        degree = sum_into(torch.ones_like(dst), dst, count).clamp(min=1).unsqueeze(1)
        return [sum_into(rows, dst, count) / (degree if self.is_mean else 1)]
