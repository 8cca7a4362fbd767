"""Segment matmuls on tensor cores, with the gather inside.

A weight is a block-diagonal matrix of ``IN`` by ``OUT`` with blocks of ``BLOCK_IN`` by
``BLOCK_OUT``; a full weight is one block. A strip of output columns meets only a band of input
columns, so the kernels visit that band and mask the cells outside the blocks.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.segments import Rows, Segments
from pyg_hetero_ext.kernels.tiles import outer_tiles, row_tiles
from pyg_hetero_ext.kernels.triton_kernels.launch import (
    Config,
    Kernel,
    ceil_div,
    power_of_two,
    unused,
)
from pyg_hetero_ext.kernels.triton_kernels.sparse import spmm

_OUTER_PROGRAMS = 1024
_SUM_CELLS = 128
# From torch 2.9 the old flag, allow_tf32, raises once this new one has been set.
_HAS_FP32_PRECISION = torch.__version__ >= "2.9"


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.float64:
        total += tl.sum(a[:, :, None] * b[None, :, :], 1)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def _row_pointers(
    table: tl.tensor,
    summed: tl.tensor,
    node: tl.tensor,
    first_copied: tl.int32,
    num_copied: tl.int32,
    first_summed: tl.int32,
    start: tl.int32,
    row: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tensor:
    """Where the slots ``row`` of the tile at ``start`` lie: in ``table`` or in ``summed``."""
    if GATHER:
        copied = (start >= first_copied) & (start - first_copied < num_copied)
        row = tl.where(
            copied, tl.load(node + (row - first_copied), live & copied, 0), row - first_summed
        )
        if not copied:
            table = summed
    return table + row.to(tl.int64) * WIDTH


@triton.jit
def _band_start(first_out: tl.int32, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr) -> tl.tensor:
    return first_out // BLOCK_OUT * BLOCK_IN // 8 * 8  # Rounded down to keep loads aligned.


@triton.jit
def _weight_cells(
    i: tl.tensor,
    o: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of the cells (``i``, ``o``) in one relation's weight, and which exist."""
    exists = (i < IN) & (o < OUT)
    if BLOCK_IN != IN:
        exists &= i // BLOCK_IN == o // BLOCK_OUT
        offset = o * BLOCK_IN + i % BLOCK_IN if TRANSPOSED else i * BLOCK_OUT + o % BLOCK_OUT
    else:
        offset = o * IN + i if TRANSPOSED else i * OUT + o
    return offset, exists


@Kernel
def _matmul(
    table: tl.tensor,
    summed: tl.tensor,
    node: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    first_copied: tl.int32,
    num_copied: tl.int32,
    first_summed: tl.int32,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STRIP: tl.constexpr,
    STEPS: tl.constexpr,
    GATHER: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    strips: tl.constexpr = (OUT + STRIP - 1) // STRIP
    tile = tiles + tl.program_id(0) // strips * 3
    start, stop = tl.load(tile), tl.load(tile + 1)
    weight += tl.load(tile + 2).to(tl.int64) * (IN * BLOCK_OUT)
    row = start + tl.arange(0, ROWS)
    live = row < stop
    rows = _row_pointers(
        table, summed, node, first_copied, num_copied, first_summed, start, row, live, IN, GATHER
    )
    first_out = tl.program_id(0) % strips * STRIP
    o = (first_out + tl.arange(0, STRIP))[None, :]
    band = _band_start(first_out, BLOCK_IN, BLOCK_OUT)
    total = tl.zeros(
        (ROWS, STRIP), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    )
    for step in range(STEPS):
        i = band + step * STEP + tl.arange(0, STEP)
        a = tl.load(rows[:, None] + i[None, :], live[:, None] & (i[None, :] < IN), 0)
        cell, exists = _weight_cells(i[:, None], o, IN, OUT, BLOCK_IN, BLOCK_OUT, TRANSPOSED)
        total = _dot(a, tl.load(weight + cell, exists, 0), total, PRECISION)
    tl.store(out + row.to(tl.int64)[:, None] * OUT + o, total, live[:, None] & (o < OUT))


@Kernel
def _outer(
    left_table: tl.tensor,
    left_summed: tl.tensor,
    left_node: tl.tensor,
    right_table: tl.tensor,
    right_summed: tl.tensor,
    right_node: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    left_first_copied: tl.int32,
    left_num_copied: tl.int32,
    left_first_summed: tl.int32,
    right_first_copied: tl.int32,
    right_num_copied: tl.int32,
    right_first_summed: tl.int32,
    num_relations: tl.int32,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STRIP: tl.constexpr,
    STEPS: tl.constexpr,
    GATHER: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    strips: tl.constexpr = (OUT + STRIP - 1) // STRIP
    tile = tiles + tl.program_id(0) // (strips * STEPS) * 4
    start, stop, place = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2).to(tl.int64)
    first_out = tl.program_id(0) % strips * STRIP
    o = (first_out + tl.arange(0, STRIP))[None, :]
    band = _band_start(first_out, BLOCK_IN, BLOCK_OUT)
    i = (band + tl.program_id(0) // strips % STEPS * STEP + tl.arange(0, STEP))[:, None]
    total = tl.zeros((STEP, STRIP), partials.dtype.element_ty)
    for first in range(start, stop, ROWS):
        row = first + tl.arange(0, ROWS)
        live = row < stop
        lefts = _row_pointers(
            left_table, left_summed, left_node, left_first_copied, left_num_copied,
            left_first_summed, start, row, live, IN, GATHER,
        )  # fmt: skip
        rights = _row_pointers(
            right_table, right_summed, right_node, right_first_copied, right_num_copied,
            right_first_summed, start, row, live, OUT, GATHER,
        )  # fmt: skip
        a = tl.load(lefts[None, :] + i, live[None, :] & (i < IN), 0)
        b = tl.load(rights[:, None] + o, live[:, None] & (o < OUT), 0)
        total = _dot(a, b, total, PRECISION)
    cell, exists = _weight_cells(i, o, IN, OUT, BLOCK_IN, BLOCK_OUT, False)
    if place < num_relations:
        tl.store(out + place * (IN * BLOCK_OUT) + cell, total, exists)
    else:
        tl.store(partials + (place - num_relations) * (IN * BLOCK_OUT) + cell, total, exists)


@Kernel
def _sum_partials(
    partials: tl.tensor, out: tl.tensor, sums: tl.tensor, SIZE: tl.constexpr, CELLS: tl.constexpr
) -> None:
    strips: tl.constexpr = (SIZE + CELLS - 1) // CELLS
    job = sums + tl.program_id(0) // strips * 3
    first, stop = tl.load(job), tl.load(job + 1)
    cell = tl.program_id(0) % strips * CELLS + tl.arange(0, CELLS)
    total = tl.zeros((16, CELLS), partials.dtype.element_ty)
    while first < stop:
        part = (first + tl.arange(0, 16)).to(tl.int64)[:, None]
        total += tl.load(partials + part * SIZE + cell, (part < stop) & (cell < SIZE), 0)
        first += 16
    tl.store(out + tl.load(job + 2).to(tl.int64) * SIZE + cell, tl.sum(total, 0), cell < SIZE)


def _tile_shape(
    shape: tuple[int, int, int], dtype: torch.dtype, tf32: bool, product: str
) -> tuple[int, int, int, int, int]:
    """A tile's rows, input columns and output columns; warps; stages. Chosen on an H100."""
    blocks, block_in, block_out = shape
    half = dtype.itemsize == 2
    if dtype == torch.float64:
        return 16, 16, 16, 4, 1
    if blocks > 1 and block_out < 32:
        return (64, 32, 16, 4, 1) if product != "outer" else (64 if half else 32, 32, 16, 2, 2)
    if product == "outer":
        rows, step, strip = (64 if block_in <= 32 else 32, 64, 128) if half else (32, 128, 64)
    else:
        rows, step, strip = (128, 32, 128) if half else (128 if product == "plain" else 64, 32, 64)
    step, strip = (
        power_of_two(blocks * block_in, 16, step),
        power_of_two(blocks * block_out, 16, strip),
    )
    # Pipelined TF32 operands that need transposing would be loaded four bytes at a time.
    return rows, step, strip, 4, 1 if tf32 and not half and product == "outer" else 3


@functools.cache
def _config(
    shape: tuple[int, int, int], dtype: torch.dtype, gather: bool, tf32: bool, product: str
) -> Config:
    """``product`` is "plain", "transposed" or "outer"."""
    blocks, block_in, block_out = shape
    width_in, width_out = blocks * block_in, blocks * block_out
    rows, step, strip, warps, stages = _tile_shape(shape, dtype, tf32, product)
    band = max(
        ceil_div(min(first + strip, width_out), block_out) * block_in
        - first // block_out * block_in // 8 * 8
        for first in range(0, width_out, strip)
    )
    precision = "tf32x3" if dtype == torch.float32 and not tf32 else "tf32"
    sizes = (width_in, width_out, block_in, block_out, rows, step, strip, ceil_div(band, step))
    layout = () if product == "outer" else (product == "transposed",)
    return Config((*sizes, gather, precision, *layout), warps, stages)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if _HAS_FP32_PRECISION else matmul.allow_tf32


_Operand = tuple[tuple[Tensor, Tensor, Tensor], tuple[int, int, int]]


def _operand(rows: Rows) -> _Operand:
    """The arguments of ``_row_pointers``; slots that are sums get formed here."""
    table, side = rows.table, rows.side
    if side is None:
        return (table, table, unused(torch.int32, table.device)), (0, 0, 0)
    summed = spmm(side.collect, table, rows.edge_weight) if side.collect.num_rows else table
    return (table, summed, side.node), (side.first_copied, side.node.numel(), side.first_summed)


def _multiply(segments: Segments, operand: _Operand, weight: Tensor, config: Config) -> Tensor:
    _, width, _, _, rows, _, strip, *_ = config.constants
    out = weight.new_empty(segments.num_rows, width)
    tiles = row_tiles(segments, rows, weight.device)
    programs = tiles.size(0) * ceil_div(width, strip)
    _matmul(programs, (*operand[0], weight, out, tiles), operand[1], config)
    return out


def _multiply_outer(
    segments: Segments, left: _Operand, right: _Operand, weight: Tensor, config: Config
) -> Tensor:
    width_in, width_out, _, block_out, _, _, strip, steps, *_ = config.constants
    per_tile, size = ceil_div(width_out, strip) * steps, width_in * block_out
    rows = power_of_two(segments.num_rows * per_tile // _OUTER_PROGRAMS, 256, 8192)
    tiles, sums, num_partials = outer_tiles(segments, rows, weight.device)
    out = torch.empty_like(weight)
    partials = out.new_empty(num_partials, size, dtype=torch.promote_types(out.dtype, torch.float))
    tensors = (*left[0], *right[0], out, partials, tiles)
    _outer(tiles.size(0) * per_tile, tensors, (*left[1], *right[1], weight.size(0)), config)
    programs = sums.size(0) * ceil_div(size, _SUM_CELLS)
    _sum_partials(programs, (partials, out, sums), (), Config((size, _SUM_CELLS)))
    return out


def segment_products(
    segments: Segments, left: Rows, weight: Tensor, right: Rows, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Per segment, those wanted of ``right @ W.T``, ``left.T @ right`` and ``left @ W``.

    ``weight`` has shape [relations, blocks, block inputs, block outputs].
    """
    _, blocks, block_in, block_out = weight.shape
    shape, flipped = (blocks, block_in, block_out), (blocks, block_out, block_in)
    mode = (weight.dtype, left.side is not None, _allows_tf32())
    to_left = outer = to_right = None
    lefts = _operand(left) if wanted[1] or wanted[2] else None
    rights = _operand(right) if wanted[0] or wanted[1] else None
    if wanted[1] and lefts and rights:
        outer = _multiply_outer(segments, lefts, rights, weight, _config(shape, *mode, "outer"))
    if wanted[2] and lefts:
        to_right = _multiply(segments, lefts, weight, _config(shape, *mode, "plain"))
    del lefts
    if wanted[0] and rights:
        to_left = _multiply(segments, rights, weight, _config(flipped, *mode, "transposed"))
    return to_left, outer, to_right
