"""GATv2's scores and their gradients, over tiles of edges."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.softmax import Additive
from pyg_hetero_ext.kernels.torch_kernels.sparse import GATHERED_ELEMENTS


def _tiles(matrix: Csr, terms: Additive) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some entries' rows, their edges, and ``own[row] + far[col]`` [entries, heads, channels]."""
    assert matrix.edge is not None
    step = max(GATHERED_ELEMENTS // terms.own.size(1), 1)
    for row, col, edge in zip(*[t.split(step) for t in (matrix.rows(), matrix.col, matrix.edge)]):
        raw = terms.own.index_select(0, row).add_(terms.far.index_select(0, col))
        yield row, edge, raw.unflatten(1, (terms.heads, -1))


def additive_scores(matrix: Csr, terms: Additive) -> Tensor:
    """[edges, heads]: each entry's score, at its edge's number."""
    out = terms.own.new_empty(matrix.num_entries, terms.heads)
    for row, edge, raw in _tiles(matrix, terms):
        vectors = terms.vectors.index_select(0, terms.pick.index_select(0, row)).view_as(raw)
        out[edge] = F.leaky_relu_(raw, terms.slope).mul_(vectors).sum(2)
    return out


def additive_gradients(
    matrix: Csr, terms: Additive, grad: Tensor, total: Tensor | None, with_vectors: bool
) -> tuple[Tensor, Tensor | None]:
    """From the scores' ``grad``: the gradient of ``own``, which is added to ``total`` if that is
    given; and, if wanted, each row's share of its vector's gradient.

    Rows have at most ``longest_softmax`` entries.
    """
    slopes = torch.zeros_like(terms.own)
    to_vectors = torch.zeros_like(slopes) if with_vectors else None
    for row, edge, raw in _tiles(matrix, terms):
        factor = grad.index_select(0, edge).unsqueeze(2)
        term = torch.where(raw > 0, factor, factor * terms.slope)
        slopes.index_add_(0, row, term.flatten(1))
        if to_vectors is not None:
            to_vectors.index_add_(0, row, term.mul_(raw).flatten(1))
    slopes *= terms.vectors.index_select(0, terms.pick)
    return slopes if total is None else total.add_(slopes), to_vectors
