"""Messages that depend on their own edge alone, a cache-sized piece of the edges at a time.

Nothing of a piece is kept: the backward pass runs it again, with the same random numbers.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pyg_hetero_ext import kernels
from pyg_hetero_ext.kernels.dense import sum_dtype


def sum_in_pieces(
    message: Callable[..., Tensor],
    of_nodes: Mapping[str, tuple[Tensor, Tensor]],
    of_edges: Mapping[str, Tensor],
    index: Tensor,
    num_rows: int,
    piece: int,
) -> Tensor:
    """The sum of the messages for each of ``num_rows`` values of ``index``.

    Args:
        message: takes one piece's rows of these two, as keywords.
        of_nodes: a table, and each edge's row in it. Like ``index``, those must be in range.
        of_edges: tensors with a row for each edge.
    """
    tables = [table for table, _ in of_nodes.values()]
    parts = [ids for _, ids in of_nodes.values()] + list(of_edges.values())

    def run(tables: list[Tensor], own: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor]]:
        gathered = [_Gather.apply(table, ids) for table, ids in zip(tables, own)]
        values = [*[rows for rows, _ in gathered], *own[len(tables) :]]
        return message(**dict(zip([*of_nodes, *of_edges], values))), [t for _, t in gathered]

    total = None
    for ids, *own in zip(index.split(piece), *[part.split(piece) for part in parts]):
        if torch.is_grad_enabled():
            rows, tables = checkpoint(run, tables, own, use_reentrant=False)
        else:
            rows, _ = run(tables, tuple(own))
        if rows.size(0) != ids.size(0):
            raise ValueError(f"message must return a row for each edge, got {list(rows.shape)}")
        if total is None:
            total = rows.new_zeros(num_rows, *rows.shape[1:], dtype=sum_dtype(rows.dtype))
        total = _Add.apply(total, ids, rows)
    assert total is not None
    return total.to(rows.dtype)


def _add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return kernels.backend(total.device).add_rows(total, ids, rows.to(total.dtype).contiguous())


class _Gather(torch.autograd.Function):
    """``table[ids]``, and the table again for the next piece.

    So all pieces add to one gradient, which comes back through them. Otherwise each would make its
    own, of the size of the whole table.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.ids, ctx.shape = ids, table.shape
        ctx.set_materialize_grads(False)
        return table.index_select(0, ids), table.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, total: Tensor | None) -> Any:  # type: ignore[override]
        if grad is None:
            return total, None
        total = grad.new_zeros(ctx.shape) if total is None else total
        if torch.is_grad_enabled():
            return total.index_add(0, ctx.ids, grad), None
        return _add_rows(total, ctx.ids, grad), None


class _Add(torch.autograd.Function):
    """``total.index_add_(0, ids, rows)``, which would keep ``rows`` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        ctx.ids = ids
        ctx.mark_dirty(total)
        return _add_rows(total, ids, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad, None, grad.index_select(0, ctx.ids)
