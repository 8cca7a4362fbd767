"""Triton kernels for CUDA. Sums run in a fixed order: there are no atomics."""

from functools import partial

from pyg_hetero_ext.kernels.lookup import sparse_basis_products
from pyg_hetero_ext.kernels.torch_kernels.indexing import group_pairs, select_rows, sort_entries
from pyg_hetero_ext.kernels.torch_kernels.layout import compress, transpose
from pyg_hetero_ext.kernels.triton_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.triton_kernels.matmul import segment_products
from pyg_hetero_ext.kernels.triton_kernels.sparse import sddmm, spmm

NAME = "triton"
SUPPORTS_HALF = True
LONGEST_SOFTMAX = 4096

basis_products = partial(sparse_basis_products, spmm, sddmm)
