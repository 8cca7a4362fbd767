"""The sorts and selections that plans are made of. Ids are bounded, so sorting is counting."""

from typing import Any

import torch
from numba import int64
from torch import Tensor

from pyg_hetero_ext.kernels.csr import Csr, Grouping
from pyg_hetero_ext.kernels.numba_kernels.launch import Floats, Ints, Kernel
from pyg_hetero_ext.kernels.numba_kernels.simd import given, helper
from pyg_hetero_ext.kernels.numba_kernels.sparse import first_row
from pyg_hetero_ext.kernels.numba_kernels.threads import count_tasks


@helper
def _count(ptr: Ints, keys: Ints, count: int, bound: int) -> None:
    """``ptr[key + 1]`` becomes the start of that key's run; filling the runs makes it the end."""
    for key in range(bound + 1):
        ptr[key] = 0
    for at in range(count):
        ptr[keys[at] + 1] += 1
    total = 0
    for key in range(1, bound + 1):
        ptr[key], total = total, total + ptr[key]


@helper
def _claim(ptr: Ints, key: int) -> int:
    place = ptr[key + 1]
    ptr[key + 1] = place + 1
    return place


@Kernel
def _sort(
    _: int, __: int, ptr: Ints, new_col: Ints, new_value: Floats, new_edge: Ints,
    row: Ints, col: Ints, value: Floats, edge: Ints, count: int, num_rows: int,
) -> None:  # fmt: skip
    _count(ptr, row, count, num_rows)
    for at in range(count):
        place = _claim(ptr, row[at])
        new_col[place] = col[at]
        if given(value):
            new_value[place] = value[at]
        if given(edge):
            new_edge[place] = edge[at]


def _blank(ptr: Tensor, count: int, like: tuple[Any, ...], num_cols: int) -> Csr:
    col, value, edge = like
    value, edge = (None if t is None else t.new_empty(count) for t in (value, edge))
    return Csr(ptr, col.new_empty(count), num_cols, value, edge)


def _dtype(value: Tensor | None) -> torch.dtype:
    return torch.float32 if value is None else value.dtype


def sort_entries(
    row: Tensor, col: Tensor, shape: tuple[int, int], value: Tensor | None, edge: Tensor | None
) -> Csr:
    count = row.numel()
    out = _blank(row.new_empty(shape[0] + 1), count, (col, value, edge), shape[1])
    tensors = (out.ptr, out.col, out.value, out.edge, row, col, value, edge)
    _sort(1, _dtype(value), tensors, count, shape[0])
    return out


@Kernel
def _select(
    task: int, _: int, new_ptr: Ints, new_col: Ints, new_value: Floats, new_edge: Ints,
    rows: Ints, ptr: Ints, col: Ints, value: Floats, edge: Ints, tasks: int, count: int,
) -> None:  # fmt: skip
    start, stop = first_row(task, tasks, new_ptr, count), first_row(task + 1, tasks, new_ptr, count)
    for row in range(start, stop):
        place, shift = int64(new_ptr[row]), ptr[rows[row]] - new_ptr[row]
        while place < new_ptr[row + 1]:
            new_col[place] = col[place + shift]
            if given(value):
                new_value[place] = value[place + shift]
            if given(edge):
                new_edge[place] = edge[place + shift]
            place += 1


def select_rows(matrix: Csr, rows: Tensor, ptr: Tensor, total: int) -> Csr:
    entries = (matrix.col, matrix.value, matrix.edge)
    out = _blank(ptr, total, entries, matrix.num_cols)
    tasks = count_tasks(out.num_entries + 8 * out.num_rows)
    tensors = (ptr, out.col, out.value, out.edge, rows.int(), matrix.ptr, *entries)
    _select(tasks, _dtype(matrix.value), tensors, tasks, out.num_rows)
    return out


@Kernel
def _group(
    _: int, __: int, ptr: Ints, order: Ints, group_relation: Ints, group_node: Ints,
    per_relation: Ints, node_ptr: Ints, relation_ptr: Ints, relation: Ints, node: Ints,
    count: int, num_relations: int, num_nodes: int,
) -> None:  # fmt: skip
    by_node, sorted_node = ptr, group_node  # Borrowed until the last pass fills them.
    _count(node_ptr, node, count, num_nodes)
    for edge in range(count):
        place = _claim(node_ptr, node[edge])
        by_node[place], group_relation[place] = edge, node[edge]
    _count(relation_ptr, relation, count, num_relations)
    for at in range(count):
        place = _claim(relation_ptr, relation[by_node[at]])
        order[place], sorted_node[place] = by_node[at], group_relation[at]
    groups = 0
    for kind in range(num_relations):
        before, previous = groups, -1
        for at in range(relation_ptr[kind], relation_ptr[kind + 1]):
            current = sorted_node[at]
            ptr[groups], group_relation[groups], group_node[groups] = at, kind, current
            groups, previous = groups + (current != previous), current
        per_relation[kind] = groups - before
    ptr[groups], relation_ptr[0] = count, groups


def group_pairs(relation: Tensor, node: Tensor, num_relations: int, num_nodes: int) -> Grouping:
    count = node.numel()
    sizes = (count + 1, count, count, count, num_relations, num_nodes + 1, num_relations + 1)
    arrays = [node.new_empty(size) for size in sizes]
    _group(1, torch.float32, (*arrays, relation, node), count, num_relations, num_nodes)
    ptr, order, relation, node, per_relation = arrays[:5]
    groups = int(arrays[6][0])
    members = Csr(ptr[: groups + 1], order, count)
    return Grouping(members, relation[:groups], node[:groups], per_relation)
