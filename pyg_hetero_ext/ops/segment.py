"""``segment_matmul``: runs of rows, each multiplied by its own matrix."""

from types import ModuleType

from torch import Tensor

from pyg_hetero_ext.checks import check_float, check_index, check_shape, check_tensor
from pyg_hetero_ext.kernels.segments import Rows, products
from pyg_hetero_ext.ops.multilinear import Multilinear
from pyg_hetero_ext.ops.operator import Call, Operands
from pyg_hetero_ext.ops.precision import for_product
from pyg_hetero_ext.plan.graph import Graph, Options
from pyg_hetero_ext.plan.relational import build_segments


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
    check_tensor("other", other)
    check_shape("other", other, "segments", "in", "out")
    check_float("inputs", inputs, other)
    check_shape("inputs", inputs, "rows", other.size(1))
    check_index("ptr", ptr)
    check_shape("ptr", ptr, other.size(0) + 1)
    if bias is not None:
        check_float("bias", bias, other)
        check_shape("bias", bias, other.size(0), other.size(2))
    graph = Graph(Options(inputs.size(0)), [ptr])
    out = _product(graph, for_product(inputs), for_product(other))
    if bias is not None:
        out += _product(graph, out.new_ones(out.size(0), 1), for_product(bias).unsqueeze(1))
    return out


def _partials(
    backend: ModuleType, call: Call, inputs: Tensor, other: Tensor, grad: Tensor | None
) -> Operands:
    segments = call.graph.plan(build_segments)
    return products(backend, segments, Rows(inputs), other, Rows(grad), call.flags, False)


def _allocate(_: Graph, inputs: Tensor, other: Tensor) -> Tensor:
    return other.new_empty(inputs.size(0), other.size(2))


_product = Multilinear("segment_matmul", _partials, _allocate)
