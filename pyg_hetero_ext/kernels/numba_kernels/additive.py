"""GATv2's scores and their gradients; the torch kernels explain them."""

from typing import Any

from numba import int64
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.numba_kernels.launch import (
    Floats,
    Ints,
    Kernel,
    Real,
    check_shape,
    real,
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
    span,
    sum_lanes,
    write,
)
from pyg_hetero_ext.kernels.numba_kernels.sparse import LONGEST_SUM, fetch_row, first_row, row_work
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks
from pyg_hetero_ext.kernels.softmax import Additive

_AHEAD = 12


@Kernel
def _scores(
    task: int, _: int, out: Floats, ptr: Ints, col: Ints, edge: Ints, own: Floats, far: Floats,
    vectors: Floats, pick: Ints, tasks: int, num_rows: int, heads: int, channels: int,
    slope_bits: Real,
) -> None:  # fmt: skip
    width, last, slope = heads * channels, ptr[num_rows] - 1, real(slope_bits)
    start, stop = first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    for row in range(start, stop):
        near, vector = own + row * width, vectors + pick[row] * width
        for entry in range(ptr[row], ptr[row + 1]):
            fetch_row(far + col[min(entry + _AHEAD, last)] * width, width)
            prefetch(out + edge[min(entry + _AHEAD, last)] * heads)
            other, scores = far + col[entry] * width, out + edge[entry] * heads
            for head in range(heads):
                total, end = full(0, span(own, 0)), (head + 1) * channels
                for first in range(head * channels, end, lanes(own)):
                    strip = span(own, end - first)
                    raw = load(near + first, strip) + load(other + first, strip)
                    total = total + if_less(raw, 0, raw * slope, raw) * load(vector + first, strip)
                scores[head] = sum_lanes(total)


@helper
def _gradient_strip(
    strip: Any, first: int, to_own: Floats, to_vector: Floats, near: Floats, far: Floats,
    vector: Floats, entries: Any, adds: Any,
) -> None:  # fmt: skip
    col, edge, grad, start, stop, width, heads, slope = entries
    own, slopes, values = load(near + first, strip), full(0, strip), full(0, strip)
    for entry in range(start, stop):
        raw = own + load(far + (col[entry] * width + first), strip)
        term = if_less(0 - raw, 0, 1, full(slope, strip)) * grad[edge[entry] * heads]
        slopes, values = slopes + term, values + term * raw
    write(to_own + first, slopes * load(vector + first, strip), strip, adds[0])
    if adds[2]:
        write(to_vector + first, values, strip, adds[1])


_gradient_strips = over_strips(_gradient_strip)


@Kernel
def _gradients(
    task: int, _: int, to_own: Floats, to_vector: Floats, grad: Floats, ptr: Ints, col: Ints,
    edge: Ints, own: Floats, far: Floats, vectors: Floats, pick: Ints,
    tasks: int, num_rows: int, heads: int, channels: int, slope_bits: Real, add: int,
) -> None:  # fmt: skip
    width, last, slope = heads * channels, ptr[num_rows] - 1, real(slope_bits)
    for row in range(
        first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    ):
        first, end = int64(ptr[row]), int64(ptr[row + 1])
        for start in range(first, max(end, first + 1), LONGEST_SUM):
            stop = min(start + LONGEST_SUM, end)
            for entry in range(start + _AHEAD, min(stop + _AHEAD, last)):
                fetch_row(far + col[entry] * width, width)
                prefetch(grad + edge[entry] * heads)
            adds = (start > first or add != 0, start > first, given(to_vector))
            for head in range(heads):
                column = head * channels
                place = row * width + column
                entries = (col, edge, grad + head, start, stop, width, heads, slope)
                tables = (own + place, far + column, vectors + (pick[row] * width + column))
                _gradient_strips(
                    own, channels, (to_own + place, to_vector + place, *tables, entries, adds)
                )


def _launch(kernel: Kernel, first: Any, matrix: Csr, terms: Additive, *last: int) -> None:
    own, far, vectors, pick, heads, slope = terms
    width = own.size(1)
    check_shape(own, matrix.num_rows, width // heads * heads)
    check_shape(far, matrix.num_cols, width)
    check_shape(vectors, vectors.size(0), width)
    check_shape(pick, matrix.num_rows)
    tasks = count_tasks(row_work(matrix, width) * heads)
    tensors = (*first, matrix.ptr, matrix.col, matrix.edge, own, far, vectors, pick)
    kernel(tasks, own.dtype, tensors, tasks, matrix.num_rows, heads, width // heads, slope, *last)


def additive_scores(matrix: Csr, terms: Additive) -> Tensor:
    out = empty(terms.own, matrix.num_entries, terms.heads)
    _launch(_scores, (out,), matrix, terms)
    return out


def additive_gradients(
    matrix: Csr, terms: Additive, grad: Tensor, total: Tensor | None, with_vectors: bool
) -> tuple[Tensor, Tensor | None]:
    own = terms.own
    to_own = empty(own, *own.shape) if total is None else total
    check_shape(to_own, *own.shape)
    to_vectors = empty(own, *own.shape) if with_vectors else None
    _launch(_gradients, (to_own, to_vectors, grad), matrix, terms, int(total is not None))
    return to_own, to_vectors
