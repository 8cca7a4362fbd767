"""The forward kernels in operations that autograd can differentiate, to any order.

Operators run on these for their second derivatives. Unlike the others, they store a row per edge.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import softmax

from pyg_hetero_ext.kernels import heads
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.lookup import Lookup
from pyg_hetero_ext.kernels.softmax import Logits, Softmax
from pyg_hetero_ext.kernels.torch_kernels import linear
from pyg_hetero_ext.policy import Policy

SUPPORTS_HALF = False
POLICY = Policy(2**31, 2**31)

matmul = torch.mm
linear_forward = partial(linear.linear_forward, sys.modules[__name__])


def _sum_rows(matrix: Csr, terms: Tensor) -> Tensor:
    return terms.new_zeros(matrix.num_rows, *terms.shape[1:]).index_add(0, matrix.rows(), terms)


def spmm(matrix: Csr, x: Tensor, weight: Tensor | None = None) -> Tensor:
    terms = x.index_select(0, matrix.col)
    for factor in (matrix.value, None if weight is None else weight[matrix.edge]):
        terms = terms if factor is None else terms * factor.unsqueeze(1)
    return _sum_rows(matrix, terms)


head_sums = partial(heads.head_sums, spmm)


def attention_weights(
    src: Tensor, dst: Tensor, edge: Tensor, logits: Logits, first: int = 0
) -> Tensor:
    """[edges, heads], after dropout. For the mask, the edge numbers count from ``first``."""
    logit = logits.src.index_select(0, src) + logits.dst.index_select(0, dst)
    if logits.edge is not None:
        logit = logit + logits.edge.index_select(0, edge)
    alpha = softmax(F.leaky_relu(logit, logits.slope), dst.long(), num_nodes=logits.dst.size(0))
    return (
        alpha if logits.keys is None else alpha * logits.kept(edge + first).t() * logits.rescale()
    )


def attention_forward(by_dst: Csr, values: Tensor, logits: Logits) -> tuple[Tensor, Softmax]:
    assert by_dst.edge is not None
    alpha = attention_weights(by_dst.col, by_dst.rows(), by_dst.edge, logits)
    out = _sum_rows(by_dst, alpha.unsqueeze(2) * values.index_select(0, by_dst.col))
    return out, Softmax(logits.dst, logits.dst)  # Only a backward kernel would read these.


def basis_products(
    lookup: Lookup, table: Tensor, comp: Tensor, *_: object
) -> tuple[None, None, Tensor]:
    mix = comp.index_select(0, lookup.by_relation.rows())
    return None, None, torch.einsum("sb,bso->so", mix, table.index_select(1, lookup.node))
