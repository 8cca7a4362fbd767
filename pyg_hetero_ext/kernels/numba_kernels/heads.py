"""Sparse products with a weight for each edge and head; ``kernels/heads.py`` explains them."""

from typing import Any

from numba import int64
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.numba_kernels.launch import Floats, Ints, Kernel, check_shape
from pyg_hetero_ext.kernels.numba_kernels.simd import (
    full,
    helper,
    load,
    over_strips,
    prefetch,
    write,
)
from pyg_hetero_ext.kernels.numba_kernels.sparse import (
    LONGEST_SUM,
    dot,
    fetch_row,
    first_row,
    row_work,
    spmm,
)
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks

_AHEAD = 12


@helper
def _sum_strip(strip: Any, first: int, out: Floats, x: Floats, entries: Any, add: bool) -> None:
    col, edge, weight, start, stop, width, heads = entries
    total = full(0, strip)
    for entry in range(start, stop):
        total = total + load(x + (col[entry] * width + first), strip) * weight[edge[entry] * heads]
    write(out + first, total, strip, add)


_sum_strips = over_strips(_sum_strip)


@Kernel
def _sums(
    task: int, _: int, out: Floats, x: Floats, weight: Floats, ptr: Ints, col: Ints, edge: Ints,
    tasks: int, num_rows: int, heads: int, channels: int,
) -> None:  # fmt: skip
    width, last = heads * channels, ptr[num_rows] - 1
    for row in range(
        first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    ):
        first, end = int64(ptr[row]), int64(ptr[row + 1])
        for start in range(first, max(end, first + 1), LONGEST_SUM):
            stop = min(start + LONGEST_SUM, end)
            for entry in range(start + _AHEAD, min(stop + _AHEAD, last)):
                fetch_row(x + col[entry] * width, width)
                prefetch(weight + edge[entry] * heads)
            for head in range(heads):
                entries = (col, edge, weight + head, start, stop, width, heads)
                target = out + (row * width + head * channels)
                _sum_strips(x, channels, (target, x + head * channels, entries, start > first))


def head_sums(matrix: Csr, x: Tensor, weight: Tensor) -> Tensor:
    heads, width = weight.size(1), x.size(1)
    if heads == 1:
        return spmm(matrix, x, weight)
    check_shape(x, matrix.num_cols, width // heads * heads)
    out, tasks = empty(x, matrix.num_rows, width), count_tasks(row_work(matrix, width) * heads)
    tensors = (out, x, weight, matrix.ptr, matrix.col, matrix.edge)
    _sums(tasks, x.dtype, tensors, tasks, matrix.num_rows, heads, width // heads)
    return out


@Kernel
def _dots(
    task: int, _: int, out: Floats, a: Floats, b: Floats, ptr: Ints, col: Ints, edge: Ints,
    tasks: int, num_rows: int, heads: int, channels: int,
) -> None:  # fmt: skip
    width, last = heads * channels, ptr[num_rows] - 1
    for row in range(
        first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    ):
        for entry in range(ptr[row], ptr[row + 1]):
            fetch_row(b + col[min(entry + _AHEAD, last)] * width, width)
            prefetch(out + edge[min(entry + _AHEAD, last)] * heads)
            near, far, dots = a + row * width, b + col[entry] * width, out + edge[entry] * heads
            for head in range(heads):
                dots[head] = dot(near + head * channels, far + head * channels, channels)


def head_dots(matrix: Csr, a: Tensor, b: Tensor, heads: int) -> Tensor:
    width = a.size(1)
    check_shape(a, matrix.num_rows, width // heads * heads)
    check_shape(b, matrix.num_cols, width)
    out, tasks = empty(a, matrix.num_entries, heads), count_tasks(row_work(matrix, width) * heads)
    tensors = (out, a, b, matrix.ptr, matrix.col, matrix.edge)
    _dots(tasks, a.dtype, tensors, tasks, matrix.num_rows, heads, width // heads)
    return out
