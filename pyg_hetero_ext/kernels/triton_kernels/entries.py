"""The sparse matrices of one call, built on the device as the rows of a single matrix.

The host describes them as *runs*. A run has an entry for each slot of one relation, or for each of
its edges, and says how an entry's row and column follow from that.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.triton_kernels.launch import Config, Kernel, ceil_div, count_below

# A row or a column is a shift plus: the slot, its node, the edge's other node, or nothing.
SLOT, NODE, FAR_NODE, FIXED = range(4)
# A run's fields. FLIP is xored with the column; SCALED entries take the scales and edge weights.
START, SIDE, FIRST, COUNT, FIRST_ENTRY, ROW, ROW_SHIFT, COL, COL_SHIFT, FLIP, SCALED = range(11)

_SLOT, _FAR_NODE, _FIXED = tl.constexpr(SLOT), tl.constexpr(FAR_NODE), tl.constexpr(FIXED)
_FIELDS = tl.constexpr(SCALED + 1)
_BLOCK = 512


@triton.jit
def _place(
    way: tl.tensor,
    slot: tl.tensor,
    twin: tl.tensor,
    own: tl.tensor,
    far: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    node = tl.where(way == _FAR_NODE, far + twin, own + slot)
    place = tl.load(node, live & (way != _SLOT) & (way != _FIXED), 0)
    return tl.where(way == _SLOT, slot, place)


@triton.jit
def _entry(
    runs: tl.tensor,
    index: tl.tensor,
    num_runs: tl.int32,
    stride: tl.int32,
    number: tl.tensor,
    live: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Row, column, source slot, destination slot and edge; -1 for a factor that it lacks."""
    zero = tl.zeros_like(number)
    run = runs + (count_below(runs, zero, zero + num_runs, number + 1, _FIELDS) - 1) * _FIELDS
    rank, side, first = number - tl.load(run), tl.load(run + 1), tl.load(run + 2)
    row_way, col_way = tl.load(run + 5), tl.load(run + 7)
    is_edge = live & ((row_way == _FAR_NODE) | (col_way == _FAR_NODE))
    length = stride.to(tl.int64)
    own, far = index + side * 4 * length, index + (1 - side) * 4 * length
    entry, stop = tl.load(run + 4) + rank, tl.where(is_edge, first + tl.load(run + 3), first)
    slot = tl.where(is_edge, count_below(own + length, first, stop, entry + 1, 1) - 1, first + rank)
    twin = tl.load(own + 2 * length + entry, is_edge, -1)
    row = _place(row_way, slot, twin, own, far, live) + tl.load(run + 6)
    col = (_place(col_way, slot, twin, own, far, live) + tl.load(run + 8)) ^ tl.load(run + 9)
    slot = tl.where(tl.load(run + 10) != 0, slot, -1)
    edge = tl.load(own + 3 * length + entry, is_edge, -1)
    return row, col, tl.where(side == 0, slot, twin), tl.where(side == 0, twin, slot), edge


@Kernel
def _list_rows(
    runs: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    num_runs: tl.int32,
    stride: tl.int32,
    count: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(rows + at, _entry(runs, index, num_runs, stride, at, at < count)[0], at < count)


@Kernel
def _fill_matrix(
    runs: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    owners: tl.tensor,
    factors: tl.tensor,
    num_runs: tl.int32,
    stride: tl.int32,
    count: tl.int32,
    num_rows: tl.int32,
    longest: tl.int32,
    has_factors: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, zero = at < count, tl.zeros_like(at)
    number = tl.load(order + at, live, 0).to(tl.int32)
    row, column, src_slot, dst_slot, edge = _entry(runs, index, num_runs, stride, number, live)
    tl.store(col + at, column, live)
    tl.store(owners + at // longest, row + 1, live & (at % longest == 0))
    factor, kept = factors + at.to(tl.int64) * 3, live & (has_factors != 0)
    tl.store(factor, src_slot, kept)
    tl.store(factor + 1, dst_slot, kept)
    tl.store(factor + 2, edge, kept)
    high = tl.where(at <= num_rows, count, 0)
    tl.store(ptr + at, count_below(rows, zero, high, at, 1), at <= num_rows)


@Kernel
def _multiply_factors(
    factors: tl.tensor,
    values: tl.tensor,
    src_scale: tl.tensor,
    dst_scale: tl.tensor,
    edge_weight: tl.tensor,
    count: tl.int32,
    has_src: tl.int32,
    has_dst: tl.int32,
    has_weight: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, factor = at < count, factors + at.to(tl.int64) * 3
    src = tl.load(factor, live & (has_src != 0), -1)
    dst = tl.load(factor + 1, live & (has_dst != 0), -1)
    edge = tl.load(factor + 2, live & (has_weight != 0), -1)
    value = tl.load(src_scale + src, src >= 0, 1) * tl.load(dst_scale + dst, dst >= 0, 1)
    tl.store(values + at, value * tl.load(edge_weight + edge, edge >= 0, 1), live)


_CONFIG = Config((_BLOCK,))


class Entries(NamedTuple):
    """Compressed rows, the ``owners`` of ``sparse.py``, and three ``factors`` for each entry."""

    ptr: Tensor
    col: Tensor
    owners: Tensor
    factors: Tensor
    num_entries: int


def build_entries(
    runs: Tensor,
    index: Tensor,
    num_runs: int,
    stride: int,
    shape: tuple[int, int],
    longest: int,
    has_factors: bool,
) -> Entries:
    """``shape`` has the numbers of rows and of entries. Within a row, entries keep their order."""
    num_rows, count = shape
    # Multiples of four keep each table aligned.
    sizes = [num_rows + 4 - num_rows % 4, count, -count % 4, 3 * count * has_factors]
    sizes += [-sizes[-1] % 4, ceil_div(count, longest)]
    ptr, col, _, factors, _, owners = runs.new_empty(sum(sizes)).split_with_sizes(sizes)
    scalars = (num_runs, stride, count)
    # Until it gets the columns, ``col`` holds the rows that are to be sorted.
    _list_rows(ceil_div(count, _BLOCK), (runs, index, col), scalars, _CONFIG)
    _fill_matrix(
        ceil_div(max(count, num_rows + 1), _BLOCK),
        (runs, index, *col.sort(stable=True), ptr, col, owners, factors),
        (*scalars, num_rows, longest, int(has_factors)),
        _CONFIG,
    )
    return Entries(ptr, col, owners, factors, count)


def entry_values(
    entries: Entries,
    src: Tensor | None,
    dst: Tensor | None,
    edge_weight: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The product of each entry's scales and edge weight."""
    count = entries.num_entries
    values = entries.col.new_empty(count, dtype=dtype)
    given = (src, dst, edge_weight)
    tensors = [values if factor is None else factor.contiguous() for factor in given]
    scalars = (count, *[int(factor is not None) for factor in given])
    _multiply_factors(
        ceil_div(count, _BLOCK), (entries.factors, values, *tensors), scalars, _CONFIG
    )
    return values
