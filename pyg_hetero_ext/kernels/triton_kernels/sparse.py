"""Sparse-dense products."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.tiles import hub_pieces
from pyg_hetero_ext.kernels.triton_kernels.launch import (
    Config,
    Kernel,
    ceil_div,
    power_of_two,
    unused,
)

_LONGEST_SUM = 64


@Kernel
def _spmm(
    x: tl.tensor,
    out: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    value: tl.tensor,
    edge: tl.tensor,
    weight: tl.tensor,
    pieces: tl.tensor,
    num_pieces: tl.int32,
    num_rows: tl.int32,
    has_value: tl.int32,
    has_weight: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    """Sums the pieces of hubs, then the other rows. Without rows, it sums rows of ``x`` itself."""
    ACC: tl.constexpr = value.dtype.element_ty
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    job = (tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row = job - num_pieces
    is_piece, is_row = row < 0, (row >= 0) & (row < num_rows)
    start = tl.load(pieces + job * 3, is_piece, 0) + tl.load(ptr + row, is_row, 0)
    length = tl.load(pieces + job * 3 + 1, is_piece, 0) + tl.load(ptr + row + 1, is_row, 0) - start
    writes = is_piece | (is_row & (length <= LONGEST))
    length = tl.where(writes, length, 0)
    longest = tl.max(length)
    total = tl.zeros((ROWS, COLUMNS), ACC)
    done = 0
    while done < longest:
        # Unrolled, so that several rows of x are in flight at once.
        for step in tl.static_range(ENTRIES):
            live = done + step < length
            entry = start + done + step
            source = tl.load(col + entry, live & (num_rows > 0), entry).to(tl.int64)
            scale = tl.load(value + entry, live & (has_value != 0), 1)
            weighted = live & (has_weight != 0)
            scale *= tl.load(weight + tl.load(edge + entry, weighted, 0), weighted, 1)
            term = tl.load(x + source * WIDTH + column, live & (column < WIDTH), 0)
            total += scale * term.to(ACC)
        done += ENTRIES
    place = tl.load(pieces + job * 3 + 2, is_piece, row).to(tl.int64)
    tl.store(out + place * WIDTH + column, total, writes & (column < WIDTH))


@functools.cache
def _spmm_config(width: int, dtype: torch.dtype, longest: int) -> Config:
    columns = power_of_two(width, 1, 128)
    rows = min(1024 // dtype.itemsize // columns, 64)
    return Config((width, rows, 4, columns, longest), num_warps=2)


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """``matrix @ x`` for ``x`` of shape [cols, width]."""
    config = _spmm_config(x.size(1), x.dtype, _LONGEST_SUM)
    width, rows, _, columns, _ = config.constants
    levels, out_rows = hub_pieces(matrix, _LONGEST_SUM)
    out = x.new_empty(out_rows, width)
    no_values = unused(torch.float64 if x.dtype == torch.float64 else torch.float32, x.device)
    entries = (
        matrix.ptr,
        matrix.col,
        no_values if matrix.value is None else matrix.value,
        matrix.col if matrix.edge is None else matrix.edge,
        no_values if weight is None else weight,
    )
    scalars = (matrix.num_rows, int(matrix.value is not None), int(weight is not None))
    for pieces, count in levels:
        programs = ceil_div(count + scalars[0], rows) * ceil_div(width, columns)
        _spmm(programs, (x, out, *entries, pieces), (count, *scalars), config)
        x, scalars = out, (0, 0, 0)
    return out.resize_(matrix.num_rows, width) if len(levels) > 1 else out


@Kernel
def _sddmm(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    count: tl.int32,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ACC: tl.constexpr = out.dtype.element_ty
    entry = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    live = entry < count
    a += tl.load(row + entry, live, 0).to(tl.int64)[:, None] * WIDTH
    b += tl.load(col + entry, live, 0).to(tl.int64)[:, None] * WIDTH
    total = tl.zeros((ENTRIES, COLUMNS), ACC)
    for first in range(0, WIDTH, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inside = live[:, None] & (column < WIDTH)
        total += tl.load(a + column, inside, 0).to(ACC) * tl.load(b + column, inside, 0).to(ACC)
    tl.store(out + entry, tl.sum(total, 1), live)


_entry_rows = memoised(Csr.rows)


def sddmm(matrix: Csr, a: Tensor, b: Tensor) -> Tensor:
    """``a[row] . b[col]`` for each entry; the entries' values play no part."""
    count, columns = matrix.num_entries, power_of_two(a.size(1), 4, 64)
    out = a.new_empty(count, dtype=torch.promote_types(a.dtype, torch.float32))
    entries = 2048 // columns
    config = Config((a.size(1), entries, columns))
    _sddmm(ceil_div(count, entries), (a, b, out, _entry_rows(matrix), matrix.col), (count,), config)
    return out
