"""Segment matmuls. A few dozen slots at a time are formed in cache and meet all three products."""

from collections.abc import Sequence
from typing import Any

from numba import boolean, int64
from torch import Tensor

from pyg_hetero_ext.kernels import torch_kernels
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.numba_kernels.gemm import ROWS, gemm
from pyg_hetero_ext.kernels.numba_kernels.launch import (
    Floats,
    Ints,
    Kernel,
    check_shape,
)
from pyg_hetero_ext.kernels.numba_kernels.layout import transpose_rows
from pyg_hetero_ext.kernels.numba_kernels.simd import (
    full,
    given,
    lanes,
    load,
    prefetch,
    routine,
    span,
    store,
)
from pyg_hetero_ext.kernels.numba_kernels.sparse import sum_rows
from pyg_hetero_ext.kernels.numba_kernels.threads import count_threads
from pyg_hetero_ext.kernels.segments import Rows, Segments
from pyg_hetero_ext.kernels.tiles import outer_tiles

# A larger weight leaves the second-level cache, and BLAS libraries are better at that.
LARGEST_BLOCK = 2**18
_BATCH, _AHEAD = 12 * ROWS, 8
_SHORT_TILE, _LONG_TILE, _MAX_TILES = 4 * _BATCH, 32 * _BATCH, 256


@routine
def _slots(buffer: Floats, side: Any, width: int, start: int, stop: int) -> Floats:
    """Where these slots lie: in the table itself, or in ``buffer`` once they are formed."""
    table, node, entries, first_copied, num_copied, first_summed = side
    if first_copied <= start < first_copied + num_copied:
        for slot in range(start - first_copied, stop - first_copied):
            row, target = table + node[slot] * width, buffer + (slot + first_copied - start) * width
            ahead = table + node[min(slot + _AHEAD, num_copied - 1)] * width
            for first in range(0, width, lanes(table)):
                strip = span(table, width - first)
                prefetch(ahead + first)
                store(target + first, load(row + first, strip), strip)
        return buffer
    if not given(entries[0]):
        return table + start * width
    sum_rows(buffer, table, width, entries, start - first_summed, stop - first_summed)
    return buffer


@Kernel
def _products(
    task: int, worker: int, tiles: Ints, weight: Floats, edge_weight: Floats, scratch: Floats,
    to_left: Floats, outer: Floats, partials: Floats, to_right: Floats,
    left: Floats, left_node: Ints, left_ptr: Ints, left_col: Ints, left_value: Floats,
    left_edge: Ints,
    right: Floats, right_node: Ints, right_ptr: Ints, right_col: Ints, right_value: Floats,
    right_edge: Ints,
    relations: int, blocks: int, block_in: int, block_out: int, scratch_size: int,
    left_first_copied: int, left_copies: int, left_first_summed: int, left_entries: int,
    right_first_copied: int, right_copies: int, right_first_summed: int, right_entries: int,
) -> None:  # fmt: skip
    tile = tiles + 4 * task
    start, stop, place, cells = int64(tile[0]), int64(tile[1]), tile[2], block_in * block_out
    width_in, width_out, size = blocks * block_in, blocks * block_out, blocks * cells
    matrix = weight + tile[3] * size
    total = outer + place * size if place < relations else partials + (place - relations) * size
    if start == stop:
        for cell in range(size if given(outer) else 0):
            total[cell] = 0
        return
    sums = (left_ptr, left_col, left_value, left_edge, edge_weight, left_entries - 1)
    left_side = (left, left_node, sums, left_first_copied, left_copies, left_first_summed)
    sums = (right_ptr, right_col, right_value, right_edge, edge_weight, right_entries - 1)
    right_side = (right, right_node, sums, right_first_copied, right_copies, right_first_summed)
    a = left_buffer = scratch + worker * scratch_size
    b = right_buffer = left_buffer + _BATCH * width_in
    transposed = right_buffer + _BATCH * width_out
    for block in range(blocks if given(to_left) else 0):
        transpose_rows(
            transposed + block * cells, matrix + block * cells, block_in, block_out, 0, block_in
        )

    # Numba would compile gemm again for each literal.
    one, assign = int64(1), boolean(False)
    for first in range(start, stop, _BATCH):
        rows = min(_BATCH, stop - first)
        if given(to_right) or given(outer):
            a = _slots(left_buffer, left_side, width_in, first, first + rows)
        if given(to_left) or given(outer):
            b = _slots(right_buffer, right_side, width_out, first, first + rows)
        for block in range(blocks):
            i, o, at = block * block_in, block * block_out, block * cells
            if given(to_right):
                out, by = (to_right + (first * width_out + o), width_out), (matrix + at, block_out)
                gemm(out, (a + i, width_in, one), by, rows, block_in, block_out, assign)
            if given(to_left):
                out, by = (to_left + (first * width_in + i), width_in), (transposed + at, block_in)
                gemm(out, (b + o, width_out, one), by, rows, block_out, block_in, assign)
            if given(outer):
                out, by = (total + at, block_out), (b + o, width_out)
                gemm(out, (a + i, one, width_in), by, block_in, rows, block_out, first > start)


@Kernel
def _sum_partials(
    task: int, _: int, sums: Ints, partials: Floats, outer: Floats, size: int
) -> None:
    start, stop, relation = sums[3 * task], sums[3 * task + 1], sums[3 * task + 2]
    for first in range(0, size, lanes(outer)):
        strip = span(outer, size - first)
        total = full(0, strip)
        for part in range(start, stop):
            total = total + load(partials + (part * size + first), strip)
        store(outer + (relation * size + first), total, strip)


def _operand(rows: Rows, slots: int, width: int) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    table, side, _ = rows
    if table is None:
        return (None,) * 6, (0,) * 4
    check_shape(table, slots if side is None else side.collect.num_cols, width)
    if side is None:
        return (table, *(None,) * 5), (0,) * 4
    matrix = side.collect
    return (
        (table, side.node, matrix.ptr, matrix.col, matrix.value, matrix.edge),
        (side.first_copied, side.node.numel(), side.first_summed, matrix.num_entries),
    )


def segment_products(
    segments: Segments, left: Rows, weight: Tensor, right: Rows, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Per segment, those wanted of ``right @ W.T``, ``left.T @ right`` and ``left @ W``.

    ``weight`` has shape [relations, blocks, block inputs, block outputs].
    """
    shape, slots = weight.shape, segments.num_rows
    relations, blocks, block_in, block_out = shape
    if relations != segments.num_relations:
        raise ValueError(f"The weight has {relations} relations, not {segments.num_relations}")
    if not 0 < block_in * block_out <= LARGEST_BLOCK:
        return torch_kernels.segment_products(segments, left, weight, right, wanted)
    width_in, width_out, size = blocks * block_in, blocks * block_out, blocks * block_in * block_out
    lefts, left_sizes = _operand(left, slots, width_in)
    rights, right_sizes = _operand(right, slots, width_out)
    threads = count_threads(slots * (size // 16) + (left_sizes[3] + right_sizes[3]) * 8)
    # A few tiles for each thread; more once they are long, as threads then finish closer together.
    tile_rows = max(min(slots // (4 * threads), _LONG_TILE), slots // _MAX_TILES, _SHORT_TILE)
    tiles, sums, num_partials = outer_tiles(segments, tile_rows, weight.device)
    to_left = empty(weight, slots, width_in) if wanted[0] else None
    outer = empty(weight, *shape) if wanted[1] else None
    to_right = empty(weight, slots, width_out) if wanted[2] else None
    partials = empty(weight, num_partials, size) if wanted[1] and num_partials else None
    scratch_size = (_BATCH * (width_in + width_out) + size + 63) // 64 * 64
    scratch = weight.new_empty(threads * scratch_size)
    results = (to_left, outer, partials, to_right)
    tensors = (tiles, weight, left.edge_weight, scratch, *results, *lefts, *rights)
    sizes = (*shape, scratch_size, *left_sizes, *right_sizes)
    _products(tiles.shape[0], weight.dtype, tensors, *sizes, threads=threads)
    if partials is not None:
        _sum_partials(sums.shape[0], weight.dtype, (sums, partials, outer), size, threads=threads)
    return to_left, outer, to_right
