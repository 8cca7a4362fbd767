"""Segment matmuls, over chunks of slots that stay in cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.dense import empty, matmul, suits_onednn
from pyg_hetero_ext.kernels.segments import Rows, Segments
from pyg_hetero_ext.kernels.torch_kernels.chunks import Chunk, Padded, chunks_of, set_short_apart
from pyg_hetero_ext.kernels.torch_kernels.sparse import spmm

_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**19, 2048
_SHORT_WORK = 2**17  # Multiplications that take about as long as calling mm does.


class _Work(NamedTuple):
    """One chunk's operands and results, each a tensor or, if it is not needed, ``None``."""

    left: Any
    weight: Tensor
    right: Any
    to_left: Any
    outer: Any
    to_right: Any


def _pick(rows: Any, index: Any) -> Any:
    return None if rows is None else rows[index]


def _form_rows(rows: Rows, chunk: Chunk) -> Tensor:
    side, count = rows.side, chunk.stop - chunk.start
    if side is None:
        return rows.table[chunk.start : chunk.stop]
    start = chunk.start - side.first_copied
    if 0 <= start < side.node.numel():
        return rows.table.index_select(0, side.node[start : start + count])
    start = chunk.start - side.first_summed
    whole = count == side.collect.num_rows
    matrix = side.collect if whole else side.collect.slice(start, start + count)
    return spmm(matrix, rows.table, rows.edge_weight)


def segment_products(
    segments: Segments, left: Rows, weight: Tensor, right: Rows | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Per segment, those wanted of ``right @ W.T``, ``left.T @ right`` and ``left @ W``.

    ``weight`` has shape [relations, blocks, block inputs, block outputs].
    """
    _, blocks, block_in, block_out = weight.shape
    width_in, width_out = blocks * block_in, blocks * block_out
    to_left = empty(weight, segments.num_rows, width_in) if wanted[0] else None
    outer = empty(weight, *weight.shape).zero_() if wanted[1] else None
    to_right = empty(weight, segments.num_rows, width_out) if wanted[2] else None
    multiply = _multiply_dense if blocks == 1 else _multiply_blocks
    max_rows = max(_CHUNK_ELEMENTS // max(width_in, width_out, 1), _CHUNK_ROWS)
    for chunk in chunks_of(segments, max_rows):
        work = _Work(
            _form_rows(left, chunk) if wanted[1] or wanted[2] else None,
            weight,
            None if right is None else _form_rows(right, chunk),
            _pick(to_left, slice(chunk.start, chunk.stop)),
            outer,
            _pick(to_right, slice(chunk.start, chunk.stop)),
        )
        multiply(chunk, work)
    return to_left, outer, to_right


def _multiply_dense(chunk: Chunk, work: _Work) -> None:
    left, weight, right, to_left, outer, to_right = work
    weight, outer = weight.squeeze(1), None if outer is None else outer.squeeze(1)
    cells = weight.size(1) * weight.size(2)
    short, long = set_short_apart(chunk, min(_SHORT_WORK // max(cells, 1), 64), weight.device)
    if short is not None:
        _multiply_padded(short, work._replace(weight=weight, outer=outer))
    multiply = matmul if suits_onednn(chunk.stop - chunk.start, weight) else torch.mm
    for relation, rows in long:
        a, b = _pick(left, rows), _pick(right, rows)
        if to_right is not None:
            multiply(a, weight[relation], out=to_right[rows])
        if to_left is not None:
            multiply(b, weight[relation].t(), out=to_left[rows])
        if outer is not None:
            outer[relation].addmm_(a.t(), b)


def _multiply_padded(short: Padded, work: _Work) -> None:
    """One ``bmm`` for many short segments, each of which would not repay a call of its own."""
    left, weight, right, to_left, outer, to_right = work

    def padded(rows: Any) -> Any:
        return (
            None if rows is None else rows.index_select(0, short.source).unflatten(0, short.shape)
        )

    a, b = padded(left), padded(right)
    matrices = weight.index_select(0, short.relations)
    for out, rows, factor in ((to_right, a, matrices), (to_left, b, matrices.mT)):
        if out is not None:
            product = torch.bmm(rows, factor).flatten(0, 1)
            out.index_copy_(0, short.rows, product.index_select(0, short.real))
    if outer is not None:
        outer.index_add_(0, short.relations, torch.bmm(a.mT, b.mul_(short.is_real)))


def _multiply_blocks(chunk: Chunk, work: _Work) -> None:
    left, weight, right, to_left, outer, to_right = work
    blocks = weight.size(1)

    def by_block(rows: Tensor | None) -> Sequence[Tensor]:
        """Each segment as [blocks, block width, rows]."""
        if rows is None:
            return ()
        return rows.t().unflatten(0, (blocks, -1)).split_with_sizes(chunk.sizes, 2)

    # Blocks are narrow, so the rows go innermost, where bmm vectorises over them.
    lefts, rights = ([part.contiguous() for part in by_block(rows)] for rows in (left, right))
    for r, a, out in zip(chunk.relations, lefts, by_block(to_right)):
        out.copy_(torch.bmm(weight[r].mT, a))
    for r, b, out in zip(chunk.relations, rights, by_block(to_left)):
        out.copy_(torch.bmm(weight[r], b))
    if outer is not None:
        for r, a, b in zip(chunk.relations, lefts, rights):
            outer[r].baddbmm_(a, b.mT)
