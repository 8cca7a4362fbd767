"""Copies of a matrix in another layout."""

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, offsets


def transpose(x: Tensor) -> Tensor:
    return x.mT.clone(memory_format=torch.contiguous_format)


def compress(x: Tensor, max_density: float) -> Csr | None:
    """The non-zeros of ``x``, or ``None`` if there are too many."""
    lengths = x.count_nonzero(1)
    if lengths.sum() > x.numel() * max_density:
        return None
    row, col = x.nonzero(as_tuple=True)
    return Csr(offsets(lengths), col.int(), x.size(1), x[row, col])
