"""The host's side of a linear call: allocate the results, list the addresses, launch."""

import functools
import math
from array import array
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.jobs import Layout, Scales
from pyg_hetero_ext.kernels.numba_kernels import items
from pyg_hetero_ext.kernels.numba_kernels.program import Program, backward_program, forward_program
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks
from pyg_hetero_ext.kernels.torch_kernels import linear as by_job
from pyg_hetero_ext.policy import NUMBA as POLICY

if TYPE_CHECKING:
    from pyg_hetero_ext.graph.topology import Topology

# A share sums about this many rows into one gradient before the shares are summed.
_SHARE_ROWS, _MOST_SHARES = 2**12, 256
_BLANK = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float, torch.double)}
_address, _shape = Tensor.data_ptr, attrgetter("shape")


def _addresses(operands: Sequence[Any]) -> tuple[list[int], tuple[int, ...], list[array]]:
    """The operands' addresses, which of them are sparse, and the tables that describe those."""
    if Csr not in map(type, operands):
        return list(map(_address, operands)), (), []
    tables = {
        at: array("q", [*map(_address, (x.ptr, x.col, x.value)), x.num_entries - 1, x.num_rows])
        for at, x in enumerate(operands)
        if isinstance(x, Csr) and x.value is not None
    }
    found = [
        tables[at].buffer_info()[0] if at in tables else _address(x)
        for at, x in enumerate(operands)
    ]
    return found, tuple(tables), list(tables.values())


@functools.lru_cache(256)
def _grouped(shapes: tuple[Sequence[int], ...]) -> tuple[list[tuple[int, ...]], list[int]]:
    """A stack for each distinct shape, and each tensor's place among all stacks' slices."""
    members: dict[Sequence[int], list[int]] = {}
    for at, shape in enumerate(shapes):
        members.setdefault(shape, []).append(at)
    order = [at for group in members.values() for at in group]
    stacks = [(len(group), *shape) for shape, group in members.items()]
    return stacks, sorted(range(len(order)), key=order.__getitem__)


def _allocate_alike(like: Tensor, shapes: tuple[Sequence[int], ...]) -> list[Tensor]:
    """Disjoint slices of a few buffers, which cost a third as much as tensors of their own."""
    stacks, places = _grouped(shapes)
    slices: list[Tensor] = []
    for count, rows, *rest in stacks:
        if count == 1 or count * rows * math.prod(rest) * like.itemsize >= POLICY.huge_pages_from:
            # Large storage is worth freeing by hand, which must not take another tensor's away.
            slices += [empty(like, rows, *rest) for _ in range(count)]
        else:  # Unsafe: each part has a version of its own.
            slices += like.new_empty(count * rows, *rest).unsafe_chunk(count)
    return list(map(slices.__getitem__, places))


def _allocate_rows(like: Tensor, rows: Sequence[int], widths: Sequence[int]) -> list[Tensor]:
    """Tables that may be edited in place. Many small ones share a buffer."""
    total = sum(rows)
    if len(rows) > 2 and len(set(widths)) == 1 and total * widths[0] < POLICY.own_buffer_from:
        return list(like.new_empty(total, widths[0]).unsafe_split_with_sizes(rows))
    return [empty(like, *shape) for shape in zip(rows, widths, strict=True)]


def _launch(
    program: Program,
    topology: "Topology | None",
    addresses: list[int],
    rows: Sequence[int],
    like: Tensor,
    factors: tuple[Tensor | None, ...],
) -> None:
    graph = (0, 0, 0, 0)
    if topology is not None:
        if "_starts" not in topology.__dict__:
            src, dst = topology.starts
            topology.__dict__.setdefault("_starts", array("q", src + dst + topology.edge_starts))
        starts = topology.__dict__["_starts"].buffer_info()[0]
        graph = (topology.index.data_ptr(), topology.num_edges, starts, topology.num_relations)
    _, table, num_items, num_targets, largest, _, scratch, _, _ = program
    counts = (table, num_items, num_targets, len(addresses), len(rows))
    given = [0 if factor is None else factor.data_ptr() for factor in factors]
    call = array("q", (*counts, *graph, *given, 0, 0, 0, 0, 0, *addresses, *rows))
    call.frombytes(bytes(8 * ((num_items + 1) * items.PLAN_SIZE + num_targets + 1)))
    address, dtype = call.buffer_info()[0], like.dtype
    items.plan(1, torch.float32, (), address)
    work, spread_work, buffered, longest, blocks = call[items.WORK : items.HEADER_SIZE]

    threads, shares = 1, min(longest // _SHARE_ROWS + 1, _MOST_SHARES)
    if work + spread_work >= 2 * POLICY.task_work:
        threads = torch.get_num_threads()
        # Each share prepares its weights anew, so large ones get few shares.
        shares = max(min(count_tasks(work), max(work // (8 * largest + 1), threads)), shares)
    partials = buffered + threads * scratch
    tensors = (empty(like, partials + (shares * largest if longest and shares > 1 else 0)),)
    sizes = (buffered, scratch, partials, largest)
    if threads == 1:
        items.run(1, dtype, tensors, address, items.MULTIPLY, items.SPREAD, shares, 2**40, *sizes)
        return
    for step, tasks in ((items.MULTIPLY, shares), (items.SPREAD, blocks + num_items)):
        items.run(tasks, dtype, tensors, address, step, step, shares, 1, *sizes, threads=threads)


def linear_forward(
    layout: Layout,
    topology: "Topology | None",
    operands: Sequence[Any],
    rows: Sequence[int],
    dtype: torch.dtype,
    scales: Scales,
    edge_weight: Tensor | None,
) -> list[Tensor]:
    """As the torch kernel does, but every tensor must have ``dtype``."""
    addresses, sparse, _keep = _addresses(operands)
    program, like = forward_program(layout, len(operands), sparse), _BLANK[dtype]
    if program.largest_block > POLICY.largest_weight:
        kit = kernels.backend(like.device)
        return by_job.linear_forward(
            kit, layout, topology, operands, rows, dtype, scales, edge_weight
        )
    outputs = _allocate_rows(like, rows, layout.widths)
    addresses += map(_address, outputs)
    _launch(program, topology, addresses, rows, like, (scales.src, scales.dst, edge_weight, None))
    return outputs


def linear_backward(
    layout: Layout,
    topology: "Topology | None",
    operands: Sequence[Any],
    grads: Sequence[Any],
    needs: tuple[bool, ...],
    dtype: torch.dtype,
    scales: Scales,
    edge_weight: Tensor | None,
    wants_edges: bool = False,
) -> tuple[list[Tensor | None], Tensor | None]:
    """As the torch kernel does, but every tensor must have ``dtype``."""
    addresses, sparse, _keep = _addresses(operands)
    program = backward_program(layout, needs, sparse, wants_edges)
    like = _BLANK[dtype]
    if program.largest_block > POLICY.largest_weight:
        given = (operands, grads, needs, dtype, scales, edge_weight, wants_edges)
        return by_job.linear_backward(kernels.backend(like.device), layout, topology, *given)
    rows = [0 if grad is None else grad.shape[0] for grad in grads]
    addresses += [0 if grad is None else grad.data_ptr() for grad in grads]
    shapes = tuple(map(_shape, map(operands.__getitem__, program.returned)))
    sources = shapes[: program.num_sources]
    rows += [shape[0] for shape in sources]
    if len(set(sources)) == 1 and sources[0].numel() * len(sources) < POLICY.own_buffer_from:
        results = _allocate_alike(like, shapes)
    else:
        results = [empty(like, *shape) for shape in sources]
        results += _allocate_alike(like, shapes[len(sources) :])
    to_edges = torch.empty_like(edge_weight) if wants_edges and edge_weight is not None else None
    addresses += map(_address, results)
    _launch(
        program, topology, addresses, rows, like, (scales.src, scales.dst, edge_weight, to_edges)
    )
    return list(map(dict(zip(program.returned, results)).get, range(len(needs)))), to_edges
