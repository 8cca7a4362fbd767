"""``segment_matmul``: runs of rows, each multiplied by its own matrix."""

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_float, check_index, check_shape, check_tensor, product_dtype
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.kernels.jobs import SRC_SLOTS
from pyg_hetero_ext.ops.library import apply
from pyg_hetero_ext.ops.linear import Linear
from pyg_hetero_ext.ops.operator import Call
from pyg_hetero_ext.tracing import constant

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
    spec = ("segments", constant(count), constant(width_in), constant(width_out))
    out = apply(spec, [inputs, other], [ptr], [inputs.shape[0]], product_dtype(other))[0]
    if bias is not None:
        check_float("bias", bias, other)
        check_shape("bias", bias, count, width_out)
        out += segment_matmul(bias.new_ones(out.size(0), 1), ptr, bias.unsqueeze(1))
    return out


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


class _Segments(Linear, name="segments"):
    def __init__(self, count: int, width_in: int, width_out: int) -> None:
        job = (SRC_SLOTS, 0, SRC_SLOTS, 0, (1,), (1, width_in, width_out), False, 0, count)
        super().__init__((), 0, (), [(0, width_out)], [job])

    def topology(self, call: Call) -> Topology:
        found = _segments(tuple(call.edges[0].tolist()), call.sizes[0], call.device)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured.add(found)
        return found
