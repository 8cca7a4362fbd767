"""A product of small matrices that keeps six rows of the result in registers."""

from typing import Any

from pyg_hetero_ext.kernels.numba_kernels.simd import (
    full,
    helper,
    load,
    over_strips,
    routine,
    write,
)

ROWS = 6
_LONGEST_SUM = 512  # Longer running sums lose digits.


@helper
def _strip(
    strip: Any, first: int, out: Any, a: Any, b: Any, rows: int, depth: int, add: bool
) -> None:
    (out_cells, out_row), (a_cells, a_row, a_step), (b_cells, b_row) = out, a, b
    for row in range(0, rows, ROWS):
        # Rows past the end repeat the last, and are not written.
        last, left, right = rows - 1 - row, a_cells + row * a_row, b_cells + first
        at1, at2, at3 = min(1, last) * a_row, min(2, last) * a_row, min(3, last) * a_row
        at4, at5 = min(4, last) * a_row, min(5, last) * a_row
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = full(0, strip)
        for _ in range(depth):
            factor = load(right, strip)
            sum0, sum1 = sum0 + factor * left[0], sum1 + factor * left[at1]
            sum2, sum3 = sum2 + factor * left[at2], sum3 + factor * left[at3]
            sum4, sum5 = sum4 + factor * left[at4], sum5 + factor * left[at5]
            left, right = left + a_step, right + b_row
        target = out_cells + (row * out_row + first)
        write(target, sum0, strip, add)
        if last >= 1:
            write(target + out_row, sum1, strip, add)
        if last >= 2:
            write(target + 2 * out_row, sum2, strip, add)
        if last >= 3:
            write(target + 3 * out_row, sum3, strip, add)
        if last >= 4:
            write(target + 4 * out_row, sum4, strip, add)
        if last >= 5:
            write(target + 5 * out_row, sum5, strip, add)


_strips = over_strips(_strip)


@routine
def gemm(out: Any, a: Any, b: Any, rows: int, depth: int, columns: int, add: bool) -> None:
    """``out = a @ b``, or ``+=``. Each is a pointer and a row stride; ``a`` has a column's too."""
    for done in range(0, max(depth, 1), _LONGEST_SUM):  # An empty sum still writes its zeros.
        left, right = (a[0] + done * a[2], a[1], a[2]), (b[0] + done * b[1], b[1])
        some = min(depth - done, _LONGEST_SUM)
        _strips(b[0], columns, (out, left, right, rows, some, add or done > 0))
