"""Numba kernels for the CPU. Sums run in a fixed order: no two threads write one cell."""

from pyg_hetero_ext.kernels.numba_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.numba_kernels.matmul import segment_products
from pyg_hetero_ext.kernels.numba_kernels.scan import compress
from pyg_hetero_ext.kernels.numba_kernels.sparse import sddmm, spmm
from pyg_hetero_ext.kernels.numba_kernels.transpose import transpose

NAME = "numba"
SUPPORTS_HALF = False
TILE_ENTRIES = 2**19
LONGEST_SOFTMAX = 4096

__all__ = [
    "attention_backward",
    "attention_forward",
    "compress",
    "sddmm",
    "segment_products",
    "spmm",
    "transpose",
]
