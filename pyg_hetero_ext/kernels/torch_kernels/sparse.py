"""Sparse-dense products."""

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.policy import TORCH as POLICY

GATHERED_ELEMENTS = 2**22
# MPS has no embedding_bag before torch 2.9.
DEVICES_WITH_BAG = ("cpu", "cuda")


def bag(x: Tensor, ptr: Tensor, col: Tensor, value: Tensor | None) -> Tensor:
    """A CSR product; ``embedding_bag`` is torch's fastest one."""
    if x.numel() == 0 or col.numel() == 0:
        return x.new_zeros(ptr.numel() - 1, x.size(1))
    if x.device.type in DEVICES_WITH_BAG:
        return torch._embedding_bag_forward_only(x, col, ptr, False, 0, False, value, True)[0]
    out, step = x.new_zeros(ptr.numel() - 1, x.size(1)), max(GATHERED_ELEMENTS // x.size(1), 1)
    row = torch.repeat_interleave(ptr.diff(), output_size=col.numel())
    for first in range(0, col.numel(), step):
        tile = slice(first, first + step)
        terms = x.index_select(0, col[tile])
        out.index_add_(0, row[tile], terms if value is None else terms.mul_(value[tile, None]))
    return out


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """``matrix @ x`` for ``x`` of shape [cols, width]."""
    pieces = matrix.cut(POLICY.longest_sum)
    if pieces is None:
        return _product(matrix, x, weight)
    return spmm(pieces.merge, _product(pieces.matrix, x, weight))


def _product(matrix: Csr, x: Tensor, weight: Tensor | None) -> Tensor:
    value = matrix.value
    if weight is not None:
        assert matrix.edge is not None
        weight = weight.index_select(0, matrix.edge)
        value = weight if value is None else weight.mul_(value)
    return bag(x, matrix.ptr, matrix.col, value)


def sddmm(matrix: Csr, a: Tensor, b: Tensor) -> Tensor:
    """``a[row] . b[col]`` for each entry; the entries' values play no part."""
    step = max(GATHERED_ELEMENTS // max(a.size(1), 1), 1)
    tiles = zip(matrix.rows().split(step), matrix.col.split(step), strict=True)
    return torch.cat([(a.index_select(0, i) * b.index_select(0, j)).sum(1) for i, j in tiles])
