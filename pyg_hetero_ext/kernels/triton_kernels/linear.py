"""Linear calls: find the program, make its buffers, and replay its launches.

The torch kernels document the arguments.
"""

import functools
import sys
import weakref
from collections.abc import Sequence
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyg_hetero_ext.kernels import streams
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import SRC_SLOTS, Layout, Scales, crosses
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.kernels.torch_kernels import linear as one_by_one
from pyg_hetero_ext.kernels.triton_kernels import blas
from pyg_hetero_ext.kernels.triton_kernels.entries import entry_values
from pyg_hetero_ext.kernels.triton_kernels.matmul import float32_setting
from pyg_hetero_ext.kernels.triton_kernels.planner import plan
from pyg_hetero_ext.kernels.triton_kernels.program import Program
from pyg_hetero_ext.kernels.triton_kernels.sparse import entry_dots

if TYPE_CHECKING:
    from pyg_hetero_ext.graph.topology import Topology

# Without a topology to own them, only recent programs are kept, and those that a CUDA graph reads.
_recent_plan = functools.lru_cache(64)(plan)
_captured: set[Program] = set()
_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


def _kit() -> ModuleType:
    return sys.modules["pyg_hetero_ext.kernels.triton_kernels"]


@memoised
def _programs(topology: "Topology") -> dict[tuple[weakref.ref[Layout], Any], Program | None]:
    """Layouts are held weakly, because a graph may outlive many models."""
    return {}


def _program(
    layout: Layout,
    topology: "Topology | None",
    operands: Sequence[Any],
    rows: tuple[int, ...],
    dtype: torch.dtype,
    scales: Scales,
    edge_weight: Tensor | None,
    needs: tuple[bool, ...] | None = None,
    wants_edges: bool = False,
) -> Program | None:
    """``None`` for a call that the kernels do not take: one with sparse or empty matrices."""
    if Csr in map(type, operands) or not layout.jobs:
        return None
    device = operands[0].device
    key = (
        tuple(map(_shape, operands)),
        tuple(map(_dtype, operands)),
        rows,
        device,
        dtype,
        dtype is torch.float32 and float32_setting() in ("tf32", True),
        (scales.src is not None, scales.dst is not None),
        edge_weight is not None,
        needs,
        wants_edges,
    )
    if operands[0].is_cuda:
        streams.notice(operands[0])
    if topology is None:
        program = _recent_plan(layout, None, key)
        if program and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured.add(program)
        return program
    known = _programs(topology)
    program = known.get((weakref.ref(layout), key))
    if program is None:
        for old in list(known):
            if old[0]() is None:
                known.pop(old, None)
        program = known.setdefault((weakref.ref(layout), key), plan(layout, topology, key))
    return program


def _run(
    program: Program,
    inputs: Sequence[Any],
    found: list[Any],
    scales: Scales,
    edge_weight: Tensor | None,
) -> dict[str, Tensor]:
    """Puts the results in ``found``, and returns all buffers."""
    buffers, dtype = program.tables.copy(), program.dtype
    like = buffers[""]
    if streams.several:
        streams.use(program, None, (program.tables, program.entries))
    for name, joined in program.inputs.items():
        parts = [*map(inputs.__getitem__, joined.firsts)]
        if joined.flattened:
            parts = [part.view(-1) for part in parts]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        buffers[name] = whole if joined.dtype in (None, whole.dtype) else whole.to(dtype)
    if program.scratch:
        sizes = list(program.scratch.values())
        whole = like.new_empty(sum(sizes))
        split = whole.split_with_sizes(sizes) if len(sizes) > 1 else [whole]
        buffers.update(zip(program.scratch, split))
    if program.partials:
        buffers["partials"] = buffers["partials"].new_empty(program.partials)
    if program.has_values and program.entries is not None:
        last = program.last_values
        if last is None or last[0]() is not scales:
            factors = (scales.src, scales.dst, edge_weight)
            last = weakref.ref(scales), entry_values(program.entries, *factors, sum_dtype(dtype))
            if streams.several and edge_weight is None:
                streams.built(last[1], None, last[1])
            program.last_values = last if edge_weight is None else None
        elif streams.several:
            streams.use(last[1], None, last[1])
        buffers["values"] = last[1]
    for name, joined in program.results.items():
        count = len(joined.firsts)
        if not joined.stacked:
            whole = like.new_empty((joined.num_rows, *joined.row_shape), dtype=joined.dtype)
            split = [whole] if count == 1 else whole.unsafe_split_with_sizes(joined.sizes)
        else:
            shape = joined.row_shape if count == 1 else (count, *joined.row_shape)
            whole = like.new_empty(shape, dtype=joined.dtype)
            split = [whole] if count == 1 else whole.unbind()
        buffers[name] = whole
        for at, part in zip(joined.firsts, split):
            found[at] = part
    for kernel, programs, pick, scalars, config in program.launches:
        kernel(programs, pick(buffers), scalars, config)
    return buffers


def linear_forward(
    layout: Layout,
    topology: "Topology | None",
    operands: Sequence[Any],
    rows: Sequence[int],
    dtype: torch.dtype,
    scales: Scales,
    edge_weight: Tensor | None,
) -> list[Tensor]:
    program = _program(layout, topology, operands, tuple(rows), dtype, scales, edge_weight)
    if program is None:
        given = (layout, topology, operands, rows, dtype, scales, edge_weight)
        return one_by_one.linear_forward(_kit(), *given)
    outputs: list[Any] = [None] * len(rows)
    _run(program, operands, outputs, scales, edge_weight)
    if program.alone:
        blas.forward(program, operands, outputs, rows)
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
    rows = tuple([0 if grad is None else grad.size(0) for grad in grads])
    wants_edges = wants_edges and edge_weight is not None
    program = None
    # The edges' gradient needs each product to come after the sum along edges.
    if not wants_edges or not any(
        [job.weights and job.reads >= SRC_SLOTS and crosses(job) for job in layout.jobs]
    ):
        options = (dtype, scales, edge_weight, tuple(needs), wants_edges)
        program = _program(layout, topology, operands, rows, *options)
    if program is None:
        given = (layout, topology, operands, grads, needs, dtype, scales, edge_weight)
        return one_by_one.linear_backward(_kit(), *given, wants_edges)
    found: list[Any] = [None] * len(operands)
    buffers = _run(program, [*operands, *grads], found, scales, edge_weight)
    to_edges = None
    if wants_edges and edge_weight is not None:
        to_edges = _edge_grads(program, buffers, operands, scales, edge_weight)
        found = [grad if needed else None for grad, needed in zip(found, needs)]
    del buffers
    if program.alone:
        blas.backward(program, operands, grads, needs, found)
    for at in program.irregular:
        grad, operand = found[at], operands[at]
        grad = grad if grad.shape == operand.shape else grad.view(operand.shape)
        found[at] = grad.to(operand.dtype)
    return found, to_edges


def _edge_grads(
    program: Program,
    buffers: dict[str, Tensor],
    operands: Sequence[Tensor],
    scales: Scales,
    edge_weight: Tensor,
) -> Tensor:
    """An edge is an entry of a spread: its gradient is that entry's term times its source's row."""
    entries, dtype = program.entries, program.dtype
    # Entries that are no edges have the number -1, and so land in a spare last element.
    grad = edge_weight.new_zeros(edge_weight.numel() + 1)
    if entries is None:
        return grad[:-1]
    values = entry_values(entries, scales.src, scales.dst, None, sum_dtype(dtype))
    for name, spread in program.spreads.items():
        some = spread.entries
        ptr = entries.ptr[spread.first_row : spread.first_row + spread.num_rows + 1]
        row = torch.repeat_interleave(ptr.diff(), output_size=some.stop - some.start)
        col, terms = entries.col[some], buffers[spread.x]
        if spread.more:
            num_terms = terms.numel() // spread.width
            col = torch.where(col < 0, num_terms + ~col, col)
            terms = torch.cat([terms[: num_terms * spread.width], buffers[spread.more].view(-1)])
        sources = torch.cat([operands[at] for at in program.results[name].firsts])
        sources = sources.flatten(1).to(dtype)
        dots = entry_dots(row, col, sources, terms).mul_(values[some])
        grad[entries.factors[3 * some.start + 2 : 3 * some.stop : 3]] = dots.to(grad.dtype)
    return grad[:-1]
