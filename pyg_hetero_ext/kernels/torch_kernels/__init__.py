"""Kernels made of torch operations, for devices that have no others, and for very wide weights."""

from pyg_hetero_ext.kernels.torch_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.torch_kernels.matmul import segment_products
from pyg_hetero_ext.kernels.torch_kernels.sparse import sddmm, spmm

NAME = "torch"
SUPPORTS_HALF = False
TILE_ENTRIES = 2**22
LONGEST_SOFTMAX = 1024

__all__ = ["attention_backward", "attention_forward", "sddmm", "segment_products", "spmm"]
