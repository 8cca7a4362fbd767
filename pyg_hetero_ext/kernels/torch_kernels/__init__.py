"""Kernels made of torch operations, for devices that have no others, and for very wide weights."""

from functools import partial

from pyg_hetero_ext.kernels.lookup import sparse_basis_products
from pyg_hetero_ext.kernels.torch_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.torch_kernels.indexing import group_pairs, select_rows, sort_entries
from pyg_hetero_ext.kernels.torch_kernels.layout import compress, transpose
from pyg_hetero_ext.kernels.torch_kernels.matmul import segment_products
from pyg_hetero_ext.kernels.torch_kernels.sparse import sddmm, spmm

NAME = "torch"
SUPPORTS_HALF = False
LONGEST_SOFTMAX = 1024

basis_products = partial(sparse_basis_products, spmm, sddmm)
