"""Edge softmax and weighted sum, over tiles of edges.

Per-edge arrays are [heads, edges]: gathers and scatters along the last axis are fast, and one
``embedding_bag`` call then serves all heads.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, count_up
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.softmax import AttentionGrads, Logits, Softmax
from pyg_hetero_ext.kernels.torch_kernels.sparse import bag, sddmm

_TILE_ELEMENTS = 2**22


class _Tile(NamedTuple):
    rows: slice
    row: Tensor  # [heads, edges], counted from the tile's first row
    col: Tensor  # [heads, edges]
    edge: Tensor  # [edges]
    per_head: Csr  # [heads * rows, columns * heads]


@memoised
def _cuts(matrix: Csr, size: int, row_cost: int) -> list[int]:
    """The rows at which tiles of about ``size`` edges start, then the number of rows."""
    if matrix.num_entries + matrix.num_rows * row_cost <= size:
        return sorted({0, matrix.num_rows})
    cost = matrix.ptr + torch.arange(matrix.num_rows + 1, device=matrix.ptr.device) * row_cost
    marks = torch.arange(0, int(cost[-1]), size, device=cost.device)
    return sorted({*torch.searchsorted(cost, marks).tolist(), matrix.num_rows})


def _tiles(matrix: Csr, heads: int, channels: int) -> Iterable[_Tile]:
    head = count_up(0, heads, matrix.ptr)[:, None]
    cuts = _cuts(matrix, max(_TILE_ELEMENTS // heads, 1), max(channels // 4, 1))
    for start, stop in pairwise(cuts):
        part = matrix.slice(start, stop) if len(cuts) > 2 else matrix
        assert part.edge is not None
        count = part.num_entries
        ptr = F.pad((part.ptr[1:] + head * count).view(-1), (1, 0))
        per_head = Csr(ptr, (part.col * heads + head).view(-1), part.num_cols * heads)
        row, col = (index.long().expand(heads, count) for index in (part.rows(), part.col))
        yield _Tile(slice(start, stop), row, col, part.edge, per_head)


def _raw_logits(tile: _Tile, of_rows: Tensor, of_cols: Tensor, of_edges: Tensor | None) -> Tensor:
    raw = of_cols.gather(1, tile.col).add_(of_rows[:, tile.rows].gather(1, tile.row))
    return raw if of_edges is None else raw.add_(of_edges.index_select(0, tile.edge).t())


def _reduce_rows(tile: _Tile, per_edge: Tensor, into: Tensor, reduce: str) -> Tensor:
    """Writes each row's "sum" or "amax" to its column of ``into``; empty rows keep their value."""
    return into[:, tile.rows].scatter_reduce_(1, tile.row, per_edge, reduce)


def _weighted_sum(tile: _Tile, weight: Tensor, table: Tensor) -> Tensor:
    """[rows, heads, channels] from weights [heads, edges] and a table [cols, heads, channels]."""
    sums = bag(table.flatten(0, 1), tile.per_head.ptr, tile.per_head.col, weight.view(-1))
    return sums.unflatten(0, (table.size(1), -1)).transpose(0, 1)


def attention_forward(by_dst: Csr, values: Tensor, logits: Logits) -> tuple[Tensor, Softmax]:
    """The attention-weighted sums [destinations, heads, channels] of ``values``."""
    _, heads, channels = values.shape
    out = empty(values, by_dst.num_rows, heads, channels)
    peak = values.new_full((heads, by_dst.num_rows), -math.inf)
    total = values.new_zeros(heads, by_dst.num_rows)
    src, dst = logits.src.t().contiguous(), logits.dst.t().contiguous()
    for tile in _tiles(by_dst, heads, channels):
        logit = F.leaky_relu_(_raw_logits(tile, dst, src, logits.edge), logits.slope)
        peaks = _reduce_rows(tile, logit, peak, "amax")
        weight = logit.sub_(peaks.gather(1, tile.row)).exp_()
        totals = _reduce_rows(tile, weight, total, "sum").clamp_(min=1)
        if logits.keys is not None:
            weight *= logits.kept(tile.edge)
        scale = (logits.rescale() / totals).t().unsqueeze(2)
        torch.mul(_weighted_sum(tile, weight, values), scale, out=out[tile.rows])
    return out, Softmax(peak.t().contiguous(), total.t().contiguous())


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
    _, heads, channels = values.shape
    src, dst, peak, inverse_total, mean_dot = (
        per_node.t().contiguous()
        for per_node in (logits.src, logits.dst, softmax.peak, 1 / softmax.total, mean_dot)
    )
    grad_values = empty(values, *values.shape)
    grad_edge = None if logits.edge is None else torch.empty_like(logits.edge)
    grad_src, grad_dst = torch.zeros_like(src), dst.new_zeros(heads, by_dst.num_rows)
    for tile in _tiles(by_src, heads, channels):
        raw = _raw_logits(tile, src, dst, logits.edge)
        alpha = F.leaky_relu(raw, logits.slope).sub_(peak.gather(1, tile.col)).exp_()
        alpha *= inverse_total.gather(1, tile.col)
        kept = alpha
        if logits.keys is not None:
            kept = logits.kept(tile.edge).mul_(alpha).mul_(logits.rescale())
        grad_values[tile.rows] = _weighted_sum(tile, kept, grad)
        own = values[tile.rows].transpose(0, 1).flatten(0, 1)
        dot = sddmm(tile.per_head, own, grad.flatten(0, 1)).view_as(alpha)
        grad_logit = dot.mul_(kept).addcmul_(alpha, mean_dot.gather(1, tile.col), value=-1)
        grad_raw = torch.ops.aten.leaky_relu_backward(grad_logit, raw, logits.slope, False)
        _reduce_rows(tile, grad_raw, grad_src, "sum")
        grad_dst.scatter_add_(1, tile.col, grad_raw)
        if grad_edge is not None:
            grad_edge[tile.edge] = grad_raw.t()
    return AttentionGrads(
        grad_values, grad_src.t().contiguous(), grad_dst.t().contiguous(), grad_edge
    )
