"""Tables of work, which let one launch cover relations and rows of very different sizes.

They are built on the host, where an operation costs far less than a launch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.segments import Segments


def _cut(sizes: np.ndarray, counts: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
    """Each tile's first row, its last row plus one, and its segment."""
    segment = np.repeat(np.arange(len(sizes)), counts)
    rank = np.arange(len(segment)) - (np.cumsum(counts) - counts)[segment]
    stop = np.cumsum(sizes)[segment]
    start = stop - sizes[segment] + rank * rows
    return start, np.minimum(start + rows, stop), segment


def _table(device: torch.device, *columns: np.ndarray) -> Tensor:
    return torch.from_numpy(np.stack(columns, axis=1).astype(np.int32)).to(device)


@memoised
def row_tiles(segments: Segments, rows: int, device: torch.device) -> Tensor:
    """[tiles, 3]: start, stop and relation of tiles of at most ``rows`` rows."""
    sizes = np.array(segments.sizes, dtype=np.int64)
    start, stop, segment = _cut(sizes, -(-sizes // rows), rows)
    return _table(device, start, stop, np.array(segments.relations, dtype=np.int64)[segment])


@memoised
def hub_pieces(matrix: Csr, longest: int) -> tuple[list[tuple[Tensor, int]], int]:
    """Per launch, a table (start, stop, output row) and its length; and the output rows needed.

    The first launch sums pieces of the rows longer than ``longest`` into spare rows below the
    result. Each later one sums pieces of the spare rows, until one piece is left of every hub.
    """
    ptr, used = matrix.ptr.cpu().numpy(), matrix.num_rows
    hubs = np.flatnonzero(np.diff(ptr) > longest)
    first, sizes = ptr[hubs].astype(np.int64), (ptr[hubs + 1] - ptr[hubs]).astype(np.int64)
    levels, limit = [], longest
    while len(hubs):
        counts = -(-sizes // limit)
        start, stop, hub = _cut(sizes, counts, limit)
        shift = (first - (np.cumsum(sizes) - sizes))[hub]
        is_partial = counts[hub] > 1
        place = np.where(is_partial, used + np.cumsum(is_partial) - 1, hubs[hub])
        levels.append((_table(matrix.ptr.device, start + shift, stop + shift, place), len(hub)))
        hubs, sizes = hubs[counts > 1], counts[counts > 1]
        first = used + np.cumsum(sizes) - sizes
        used, limit = used + int(sizes.sum()), 2 * longest
    return levels or [(matrix.ptr, 0)], used


class OuterTiles(NamedTuple):
    """Work for the weight gradient.

    ``tiles`` holds start, stop, place and relation. A place below the number of relations is that
    relation's gradient; the others number ``num_partials`` partial sums. ``sums`` holds the first
    partial, the last plus one and the relation of each segment that was cut.
    """

    tiles: Tensor
    sums: Tensor
    num_partials: int


@memoised
def outer_tiles(segments: Segments, rows: int, device: torch.device) -> OuterTiles:
    # Relations without rows get an empty tile, which writes their zero gradient.
    present = np.array(segments.relations, dtype=np.int64)
    absent = np.flatnonzero(np.bincount(present, minlength=segments.num_relations) == 0)
    relations = np.concatenate([present, absent])
    sizes = np.zeros(len(relations), dtype=np.int64)
    sizes[: len(present)] = segments.sizes
    counts = np.maximum(-(-sizes // rows), 1)
    start, stop, segment = _cut(sizes, counts, rows)
    is_partial = counts[segment] > 1
    spare = segments.num_relations + np.cumsum(is_partial) - 1
    place = np.where(is_partial, spare, relations[segment])
    longest_first = np.argsort(start - stop, kind="stable")
    cut = counts > 1
    last = np.cumsum(counts[cut])
    return OuterTiles(
        _table(device, *(c[longest_first] for c in (start, stop, place, relations[segment]))),
        _table(device, last - counts[cut], last, relations[cut]),
        int(is_partial.sum()),
    )
