"""Finding the non-zeros of a dense matrix, in one pass at the speed of memory."""

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT, Csr, offsets
from pyg_hetero_ext.kernels.numba_kernels.launch import Floats, Ints, Kernel
from pyg_hetero_ext.kernels.numba_kernels.simd import lanes, load, lowest_bit, nonzero_lanes, span
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNEVENNESS = 4  # How much denser than the whole matrix a task's rows may be.


@Kernel
def _scan(
    task: int, _: int, found: Ints, lengths: Ints, col: Ints, value: Floats, x: Floats,
    tasks: int, num_rows: int, width: int, room: int,
) -> None:  # fmt: skip
    """A task fills its own ``room`` in ``col`` and ``value``; it finds -1 if that is too small."""
    count, found[task] = 0, -1
    for row in range(num_rows * task // tasks, num_rows * (task + 1) // tasks):
        cells, before = x + row * width, count
        for first in range(0, width, lanes(x)):
            some = load(cells + first, span(x, width - first))
            bits = nonzero_lanes(some + some)  # Doubling drops the sign, which a zero may have.
            while bits:
                if count == room:
                    return
                column = first + lowest_bit(bits)
                col[task * room + count], value[task * room + count] = column, cells[column]
                count, bits = count + 1, bits & (bits - 1)
        lengths[row] = count - before
    found[task] = count


def compress(x: Tensor, max_density: float) -> Csr | None:
    """The non-zeros of a contiguous ``x``, or ``None`` if there are too many."""
    num_rows, width = x.shape
    tasks = min(count_tasks(x.numel() // 16), num_rows)
    limit = min(int(x.numel() * max_density), INDEX_LIMIT // _UNEVENNESS)
    room, bits = _UNEVENNESS * limit // tasks, x.view(_BITS[x.element_size()])
    found, lengths, col = (
        x.new_empty(size, dtype=torch.int32) for size in (tasks, num_rows, tasks * room)
    )
    value = bits.new_empty(tasks * room)
    _scan(tasks, bits.dtype, (found, lengths, col, value, bits), tasks, num_rows, width, room)
    counts = found.tolist()
    if min(counts) < 0 or sum(counts) > limit:
        return None
    parts = [slice(task * room, task * room + count) for task, count in enumerate(counts)]
    col, value = (torch.cat([whole[part] for part in parts]) for whole in (col, value))
    return Csr(offsets(lengths), col, width, value.view(x.dtype))
