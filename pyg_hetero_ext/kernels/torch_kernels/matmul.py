"""Segment matmuls, over chunks of slots that stay in cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.dense import empty, matmul
from pyg_hetero_ext.kernels.segments import Rows, Segments
from pyg_hetero_ext.kernels.torch_kernels.chunks import Chunk, chunks_of
from pyg_hetero_ext.kernels.torch_kernels.sparse import spmm

_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**19, 2048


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
    segments: Segments, left: Rows, weight: Tensor, right: Rows, wanted: Sequence[bool]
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
            _form_rows(right, chunk) if wanted[0] or wanted[1] else None,
            _pick(to_left, slice(chunk.start, chunk.stop)),
            outer,
            _pick(to_right, slice(chunk.start, chunk.stop)),
        )
        multiply(chunk, work)
    return to_left, outer, to_right


def _multiply_dense(chunk: Chunk, work: _Work) -> None:
    left, weight, right, to_left, outer, to_right = work
    start = 0
    for relation, size in zip(chunk.relations, chunk.sizes):
        rows, start = slice(start, start + size), start + size
        a, b = _pick(left, rows), _pick(right, rows)
        if to_right is not None:
            matmul(a, weight[relation, 0], to_right[rows])
        if to_left is not None:
            matmul(b, weight[relation, 0].t(), to_left[rows])
        if outer is not None:
            outer[relation, 0].addmm_(a.t(), b)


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
