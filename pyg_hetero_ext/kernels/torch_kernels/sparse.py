"""Sparse-dense products."""

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, Pieces, count_up
from pyg_hetero_ext.kernels.memo import memoised

# Up to this many float32 terms, a running sum stays within 1e-5 even if all terms are equal.
_LONGEST_SUM = 512
_GATHERED_ELEMENTS = 2**22


def bag(x: Tensor, ptr: Tensor, col: Tensor, value: Tensor | None) -> Tensor:
    """A CSR product; ``embedding_bag`` is torch's fastest one."""
    if x.numel() == 0 or col.numel() == 0:
        return x.new_zeros(ptr.numel() - 1, x.size(1))
    return torch._embedding_bag_forward_only(x, col, ptr, False, 0, False, value, True)[0]


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    """``matrix @ x`` for ``x`` of shape [cols, width]."""
    if matrix.num_entries <= _LONGEST_SUM or matrix.longest <= _LONGEST_SUM:
        return _product(matrix, x, weight)
    rest, hubs, pieces = _set_hubs_apart(matrix)
    sums = spmm(pieces.merge, _product(pieces.matrix, x, weight))
    return _product(rest, x, weight).index_copy_(0, hubs, sums)


def _product(matrix: Csr, x: Tensor, weight: Tensor | None) -> Tensor:
    value = matrix.value
    if weight is not None:
        assert matrix.edge is not None
        weight = weight.index_select(0, matrix.edge)
        value = weight if value is None else weight.mul_(value)
    return bag(x, matrix.ptr, matrix.col, value)


@memoised
def _set_hubs_apart(matrix: Csr) -> tuple[Csr, Tensor, Pieces]:
    lengths = matrix.lengths()
    is_hub = lengths > _LONGEST_SUM
    hubs = is_hub.nonzero().view(-1)
    rest = matrix.select(count_up(0, matrix.num_rows, hubs), lengths.masked_fill(is_hub, 0))
    return rest, hubs, matrix.select(hubs).pieces(_LONGEST_SUM)


def sddmm(matrix: Csr, a: Tensor, b: Tensor) -> Tensor:
    """``a[row] . b[col]`` for each entry; the entries' values play no part."""
    step = max(_GATHERED_ELEMENTS // max(a.size(1), 1), 1)
    tiles = zip(matrix.rows().split(step), matrix.col.split(step), strict=True)
    return torch.cat([(a.index_select(0, i) * b.index_select(0, j)).sum(1) for i, j in tiles])
