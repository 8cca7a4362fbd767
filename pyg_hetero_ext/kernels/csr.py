"""The sparse matrix that the kernels read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.memo import memoised

INDEX_LIMIT = 2**31 - 1


def offsets(lengths: Tensor) -> Tensor:
    """The int32 row pointer of rows with these lengths."""
    ptr = torch.zeros(lengths.numel() + 1, dtype=torch.int32, device=lengths.device)
    torch.cumsum(lengths, 0, dtype=torch.int32, out=ptr[1:])
    return ptr


def count_up(start: int, stop: int, like: Tensor, step: int = 1) -> Tensor:
    return torch.arange(start, stop, step, dtype=torch.int32, device=like.device)


def take(values: Tensor | None, index: Tensor) -> Tensor | None:
    return None if values is None else values.index_select(0, index)


def _check_entries(count: int) -> None:
    if count > INDEX_LIMIT:
        raise ValueError(f"The graph needs {count:,} sparse entries; the limit is {INDEX_LIMIT:,}")


@dataclass(eq=False)
class Csr:
    """Compressed rows with int32 indices; columns may repeat and come in any order.

    Entry ``k`` is worth ``value[k] * weight[edge[k]]``, where ``weight`` comes with each
    product. A factor that is missing counts as one.
    """

    ptr: Tensor
    col: Tensor
    num_cols: int
    value: Tensor | None = None
    edge: Tensor | None = None

    def __post_init__(self) -> None:
        self.num_rows = self.ptr.numel() - 1
        self.num_entries = self.col.numel()
        _check_entries(self.num_entries)

    @staticmethod
    def from_entries(
        row: Tensor,
        col: Tensor,
        shape: tuple[int, int],
        value: Tensor | None = None,
        edge: Tensor | None = None,
    ) -> "Csr":
        """From int32 lists. Entries keep their order within a row, and so do the terms of sums."""
        row, order = torch.sort(row, stable=True)
        ptr = torch.searchsorted(row, count_up(0, shape[0] + 1, row), out_int32=True)
        return Csr(ptr, col.index_select(0, order), shape[1], take(value, order), take(edge, order))

    def lengths(self) -> Tensor:
        return self.ptr.diff()

    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.lengths(), output_size=self.num_entries)

    @cached_property
    def longest(self) -> int:
        """No row is longer. Whoever knows such a bound sets it, which spares a wait."""
        return int(self.lengths().max()) if self.num_entries else 0

    @property
    @memoised
    def transposed(self) -> "Csr":
        shape = (self.num_cols, self.num_rows)
        return Csr.from_entries(self.col, self.rows(), shape, self.value, self.edge)

    def select(self, rows: Tensor) -> "Csr":
        """The given rows."""
        lengths = self.lengths().index_select(0, rows)
        total = int(lengths.sum())
        _check_entries(total)
        ptr = offsets(lengths)
        shift = self.ptr.index_select(0, rows) - ptr[:-1]
        entry = shift.repeat_interleave(lengths, output_size=total) + count_up(0, total, ptr)
        col = self.col.index_select(0, entry)
        return Csr(ptr, col, self.num_cols, take(self.value, entry), take(self.edge, entry))

    @memoised
    def slice(self, start: int, stop: int) -> "Csr":
        """Consecutive rows, sharing their entries with this matrix."""
        first, last = int(self.ptr[start]), int(self.ptr[stop])
        value, edge = (None if t is None else t[first:last] for t in (self.value, self.edge))
        ptr = self.ptr[start : stop + 1] - first
        return Csr(ptr, self.col[first:last], self.num_cols, value, edge)

    def cut(self, limit: int) -> "Pieces | None":
        """Its ``pieces``, if a row may be longer than ``limit``."""
        return self.pieces(limit) if self.num_entries > limit and self.longest > limit else None

    @memoised
    def pieces(self, limit: int) -> "Pieces":
        """Cuts the rows at each multiple of ``limit`` entries, which needs no wait."""
        cuts = count_up(0, self.num_entries, self.ptr, limit)[1:]
        ptr = torch.cat([self.ptr, cuts]).sort().values
        count = ptr.numel() - 1
        first = ((self.ptr - 1) // limit).clamp_(min=0) + count_up(0, self.num_rows + 1, ptr)
        matrix, merge = replace(self, ptr=ptr), Csr(first, count_up(0, count, ptr), count)
        matrix.longest, merge.longest = limit, self.longest // limit + 2
        return Pieces(matrix, merge.rows(), merge)


class Pieces(NamedTuple):
    """``merge @ matrix`` is the matrix that was cut; ``owner`` is each piece's row in it."""

    matrix: Csr
    owner: Tensor
    merge: Csr
