"""Transposing copies, which torch makes on one thread."""

from torch import Tensor

from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.numba_kernels.launch import Floats, Kernel
from pyg_hetero_ext.kernels.numba_kernels.simd import helper

_BAND = 16  # Rows that fill one cache line of the result.


@helper
def transpose_rows(
    out: Floats, matrix: Floats, rows: int, columns: int, start: int, stop: int
) -> None:
    for first in range(start, stop - _BAND + 1, _BAND):
        for column in range(columns):
            source, target = matrix + (first * columns + column), out + (column * rows + first)
            for row in range(_BAND):
                target[row] = source[row * columns]
    for row in range(stop - (stop - start) % _BAND, stop):
        for column in range(columns):
            out[column * rows + row] = matrix[row * columns + column]


@Kernel
def _transpose(
    task: int, _: int, out: Floats, x: Floats, rows: int, columns: int, step: int
) -> None:
    parts = (rows + step - 1) // step
    offset, start = task // parts * rows * columns, task % parts * step
    transpose_rows(out + offset, x + offset, rows, columns, start, min(start + step, rows))


def transpose(x: Tensor) -> Tensor:
    """``x.mT.contiguous()`` for a contiguous ``x``."""
    *batch, rows, columns = x.shape
    out, step = empty(x, *batch, columns, rows), _BAND * (1024 // max(columns, 1) + 1)
    tasks = x.shape[:-2].numel() * -(-rows // step)
    _transpose(tasks, x.dtype, (out, x), rows, columns, step)
    return out
