"""A layout's jobs as a table of integers, which the linear kernel runs.

An *item* is one relation of one job, in one direction: the backward pass is the forward pass with
the ends swapped. Tensors are named by their place in a list of addresses, so none is ever copied.
"""

from array import array
from typing import NamedTuple

from pyg_hetero_ext.kernels.jobs import ONES, ROWS, SRC_SLOTS, Job, Layout, crosses
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.numba_kernels.gemm import ROWS as GEMM_ROWS

BATCH = 12 * GEMM_ROWS  # Slots that are formed at once, and stay in cache for all their products.

# Where an item's products go: nowhere; into the result; into a buffer, from which
# they are spread; into dot products along the edges. Without a weight, the input itself is spread.
NOWHERE, WRITE, BUFFER, DOTS, UNWEIGHTED = range(5)
# Which of an item's tables is a sparse matrix.
DENSE, SPARSE_INPUT, SPARSE_OTHER = range(3)


class Item(NamedTuple):
    """``other`` lies at the same end as ``result``: a weight's gradient needs both ends' rows."""

    result: int
    goes: int
    reads: int
    input: int
    writes: int
    other: int
    sparse: int
    relation: int
    rows_at: int  # The place of the number of rows, where no relation gives it.
    blocks: int
    block_in: int
    block_out: int
    flip: int  # Whether the blocks are stored as [out, in].
    offset: int  # Of this relation's matrix within its weights and their gradients.
    weights: int  # Where the table lists the weights, and right after them the gradients.
    num_weights: int
    num_grads: int


(
    RESULT, GOES, READS, INPUT, WRITES, OTHER, SPARSE, RELATION, ROWS_AT, BLOCKS, BLOCK_IN,
    BLOCK_OUT, FLIP, OFFSET, WEIGHTS, NUM_WEIGHTS, NUM_GRADS, ITEM_SIZE,
) = range(len(Item._fields) + 1)  # fmt: skip
# A result that rows are spread to: its place, that of its rows, its width, its items, and whether
# an item has written it before.
TARGET, TARGET_ROWS, WIDTH, FIRST_ITEM, STOP_ITEM, WRITTEN, TARGET_SIZE = range(7)


class Program(NamedTuple):
    """``table`` holds the items, then the targets, then the lists of weights."""

    table: array
    address: int
    num_items: int
    num_targets: int
    largest: int  # The cells of the largest weight.
    largest_block: int  # Those of the largest block that meets dense rows.
    scratch: int  # The cells that a worker needs.
    returned: list[int]  # The operands whose gradients follow the grads in the list of addresses.
    num_sources: int  # How many of those come first and are no weights.


class _Builder:
    def __init__(self, sparse: tuple[int, ...]) -> None:
        self.sparse = sparse
        self.items: list[Item] = []
        self.lists: list[int] = []
        self.targets: dict[int, list[int]] = {}
        self.written: set[int] = set()
        self.widest = 0

    def goes(self, job: Job, kind: int, result: int) -> int:
        if SRC_SLOTS <= kind < ROWS:
            self.targets.pop(result, None)
            return WRITE
        if not job.weights or job.reads == ONES:
            return UNWEIGHTED
        if kind == ROWS and result not in self.written:
            self.written.add(result)
            return WRITE
        return BUFFER

    def add(
        self, job: Job, backward: bool, grad: int, result: int, goes: int, grads: list[int]
    ) -> None:
        """``grad`` is the place of the target's gradient, if there is one."""
        blocks, block_in, block_out = job.shape
        sparse = job.reads != ONES and job.source in self.sparse
        if backward:
            ends = (job.writes, grad, job.reads, job.source, SPARSE_OTHER * sparse)
            shape = (blocks, block_out, block_in, not job.transposed)
        else:
            ends = (job.reads, job.source, job.writes, grad, SPARSE_INPUT * sparse)
            shape = (blocks, block_in, block_out, job.transposed)
        weights = (len(self.lists), len(job.weights), len(grads))
        self.lists += [*job.weights, *grads]
        self.widest = max(self.widest, blocks * block_out, 0 if sparse else blocks * block_in)
        for at in range(job.count):
            relation, offset = job.relation + at, at * blocks * block_in * block_out
            self.items.append(
                Item(result, goes, *ends, relation, job.target, *shape, offset, *weights)
            )

    def finish(self, returned: list[int], num_sources: int) -> Program:
        items = sorted(self.items, key=lambda item: item.result)
        stops = {item.result: at + 1 for at, item in enumerate(items)}
        firsts = {item.result: at for at, item in reversed(list(enumerate(items)))}
        start = len(items) * ITEM_SIZE + len(self.targets) * TARGET_SIZE
        table = array("q")
        for item in items:
            table.extend(item._replace(weights=start + item.weights))
        for at, (rows_at, width) in self.targets.items():
            table.extend((at, rows_at, width, firsts.get(at, 0), stops.get(at, 0)))
            table.append(at in self.written)
        table.extend(self.lists)
        weighted = [item for item in items if item.num_weights]
        largest = max((i.blocks * i.block_in * i.block_out for i in weighted), default=0)
        block = max((i.block_in * i.block_out for i in weighted if not i.sparse), default=0)
        scratch = (3 * BATCH * self.widest + 2 * largest + 127) // 64 * 64
        counts = (len(items), len(self.targets), largest, block, scratch)
        return Program(table, table.buffer_info()[0], *counts, returned, num_sources)


@memoised
def forward_program(layout: Layout, num_operands: int, sparse: tuple[int, ...]) -> Program:
    """For the addresses of the operands and then the outputs, and the outputs' rows."""
    builder = _Builder(sparse)
    builder.targets = {num_operands + at: [at, width] for at, width in enumerate(layout.widths)}
    for job in layout.jobs:
        result = num_operands + job.target
        builder.add(job, False, -1, result, builder.goes(job, job.writes, result), [])
    return builder.finish([], 0)


@memoised
def backward_program(
    layout: Layout,
    needs: tuple[bool, ...],
    sparse: tuple[int, ...],
    wants_edges: bool,
) -> Program:
    """For the addresses of the operands, the grads and the gradients, and the rows of the grads
    and then the sources."""
    builder, outputs = _Builder(sparse), len(layout.widths)
    read = [job for job in layout.jobs if job.reads != ONES and needs[job.source]]
    widths = {job.source: job.shape[0] * job.shape[1] for job in read}
    returned = [*widths, *[at for job in layout.jobs for at in job.weights if needs[at]]]
    place = {at: len(needs) + outputs + rank for rank, at in enumerate(returned)}
    for rank, (at, width) in enumerate(widths.items()):
        builder.targets[place[at]] = [outputs + rank, width]
    for job in layout.jobs:
        grad, grads = len(needs) + job.target, [place[at] for at in job.weights if needs[at]]
        if job.reads != ONES and needs[job.source]:
            result = place[job.source]
            goes = builder.goes(job, job.reads, result)
            builder.add(job, True, grad, result, goes, grads)
        elif grads:
            builder.add(job, True, grad, -1, NOWHERE, grads)
        if wants_edges and crosses(job):  # The kernel picks one of the two for each relation.
            builder.add(job, False, grad, -1, DOTS, [])
            builder.add(job, True, grad, -1, DOTS, [])
    return builder.finish(returned, len(widths))
