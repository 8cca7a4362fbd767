"""Cutting segments into chunks of rows."""

from dataclasses import dataclass, field

from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.segments import Segments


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
            if count > room or row == segments.boundary:
                chunks.append(Chunk(row, row))
                room = max_rows
            row, room = row + count, room - count
            chunks[-1].stop = row
            chunks[-1].sizes.append(count)
            chunks[-1].relations.append(relation)
    return chunks
