"""A *span* is the slots of one relation of one job, or the rows of a job without a relation.

The tables that describe spans to the kernels are built here, on the host, from counts that the
host already has. Everything is a NumPy array with an element for each span, since a job may have
thousands of relations.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyg_hetero_ext.kernels.jobs import ROWS, SRC_SLOTS, Job
from pyg_hetero_ext.kernels.triton_kernels.entries import FAR_NODE, FIXED, NODE, SLOT

if TYPE_CHECKING:
    from pyg_hetero_ext.graph.topology import Topology

# By the side that a span takes, how its slots find the rows of each kind of source or target.
_WAYS = np.array(
    [[*nodes, SLOT, SLOT, SLOT, FIXED] for nodes in ((NODE, FAR_NODE), (FAR_NODE, NODE))]
)


class Spans(NamedTuple):
    """``reads`` and ``writes`` say how a slot finds its rows, in the terms of ``entries.py``.

    ``job`` and ``weight`` count within the group. ``scaled`` marks a span that takes its side's
    scale without crossing edges. ``longest`` bounds the edges at a slot, and ``far_longest`` those
    at a node of the other side.
    """

    job: np.ndarray
    weight: np.ndarray
    side: np.ndarray
    first: np.ndarray
    size: np.ndarray
    first_entry: np.ndarray
    num_entries: np.ndarray
    longest: np.ndarray
    far_longest: np.ndarray
    reads: np.ndarray
    writes: np.ndarray
    scaled: np.ndarray
    has_relation: np.ndarray


def table(*columns: Any) -> np.ndarray:
    """[spans, columns] from arrays, of which the first is one, and numbers."""
    found = np.empty((len(columns[0]), len(columns)), np.int64)
    for at, column in enumerate(columns):
        found[:, at] = column
    return found


def ranks(counts: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each count, end to end."""
    firsts = (counts.cumsum() - counts).repeat(counts)
    return np.arange(len(firsts)) - firsts


def find_spans(
    jobs: Sequence[Job],
    topology: "Topology | None",
    rows: Sequence[int],
    has_scale: tuple[bool, bool],
    multiply_last: bool,
) -> Spans:
    """A relation takes the side with fewer slots, or with ``multiply_last`` the one it writes."""
    fields = np.array([(j.reads, j.writes, j.relation, j.count, rows[j.target]) for j in jobs])
    counts = fields[:, 3]
    reads, writes, relation, _, size = fields.repeat(counts, 0).T
    has_relation = writes != ROWS
    side = first = first_entry = num_entries = longest = far_longest = size * 0
    if topology is not None and has_relation.nonzero()[0].size:
        relation = (relation + ranks(counts)) * has_relation
        starts = np.array(topology.starts)
        slots = starts[:, relation + 1] - starts[:, relation]
        side = writes & 1 if multiply_last else 1 - (slots[0] < slots[1])
        for kind in (reads, writes):
            side = side + (kind >= SRC_SLOTS) * ((kind & 1) - side)
        first = starts[side, relation] * has_relation
        size = size + (slots[side, np.arange(len(side))] - size) * has_relation
        if ((reads ^ writes) & has_relation).nonzero()[0].size:
            edge_starts, bounds = np.array(topology.edge_starts), np.array(topology.longest)
            first_entry = edge_starts[relation]
            num_entries = edge_starts[relation + 1] - first_entry
            longest = np.minimum(bounds[side], num_entries)
            far_longest = np.minimum(bounds[1 - side], num_entries)
    reads, writes = _WAYS[side, reads], _WAYS[side, writes]
    scaled = np.array(has_scale)[side] & has_relation & (reads != FAR_NODE)
    job = np.arange(len(jobs)).repeat(counts)
    sizes = (first, size, first_entry, num_entries, longest, far_longest)
    return Spans(job, np.arange(len(job)), side, *sizes, reads, writes, scaled, has_relation)


def row_tiles(spans: Spans, rows: int, counts: np.ndarray, *columns: Any) -> np.ndarray:
    """Each span as ``counts`` tiles of ``rows`` slots: start, stop, and the span's columns."""
    tiles = table(spans.first, spans.first + spans.size, *columns).repeat(counts, 0)
    tiles[:, 0] += ranks(counts) * rows
    tiles[:, 1] = np.minimum(tiles[:, 0] + rows, tiles[:, 1])
    return tiles


def outer_tiles(
    spans: Spans, rows: int, copies: np.ndarray, *columns: Any
) -> tuple[np.ndarray, np.ndarray, int]:
    """Tiles for weight gradients, the sums of the partial ones, and the number of those.

    Each span's gradient is written ``copies`` times. A span without slots gets an empty tile,
    which writes its zeros. Places after the last gradient stand for partial sums.
    """
    counts = np.maximum(-(-spans.size // rows), 1) * (copies > 0)
    partials = counts * ((counts > 1) | (copies > 1))
    places, stops = copies.cumsum(), partials.cumsum()
    cut = partials > 0
    place = places - copies
    spare = places[-1] + stops - partials
    tiles = row_tiles(spans, rows, counts, place + cut * (spare - place), *columns)
    tiles[:, 2] += ranks(counts)
    sums = table(stops - partials, stops, place).repeat(copies * cut, 0)
    sums[:, 2] += ranks(copies * cut)
    longest_first = (tiles[:, 0] - tiles[:, 1]).argsort(kind="stable")
    return tiles[longest_first], sums, int(stops[-1])
