"""Sparse products with a weight for each edge and head, as one product a head."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr


def _by_head(x: Tensor, heads: int) -> tuple[Tensor, ...]:
    return tuple(part.contiguous() for part in x.chunk(heads, 1))


def head_sums(spmm: Callable[..., Tensor], matrix: Csr, x: Tensor, weight: Tensor) -> Tensor:
    """``matrix @ x``, with an entry worth ``weight[its edge, head]`` in that head's columns."""
    parts = zip(_by_head(x, weight.size(1)), _by_head(weight, weight.size(1)), strict=True)
    sums = [spmm(matrix, part, own.view(-1)) for part, own in parts]
    return sums[0] if len(sums) == 1 else torch.cat(sums, 1)


def head_dots(
    sddmm: Callable[..., Tensor], matrix: Csr, a: Tensor, b: Tensor, heads: int
) -> Tensor:
    """[edges, heads]: ``a[row] . b[col]`` within each head's columns, at each entry's edge."""
    assert matrix.edge is not None
    dots = torch.stack([sddmm(matrix, *p) for p in zip(_by_head(a, heads), _by_head(b, heads))], 1)
    return torch.empty_like(dots).index_put_((matrix.edge,), dots)
