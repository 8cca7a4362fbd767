"""Node features whose zeros are worth skipping: sparse tensors, and dense bags of words."""

from functools import cached_property

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import check_shape
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.plan.edges import check_ranges
from pyg_hetero_ext.plan.relational import RelationalPlan
from pyg_hetero_ext.tracing import is_traced, worthwhile

# A non-zero costs about as much to index as 64 elements cost to multiply.
_MAX_DENSITY = 1 / 64
_MIN_WIDTH, _MIN_ELEMENTS, _SAMPLE_ROWS = 256, 2**19, 32


class Features:
    """Lives for one call of a layer, whose products then share a single scan of ``x``.

    It is never cached: proving that ``x`` is unchanged would cost as much as scanning it.
    """

    def __init__(self, x: Tensor, ticket: Tensor | None = None) -> None:
        self.x, self.ticket = x, ticket

    @staticmethod
    def of(x: Tensor) -> "Features | None":
        """``None`` if shape, device or a wanted gradient rule out skipping zeros."""
        if x.requires_grad and torch.is_grad_enabled():
            return None
        if x.layout != torch.strided:
            return Features(x)
        if not (x.is_cpu and x.size(1) >= _MIN_WIDTH) or worthwhile(x.numel() < _MIN_ELEMENTS):
            return None
        features = Features(x)
        return features if is_traced() or features._entries is not None else None

    @cached_property
    def _entries(self) -> Csr | None:
        x = self.x.detach()
        if x.layout != torch.strided:
            return _read_sparse(x.to_sparse_csr())
        sample = x[:: max(x.size(0) // _SAMPLE_ROWS, 1)]
        if sample.count_nonzero() > sample.numel() * _MAX_DENSITY:
            return None
        return kernels.backend(x.device).compress(x.contiguous(), 2 * _MAX_DENSITY)

    @memoised
    def matrix(self, dtype: torch.dtype) -> Csr | None:
        """``x`` for a product in ``dtype``, or ``None`` if it turned out to be dense."""
        entries = self._entries
        if entries is None or entries.value is None:
            return None
        value = entries.value.to(torch.promote_types(dtype, torch.float32))
        return Csr(entries.ptr, entries.col, entries.num_cols, value.contiguous())

    @memoised
    def slot_matrix(self, dtype: torch.dtype, plan: RelationalPlan) -> Csr:
        """Each source slot's features, in the columns of its relation: [slots, relations * in]."""
        matrix = self.matrix(dtype)
        assert matrix is not None
        rows, width = matrix.select(plan.src.node), matrix.num_cols
        relation = plan.lookup.by_relation.rows().index_select(0, rows.rows())
        col = rows.col.add(relation, alpha=width)
        return Csr(rows.ptr, col, plan.segments.num_relations * width, rows.value)


def _read_sparse(x: Tensor) -> Csr:
    ptr, col = x.crow_indices(), x.col_indices()
    if x.is_cpu:  # torch does not check these when it makes the tensor.
        count = col.numel()
        lengths = ptr.diff(prepend=ptr.new_zeros(1), append=ptr.new_full((1,), count))
        check_ranges([("x", "column", col, x.size(1)), ("x", "row length", lengths, count + 1)])
        check_shape("the row pointer of x", ptr, x.size(0) + 1)
        check_shape("the values of x", x.values(), count)
    return Csr(ptr.int().contiguous(), col.int().contiguous(), x.size(1), x.values())
