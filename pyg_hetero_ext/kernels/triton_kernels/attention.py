"""Edge softmax and weighted sum. One program takes one node and some of its heads.

Arrays are [edges, heads, channels], with size one along the axes that they lack.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels import softmax as shared
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.softmax import AttentionGrads, Logits, Softmax
from pyg_hetero_ext.kernels.triton_kernels.launch import (
    Config,
    Kernel,
    ceil_div,
    power_of_two,
)
from pyg_hetero_ext.kernels.triton_kernels.sparse import spmm

_MIX_FIRST = tl.constexpr(shared.MIX_FIRST)
_MIX_SECOND = tl.constexpr(shared.MIX_SECOND)


@triton.jit
def _is_kept(
    edge: tl.tensor, keys: tl.tensor, head_key: tl.tensor, threshold: tl.int32
) -> tl.tensor:
    """The hash of ``Logits.kept``."""
    bits = edge ^ tl.load(keys)
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _MIX_FIRST
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _MIX_SECOND
    bits ^= (bits >> 16) & 0xFFFF
    return (bits ^ head_key) * (head_key | 1) >= threshold


@triton.jit
def _position(
    HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    groups: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    head = tl.program_id(0) % groups * TILE_HEADS + tl.arange(0, TILE_HEADS)
    row = (tl.program_id(0) // groups).to(tl.int64)
    return row, head[None, :, None], tl.arange(0, TILE_CHANNELS)[None, None, :]


@Kernel
def _forward(
    ptr: tl.tensor,
    col: tl.tensor,
    edge: tl.tensor,
    src_logit: tl.tensor,
    dst_logit: tl.tensor,
    edge_logit: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    threshold: tl.int32,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    EDGES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    SLOPE: tl.constexpr,
    RESCALE: tl.constexpr,
    EDGE_LOGITS: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> None:
    ACC: tl.constexpr = peaks.dtype.element_ty
    row, head, channel = _position(HEADS, TILE_HEADS, TILE_CHANNELS)
    first, stop = tl.load(ptr + row), tl.load(ptr + row + 1)
    own = row * HEADS + head
    own_logit = tl.load(dst_logit + own, head < HEADS, 0)
    head_key = tl.load(keys + 1 + head, head < HEADS, 0) if DROPOUT else head
    # Each lane keeps its own running softmax, so the loop needs no reduction.
    peak = tl.full((EDGES, TILE_HEADS, 1), -float("inf"), ACC)
    total = tl.zeros((EDGES, TILE_HEADS, 1), ACC)
    summed = tl.zeros((EDGES, TILE_HEADS, TILE_CHANNELS), ACC)
    while first < stop:
        entry = first + tl.arange(0, EDGES)[:, None, None]
        live = (entry < stop) & (head < HEADS)
        other = tl.load(col + entry, entry < stop, 0).to(tl.int64) * HEADS + head
        number = tl.load(edge + entry, entry < stop, 0)
        logit = tl.load(src_logit + other, live, 0) + own_logit
        if EDGE_LOGITS:
            logit += tl.load(edge_logit + number.to(tl.int64) * HEADS + head, live, 0)
        logit = tl.where(logit > 0, logit, logit * tl.full((), SLOPE, ACC))
        logit = tl.where(live, logit, -float("inf"))
        new_peak = tl.maximum(peak, logit)
        shift = tl.where(new_peak == -float("inf"), 0, new_peak)
        decay, weight = tl.exp(peak - shift), tl.exp(logit - shift)
        total = total * decay + weight
        if DROPOUT:
            weight = tl.where(_is_kept(number, keys, head_key, threshold), weight, 0)
        value = tl.load(values + other * CHANNELS + channel, live & (channel < CHANNELS), 0)
        summed = summed * decay + weight * value.to(ACC)
        peak = new_peak
        first += EDGES
    top = tl.max(peak, 0, keep_dims=True)
    decay = tl.exp(peak - tl.where(top == -float("inf"), 0, top))
    norm = tl.sum(total * decay, 0, keep_dims=True)
    norm = tl.where(norm == 0, 1, norm)
    result = tl.sum(summed * decay, 0, keep_dims=True) * (tl.full((), RESCALE, ACC) / norm)
    tl.store(out + own * CHANNELS + channel, result, (head < HEADS) & (channel < CHANNELS))
    tl.store(peaks + own, top, head < HEADS)
    tl.store(totals + own, norm, head < HEADS)


@Kernel
def _backward(
    ptr: tl.tensor,
    col: tl.tensor,
    edge: tl.tensor,
    src_logit: tl.tensor,
    dst_logit: tl.tensor,
    edge_logit: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    grad: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    mean_dots: tl.tensor,
    grad_values: tl.tensor,
    grad_src: tl.tensor,
    grad_edge: tl.tensor,
    threshold: tl.int32,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    EDGES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    SLOPE: tl.constexpr,
    RESCALE: tl.constexpr,
    EDGE_LOGITS: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> None:
    ACC: tl.constexpr = peaks.dtype.element_ty
    row, head, channel = _position(HEADS, TILE_HEADS, TILE_CHANNELS)
    first, stop = tl.load(ptr + row), tl.load(ptr + row + 1)
    own = row * HEADS + head
    inside = (head < HEADS) & (channel < CHANNELS)
    own_logit = tl.load(src_logit + own, head < HEADS, 0)
    value = tl.load(values + own * CHANNELS + channel, inside, 0).to(ACC)
    head_key = tl.load(keys + 1 + head, head < HEADS, 0) if DROPOUT else head
    value_sum = tl.zeros((EDGES, TILE_HEADS, TILE_CHANNELS), ACC)
    logit_sum = tl.zeros((EDGES, TILE_HEADS, 1), ACC)
    while first < stop:
        entry = first + tl.arange(0, EDGES)[:, None, None]
        live = (entry < stop) & (head < HEADS)
        other = tl.load(col + entry, entry < stop, 0).to(tl.int64) * HEADS + head
        number = tl.load(edge + entry, entry < stop, 0)
        per_edge = number.to(tl.int64) * HEADS + head
        raw = own_logit + tl.load(dst_logit + other, live, 0)
        if EDGE_LOGITS:
            raw += tl.load(edge_logit + per_edge, live, 0)
        slope = tl.where(raw > 0, 1, tl.full((), SLOPE, ACC))
        logit = tl.where(live, raw * slope, -float("inf"))
        alpha = tl.exp(logit - tl.load(peaks + other, live, 0)) / tl.load(totals + other, live, 1)
        kept = alpha * tl.full((), RESCALE, ACC)
        if DROPOUT:
            kept = tl.where(_is_kept(number, keys, head_key, threshold), kept, 0)
        incoming = tl.load(grad + other * CHANNELS + channel, live & inside, 0).to(ACC)
        value_sum += kept * incoming
        dot = tl.sum(incoming * value, 2, keep_dims=True)
        grad_raw = (kept * dot - alpha * tl.load(mean_dots + other, live, 0)) * slope
        logit_sum += grad_raw
        tl.store(grad_edge + per_edge, grad_raw, live)
        first += EDGES
    tl.store(grad_values + own * CHANNELS + channel, tl.sum(value_sum, 0, keep_dims=True), inside)
    tl.store(grad_src + own, tl.sum(logit_sum, 0, keep_dims=True), head < HEADS)


@functools.cache
def _tiling(heads: int, channels: int) -> Config:
    tile_channels = power_of_two(channels, 1, 2**20)
    tile_heads = power_of_two(heads, 1, max(128 // tile_channels, 1))
    per_edge = tile_heads * tile_channels
    edges = min(max(1024 // per_edge, 1), 8 if per_edge > 32 else 16)
    warps = min(max(edges * per_edge // 1024, 1), 16)
    return Config((heads, channels, edges, tile_heads, tile_channels), warps)


def _launch(kernel: Kernel, matrix: Csr, values: Tensor, logits: Logits, *rest: Tensor) -> None:
    assert matrix.edge is not None
    _, heads, channels = values.shape
    sizes, warps, *_ = _tiling(heads, channels)
    options = (logits.slope, logits.rescale(), logits.edge is not None, logits.keys is not None)
    edge_logit = logits.src if logits.edge is None else logits.edge
    keys = matrix.ptr if logits.keys is None else logits.keys
    kernel(
        matrix.num_rows * ceil_div(heads, sizes[3]),
        (
            matrix.ptr,
            matrix.col,
            matrix.edge,
            logits.src,
            logits.dst,
            edge_logit,
            keys,
            values,
            *rest,
        ),
        (logits.threshold(),),
        # Fused, the lanes that share a sum would round it differently and race to store it.
        Config((*sizes, *options), warps, fuse_multiply_add=False),
    )


def attention_forward(by_dst: Csr, values: Tensor, logits: Logits) -> tuple[Tensor, Softmax]:
    """The attention-weighted sums [destinations, heads, channels] of ``values``."""
    out = values.new_empty(by_dst.num_rows, *values.shape[1:])
    softmax = Softmax(torch.empty_like(logits.dst), torch.empty_like(logits.dst))
    _launch(_forward, by_dst, values, logits, out, *softmax)
    return out, softmax


def attention_backward(
    by_src: Csr,
    by_dst: Csr,
    values: Tensor,
    logits: Logits,
    softmax: Softmax,
    grad: Tensor,
    mean_dot: Tensor,
) -> AttentionGrads:
    """Gradients, from the output's ``grad`` and ``mean_dot = (grad * out).sum(-1)``."""
    grad_values, grad_src = torch.empty_like(values), torch.empty_like(logits.src)
    grad_edge = logits.src.new_empty(logits.num_edges, values.size(1))
    outputs = (grad_values, grad_src, grad_edge)
    _launch(_backward, by_src, values, logits, grad, *softmax, mean_dot, *outputs)
    grad_dst = spmm(_edges_of_rows(by_dst, logits.num_edges), grad_edge)
    return AttentionGrads(
        grad_values, grad_src, grad_dst, None if logits.edge is None else grad_edge
    )


@memoised
def _edges_of_rows(matrix: Csr, num_edges: int) -> Csr:
    assert matrix.edge is not None
    edges = Csr(matrix.ptr, matrix.edge, num_edges)
    edges.longest = vars(matrix).get("longest", matrix.num_entries)
    return edges
