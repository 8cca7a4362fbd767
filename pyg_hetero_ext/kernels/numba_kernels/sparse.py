"""Sparse-dense products."""

from typing import Any

from numba import int64
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.numba_kernels.launch import (
    Floats,
    Ints,
    Kernel,
    check_shape,
)
from pyg_hetero_ext.kernels.numba_kernels.simd import (
    full,
    given,
    helper,
    if_less,
    lanes,
    load,
    over_strips,
    prefetch,
    routine,
    span,
    store,
    sum_lanes,
)
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks

# Up to this many float32 terms, a running sum stays within 1e-5 even if all terms are equal.
_LONGEST_SUM = 256
_ROW_COST, _AHEAD = 2, 12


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
def _sum_strip(
    strip: Any, first: int, out: Floats, x: Floats, width: int, entries: Any, start: int, stop: int
) -> None:
    _, col, value, edge, weight, last = entries
    total = lost = full(0, strip)
    while True:
        part, end = lost, min(start + _LONGEST_SUM, stop)
        for entry in range(start, end):
            ahead = x + (col[min(entry + _AHEAD, last)] * width + first)
            for line in range(0, lanes(strip), 16):
                prefetch(ahead + line)
            term = load(x + (col[entry] * width + first), strip)
            if given(value):
                term = term * value[entry]
            if given(weight):
                term = term * weight[edge[entry]]
            part = part + term
        if end == stop:
            store(out + first, total + part, strip)
            return
        # Kahan's summation of the parts of a hub. An infinite total has nothing to make up for.
        grown = total + part
        lost = part - (grown - total)
        total, lost, start = grown, if_less(lost * 0, 1, lost, full(0, strip)), end


_sum_strips = over_strips(_sum_strip)


@routine
def sum_rows(out: Floats, x: Floats, width: int, entries: Any, start: int, stop: int) -> None:
    """Writes the rows ``start`` to ``stop`` of a sparse product from ``out`` on.

    ``entries`` holds ``ptr``, ``col``, ``value``, ``edge``, the weights and the last entry.
    """
    ptr = entries[0]
    for row in range(start, stop):
        target = out + (row - start) * width
        _sum_strips(x, width, (target, x, width, entries, int64(ptr[row]), int64(ptr[row + 1])))


@Kernel
def _spmm(
    task: int,
    _: int,
    out: Floats,
    x: Floats,
    ptr: Ints,
    col: Ints,
    value: Floats,
    edge: Ints,
    weight: Floats,
    tasks: int,
    num_rows: int,
    width: int,
) -> None:
    start, stop = first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    entries = (ptr, col, value, edge, weight, ptr[num_rows] - 1)
    sum_rows(out + start * width, x, width, entries, start, stop)


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """``matrix @ x`` for ``x`` of shape [cols, width]."""
    width = x.shape[1]
    check_shape(x, matrix.num_cols, width)
    out, tasks = empty(x, matrix.num_rows, width), count_tasks(row_work(matrix, width))
    tensors = (out, x, matrix.ptr, matrix.col, matrix.value, matrix.edge, weight)
    _spmm(tasks, x.dtype, tensors, tasks, matrix.num_rows, width)
    return out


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
