"""Sparse-dense products.

A row of more than ``LONGEST`` entries is a *hub*. It is cut wherever an entry's number is a
multiple of ``LONGEST``, so the host knows how many pieces there can be without reading the matrix.
``owners`` has, for each such multiple, its entry's row plus one.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, count_up
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.triton_kernels.launch import (
    Config,
    Kernel,
    ceil_div,
    power_of_two,
    unused,
)
from pyg_hetero_ext.policy import TRITON as POLICY


@Kernel
def sum_rows(
    x: tl.tensor,
    more: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    value: tl.tensor,
    edge: tl.tensor,
    weight: tl.tensor,
    owners: tl.tensor,
    first_row: tl.int32,
    num_rows: tl.int32,
    first_piece: tl.int32,
    num_pieces: tl.int32,
    has_value: tl.int32,
    has_weight: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONGEST: tl.constexpr,
    MORE: tl.constexpr,
) -> None:
    """Sums the pieces of hubs, then the rows; of a hub, only what lies before its first piece.

    With ``MORE``, the column ``~k`` stands for row ``k`` of ``more``.
    """
    ACC: tl.constexpr = value.dtype.element_ty
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    job = (tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row = job - num_pieces
    is_piece, is_row = row < 0, (row >= 0) & (row < num_rows)
    owner = tl.load(owners + first_piece + job, is_piece, first_row + row + 1)
    start = tl.load(ptr + owner - 1, is_piece | is_row, 0)
    stop = tl.load(ptr + owner, is_piece | is_row, 0)
    is_hub = stop - start > LONGEST
    start = tl.where(is_piece, (first_piece + job) * LONGEST, start)
    length = tl.where(is_piece & ~is_hub, 0, tl.minimum(stop - start, LONGEST))
    length = tl.where(is_row & is_hub, (LONGEST - start % LONGEST) % LONGEST, length)
    longest = tl.max(length)
    total = tl.zeros((ROWS, COLUMNS), ACC)
    done = 0
    while done < longest:
        # Unrolled, so that several rows of x are in flight at once.
        for step in tl.static_range(ENTRIES):
            live = done + step < length
            entry = start + done + step
            source = tl.load(col + entry, live, 0).to(tl.int64)
            scale = tl.load(value + entry, live & (has_value != 0), 1)
            weighted = live & (has_weight != 0)
            scale *= tl.load(weight + tl.load(edge + entry, weighted, 0), weighted, 1)
            inside = live & (column < WIDTH)
            if MORE:
                # Two masked loads stay wide, which one load from either table would not.
                term = tl.load(more + ~source * WIDTH + column, inside & (source < 0), 0)
                term += tl.load(x + source * WIDTH + column, inside & (source >= 0), 0)
            else:
                term = tl.load(x + source * WIDTH + column, inside, 0)
            total += scale * term.to(ACC)
        done += ENTRIES
    tl.store(out + row.to(tl.int64) * WIDTH + column, total, is_row & (column < WIDTH))
    if tl.program_id(0) // strips * ROWS < num_pieces:
        piece = partials + job.to(tl.int64) * WIDTH
        tl.store(piece + column, total, is_piece & is_hub & (column < WIDTH))


@Kernel
def merge_hubs(
    partials: tl.tensor,
    out: tl.tensor,
    ptr: tl.tensor,
    owners: tl.tensor,
    first_row: tl.int32,
    first_piece: tl.int32,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    """The program of a hub's first piece adds all its pieces to its row; the others exit."""
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) // strips
    owner = tl.load(owners + first_piece + first)
    start, stop = tl.load(ptr + owner - 1), tl.load(ptr + owner)
    if (stop - start > LONGEST) & ((first_piece + first) * LONGEST - start < LONGEST):
        column = (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        lane = tl.arange(0, PIECES)[:, None]
        cells = out + (owner - 1 - first_row).to(tl.int64) * WIDTH + column
        # Read before the lanes are summed, so that no thread reads what another has stored.
        total = tl.load(cells + lane * 0, (lane == 0) & (column < WIDTH), 0)
        total = total.to(partials.dtype.element_ty)
        last = (stop - 1) // LONGEST - first_piece
        while first <= last:
            piece = (first + lane).to(tl.int64)
            inside = (piece <= last) & (column < WIDTH)
            total += tl.load(partials + piece * WIDTH + column, inside, 0)
            first += PIECES
        tl.store(cells, tl.sum(total, 0, keep_dims=True), column < WIDTH)


class SumShapes(NamedTuple):
    """How the two kernels of a sparse product tile their work."""

    rows: int
    strips: int
    sum_config: Config
    merge_config: Config


@functools.cache
def sum_shapes(width: int, dtype: torch.dtype, longest: int, more: bool) -> SumShapes:
    columns = power_of_two(width, 1, 128)
    rows = min(1024 // dtype.itemsize // columns, 64)
    return SumShapes(
        rows,
        ceil_div(width, columns),
        Config((width, rows, 4, columns, longest, more), num_warps=2),
        Config((width, min(4096 // columns, 128), columns, longest)),
    )


@memoised
def _owners(matrix: Csr, longest: int) -> Tensor:
    # Asking the matrix for its longest row would wait, unless its maker has set that.
    if vars(matrix).get("longest", matrix.num_entries) <= longest:
        return unused(torch.int32, matrix.ptr.device)
    cuts = count_up(0, matrix.num_entries, matrix.ptr, longest)
    return torch.searchsorted(matrix.ptr, cuts, right=True, out_int32=True)


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """``matrix @ x`` for ``x`` of shape [cols, width]."""
    width, owners = x.size(1), _owners(matrix, POLICY.longest_sum)
    rows, strips, sum_config, merge_config = sum_shapes(width, x.dtype, POLICY.longest_sum, False)
    out, pieces = x.new_empty(matrix.num_rows, width), owners.numel()
    no_values = unused(sum_dtype(x.dtype), x.device)
    partials = no_values.new_empty(pieces, width) if pieces else no_values
    entries = (
        matrix.ptr,
        matrix.col,
        no_values if matrix.value is None else matrix.value,
        matrix.col if matrix.edge is None else matrix.edge,
        no_values if weight is None else weight,
    )
    sum_rows(
        ceil_div(pieces + matrix.num_rows, rows) * strips,
        (x, x, out, partials, *entries, owners),
        (0, matrix.num_rows, 0, pieces, int(matrix.value is not None), int(weight is not None)),
        sum_config,
    )
    if pieces:
        merge_hubs(pieces * strips, (partials, out, matrix.ptr, owners), (0, 0), merge_config)
    return out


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


entry_rows = memoised(Csr.rows)


def sddmm(matrix: Csr, a: Tensor, b: Tensor) -> Tensor:
    """``a[row] . b[col]`` for each entry; the entries' values play no part."""
    return entry_dots(entry_rows(matrix), matrix.col, a, b)


def entry_dots(row: Tensor, col: Tensor, a: Tensor, b: Tensor) -> Tensor:
    count, columns = col.numel(), power_of_two(a.size(1), 4, 64)
    out = a.new_empty(count, dtype=torch.promote_types(a.dtype, torch.float32))
    entries = 2048 // columns
    config = Config((a.size(1), entries, columns))
    _sddmm(ceil_div(count, entries), (a, b, out, row, col), (count,), config)
    return out
