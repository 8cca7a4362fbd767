"""Slots that are rows of a weight table, for nodes without features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT, Csr, count_up
from pyg_hetero_ext.kernels.memo import memoised

_ENTRIES_AT_ONCE = 2**25


@dataclass(eq=False)
class Lookup:
    """Each slot's node id, and the slots [relations, slots] of each relation."""

    node: Tensor
    by_relation: Csr
    num_ids: int

    @property
    @memoised
    def by_node(self) -> Csr:
        """[ids, slots]; an entry's edge number is its relation."""
        slots = self.by_relation
        shape = (self.num_ids, slots.num_cols)
        return Csr.from_entries(self.node, slots.col, shape, edge=slots.rows())

    @memoised
    def table_rows(self, bases: int) -> Csr:
        """The look-up of each slot in a table of [relations or bases, ids] rows.

        With bases, an entry's edge number is its place among [relations, bases] coefficients.
        """
        node, relation, num_ids = self.node, self.by_relation.rows(), self.num_ids
        table_size = num_ids * (bases or self.by_relation.num_rows)
        if table_size > INDEX_LIMIT:
            raise ValueError(f"The weight has {table_size:,} rows; the limit is {INDEX_LIMIT:,}")
        ptr = count_up(0, node.numel() + 1, node)
        if not bases:
            return Csr(ptr, relation * num_ids + node, table_size)
        basis = count_up(0, bases, node)
        col, edge = node[:, None] + basis * num_ids, relation[:, None] * bases + basis
        return Csr(ptr * bases, col.view(-1), table_size, edge=edge.view(-1))


def sparse_basis_products(
    spmm: Callable[..., Tensor],
    sddmm: Callable[..., Tensor],
    lookup: Lookup,
    table: Tensor,
    comp: Tensor,
    grad: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """``basis_products`` as sparse products. Bases go a few at a time, to bound the entries."""
    count = table.size(0)
    step = max(_ENTRIES_AT_ONCE // (lookup.node.numel() + 1), 1)
    to_table = torch.empty_like(table) if wanted[0] and step < count else None
    to_comp, slots = [], None
    for first in range(0, count, step):
        some = slice(first, first + step)
        part, mix = table[some], comp[:, some].flatten().contiguous()
        rows, matrix = part.flatten(0, 1), lookup.table_rows(part.size(0))
        if wanted[0]:
            found = spmm(matrix.transposed, grad, mix).resize_(part.shape)
            if to_table is None:
                to_table = found
            else:
                to_table[some] = found
        if wanted[1]:
            dots = sddmm(matrix, grad, rows).view(-1, part.size(0))
            to_comp.append(spmm(lookup.by_relation, dots))
        if wanted[2]:
            found = spmm(matrix, rows, mix)
            slots = found if slots is None else slots.add_(found)
    return to_table, torch.cat(to_comp, 1) if wanted[1] else None, slots
