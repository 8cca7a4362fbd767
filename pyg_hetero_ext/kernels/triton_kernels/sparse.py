"""Sparse-dense products."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, count_up, offsets
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.triton_kernels.launch import (
    Config,
    Kernel,
    ceil_div,
    power_of_two,
    unused,
)

_LONGEST_SUM = 128


@Kernel
def _spmm(
    x: tl.tensor,
    out: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    value: tl.tensor,
    edge: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    num_rows: tl.int32,
    has_value: tl.int32,
    has_weight: tl.int32,
    has_target: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ACC: tl.constexpr = value.dtype.element_ty
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    start = tl.load(ptr + row, row < num_rows, 0)
    length = tl.load(ptr + row + 1, row < num_rows, 0) - start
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
            term = tl.load(x + source * WIDTH + column, live & (column < WIDTH), 0)
            total += scale * term.to(ACC)
        done += ENTRIES
    moved = tl.load(target + row, (row < num_rows) & (has_target != 0), 0)
    place = tl.where(has_target != 0, moved, row).to(tl.int64)
    tl.store(out + place * WIDTH + column, total, (row < num_rows) & (column < WIDTH))


@functools.cache
def _spmm_config(width: int, dtype: torch.dtype) -> Config:
    columns = power_of_two(width, 1, 128)
    rows = min(max(2048 // dtype.itemsize // columns, 1), 128)
    return Config((width, rows, 8, columns))


class _Pass(NamedTuple):
    """One launch: row ``i`` of the product goes to row ``target[i]`` of the output."""

    matrix: Csr
    target: Tensor | None


@memoised
def _passes(matrix: Csr) -> tuple[list[_Pass], int]:
    """The launches and the output rows they need; hubs' partial sums go below the result."""
    passes, used = [], matrix.num_rows
    target = None
    while matrix.longest > _LONGEST_SUM:
        pieces = matrix.pieces(_LONGEST_SUM)
        counts = pieces.merge.lengths()
        if target is None:
            target = count_up(0, matrix.num_rows, counts)
        is_partial = (counts > 1).index_select(0, pieces.owner)
        spare = is_partial.cumsum(0, dtype=torch.int32) + (used - 1)
        whole = target.index_select(0, pieces.owner)
        passes.append(_Pass(pieces.matrix, torch.where(is_partial, spare, whole)))
        hubs = (counts > 1).nonzero().view(-1)
        partials = count_up(used, int(spare[-1]) + 1, counts)
        used += partials.numel()
        matrix = Csr(offsets(counts.index_select(0, hubs)), partials, used)
        target = target.index_select(0, hubs)
    return [*passes, _Pass(matrix, target)], used


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """``matrix @ x`` for ``x`` of shape [cols, width]."""
    width = x.size(1)
    passes, used = _passes(matrix) if matrix.longest > _LONGEST_SUM else ([(matrix, None)], 0)
    out = x.new_empty(used or matrix.num_rows, width)
    config = _spmm_config(width, x.dtype)
    _, rows, _, columns = config.constants
    no_values = unused(torch.promote_types(x.dtype, torch.float32), x.device)
    for part, target in passes:
        _spmm(
            ceil_div(part.num_rows, rows) * ceil_div(width, columns),
            (
                x,
                out,
                part.ptr,
                part.col,
                no_values if part.value is None else part.value,
                part.col if weight is None else part.edge,
                no_values if weight is None else weight,
                part.ptr if target is None else target,
            ),
            (
                part.num_rows,
                int(part.value is not None),
                int(weight is not None),
                int(target is not None),
            ),
            config,
        )
        x, weight = out, None
    return out.resize_(matrix.num_rows, width) if used else out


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
