"""Cutting segments into chunks of rows, and padding a chunk's short segments to one length."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.segments import Segments

_MAX_SEGMENTS, _MIN_PADDED = 512, 6


@dataclass(eq=False)
class Chunk:
    start: int
    stop: int
    sizes: list[int] = field(default_factory=list)
    relations: list[int] = field(default_factory=list)


@memoised
def chunks_of(segments: Segments, max_rows: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    row, room = 0, 0
    for size, relation in zip(segments.sizes, segments.relations, strict=True):
        for done in range(0, size, max_rows):
            count = min(size - done, max_rows)
            if count > room or row == segments.boundary or len(chunks[-1].sizes) == _MAX_SEGMENTS:
                chunks.append(Chunk(row, row))
                room = max_rows
            row, room = row + count, room - count
            chunks[-1].stop = row
            chunks[-1].sizes.append(count)
            chunks[-1].relations.append(relation)
    return chunks


class Padded(NamedTuple):
    shape: tuple[int, int]  # segments, padded length
    relations: Tensor
    source: Tensor  # the chunk's row in each padded place
    is_real: Tensor  # [segments, padded length, 1]
    real: Tensor  # the places that are not padding
    rows: Tensor  # and the chunk's rows in them


@memoised
def set_short_apart(
    chunk: Chunk, longest: int, device: torch.device
) -> tuple[Padded | None, list[tuple[int, slice]]]:
    """The segments of up to ``longest`` rows, if there are enough; and each other's rows."""
    if sum(size <= longest for size in chunk.sizes) < _MIN_PADDED:
        longest = 0
    segments = list(zip(chunk.relations, accumulate(chunk.sizes, initial=0), chunk.sizes))
    long = [(r, slice(start, start + size)) for r, start, size in segments if size > longest]
    if not longest:
        return None, long
    relations, starts, sizes = np.array([s for s in segments if s[2] <= longest], np.int64).T
    rank = np.arange(sizes.max())
    is_real = rank < sizes[:, None]
    source = (starts[:, None] + rank * is_real).ravel()
    real = np.flatnonzero(is_real)
    tables = (relations.copy(), source, is_real[:, :, None].astype(np.float32), real, source[real])
    return Padded(is_real.shape, *(torch.from_numpy(table).to(device) for table in tables)), long
