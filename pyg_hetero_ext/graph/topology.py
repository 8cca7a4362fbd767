"""All relations of one graph, sorted once for each side."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, count_up
from pyg_hetero_ext.kernels.dense import upload
from pyg_hetero_ext.kernels.jobs import DST, SRC
from pyg_hetero_ext.kernels.memo import memoised

NODE, PTR, TWIN, EDGE = range(4)


@dataclass(eq=False)
class Topology:
    """Plain data that knows nothing of layers, widths, norms or the numbers of nodes.

    On each side, the edges are sorted by relation, then by node, then as the caller gave them.
    These are that side's *entries*, and a run of them with one relation and node is a *slot*.

    Args:
        index: int32 [side, 4, edges + 1]. ``NODE`` has each slot's node, and ``PTR`` its first
            entry, then the number of entries. ``TWIN`` has each entry's slot on the other side,
            and ``EDGE`` its number among the caller's edges. The rest of a row is undefined.
        edge_starts: each relation's first entry, then the number of edges.
        starts: by side, each relation's first slot, then the number of slots.
        bounds: by side, each relation's largest node id plus one.
        longest: by side, a bound on the entries of a slot.
    """

    index: Tensor
    edge_starts: list[int]
    starts: list[list[int]]
    bounds: list[list[int]]
    longest: list[int]
    num_relations: int = field(init=False)
    num_edges: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_relations, self.num_edges = len(self.edge_starts) - 1, self.edge_starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memo"}

    def with_index(self, index: Tensor) -> "Topology":
        return Topology(index, self.edge_starts, self.starts, self.bounds, self.longest)

    def _row(self, side: int, row: int, count: int) -> Tensor:
        start = self.index.storage_offset() + (4 * side + row) * (self.num_edges + 1)
        return self.index.as_strided((count,), (1,), start)

    @memoised
    def nodes(self, side: int) -> Tensor:
        """Each slot's node."""
        return self._row(side, NODE, self.starts[side][-1])

    @memoised
    def matrix(self, side: int) -> Csr:
        """The adjacency [slots of ``side``, slots of the other side]."""
        ptr = self._row(side, PTR, self.starts[side][-1] + 1)
        twin, edge = self._row(side, TWIN, self.num_edges), self._row(side, EDGE, self.num_edges)
        matrix = Csr(ptr, twin, self.starts[1 - side][-1], None, edge)
        matrix.longest = self.longest[side]
        return matrix

    @memoised
    def by_relation(self, side: int) -> Csr:
        """[relations, slots]: each relation's slots."""
        starts = self.starts[side]
        slots = count_up(0, starts[-1], self.index)
        matrix = Csr(upload(starts, self.index.device), slots, starts[-1])
        matrix.longest = int(np.diff(starts).max(initial=0))
        return matrix

    @memoised
    def slot_relations(self, side: int) -> Tensor:
        """Each slot's relation."""
        return self.by_relation(side).rows()

    @memoised
    def edge_slots(self) -> Tensor:
        """[side, edges]: each edge's slots, in the caller's order."""
        twin, edge = self.index[:, TWIN:, :-1].unbind(1)
        return torch.empty_like(twin).scatter_(1, edge.long(), twin).flip(0)

    def pairs(self) -> Tensor:
        """[2, edges]: the edge index again."""
        return self.index[:, NODE].gather(1, self.edge_slots().long()).long()

    @memoised
    def flipped(self) -> "Topology":
        """Every edge reversed."""
        sides = (self.starts[::-1], self.bounds[::-1], self.longest[::-1])
        return Topology(self.index.flip(0), self.edge_starts, *sides)

    @memoised
    def padded(self, num_relations: int) -> "Topology":
        """With empty relations after its own."""
        more = num_relations - self.num_relations
        edge_starts, *starts = (row + row[-1:] * more for row in (self.edge_starts, *self.starts))
        bounds = [row + [0] * more for row in self.bounds]
        return Topology(self.index, edge_starts, starts, bounds, self.longest)

    @memoised
    def select(self, relations: tuple[int, ...], renumber: bool) -> "Topology":
        """Only these relations, in this order, without sorting anything again.

        With ``renumber``, the edges count as given end to end; else they keep their numbers.
        """
        old = (self.edge_starts, *self.starts)
        sizes = [[row[r + 1] - row[r] for r in relations] for row in old]
        new = [[0, *accumulate(row)] for row in sizes]
        count, stride = new[0][-1], self.num_edges + 1
        edge_shift, *slot_shifts = (
            [before[r] - start for r, start in zip(relations, after)]
            for before, after in zip(old, new)
        )
        # Each of the eight rows is some runs of the old row, less a shift, and then filling.
        runs: list[tuple[int, int, int]] = []
        none = [0] * len(relations)
        for side in (SRC, DST):
            shifts = (none, edge_shift, slot_shifts[1 - side], edge_shift if renumber else none)
            for row, shift in enumerate(shifts):
                unit = 1 + side if row < TWIN else 0
                base = (4 * side + row) * (stride - count - 1)
                moves = slot_shifts[side] if unit else edge_shift
                runs += zip(sizes[unit], [base + move for move in moves], shift)
                # A pointer row ends with the number of entries, which is also the old row's end.
                end = old[unit][-1] - new[unit][-1]
                runs.append((1, base + end, self.num_edges - count))
                runs.append((count - new[unit][-1], base, 0))
        total = 8 * (count + 1)
        table = upload(runs, self.index.device)
        table = table.repeat_interleave(table[:, 0], dim=0, output_size=total)
        place = torch.arange(total, device=table.device).add_(table[:, 1])
        index = self.index.take(place).sub_(table[:, 2]).view(2, 4, -1)
        bounds = [[row[r] for r in relations] for row in self.bounds]
        return Topology(index, new[0], new[1:], bounds, self.longest)
