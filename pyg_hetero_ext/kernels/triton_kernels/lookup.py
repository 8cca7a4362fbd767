"""Look-ups in a mix of bases, node by node, so that the table is read and written in order."""

import functools
from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.lookup import Lookup
from pyg_hetero_ext.kernels.triton_kernels.launch import (
    Config,
    Kernel,
    ceil_div,
    power_of_two,
    unused,
)
from pyg_hetero_ext.kernels.triton_kernels.sparse import spmm


@Kernel
def _mix_bases(
    table: tl.tensor,
    comp: tl.tensor,
    slots: tl.tensor,
    node: tl.tensor,
    col: tl.tensor,
    edge: tl.tensor,
    count: tl.int32,
    num_ids: tl.int32,
    BASES: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """``col`` lists the slots by node, and ``edge`` their relations."""
    ACC: tl.constexpr = comp.dtype.element_ty
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    entry = (tl.program_id(0) // strips * ENTRIES + tl.arange(0, ENTRIES))[:, None]
    column = (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = entry < count
    inside = live & (column < WIDTH)
    slot = tl.load(col + entry, live, 0).to(tl.int64)
    mix = comp + tl.load(edge + entry, live, 0).to(tl.int64) * BASES
    row = tl.load(node + slot, live, 0).to(tl.int64)
    total = tl.zeros((ENTRIES, COLUMNS), ACC)
    for basis in range(BASES):
        term = tl.load(table + row * WIDTH + column, inside, 0)
        total += tl.load(mix + basis, live, 0) * term.to(ACC)
        row += num_ids
    tl.store(slots + slot * WIDTH + column, total, inside)


@Kernel
def _basis_gradients(
    table: tl.tensor,
    comp: tl.tensor,
    grad: tl.tensor,
    to_table: tl.tensor,
    dots: tl.tensor,
    ptr: tl.tensor,
    col: tl.tensor,
    edge: tl.tensor,
    num_ids: tl.int32,
    wants_table: tl.int32,
    wants_dots: tl.int32,
    BASES: tl.constexpr,
    WIDTH: tl.constexpr,
    NODES: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program holds some nodes' cells of a group of bases, and passes over those nodes' slots.

    ``dots`` is [slots, strips, bases]: what each slot and strip adds to the gradient of ``comp``.
    """
    ACC: tl.constexpr = comp.dtype.element_ty
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    groups: tl.constexpr = (BASES + GROUP - 1) // GROUP
    strip, tile = tl.program_id(0) % strips, tl.program_id(0) // strips
    basis = (tile % groups * GROUP + tl.arange(0, GROUP))[:, None, None]
    node = (tile // groups * NODES + tl.arange(0, NODES))[None, :, None]
    column = (strip * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    start = tl.load(ptr + node, node < num_ids, 0)
    length = tl.load(ptr + node + 1, node < num_ids, 0) - start
    cell = (basis.to(tl.int64) * num_ids + node) * WIDTH + column
    exists = (basis < BASES) & (node < num_ids) & (column < WIDTH)
    own = tl.load(table + cell, exists & (length > 0) & (wants_dots != 0), 0).to(ACC)
    total = tl.zeros((GROUP, NODES, COLUMNS), ACC)
    longest = tl.max(length)
    done = 0
    while done < longest:
        live = done < length
        mixed = live & (basis < BASES)
        slot = tl.load(col + start + done, live, 0).to(tl.int64)
        relation = tl.load(edge + start + done, live, 0).to(tl.int64)
        change = tl.load(grad + slot * WIDTH + column, live & (column < WIDTH), 0).to(ACC)
        total += tl.load(comp + relation * BASES + basis, mixed, 0) * change
        dot = tl.sum(own * change, 2, keep_dims=True)
        tl.store(dots + (slot * strips + strip) * BASES + basis, dot, mixed & (wants_dots != 0))
        done += 1
    tl.store(to_table + cell, total, exists & (wants_table != 0))


@functools.cache
def _tiles(bases: int, width: int) -> tuple[int, int, int, int]:
    """The columns of both kernels; the first one's slots; the second one's bases and nodes."""
    columns = power_of_two(width, 4, 64)
    group = power_of_two(bases, 1, 32)
    return columns, 512 // columns, group, min(2048 // (group * columns), 32)


def basis_products(
    lookup: Lookup, table: Tensor, comp: Tensor, grad: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those wanted of the gradients of ``table`` and ``comp``, and the slots."""
    matrix, (bases, num_ids, width) = lookup.by_node, table.shape
    assert matrix.edge is not None
    columns, entries, group, nodes = _tiles(bases, width)
    count, strips = matrix.num_entries, ceil_div(width, columns)
    to_table = to_comp = slots = None
    if grad is not None:
        to_table = table.new_empty(table.shape) if wanted[0] else unused(table.dtype, table.device)
        dots = comp.new_empty(count * wanted[1], strips * bases)
        _basis_gradients(
            ceil_div(num_ids, nodes) * ceil_div(bases, group) * strips,
            (table, comp, grad, to_table, dots, matrix.ptr, matrix.col, matrix.edge),
            (num_ids, int(wanted[0]), int(wanted[1])),
            Config((bases, width, nodes, group, columns)),
        )
        if wanted[1]:
            to_comp = spmm(lookup.by_relation, dots)
            if strips != 1:
                to_comp = to_comp.view(len(comp), strips, bases).sum(1)
    if wanted[2]:
        slots = table.new_empty(count, width)
        _mix_bases(
            ceil_div(count, entries) * strips,
            (table, comp, slots, lookup.node, matrix.col, matrix.edge),
            (count, num_ids),
            Config((bases, width, entries, columns)),
        )
    return to_table if wanted[0] else None, to_comp, slots
