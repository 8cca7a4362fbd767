"""Numba kernels for the CPU. Sums run in a fixed order: no two threads write one cell."""

from pyg_hetero_ext.kernels.dense import matmul
from pyg_hetero_ext.kernels.numba_kernels.additive import additive_gradients, additive_scores
from pyg_hetero_ext.kernels.numba_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.numba_kernels.heads import head_dots, head_sums
from pyg_hetero_ext.kernels.numba_kernels.indexing import sort_edges
from pyg_hetero_ext.kernels.numba_kernels.linear import linear_backward, linear_forward
from pyg_hetero_ext.kernels.numba_kernels.lookup import basis_products
from pyg_hetero_ext.kernels.numba_kernels.scan import compress
from pyg_hetero_ext.kernels.numba_kernels.sparse import add_picked, add_rows, sddmm, spmm
from pyg_hetero_ext.policy import NUMBA as POLICY

NAME = "numba"
SUPPORTS_HALF = False
