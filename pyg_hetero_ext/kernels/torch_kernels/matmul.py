"""Segment matmuls, over chunks of slots that stay in cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.segments import Rows, Segments
from pyg_hetero_ext.kernels.torch_kernels.sparse import spmm

_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**19, 2048
_HUGE_PAGES_FROM = 2**25


@dataclass(eq=False)
class _Chunk:
    start: int
    stop: int
    sizes: list[int] = field(default_factory=list)
    relations: list[int] = field(default_factory=list)


@memoised
def _chunks(segments: Segments, max_rows: int) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    row = 0
    for size, relation in zip(segments.sizes, segments.relations, strict=True):
        for done in range(0, size, max_rows):
            count = min(size - done, max_rows)
            if not chunks or row == segments.boundary or row + count > chunks[-1].start + max_rows:
                chunks.append(_Chunk(row, row))
            row += count
            chunks[-1].stop = row
            chunks[-1].sizes.append(count)
            chunks[-1].relations.append(relation)
    return chunks


def _form_rows(rows: Rows, chunk: _Chunk) -> Tensor:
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


def _empty(rows: int, width: int, like: Tensor) -> Tensor:
    size = rows * width * like.element_size()
    if like.is_cpu and size >= _HUGE_PAGES_FROM:
        # NumPy asks for huge pages, which makes first touching the memory far cheaper.
        return like.new_empty(0).set_(
            torch.from_numpy(np.empty(size, np.uint8)).untyped_storage(), 0, (rows, width)
        )
    return like.new_empty(rows, width)


def segment_products(
    segments: Segments, left: Rows, weight: Tensor, right: Rows | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Per segment, those wanted of ``right @ W.T``, ``left.T @ right`` and ``left @ W``.

    ``weight`` has shape [relations, blocks, block inputs, block outputs].
    """
    _, blocks, block_in, block_out = weight.shape
    width_in, width_out = blocks * block_in, blocks * block_out
    to_left = _empty(segments.num_rows, width_in, weight) if wanted[0] else None
    outer = torch.zeros_like(weight) if wanted[1] else None
    to_right = _empty(segments.num_rows, width_out, weight) if wanted[2] else None
    multiply = _multiply_dense if blocks == 1 else _multiply_blocks
    max_rows = max(_CHUNK_ELEMENTS // max(width_in, width_out, 1), _CHUNK_ROWS)
    for chunk in _chunks(segments, max_rows):
        multiply(
            chunk,
            _form_rows(left, chunk) if wanted[1] or wanted[2] else None,
            weight,
            None if right is None else _form_rows(right, chunk),
            None if to_left is None else to_left[chunk.start : chunk.stop],
            outer,
            None if to_right is None else to_right[chunk.start : chunk.stop],
        )
    return to_left, outer, to_right


def _split(rows: Tensor | None, chunk: _Chunk) -> Sequence[Tensor]:
    return () if rows is None else rows.split_with_sizes(chunk.sizes)


def _multiply_dense(
    chunk: _Chunk,
    left: Tensor | None,
    weight: Tensor,
    right: Tensor | None,
    to_left: Tensor | None,
    outer: Tensor | None,
    to_right: Tensor | None,
) -> None:
    rights = _split(right, chunk)
    if to_right is not None:
        matrices = weight.squeeze(1)
        for r, a, out in zip(chunk.relations, _split(left, chunk), _split(to_right, chunk)):
            torch.mm(a, matrices[r], out=out)
    if to_left is not None:
        matrices = weight.squeeze(1).mT
        for r, b, out in zip(chunk.relations, rights, _split(to_left, chunk)):
            torch.mm(b, matrices[r], out=out)
    if outer is not None and left is not None:
        matrices = outer.squeeze(1)
        for r, a, b in zip(chunk.relations, left.t().split_with_sizes(chunk.sizes, 1), rights):
            matrices[r].addmm_(a, b)


def _multiply_blocks(
    chunk: _Chunk,
    left: Tensor | None,
    weight: Tensor,
    right: Tensor | None,
    to_left: Tensor | None,
    outer: Tensor | None,
    to_right: Tensor | None,
) -> None:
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
