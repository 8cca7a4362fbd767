"""``x @ weight``, skipping the zeros of ``x`` or using the faster dense kernel where that pays."""

from functools import lru_cache, partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.dense import beats_blas
from pyg_hetero_ext.kernels.segments import Rows, Segments, products
from pyg_hetero_ext.ops.multilinear import Multilinear
from pyg_hetero_ext.ops.operator import Call, Operands
from pyg_hetero_ext.ops.precision import for_product
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.plan.graph import Graph, Options


def densify(x: Tensor) -> Tensor:
    return x if x.layout == torch.strided else x.to_dense()


def project(
    x: Tensor,
    features: Features | None,
    weight: Tensor,
    base: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """``x @ weight``, added in place to ``base`` if given; ``features`` is ``Features.of(x)``.

    A ``transposed`` weight is [out, in], as linear layers store it.
    """
    weight = for_product(weight)
    if features is None:
        x = for_product(densify(x))
        if not beats_blas(x.size(0), weight):
            if base is not None:
                return base.addmm_(x, weight.t() if transposed else weight)
            return F.linear(x, weight) if transposed else torch.mm(x, weight)
    product = _transposed_product if transposed else _product
    out = product(Graph(Options()), x, weight, features=features)
    return out if base is None else base.add_(out)


def sparse_product(backend: ModuleType, matrix: Csr, weight: Tensor, transposed: bool) -> Tensor:
    """``matrix @ weight``, with the weights of several relations one below the other."""
    weight = backend.transpose(weight) if transposed else weight
    return backend.spmm(matrix, weight.flatten(0, -2))


def sparse_weight_grad(
    backend: ModuleType, matrix: Csr, weight: Tensor, grad: Tensor, transposed: bool
) -> Tensor:
    found = backend.spmm(matrix.transposed, grad)
    if transposed:
        return backend.transpose(found.view(weight.mT.shape))
    return found.resize_(weight.shape)


@lru_cache(64)
def _one_segment(rows: int) -> Segments:
    return Segments([rows], [0], 1) if rows else Segments([], [], 1)


def _partials(
    transposed: bool, backend: ModuleType, call: Call, x: Tensor, weight: Tensor, grad: Tensor
) -> Operands:
    matrix = None if call.features is None else call.features.matrix(weight.dtype)
    if matrix is None:
        segments, rows = _one_segment(x.size(0)), Rows(x.to(weight.dtype).contiguous())
        return products(backend, segments, rows, weight, Rows(grad), call.flags, transposed)
    return (
        None,
        sparse_weight_grad(backend, matrix, weight, grad, transposed) if call.flags[1] else None,
        sparse_product(backend, matrix, weight, transposed) if call.flags[2] else None,
    )


def _allocate(transposed: bool, _: Graph, x: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(x.size(0), weight.size(0 if transposed else 1))


_product, _transposed_product = (
    Multilinear(name, partial(_partials, transposed), partial(_allocate, transposed))
    for name, transposed in (("project", False), ("project_transposed", True))
)
