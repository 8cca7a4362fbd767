"""Kernels made of torch operations, for devices that have no others.

They use no operator that MPS lacks in torch 2.7, such as ``index_copy_`` or ``segment_reduce``.
"""

import sys
from functools import partial

from pyg_hetero_ext.kernels import heads
from pyg_hetero_ext.kernels.dense import add_picked, add_rows, matmul
from pyg_hetero_ext.kernels.lookup import sparse_basis_products
from pyg_hetero_ext.kernels.torch_kernels import linear
from pyg_hetero_ext.kernels.torch_kernels.additive import additive_gradients, additive_scores
from pyg_hetero_ext.kernels.torch_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.torch_kernels.indexing import sort_edges
from pyg_hetero_ext.kernels.torch_kernels.sparse import sddmm, spmm
from pyg_hetero_ext.policy import TORCH as POLICY

NAME = "torch"
SUPPORTS_HALF = False

linear_forward = partial(linear.linear_forward, sys.modules[__name__])
linear_backward = partial(linear.linear_backward, sys.modules[__name__])
basis_products = partial(sparse_basis_products, spmm, sddmm)
head_sums, head_dots = partial(heads.head_sums, spmm), partial(heads.head_dots, sddmm)
