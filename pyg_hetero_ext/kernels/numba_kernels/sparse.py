"""Sparse-dense products."""

from typing import Any

from numba import boolean, int64
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.numba_kernels.launch import (
    Floats,
    Ints,
    Kernel,
    at_address,
    check_shape,
)
from pyg_hetero_ext.kernels.numba_kernels.simd import (
    full,
    given,
    helper,
    if_less,
    lanes,
    load,
    one,
    over_strips,
    prefetch,
    routine,
    span,
    sum_lanes,
    write,
)
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks
from pyg_hetero_ext.policy import NUMBA as POLICY

LONGEST_SUM = POLICY.longest_sum  # Compiled in.
_ROW_COST, _AHEAD, _SHORT = 2, 12, 32


@helper
def first_row(task: int, tasks: int, ptr: Ints, num_rows: int) -> int:
    """Where a task starts, if all get an equal share of the entries and rows."""
    goal = (ptr[num_rows] + _ROW_COST * num_rows) * task // tasks
    low, high = 0, num_rows
    while low < high:
        middle = (low + high) // 2
        if ptr[middle] + _ROW_COST * middle < goal:
            low = middle + 1
        else:
            high = middle
    return low


def row_work(matrix: Csr, width: int) -> int:
    return (matrix.num_entries + _ROW_COST * matrix.num_rows) * (4 + width // 16)


@helper
def _entry(x: Floats, width: int, entries: Any, entry: int, factor: Any) -> Any:
    """An entry's row of ``x``, that of a later entry to fetch ahead, and its factor."""
    _, col, via, value, col_scale, edge, weight, last = entries
    row, ahead = col[entry], col[min(entry + _AHEAD, last)]
    if given(col_scale):
        factor *= col_scale[row]
    if given(via):
        row, ahead = via[row], via[ahead]
    if given(value):
        factor *= value[entry]
    if given(weight):
        factor *= weight[edge[entry]]
    return x + row * width, x + ahead * width, factor


@helper
def _copy_row(target: Floats, source: Any, width: int, add: bool) -> None:
    row, ahead, factor = source
    for first in range(0, width, lanes(row)):
        strip = span(row, width - first)
        prefetch(ahead + first)
        write(target + first, load(row + first, strip) * factor, strip, add)


@helper
def _sum_strip(
    strip: Any, first: int, out: Any, x: Floats, width: int, entries: Any, start: int, stop: int
) -> None:
    target, scale, add = out
    total = lost = full(0, strip)
    while True:
        part, end = lost, min(start + LONGEST_SUM, stop)
        for entry in range(start, end):
            row, ahead, factor = _entry(x + first, width, entries, entry, scale)
            for line in range(0, lanes(strip), 16):
                prefetch(ahead + line)
            part = part + load(row, strip) * factor
        if end == stop:
            write(target + first, total + part, strip, add)
            return
        # Kahan's summation of the parts of a hub. An infinite total has nothing to make up for.
        grown = total + part
        lost = part - (grown - total)
        total, lost, start = grown, if_less(lost * 0, 1, lost, full(0, strip)), end


_sum_strips = over_strips(_sum_strip)


@routine
def sum_rows(out: Any, x: Floats, width: int, entries: Any, start: int, stop: int) -> None:
    """The rows ``start`` to ``stop`` of a sparse product. Optional arrays may be null.

    Args:
        out: the result; each row's place in it, or else they go from its start on; each row's
            factor; and whether to add to what is there.
        entries: ``ptr`` and ``col``; the row of ``x`` for each column; a factor for each entry,
            and one for each column; ``edge`` and a factor for each edge; and the last entry.
    """
    (cells, place, scale, add), ptr = out, entries[0]
    for row in range(start, stop):
        target = cells + (place[row] if given(place) else row - start) * width
        factor, first, end = scale[row] if given(scale) else one(x), int64(ptr[row]), ptr[row + 1]
        if end == first + 1:  # Most slots of a graph with many relations have one edge.
            _copy_row(target, _entry(x, width, entries, first, factor), width, add)
        else:
            _sum_strips(x, width, ((target, factor, add), x, width, entries, first, int64(end)))


@routine
def add_slots(out: Any, x: Floats, width: int, entries: Any, start: int, stop: int) -> None:
    """``sum_rows``, for rows that all have entries and a place, and are added to the result.

    Short sums of rows narrower than a vector go entry by entry and cell by cell. Their lengths
    cannot be predicted, and a masked store would stall the load of the next row.
    """
    (cells, place, scale, _), ptr, longest = out, entries[0], 0
    is_short = width < lanes(x) and ptr[stop] - ptr[start] < 3 * (stop - start)
    for row in range(start, stop if is_short else start):
        longest = max(longest, ptr[row + 1] - ptr[row])
    if not is_short or longest > _SHORT:
        sum_rows(out, x, width, entries, start, stop)
        return
    row = start
    for entry in range(ptr[start], ptr[stop]):
        row += entry >= ptr[row + 1]
        own = scale[row] if given(scale) else one(x)
        source, ahead, factor = _entry(x, width, entries, entry, own)
        prefetch(ahead)
        target = cells + place[row] * width
        for column in range(width):
            target[column] += source[column] * factor


@routine
def copy_rows(out: Any, x: Floats, width: int, pick: Ints, start: int, stop: int) -> None:
    """The rows ``pick[start:stop]`` of ``x``, or just those rows; ``out`` as for ``sum_rows``."""
    cells, place, scale, add = out
    for row in range(start, stop):
        target = cells + (place[row] if given(place) else row - start) * width
        source = x + (pick[row] if given(pick) else row) * width
        later = min(row + _AHEAD, stop - 1)
        ahead = x + (pick[later] if given(pick) else later) * width
        _copy_row(target, (source, ahead, scale[row] if given(scale) else one(x)), width, add)


@Kernel
def _spmm(
    task: int, _: int, out: Floats, x: Floats, ptr: Ints, col: Ints, value: Floats, edge: Ints,
    weight: Floats, tasks: int, num_rows: int, width: int,
) -> None:  # fmt: skip
    start, stop = first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    no_ints, no_floats = at_address(0, ptr), at_address(0, x)
    entries = (ptr, col, no_ints, value, no_floats, edge, weight, ptr[num_rows] - 1)
    sum_rows(
        (out + start * width, no_ints, no_floats, boolean(False)), x, width, entries, start, stop
    )


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """``matrix @ x`` for ``x`` of shape [cols, width]."""
    width = x.shape[1]
    check_shape(x, matrix.num_cols, width)
    out, tasks = empty(x, matrix.num_rows, width), count_tasks(row_work(matrix, width))
    tensors = (out, x, matrix.ptr, matrix.col, matrix.value, matrix.edge, weight)
    _spmm(tasks, x.dtype, tensors, tasks, matrix.num_rows, width)
    return out


@Kernel
def _add_rows(
    _: int, __: int, total: Floats, ids: Ints, rows: Floats, count: int, width: int
) -> None:
    for row in range(count):
        ahead = total + ids[min(row + _AHEAD, count - 1)] * width
        _copy_row(total + ids[row] * width, (rows + row * width, ahead, one(rows)), width, True)


def add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """``total.index_add_(0, ids, rows)``, several times as fast."""
    if total.itemsize < 4:
        return total.index_add_(0, ids, rows)
    check_shape(rows, ids.numel(), *total.shape[1:])
    _add_rows(
        1, total.dtype, (total, ids.int().contiguous(), rows), ids.numel(), total.shape[1:].numel()
    )
    return total


@Kernel
def _add_picked(
    task: int, _: int, total: Floats, rows: Floats, ids: Ints, tasks: int, count: int, width: int
) -> None:
    start, stop = count * task // tasks, count * (task + 1) // tasks
    out = (total + start * width, at_address(0, ids), at_address(0, rows), boolean(True))
    copy_rows(out, rows, width, ids, start, stop)


def add_picked(total: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """``total.add_(rows[ids])``, without the gathered rows."""
    count, width = ids.numel(), rows.size(1)
    check_shape(total, count, width)
    tasks = count_tasks(count * (2 + width // 16))
    _add_picked(tasks, total.dtype, (total, rows, ids), tasks, count, width)
    return total


@helper
def fetch_row(row: Floats, width: int) -> None:
    for first in range(0, min(width, 256), 16):
        prefetch(row + first)


@helper
def dot(a: Floats, b: Floats, width: int) -> Any:
    total = full(0, span(a, 0))
    for first in range(0, width, lanes(a)):
        strip = span(a, width - first)
        total = total + load(a + first, strip) * load(b + first, strip)
    return sum_lanes(total)


@Kernel
def _sddmm(
    task: int,
    _: int,
    out: Floats,
    a: Floats,
    b: Floats,
    ptr: Ints,
    col: Ints,
    tasks: int,
    num_rows: int,
    width: int,
) -> None:
    start, stop = first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    for row in range(start, stop):
        for entry in range(ptr[row], ptr[row + 1]):
            fetch_row(b + col[min(entry + _AHEAD, ptr[num_rows] - 1)] * width, width)
            out[entry] = dot(a + row * width, b + col[entry] * width, width)


def sddmm(matrix: Csr, a: Tensor, b: Tensor) -> Tensor:
    """``a[row] . b[col]`` for each entry; the entries' values play no part."""
    width = a.size(1)
    check_shape(a, matrix.num_rows, width)
    check_shape(b, matrix.num_cols, width)
    out, tasks = (
        a.new_empty(matrix.num_entries),
        count_tasks(row_work(matrix, width)),
    )
    _sddmm(tasks, a.dtype, (out, a, b, matrix.ptr, matrix.col), tasks, matrix.num_rows, width)
    return out
