"""The forward kernels in operations that autograd can differentiate, to any order.

Operators run on these for their second derivatives. Unlike the others, they store a row per edge.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.lookup import Lookup
from pyg_hetero_ext.kernels.softmax import Additive, Logits, Softmax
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


def add_picked(total: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    return total + rows.index_select(0, ids)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.unflatten(1, (heads, -1))


def head_sums(matrix: Csr, x: Tensor, weight: Tensor) -> Tensor:
    rows = _by_head(x.index_select(0, matrix.col), weight.size(1))
    return _sum_rows(matrix, (rows * weight[matrix.edge].unsqueeze(2)).flatten(1))


def _at_edges(matrix: Csr, products: Tensor, heads: int) -> Tensor:
    assert matrix.edge is not None
    return _by_head(products, heads).sum(2).index_select(0, matrix.edge.argsort())


def head_dots(matrix: Csr, a: Tensor, b: Tensor, heads: int) -> Tensor:
    return _at_edges(matrix, a[matrix.rows()] * b[matrix.col], heads)


def additive_scores(matrix: Csr, terms: Additive) -> Tensor:
    row = matrix.rows()
    raw = F.leaky_relu(terms.own[row] + terms.far[matrix.col], terms.slope)
    return _at_edges(matrix, raw * terms.vectors[terms.pick[row]], terms.heads)


def attention_weights(
    src: Tensor, dst: Tensor, edge: Tensor, logits: Logits, first: int = 0
) -> tuple[Tensor, Softmax]:
    """[edges, heads], after dropout. For the mask, the edge numbers count from ``first``."""
    logit = logits.src.index_select(0, src) + logits.dst.index_select(0, dst)
    if logits.edge is not None:
        logit = logit + logits.edge.index_select(0, edge)
    logit, cells = F.leaky_relu(logit, logits.slope), dst.long().unsqueeze(1).expand_as(logit)
    lowest = torch.full_like(logits.dst, -torch.inf, dtype=logit.dtype)
    peak = lowest.scatter_reduce(0, cells, logit.detach(), "amax")
    weight = (logit - peak.index_select(0, dst)).exp()
    total = torch.zeros_like(peak).scatter_add(0, cells, weight)
    alpha = weight / total.index_select(0, dst)
    if logits.keys is not None:
        alpha = alpha * logits.kept(edge + first).t() * logits.rescale()
    return alpha, Softmax(peak, total)


def attention_forward(by_dst: Csr, values: Tensor, logits: Logits) -> tuple[Tensor, Softmax]:
    assert by_dst.edge is not None
    alpha, softmax = attention_weights(by_dst.col, by_dst.rows(), by_dst.edge, logits)
    return _sum_rows(by_dst, alpha.unsqueeze(2) * values.index_select(0, by_dst.col)), softmax


def basis_products(
    lookup: Lookup, table: Tensor, comp: Tensor, *_: object
) -> tuple[None, None, Tensor]:
    mix = comp.index_select(0, lookup.by_relation.rows())
    return None, None, torch.einsum("sb,bso->so", mix, table.index_select(1, lookup.node))
