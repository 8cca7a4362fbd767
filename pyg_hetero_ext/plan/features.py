"""Node features whose zeros are worth skipping: sparse tensors, and dense bags of words."""

from functools import cached_property

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.plan.relational import RelationalPlan

# A non-zero costs about as much to index as 64 elements cost to multiply.
_MAX_DENSITY = 1 / 64
_MIN_WIDTH, _MIN_ELEMENTS, _SAMPLE_ROWS = 256, 2**19, 32
_RUN_BYTES, _RUNS_AT_ONCE = 256, 2**14


class Features:
    """Lives for one call of a layer, whose products then share a single scan of ``x``.

    It is never cached: proving that ``x`` is unchanged would cost as much as scanning it.
    """

    def __init__(self, x: Tensor) -> None:
        self.x = x

    @staticmethod
    def of(x: Tensor) -> "Features | None":
        """``None`` if shape, device or a wanted gradient rule out skipping zeros."""
        if x.requires_grad and torch.is_grad_enabled():
            return None
        if x.layout != torch.strided:
            return Features(x)
        large = x.size(1) >= _MIN_WIDTH and x.numel() >= _MIN_ELEMENTS
        if not (large and x.device.type == "cpu"):
            return None
        features = Features(x)
        traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        return features if traced or features._entries is not None else None

    @cached_property
    def _entries(self) -> Csr | None:
        x = self.x.detach()
        if x.layout != torch.strided:
            x = x.to_sparse_csr()
            return Csr(x.crow_indices().int(), x.col_indices().int(), x.size(1), x.values())
        sample = x[:: max(x.size(0) // _SAMPLE_ROWS, 1)]
        if sample.count_nonzero() > sample.numel() * _MAX_DENSITY:
            return None
        flat = x.reshape(-1)
        position = _nonzero_positions(flat)
        if position is None:
            return None
        row = position // x.size(1)
        ptr = torch._convert_indices_from_coo_to_csr(row, x.size(0), out_int32=True)
        col = (position - row * x.size(1)).int()
        return Csr(ptr, col, x.size(1), flat.index_select(0, position))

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
        relation = plan.slots_of_relations().rows().index_select(0, rows.rows())
        col = rows.col.add(relation, alpha=width)
        return Csr(rows.ptr, col, plan.segments.num_relations * width, rows.value)


def _nonzero_positions(flat: Tensor) -> Tensor | None:
    """Like ``flat.nonzero()``, but faster; ``None`` if there are too many.

    The largest byte of a run of elements is quick to find, and is zero only if they all are.
    Only the other runs are then searched.
    """
    length = _RUN_BYTES // flat.element_size()
    body = flat.numel() // length * length
    runs = flat[:body].view(-1, length)
    occupied = runs.view(torch.uint8).amax(1).nonzero().view(-1)
    found, count = [], 0
    for some in occupied.split(_RUNS_AT_ONCE):
        position = runs.index_select(0, some).view(-1).nonzero().view(-1)
        found.append(some.index_select(0, position // length).mul_(length).add_(position % length))
        count += position.numel()
        if count > flat.numel() * 2 * _MAX_DENSITY:
            return None
    return torch.cat([*found, flat[body:].nonzero().view(-1) + body])
