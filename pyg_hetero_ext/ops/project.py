"""``x @ weight``, skipping the zeros of ``x`` or using the faster dense kernel where that pays."""

from functools import lru_cache
from types import ModuleType

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.dense import beats_blas
from pyg_hetero_ext.kernels.segments import Rows, Segments
from pyg_hetero_ext.ops.multilinear import Multilinear
from pyg_hetero_ext.ops.operator import Call, Operands
from pyg_hetero_ext.ops.precision import for_product
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.plan.graph import Graph, Options


def densify(x: Tensor) -> Tensor:
    return x if x.layout == torch.strided else x.to_dense()


def project(
    x: Tensor, features: Features | None, weight: Tensor, base: Tensor | None = None
) -> Tensor:
    """``x @ weight``, added in place to ``base`` if given; ``features`` is ``Features.of(x)``."""
    weight = for_product(weight)
    if features is None:
        x = for_product(densify(x))
        if not beats_blas(x.size(0), weight):
            return torch.mm(x, weight) if base is None else base.addmm_(x, weight)
    out = _product(Graph(Options()), x, weight, features=features)
    return out if base is None else base.add_(out)


@lru_cache(64)
def _one_segment(rows: int) -> Segments:
    return Segments([rows], [0], 1) if rows else Segments([], [], 1)


def _partials(backend: ModuleType, call: Call, x: Tensor, weight: Tensor, grad: Tensor) -> Operands:
    matrix = None if call.features is None else call.features.matrix(weight.dtype)
    _, wants_weight, wants_out = call.flags
    if matrix is None:
        rows = Rows(x.to(weight.dtype).contiguous()), None if grad is None else Rows(grad)
        to_x, outer, out = backend.segment_products(
            _one_segment(x.size(0)), rows[0], weight[None, None], rows[1], call.flags
        )
        return to_x, None if outer is None else outer.resize_(weight.shape), out
    return (
        None,
        backend.spmm(matrix.transposed, grad) if wants_weight else None,
        backend.spmm(matrix, weight) if wants_out else None,
    )


def _allocate(_: Graph, x: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(x.size(0), weight.size(1))


_product = Multilinear("project", _partials, _allocate)
