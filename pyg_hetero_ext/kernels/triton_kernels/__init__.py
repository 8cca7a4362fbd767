"""Triton kernels for CUDA. Sums run in a fixed order: there are no atomics."""

from torch import mm as matmul

from pyg_hetero_ext.kernels.dense import add_picked, add_rows
from pyg_hetero_ext.kernels.triton_kernels.attention import attention_backward, attention_forward
from pyg_hetero_ext.kernels.triton_kernels.indexing import sort_edges
from pyg_hetero_ext.kernels.triton_kernels.linear import linear_backward, linear_forward
from pyg_hetero_ext.kernels.triton_kernels.lookup import basis_products
from pyg_hetero_ext.kernels.triton_kernels.pairs import (
    additive_gradients,
    additive_scores,
    head_dots,
    head_sums,
)
from pyg_hetero_ext.kernels.triton_kernels.sparse import sddmm, spmm
from pyg_hetero_ext.policy import TRITON as POLICY

NAME = "triton"
SUPPORTS_HALF = True
