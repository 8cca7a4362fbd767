"""Transposing a matrix."""

from pyg_hetero_ext.kernels.numba_kernels.launch import Floats
from pyg_hetero_ext.kernels.numba_kernels.simd import routine

_BAND = 16  # Rows that fill one cache line of the result.


@routine
def transpose(out: Floats, matrix: Floats, rows: int, columns: int) -> None:
    for first in range(0, rows - _BAND + 1, _BAND):
        for column in range(columns):
            source, target = matrix + (first * columns + column), out + (column * rows + first)
            for row in range(_BAND):
                target[row] = source[row * columns]
    for row in range(rows - rows % _BAND, rows):
        for column in range(columns):
            out[column * rows + row] = matrix[row * columns + column]
