"""Scores from the rows at an edge's two ends, and sums with a weight for each edge and head.

Both kernels serve dot products and, with ``ADDITIVE``, GATv2's scores. Arrays are
[edges, heads, channels], with size one along the axes that they lack.
"""

import functools

import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.softmax import Additive
from pyg_hetero_ext.kernels.triton_kernels.launch import Config, Kernel, ceil_div, power_of_two
from pyg_hetero_ext.kernels.triton_kernels.sparse import entry_rows, spmm
from pyg_hetero_ext.policy import TRITON as POLICY


@Kernel
def _pair_scores(
    out: tl.tensor,
    rows: tl.tensor,
    col: tl.tensor,
    edge: tl.tensor,
    own: tl.tensor,
    far: tl.tensor,
    vectors: tl.tensor,
    pick: tl.tensor,
    count: tl.int32,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    EDGES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    ADDITIVE: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """One program takes some entries and some of their heads."""
    ACC: tl.constexpr = out.dtype.element_ty
    groups: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    head = (tl.program_id(0) % groups * TILE_HEADS + tl.arange(0, TILE_HEADS))[None, :, None]
    entry = (tl.program_id(0) // groups * EDGES + tl.arange(0, EDGES))[:, None, None]
    live = (entry < count) & (head < HEADS)
    row = tl.load(rows + entry, entry < count, 0).to(tl.int64)
    own += (row * HEADS + head) * CHANNELS
    far += (tl.load(col + entry, entry < count, 0).to(tl.int64) * HEADS + head) * CHANNELS
    if ADDITIVE:
        vectors += (tl.load(pick + row, entry < count, 0).to(tl.int64) * HEADS + head) * CHANNELS
    total = tl.zeros((EDGES, TILE_HEADS, TILE_CHANNELS), ACC)
    for first in range(0, CHANNELS, TILE_CHANNELS):
        channel = (first + tl.arange(0, TILE_CHANNELS))[None, None, :]
        inside = live & (channel < CHANNELS)
        near = tl.load(own + channel, inside, 0).to(ACC)
        other = tl.load(far + channel, inside, 0).to(ACC)
        if ADDITIVE:
            raw = near + other
            near = tl.where(raw > 0, raw, raw * tl.full((), SLOPE, ACC))
            other = tl.load(vectors + channel, inside, 0).to(ACC)
        total += near * other
    number = tl.load(edge + entry, entry < count, 0).to(tl.int64)
    tl.store(out + number * HEADS + head, tl.sum(total, 2, keep_dims=True), live)


@Kernel
def _pair_sums(
    out: tl.tensor,
    to_vectors: tl.tensor,
    weight: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    edge: tl.tensor,
    own: tl.tensor,
    far: tl.tensor,
    vectors: tl.tensor,
    pick: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    EDGES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    ADDITIVE: tl.constexpr,
    SLOPE: tl.constexpr,
    WITH_VECTORS: tl.constexpr,
) -> None:
    """One program takes one row, some of its heads, and a strip of their channels."""
    ACC: tl.constexpr = weight.dtype.element_ty
    groups: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    strips: tl.constexpr = (CHANNELS + TILE_CHANNELS - 1) // TILE_CHANNELS
    program = tl.program_id(0)
    channel = (program % strips * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, None, :]
    head = (program // strips % groups * TILE_HEADS + tl.arange(0, TILE_HEADS))[None, :, None]
    row = (program // (strips * groups)).to(tl.int64)
    column, inside = head * CHANNELS + channel, (head < HEADS) & (channel < CHANNELS)
    cells = row * (HEADS * CHANNELS) + column
    near = tl.load(own + cells, inside, 0).to(ACC) if ADDITIVE else 0
    first, stop = tl.load(ptr + row), tl.load(ptr + row + 1)
    total = tl.zeros((EDGES, TILE_HEADS, TILE_CHANNELS), ACC)
    values = tl.zeros((EDGES, TILE_HEADS, TILE_CHANNELS), ACC)
    while first < stop:
        entry = first + tl.arange(0, EDGES)[:, None, None]
        number = tl.load(edge + entry, entry < stop, 0).to(tl.int64)
        factor = tl.load(weight + number * HEADS + head, (entry < stop) & (head < HEADS), 0)
        source = tl.load(col + entry, entry < stop, 0).to(tl.int64) * (HEADS * CHANNELS)
        other = tl.load(far + source + column, (entry < stop) & inside, 0).to(ACC)
        if ADDITIVE:
            raw = near + other
            term = tl.where(raw > 0, factor, factor * tl.full((), SLOPE, ACC))
            total += term
            if WITH_VECTORS:
                values += tl.where(entry < stop, term * raw, 0)
        else:
            total += factor * other
        first += EDGES
    result = tl.sum(total, 0, keep_dims=True)
    if ADDITIVE:
        vectors += tl.load(pick + row).to(tl.int64) * (HEADS * CHANNELS)
        result *= tl.load(vectors + column, inside, 0).to(ACC)
    tl.store(out + cells, result, inside)
    if WITH_VECTORS:
        tl.store(to_vectors + cells, tl.sum(values, 0, keep_dims=True), inside)


@functools.cache
def _tiling(heads: int, width: int, elements: int, most_edges: int) -> tuple[int, ...]:
    channels = width // heads
    tile_channels = power_of_two(channels, 1, 128)
    tile_heads = power_of_two(heads, 1, 128 // tile_channels)
    edges = min(elements // (tile_heads * tile_channels), most_edges)
    return heads, channels, edges, tile_heads, tile_channels


def _scores(matrix: Csr, tables: tuple[Tensor, ...], heads: int, slope: float | None) -> Tensor:
    assert matrix.edge is not None
    own, count = tables[0], matrix.num_entries
    out = own.new_empty(count, heads, dtype=sum_dtype(own.dtype))
    sizes = _tiling(heads, own.size(1), 2048, 256)
    _pair_scores(
        ceil_div(count, sizes[2]) * ceil_div(heads, sizes[3]),
        (out, entry_rows(matrix), matrix.col, matrix.edge, *tables),
        (count,),
        # Fused, the lanes that share a sum would round it differently and race to store it.
        Config((*sizes, slope is not None, slope or 0.0), fuse_multiply_add=False),
    )
    return out


def head_dots(matrix: Csr, a: Tensor, b: Tensor, heads: int) -> Tensor:
    return _scores(matrix, (a, b, a, matrix.col), heads, None)


def additive_scores(matrix: Csr, terms: Additive) -> Tensor:
    return _scores(matrix, terms[:4], terms.heads, terms.slope)


def _sums(
    matrix: Csr, tables: tuple[Tensor, ...], weight: Tensor, slope: float | None, with_vectors: bool
) -> tuple[Tensor, Tensor | None]:
    assert matrix.edge is not None
    heads, width = weight.size(1), tables[1].size(1)
    out = weight.new_empty(matrix.num_rows, width)
    to_vectors = weight.new_empty(out.shape) if with_vectors else out
    sizes = _tiling(heads, width, 512, 16)
    _pair_sums(
        matrix.num_rows * ceil_div(heads, sizes[3]) * ceil_div(sizes[1], sizes[4]),
        (out, to_vectors, weight, matrix.ptr, matrix.col, matrix.edge, *tables),
        (),
        Config((*sizes, slope is not None, slope or 0.0, with_vectors), 1, fuse_multiply_add=False),
    )
    return out, to_vectors if with_vectors else None


def head_sums(matrix: Csr, x: Tensor, weight: Tensor) -> Tensor:
    if weight.size(1) == 1:
        return spmm(matrix, x, weight)
    pieces, tables = matrix.cut(POLICY.longest_softmax), (x, x, x, matrix.col)
    out = _sums(matrix if pieces is None else pieces.matrix, tables, weight, None, False)[0]
    return (out if pieces is None else spmm(pieces.merge, out)).to(x.dtype)


def additive_gradients(
    matrix: Csr, terms: Additive, grad: Tensor, total: Tensor | None, with_vectors: bool
) -> tuple[Tensor, Tensor | None]:
    to_own, to_vectors = _sums(matrix, terms[:4], grad, terms.slope, with_vectors)
    return to_own if total is None else total.add_(to_own), to_vectors
