"""Edge softmax and weighted sum, one row of the adjacency at a time.

A vector holds one edge's weights for all heads. A row's weights wait in a worker's scratch space
while each head sums its values; the longest rows come cut into pieces.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.numba_kernels.exponential import exp
from pyg_hetero_ext.kernels.numba_kernels.launch import (
    Floats,
    Ints,
    Kernel,
    Real,
    check_shape,
    real,
)
from pyg_hetero_ext.kernels.numba_kernels.simd import (
    REGISTER_BYTES,
    full,
    given,
    helper,
    if_less,
    lanes,
    load,
    over_strips,
    span,
    store,
    sum_lanes,
)
from pyg_hetero_ext.kernels.numba_kernels.sparse import LONGEST_SUM, fetch_row, first_row, row_work
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks
from pyg_hetero_ext.kernels.softmax import (
    MIX_FIRST,
    MIX_SECOND,
    AttentionGrads,
    Logits,
    Softmax,
)

_AHEAD = 8  # Entries; most rows are too short to wait for their own.


@helper
def _logit(
    raw: Any, of_edge: Floats, edge: Ints, num_heads: int, head: int, heads: Any, slope: float
) -> Any:
    """From its two ends' terms, an edge's logit after and before the leaky ReLU."""
    if given(of_edge):
        raw = raw + load(of_edge + (edge[0] * num_heads + head), heads)
    return if_less(raw, 0, raw * slope, raw), raw


@helper
def _fold(bits: int) -> int:
    return bits ^ ((bits >> 16) & 0xFFFF)


@helper
def _dropped(weight: Any, edge: int, keys: Ints, threshold: int, head: int, heads: Any) -> Any:
    """``weight`` under ``Logits.kept``. Only the low 32 bits of the hash count."""
    bits = _fold(_fold(_fold(edge ^ keys[0]) * MIX_FIRST) * MIX_SECOND)
    head_keys = load(keys + (1 + head), heads)
    return if_less((head_keys ^ bits) * (head_keys | 1), threshold, 0, weight)


@helper
def _sum_strip(
    strip: Any, first: int, out: Floats, table: Floats, width: int, col: Ints, weights: Floats,
    count: int, scale: Any,
) -> None:  # fmt: skip
    step, cells, total = lanes(table), table + first, full(0, strip)
    for start in range(0, count, LONGEST_SUM):
        stop = min(start + LONGEST_SUM, count)
        even = odd = full(0, strip)  # Two sums, so that an addition need not wait for the last.
        for at in range(start, stop - 1, 2):
            even = even + load(cells + col[at] * width, strip) * weights[at * step]
            odd = odd + load(cells + col[at + 1] * width, strip) * weights[at * step + step]
        if (stop - start) & 1:
            even = even + load(cells + col[stop - 1] * width, strip) * weights[stop * step - step]
        total = total + (even + odd)
    store(out + first, total * scale, strip)


_weighted_sum = over_strips(_sum_strip)


@helper
def _sum_and_dot_strip(
    strip: Any, first: int, out: Floats, table: Floats, width: int, col: Ints, weights: Floats,
    count: int, own: Floats, dots: Floats,
) -> None:  # fmt: skip
    step, total, factor = lanes(table), full(0, strip), load(own + first, strip)
    for start in range(0, count, LONGEST_SUM):
        part = full(0, strip)
        for at in range(start, min(start + LONGEST_SUM, count)):
            row = load(table + (col[at] * width + first), strip)
            part = part + row * weights[at * step]
            dots[at * step] += sum_lanes(row * factor)
        total = total + part
    store(out + first, total, strip)


_weighted_sum_and_dots = over_strips(_sum_and_dot_strip)


@Kernel
def _forward(
    task: int, worker: int, out: Floats, peak: Floats, total: Floats, scratch: Floats,
    ptr: Ints, col: Ints, edge: Ints, values: Floats,
    of_src: Floats, of_dst: Floats, of_edge: Floats, keys: Ints,
    tasks: int, num_rows: int, _: int, num_heads: int, channels: int, scratch_size: int,
    threshold: int, slope_bits: Real, rescale_bits: Real,
) -> None:  # fmt: skip
    unit, width = lanes(values), num_heads * channels
    slope, rescale = real(slope_bits), real(rescale_bits)
    scales, everything = scratch + worker * scratch_size, span(values, unit)
    weights = scales + unit
    start, stop = first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    last = ptr[num_rows] - 1
    for head in range(0, num_heads, unit):
        heads = span(values, num_heads - head)
        for row in range(start, stop):
            first, count, cell = ptr[row], ptr[row + 1] - ptr[row], row * num_heads + head
            own, largest = load(of_dst + cell, heads), full(-math.inf, heads)
            for at in range(count):
                fetch_row(values + col[min(first + at + _AHEAD, last)] * width, width)
                ends = own + load(of_src + (col[first + at] * num_heads + head), heads)
                logit = _logit(ends, of_edge, edge + (first + at), num_heads, head, heads, slope)[0]
                store(weights + at * unit, logit, everything)
                largest = if_less(largest, logit, logit, largest)
            mass = done = full(0, heads)
            for at in range(count):
                weight = exp(load(weights + at * unit, everything) - largest)
                mass = mass + weight
                if at % LONGEST_SUM == LONGEST_SUM - 1:
                    done, mass = done + mass, full(0, heads)
                if given(keys):
                    weight = _dropped(weight, edge[first + at], keys, threshold, head, heads)
                store(weights + at * unit, weight, everything)
            mass = if_less(done + mass, 1, 1, done + mass)
            store(peak + cell, largest, heads)
            store(total + cell, mass, heads)
            store(scales, rescale / mass, everything)
            for lane in range(min(unit, num_heads - head)):
                target, table = out + (cell + lane) * channels, values + (head + lane) * channels
                terms = (target, table, width, col + first, weights + lane, count, scales[lane])
                _weighted_sum(values, channels, terms)


@Kernel
def _backward(
    task: int, worker: int, to_values: Floats, to_src: Floats, to_dst: Floats, to_edge: Floats,
    peak: Floats, total: Floats, mean_dot: Floats, grad: Floats, scratch: Floats,
    ptr: Ints, col: Ints, edge: Ints, values: Floats,
    of_src: Floats, of_dst: Floats, of_edge: Floats, keys: Ints,
    tasks: int, num_rows: int, num_cols: int, num_heads: int, channels: int, scratch_size: int,
    threshold: int, slope_bits: Real, rescale_bits: Real,
) -> None:  # fmt: skip
    unit, width, part = lanes(values), num_heads * channels, scratch_size // 4
    slope, rescale = real(slope_bits), real(rescale_bits)
    everything, kept = span(values, unit), scratch + worker * scratch_size
    offsets, slopes, dots = kept + part, kept + 2 * part, kept + 3 * part
    own_to_dst = to_dst + task * num_cols * num_heads
    for cell in range(num_cols * num_heads):
        own_to_dst[cell] = 0
    start, stop = first_row(task, tasks, ptr, num_rows), first_row(task + 1, tasks, ptr, num_rows)
    last = ptr[num_rows] - 1
    for head in range(0, num_heads, unit):
        heads = span(values, num_heads - head)
        for row in range(start, stop):
            first, count, cell = ptr[row], ptr[row + 1] - ptr[row], row * num_heads + head
            own = load(of_src + cell, heads)
            for at in range(count):
                fetch_row(grad + col[min(first + at + _AHEAD, last)] * width, width)
                far = col[first + at] * num_heads + head
                ends, number = load(of_dst + far, heads) + own, edge + (first + at)
                logit, raw = _logit(ends, of_edge, number, num_heads, head, heads, slope)
                alpha = exp(logit - load(peak + far, heads)) / load(total + far, heads)
                weight = alpha * rescale
                if given(keys):
                    weight = _dropped(weight, edge[first + at], keys, threshold, head, heads)
                store(kept + at * unit, weight, everything)
                store(dots + at * unit, full(0, heads), everything)
                store(offsets + at * unit, alpha * load(mean_dot + far, heads), everything)
                store(slopes + at * unit, if_less(0 - raw, 0, 1, full(slope, heads)), everything)
            for lane in range(min(unit, num_heads - head)):
                place, table = (cell + lane) * channels, grad + (head + lane) * channels
                terms = (to_values + place, table, width, col + first, kept + lane, count)
                _weighted_sum_and_dots(values, channels, (*terms, values + place, dots + lane))
            change = done = full(0, heads)
            for at in range(count):
                here = at * unit
                to_logit = load(dots + here, everything) * load(kept + here, everything)
                to_logit = to_logit - load(offsets + here, everything)
                to_raw = to_logit * load(slopes + here, everything)
                change, far = change + to_raw, col[first + at] * num_heads + head
                # A destination's to_logit sums to zero, so any multiple of it may be taken off.
                # With the slope at the peak, edges on its side of the kink add no rounding noise.
                at_peak = if_less(0 - load(peak + far, heads), 0, 1, full(slope, heads))
                term = to_logit * (load(slopes + here, everything) - at_peak)
                store(own_to_dst + far, load(own_to_dst + far, heads) + term, heads)
                if at % LONGEST_SUM == LONGEST_SUM - 1:
                    done, change = done + change, full(0, heads)
                if given(to_edge):
                    store(to_edge + (edge[first + at] * num_heads + head), to_raw, heads)
            store(to_src + cell, done + change, heads)


def _launch(
    kernel: Kernel,
    tasks: int,
    arrays: int,
    own: tuple[Any, ...],
    matrix: Csr,
    values: Tensor,
    logits: Logits,
) -> None:
    """Passes the kernel its ``own`` tensors, and room for ``arrays`` of a row's weights."""
    sources, heads, channels = values.shape
    check_shape(logits.src, sources, heads)
    if logits.edge is not None:
        check_shape(logits.edge, logits.num_edges, heads)
    threads = 1 if tasks == 1 else torch.get_num_threads()
    size = arrays * (matrix.longest + 1) * REGISTER_BYTES // values.itemsize
    shared = (matrix.ptr, matrix.col, matrix.edge, values, *logits[:3], logits.keys)
    sizes = (tasks, matrix.num_rows, matrix.num_cols, heads, channels, size)
    options = (logits.threshold(), logits.slope, logits.rescale())
    tensors = (*own, values.new_empty(threads * size), *shared)
    kernel(tasks, values.dtype, tensors, *sizes, *options, threads=threads)


def _count_tasks(matrix: Csr, values: Tensor) -> int:
    _, heads, channels = values.shape
    return count_tasks(row_work(matrix, heads * (channels + 32) + 128))


def attention_forward(by_dst: Csr, values: Tensor, logits: Logits) -> tuple[Tensor, Softmax]:
    """The attention-weighted sums [destinations, heads, channels] of ``values``."""
    _, heads, channels = values.shape
    check_shape(logits.src, by_dst.num_cols, heads)
    check_shape(logits.dst, by_dst.num_rows, heads)
    out = empty(values, by_dst.num_rows, heads, channels)
    softmax = Softmax(torch.empty_like(logits.dst), torch.empty_like(logits.dst))
    _launch(_forward, _count_tasks(by_dst, values), 1, (out, *softmax), by_dst, values, logits)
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
    check_shape(logits.src, by_src.num_rows, values.size(1))
    check_shape(grad, by_src.num_cols, *values.shape[1:])
    # Each task sums the destinations' gradient apart; together these are no larger than grad.
    tasks = min(_count_tasks(by_src, values), torch.get_num_threads(), max(values.size(2), 2))
    to_values, to_src = empty(values, *values.shape), torch.empty_like(logits.src)
    to_dst = values.new_empty((tasks, *logits.dst.shape) if tasks > 1 else logits.dst.shape)
    to_edge = None if logits.edge is None else torch.empty_like(logits.edge)
    tensors = (to_values, to_src, to_dst, to_edge, *softmax, mean_dot, grad)
    _launch(_backward, tasks, 4, tensors, by_src, values, logits)
    return AttentionGrads(to_values, to_src, to_dst.sum(0) if tasks > 1 else to_dst, to_edge)
