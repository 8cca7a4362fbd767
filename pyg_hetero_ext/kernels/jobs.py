"""Linear maps between nodes and slots, as every back end runs them.

A *slot* is a (relation, node) pair that has edges. Each end of the edges, or *side*, has its own
slots, numbered as in the ``Topology``. A job brings its source's rows to the slots of one side,
multiplies them there, and brings the products to its target.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pyg_hetero_ext.kernels.memo import memoised

SRC, DST = 0, 1
# What the rows of a job's source or target are. For the first four, ``kind & 1`` is the side.
# ROWS pairs with ROWS, row by row; ONES is the source of a bias, and has no operand.
SRC_NODES, DST_NODES, SRC_SLOTS, DST_SLOTS, ROWS, ONES = range(6)


class Job(NamedTuple):
    """Adds ``operands[source] @ sum(operands[at] for at in weights)`` to the output ``target``.

    If ``reads`` and ``writes`` lie on different sides, the rows are summed along the relation's
    edges; one of the two is then nodes. A table of slots, as a target or as a source, holds every
    slot of its side, and exactly one job for each relation uses it. No two jobs share a weight.

    Args:
        shape: the blocks on the weight's diagonal, and one block's inputs and outputs. Without
            ``weights`` it is (1, width, width). A bias has the shape (1, 1, width).
        transposed: whether each block is stored as [outputs, inputs].
        relation: the first of ``count`` relations. For several, one operand holds all weights.
    """

    reads: int
    source: int
    writes: int
    target: int
    weights: tuple[int, ...]
    shape: tuple[int, int, int]
    transposed: bool = False
    relation: int = -1
    count: int = 1  # type: ignore[assignment]


def crosses(job: Job) -> bool:
    """Whether the job sums along edges."""
    return job.writes != ROWS and job.reads & 1 != job.writes & 1


def fixed_side(job: Job) -> int | None:
    """The side on whose slots the job multiplies; ``None`` if it may take the one with fewer."""
    if job.writes >= SRC_SLOTS:
        return job.writes & 1
    return job.reads & 1 if job.reads >= SRC_SLOTS else None


@dataclass(eq=False)
class Layout:
    """The jobs of one call, and each output's width. Back ends memoise their tables on it.

    An output that no job writes is zero.
    """

    jobs: Sequence[Job]
    widths: Sequence[int]

    @memoised
    def reaching(self, live: tuple[bool, ...]) -> "Layout":
        """Only the jobs whose targets are marked."""
        return self if all(live) else Layout([j for j in self.jobs if live[j.target]], self.widths)


@dataclass(eq=False)
class Scales:
    """A factor for each slot of each side, in float32 or float64; ``None`` counts as one.

    A job along edges takes both sides' factors, and any other job with a relation its own side's.
    """

    src: Tensor | None = None
    dst: Tensor | None = None
