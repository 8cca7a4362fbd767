"""All relations of one graph, sorted once for each side."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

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

    @staticmethod
    def of_slots(starts: list[int], device: torch.device) -> "Topology":
        """Runs of slots that have no nodes or edges, on both sides."""
        index, none = torch.zeros(2, 4, 1, dtype=torch.int32, device=device), [0] * len(starts)
        return Topology(index, none, [starts, starts], [none[1:], none[1:]], [0, 0])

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

    def entry_edges(self, side: int) -> Tensor:
        """Each entry's number among the caller's edges."""
        return self._row(side, EDGE, self.num_edges)

    def degrees(self, side: int) -> Tensor:
        """Each slot's number of edges."""
        return self._row(side, PTR, self.starts[side][-1] + 1).diff()

    @memoised
    def by_relation(self, side: int, only: tuple[int, ...] | None = None) -> Csr:
        """[relations, slots]: each relation's slots; ``only`` leaves the other relations' out."""
        starts = self.starts[side]
        sizes = [stop - start for start, stop in pairwise(starts)]
        if only is not None:
            kept = set(only)
            sizes = [size * (at in kept) for at, size in enumerate(sizes)]
        ptr, count = upload([0, *accumulate(sizes)], self.index.device), sum(sizes)
        matrix = Csr(ptr, count_up(0, count, ptr), count)
        matrix.longest = max(sizes, default=0)
        return matrix

    @memoised
    def slots_of(self, side: int, relations: tuple[int, ...]) -> slice | Tensor:
        """The slots of these relations, which are in rising order."""
        starts = self.starts[side]
        sizes = [starts[at + 1] - starts[at] for at in relations]
        total, first = sum(sizes), starts[relations[0]] if relations else 0
        if not relations or starts[relations[-1] + 1] - first == total:
            return slice(first, first + total)
        shifts = [starts[at] - start for at, start in zip(relations, [0, *accumulate(sizes)])]
        shift, count = upload([shifts, sizes], self.index.device)
        return shift.repeat_interleave(count, output_size=total) + count_up(0, total, shift)

    def rows_of(self, table: Tensor, side: int, relations: tuple[int, ...]) -> Tensor:
        """These relations' rows of a table with a row for each slot."""
        slots = self.slots_of(side, relations)
        return table[slots] if isinstance(slots, slice) else table.index_select(0, slots)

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
    def by_entry(self) -> "Topology":
        """The same edges, each with a source slot of its own, in the destinations' order.

        Those slots have no nodes.
        """
        index, numbers = (
            self.index[DST].repeat(2, 1, 1),
            count_up(0, self.num_edges + 1, self.index),
        )
        index[SRC, PTR] = index[DST, TWIN] = numbers
        index[SRC, TWIN, :-1] = self.matrix(DST).rows()
        starts = [self.edge_starts, self.starts[DST]]
        return Topology(index, self.edge_starts, starts, self.bounds, [1, self.longest[DST]])

    @memoised
    def entries_of_sources(self, edge_bound: int) -> Csr:
        """[source slots, the source slots of ``by_entry``]. Edge numbers are below the bound."""
        of_src, of_dst = self.index[:, EDGE, :-1]
        entries = count_up(0, self.num_edges, of_dst)
        col = (
            entries.new_empty(edge_bound)
            .scatter_(0, of_dst.long(), entries)
            .index_select(0, of_src)
        )
        matrix = Csr(self.matrix(SRC).ptr, col, self.num_edges)
        matrix.longest = self.longest[SRC]
        return matrix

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
        _, move, less = table.repeat_interleave(table[:, 0], dim=0, output_size=total).unbind(1)
        place = torch.arange(total, device=table.device).add_(move)
        index = self.index.view(-1).index_select(0, place).sub_(less).view(2, 4, -1)
        bounds = [[row[r] for r in relations] for row in self.bounds]
        return Topology(index, new[0], new[1:], bounds, self.longest)
