"""Segment matmuls on tensor cores, with the gather inside.

A weight is a block-diagonal matrix of ``IN`` by ``OUT`` with blocks of ``BLOCK_IN`` by
``BLOCK_OUT``; a full weight is one block. A strip of output columns meets only a band of input
columns, so the kernels visit that band and mask the cells outside the blocks.
"""

import functools

import torch
import triton
import triton.language as tl

from pyg_hetero_ext.kernels.triton_kernels.launch import Config, Kernel, ceil_div, power_of_two

# Where a tile's slots lie, if not at their nodes, for which the side stands.
IN_TABLE, IN_SUMMED = 2, 3
_IN_TABLE, _IN_SUMMED = tl.constexpr(IN_TABLE), tl.constexpr(IN_SUMMED)
SUM_CELLS = 128
# What torch.backends.cuda.matmul reads: "tf32" or True if TF32 is allowed. From torch 2.9 the old
# flag raises once the new one has been set.
float32_setting = (
    functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
    if torch.__version__ >= "2.9"
    else torch._C._get_cublas_allow_tf32
)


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
    index: tl.tensor,
    stride: tl.int32,
    lies: tl.tensor,
    shift: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tensor:
    """Where the slots ``row`` lie: in ``table``, at their nodes or in order, or in ``summed``."""
    if GATHER:
        copied = lies < _IN_TABLE
        node = index + lies.to(tl.int64) * 4 * stride
        row = tl.where(copied, tl.load(node + row, live & copied, 0), row)
        if lies == _IN_SUMMED:
            table = summed
    return table + (row + shift).to(tl.int64) * WIDTH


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
def multiply(
    table: tl.tensor,
    summed: tl.tensor,
    index: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    stride: tl.int32,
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
    """A tile is: start, stop, weight, where its slots lie, their shift, the products' shift."""
    strips: tl.constexpr = (OUT + STRIP - 1) // STRIP
    tile = tiles + tl.program_id(0) // strips * 6
    start, stop = tl.load(tile), tl.load(tile + 1)
    weight += tl.load(tile + 2).to(tl.int64) * (IN * BLOCK_OUT)
    row = start + tl.arange(0, ROWS)
    live = row < stop
    lies, shift = tl.load(tile + 3), tl.load(tile + 4)
    out += tl.load(tile + 5).to(tl.int64) * OUT
    rows = _row_pointers(table, summed, index, stride, lies, shift, row, live, IN, GATHER)
    first_out = tl.program_id(0) % strips * STRIP
    o = (first_out + tl.arange(0, STRIP))[None, :]
    band = _band_start(first_out, BLOCK_IN, BLOCK_OUT)
    total = tl.zeros(
        (ROWS, STRIP), tl.float64 if weight.dtype.element_ty == tl.float64 else tl.float32
    )
    for step in range(STEPS):
        i = band + step * STEP + tl.arange(0, STEP)
        a = tl.load(rows[:, None] + i[None, :], live[:, None] & (i[None, :] < IN), 0)
        cell, exists = _weight_cells(i[:, None], o, IN, OUT, BLOCK_IN, BLOCK_OUT, TRANSPOSED)
        total = _dot(a, tl.load(weight + cell, exists, 0), total, PRECISION)
    tl.store(out + row.to(tl.int64)[:, None] * OUT + o, total, live[:, None] & (o < OUT))


@Kernel
def outer(
    left_table: tl.tensor,
    left_summed: tl.tensor,
    right_table: tl.tensor,
    right_summed: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    stride: tl.int32,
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
    """A tile is: start, stop, place, and for each operand where its slots lie and their shift."""
    strips: tl.constexpr = (OUT + STRIP - 1) // STRIP
    tile = tiles + tl.program_id(0) // (strips * STEPS) * 7
    start, stop, place = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2).to(tl.int64)
    left_lies, left_shift = tl.load(tile + 3), tl.load(tile + 4)
    right_lies, right_shift = tl.load(tile + 5), tl.load(tile + 6)
    first_out = tl.program_id(0) % strips * STRIP
    o = (first_out + tl.arange(0, STRIP))[None, :]
    band = _band_start(first_out, BLOCK_IN, BLOCK_OUT)
    i = (band + tl.program_id(0) // strips % STEPS * STEP + tl.arange(0, STEP))[:, None]
    total = tl.zeros((STEP, STRIP), partials.dtype.element_ty)
    for first in range(start, stop, ROWS):
        row = first + tl.arange(0, ROWS)
        live = row < stop
        lefts = _row_pointers(
            left_table, left_summed, index, stride, left_lies, left_shift, row, live, IN, GATHER
        )
        rights = _row_pointers(
            right_table, right_summed, index, stride, right_lies, right_shift, row, live, OUT,
            GATHER,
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
def sum_partials(
    partials: tl.tensor, out: tl.tensor, sums: tl.tensor, SIZE: tl.constexpr, CELLS: tl.constexpr
) -> None:
    """A sum is: the first row of ``partials``, the last plus one, and the row of ``out``."""
    strips: tl.constexpr = (SIZE + CELLS - 1) // CELLS
    job = sums + tl.program_id(0) // strips * 3
    first, stop = tl.load(job), tl.load(job + 1)
    cell = tl.program_id(0) % strips * CELLS + tl.arange(0, CELLS)
    total = tl.zeros(
        (16, CELLS), tl.float64 if partials.dtype.element_ty == tl.float64 else tl.float32
    )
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
def matmul_config(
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
