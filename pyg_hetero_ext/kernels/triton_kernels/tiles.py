"""Tables of row tiles, which let one launch cover all relations."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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


class OuterTiles(NamedTuple):
    """Work for the weight gradient.

    ``tiles`` holds start, stop and place. A place below the number of relations is that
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
    relations = np.concatenate([present, np.setdiff1d(np.arange(segments.num_relations), present)])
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
        _table(device, start[longest_first], stop[longest_first], place[longest_first]),
        _table(device, last - counts[cut], last, relations[cut]),
        int(is_partial.sum()),
    )
