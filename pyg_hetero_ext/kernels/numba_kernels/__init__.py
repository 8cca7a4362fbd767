"""Numba kernels for the CPU. Sums run in a fixed order: no two threads write one cell."""

from pyg_hetero_ext.kernels.numba_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.numba_kernels.indexing import group_pairs, select_rows, sort_entries
from pyg_hetero_ext.kernels.numba_kernels.layout import transpose
from pyg_hetero_ext.kernels.numba_kernels.lookup import basis_products
from pyg_hetero_ext.kernels.numba_kernels.matmul import segment_products
from pyg_hetero_ext.kernels.numba_kernels.scan import compress
from pyg_hetero_ext.kernels.numba_kernels.sparse import sddmm, spmm

NAME = "numba"
SUPPORTS_HALF = False
LONGEST_SOFTMAX = 1024
