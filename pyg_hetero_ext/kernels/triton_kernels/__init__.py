"""Triton kernels for CUDA. Sums run in a fixed order: there are no atomics."""

from pyg_hetero_ext.kernels.triton_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.triton_kernels.matmul import segment_products
from pyg_hetero_ext.kernels.triton_kernels.sparse import sddmm, spmm

NAME = "triton"
SUPPORTS_HALF = True
TILE_ENTRIES = 2**25
LONGEST_SOFTMAX = 4096

__all__ = ["attention_backward", "attention_forward", "sddmm", "segment_products", "spmm"]
