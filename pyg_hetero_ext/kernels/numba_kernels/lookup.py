"""Look-ups in a mix of bases, node by node, so that the table is read and written in order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.dense import empty
from pyg_hetero_ext.kernels.lookup import Lookup
from pyg_hetero_ext.kernels.numba_kernels.launch import (
    Doubles,
    Floats,
    Ints,
    Kernel,
    check_shape,
)
from pyg_hetero_ext.kernels.numba_kernels.simd import (
    full,
    given,
    helper,
    load,
    over_strips,
    prefetch,
    store,
    sum_lanes,
)
from pyg_hetero_ext.kernels.numba_kernels.sparse import first_row, row_work
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks

_AHEAD = 64  # Cells; each basis is a stream of its own, too many for the processor to follow.


@helper
def _strip(strip: Any, first: int, operands: Any, results: Any, entries: Any, sizes: Any) -> None:
    (table, comp, grad), (to_table, to_comp, slots) = operands, results
    (slot, relation, count), (bases, step, width) = entries, sizes
    for at in range(count if given(slots) else 0):
        total, mix = full(0, strip), comp + relation[at] * bases
        for basis in range(bases):
            total = total + load(table + (basis * step + first), strip) * mix[basis]
        store(slots + (slot[at] * width + first), total, strip)
    for basis in range(bases):
        cell = basis * step + first
        prefetch(table + (cell + _AHEAD))
        if given(to_table) or given(to_comp):
            total, row = full(0, strip), load(table + cell, strip)
            for at in range(count):
                change, place = load(grad + (slot[at] * width + first), strip), relation[at] * bases
                total = total + change * comp[place + basis]
                if given(to_comp):
                    to_comp[place + basis] += sum_lanes(change * row)
            if given(to_table):
                store(to_table + cell, total, strip)


_strips = over_strips(_strip)


@helper
def _moved(pointer: Any, cells: int) -> Any:
    return pointer + cells if given(pointer) else pointer


@Kernel
def _products(
    task: int, _: int, table: Floats, comp: Floats, grad: Floats,
    to_table: Floats, to_comp: Doubles, slots: Floats, ptr: Ints, slot: Ints, relation: Ints,
    tasks: int, relations: int, bases: int, num_ids: int, width: int,
) -> None:  # fmt: skip
    own_to_comp, sizes = _moved(to_comp, task * relations * bases), (bases, num_ids * width, width)
    start, stop = first_row(task, tasks, ptr, num_ids), first_row(task + 1, tasks, ptr, num_ids)
    for node in range(start, stop):
        entries = (slot + ptr[node], relation + ptr[node], ptr[node + 1] - ptr[node])
        if entries[2] or given(to_table):
            results = (_moved(to_table, node * width), own_to_comp, slots)
            _strips(table, width, ((table + node * width, comp, grad), results, entries, sizes))


def basis_products(
    lookup: Lookup, table: Tensor, comp: Tensor, grad: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those wanted of the gradients of ``table`` and ``comp``, and the slots.

    The slot of relation ``r`` and node ``n`` is ``comp[r] @ table[:, n]``; ``grad`` is theirs.
    """
    matrix, (bases, _, width) = lookup.by_node, table.shape
    check_shape(table, bases, lookup.num_ids, width)
    check_shape(comp, lookup.by_relation.num_rows, bases)
    tasks = count_tasks(row_work(matrix, bases * width))
    to_table = empty(table, *table.shape) if wanted[0] else None
    to_comp = comp.new_zeros(tasks, *comp.shape, dtype=torch.float64) if wanted[1] else None
    slots = empty(table, matrix.num_cols, width) if wanted[2] else None
    tensors = (table, comp, grad, to_table, to_comp, slots, matrix.ptr, matrix.col, matrix.edge)
    _products(tasks, table.dtype, tensors, tasks, comp.size(0), *table.shape)
    return to_table, None if to_comp is None else to_comp.sum(0).to(comp.dtype), slots
