"""Rows that are each multiplied by the matrix of their segment, or of their type."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat
from operator import lt
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import (
    check_float,
    check_index,
    check_ranges,
    check_shape,
    check_tensor,
    product_dtype,
)
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wiring, check_size
from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.kernels.jobs import DST_NODES, SRC, SRC_NODES, SRC_SLOTS
from pyg_hetero_ext.ops.library import apply
from pyg_hetero_ext.ops.linear import Linear
from pyg_hetero_ext.ops.operator import Call, Grads, edge_relations
from pyg_hetero_ext.ops.twin import EdgeList, checked, typed_times
from pyg_hetero_ext.tracing import constant, is_traced

_captured: set[Topology] = set()  # A CUDA graph reads their tables for as long as it is replayed.


def segment_matmul(
    inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None = None
) -> Tensor:
    """``out[ptr[r]:ptr[r + 1]] = inputs[ptr[r]:ptr[r + 1]] @ other[r] + bias[r]``.

    Args:
        inputs: [rows, in].
        ptr: [segments + 1] integers that rise from 0 to ``rows``. It may stay on the CPU, which
            spares a GPU the wait for reading it.
        other: [segments, in, out].
        bias: [segments, out].
    """
    if not _is_usual(inputs, ptr, other):
        check_tensor("other", other)
        check_shape("other", other, "segments", "in", "out")
        check_float("inputs", inputs, other)
        check_shape("inputs", inputs, "rows", other.size(1))
        check_index("ptr", ptr)
        check_shape("ptr", ptr, other.size(0) + 1)
    count, width_in, width_out = other.shape
    operands = [inputs, other]
    if bias is not None:
        check_float("bias", bias, other)
        check_shape("bias", bias, count, width_out)
        operands.append(bias)
    spec = ("segments", constant(count), constant(width_in), constant(width_out), bias is not None)
    return apply(spec, operands, [ptr], [inputs.shape[0]], product_dtype(other))[0]


def _is_usual(inputs: Any, ptr: Any, other: Any) -> bool:
    """Whether all checks would pass; on a GPU, making them costs as much as a small product."""
    if not (isinstance(inputs, Tensor) and isinstance(ptr, Tensor) and isinstance(other, Tensor)):
        return False
    return (
        (inputs.ndim, ptr.ndim, other.ndim, ptr.dtype) == (2, 1, 3, torch.long)
        and (ptr.shape[0] - 1, inputs.shape[1]) == other.shape[:2]
        and (inputs.dtype, inputs.device) == (other.dtype, other.device)
        and inputs.is_floating_point()
    )


@functools.lru_cache(256)
def _segments(ptr: tuple[int, ...], num_rows: int, device: torch.device) -> Topology:
    if num_rows >= INDEX_LIMIT:
        raise ValueError(f"inputs has {num_rows:,} rows; the limit is {INDEX_LIMIT:,}")
    for at, (start, stop) in enumerate(pairwise(ptr)):
        if stop < start:
            raise ValueError(f"ptr decreases from {start} to {stop} at position {at + 1}")
    if ptr[0] != 0 or ptr[-1] != num_rows:
        raise ValueError(
            f"ptr must run from 0 to the {num_rows} rows of inputs, got {ptr[0]} to {ptr[-1]}"
        )
    return Topology.of_slots(list(ptr), device)


def _find_segments(ptr: Sequence[int], call: Call) -> Topology:
    found = _segments(tuple(ptr), call.sizes[0], call.device)
    if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured.add(found)
    return found


class _Segments(Linear, name="segments"):
    """The operands are the rows, the matrices and perhaps the biases.

    Only one job may write a table of slots, so the biases go to a second, from a column of ones.
    """

    def __init__(self, count: int, width_in: int, width_out: int, has_bias: bool = False) -> None:
        jobs = [(SRC_SLOTS, 0, SRC_SLOTS, 0, (1,), (1, width_in, width_out), False, 0, count)]
        if has_bias:
            jobs.append((SRC_SLOTS, 3, SRC_SLOTS, 1, (2,), (1, 1, width_out), False, 0, count))
        super().__init__((), 0, (), [(0, width_out)] * len(jobs), jobs)
        self.outputs, self.uses = self.outputs[:1], [list(range(2 + has_bias))]

    def topology(self, call: Call) -> Topology:
        return _find_segments(call.edges[0].tolist(), call)

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        if len(operands) == 2:
            return super().forward(call, operands)
        ones = operands[0].new_ones(call.sizes[0], 1, dtype=call.working)
        products, biases = super().forward(call, [*operands, ones])[0]
        return [products.add_(biases)], [ones]

    def backward(
        self,
        call: Call,
        operands: list[Any],
        saved: Sequence[Tensor],
        grads: Grads,
        live: tuple[bool, ...],
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        if not saved:
            return super().backward(call, operands, saved, grads, live, needs)
        both = (True in needs[:2], needs[2])
        given = ([*operands, *saved], (), [*grads, *grads], both, (*needs, False))
        return super().backward(call, *given)[:3]

    def edge_lists(self, call: Call) -> list[EdgeList]:
        if call.topology is not None:
            return _typed(call.topology.slot_relations(SRC).long())
        rows, ends = torch.arange(call.sizes[0], device=call.device), call.edges[0][1:]
        return _typed((rows.unsqueeze(1) >= ends.to(call.device)).sum(1))

    def twin(self, call: Call, graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        (x, weight, *bias), types = operands, graph[0].src
        out = typed_times(x, types, weight, self.layout.jobs[0])
        return [out + bias[0].index_select(0, types) if bias else out]


def _typed(types: Tensor) -> list[EdgeList]:
    """For a twin, which needs only each row's type."""
    return [EdgeList(types, types, 0, 0)]


def typed_matmul(x: Tensor, type_vec: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``x[i] @ weight[type_vec[i]] + bias[type_vec[i]]``. The caller checks all but the types."""
    if not is_traced() and _is_tiny(x, type_vec, weight):
        return _by_row(x, type_vec, weight, bias)
    spec = ("typed rows", *[constant(size) for size in weight.shape], bias is not None)
    operands = [x, weight] if bias is None else [x, weight, bias]
    return apply(spec, operands, [type_vec], [x.shape[0]], product_dtype(weight))[0]


def _is_tiny(x: Tensor, type_vec: Tensor, weight: Tensor) -> bool:
    rows, (_, width_in, width_out) = x.shape[0], weight.shape
    policy = kernels.backend(x.device).POLICY
    is_small = rows <= policy.tiny_rows and 0 < rows * width_in * width_out <= policy.tiny_cells
    return is_small and weight.itemsize >= 4 and type_vec.itemsize >= 4


def _by_row(x: Tensor, type_vec: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    try:
        matrices = weight.index_select(0, type_vec)
    except (IndexError, RuntimeError):
        check_ranges([("type_vec", "type", type_vec, weight.size(0))])
        raise
    out = torch.bmm(x.unsqueeze(1), matrices).squeeze(1)
    return out if bias is None else out + bias.index_select(0, type_vec).to(out.dtype)


class _TypeWiring(Wiring):
    """A type vector as a graph, so that kernels gather and scatter the rows as they go.

    Each row has a self-loop in the relation of its type. In one more relation, it has an edge from
    the node with its type's number, which brings the bias.
    """

    def __init__(self, count: int) -> None:
        super().__init__([("type_vec", 0, 0, False, False, False)])
        self.count, self.form, self.is_plain = count, ("typed rows", count), False

    def build(self, tensors: Sequence[Tensor], joined: Tensor, *_: Any) -> Topology | None:
        types, num_rows = joined.long(), joined.shape[0]
        check_size(2 * num_rows)
        rows = torch.arange(num_rows, device=types.device)
        pairs = torch.cat([rows, types, rows, rows]).view(2, -1)
        relation = torch.constant_pad_nd(types, (0, num_rows), self.count)
        found = kernels.backend(types.device).sort_edges(pairs, [0] * (self.count + 2), relation)
        return None if found is None else Topology(*found)

    def fits(self, topology: Topology, sizes: Sequence[int]) -> bool:
        return topology.bounds[SRC][-1] <= self.count

    def refuse(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> IndexError:
        check_ranges([("type_vec", "type", tensors[0], self.count)])
        return IndexError(f"type_vec holds a type outside the range [0, {self.count})")


class _TypedRows(Linear, name="typed rows"):
    """Runs as ``_Segments`` whenever the types are sorted, which needs no graph."""

    def __init__(self, count: int, width_in: int, width_out: int, has_bias: bool) -> None:
        ends = (SRC_NODES, 0, DST_NODES, 0)
        jobs: list[Any] = [(*ends, (1,), (1, width_in, width_out), False, 0, count)]
        if has_bias:
            jobs.append((SRC_NODES, 2, DST_NODES, 0, (), (1, width_out, width_out), False, count))
        super().__init__((), 0, (), [(0, width_out)], jobs)
        self.count, self.wiring = count, _TypeWiring(count)
        self.segments = _Segments(count, width_in, width_out, has_bias)

    def topology(self, call: Call) -> Topology | None:
        types, lengths = torch.unique_consecutive(call.edges[0], return_counts=True)
        if types.shape[0] <= self.count:
            listed = types.tolist()
            if all(map(lt, [-1, *listed], [*listed, self.count])):
                sizes = map(dict(zip(listed, lengths.tolist())).get, range(self.count), repeat(0))
                return _find_segments([0, *accumulate(sizes)], call)
        return super().topology(call)

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        run = super().forward if call.topology.num_edges else self.segments.forward
        return run(call, operands)

    def backward(self, call: Call, *arguments: Any) -> list[Tensor | None]:
        run = super().backward if call.topology.num_edges else self.segments.backward
        return run(call, *arguments)

    def edge_lists(self, call: Call) -> list[EdgeList]:
        if call.topology is None:
            return _typed(checked(call.edges[0], self.count))
        if call.topology.num_edges:
            return _typed(edge_relations(call.topology)[: call.sizes[0]])
        return self.segments.edge_lists(call)

    def twin(self, call: Call, graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        return self.segments.twin(call, graph, operands)
