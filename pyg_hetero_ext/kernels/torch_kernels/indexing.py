"""The sorts and selections that plans are made of."""

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT, Csr, Grouping, count_up, offsets, take


def sort_entries(
    row: Tensor, col: Tensor, shape: tuple[int, int], value: Tensor | None, edge: Tensor | None
) -> Csr:
    row, order = torch.sort(row, stable=True)
    ptr = torch._convert_indices_from_coo_to_csr(row, shape[0], out_int32=True)
    return Csr(ptr, col.index_select(0, order), shape[1], take(value, order), take(edge, order))


def select_rows(matrix: Csr, rows: Tensor, ptr: Tensor, total: int) -> Csr:
    shift = matrix.ptr.index_select(0, rows) - ptr[:-1]
    entry = shift.repeat_interleave(ptr.diff(), output_size=total) + count_up(0, total, ptr)
    col = matrix.col.index_select(0, entry)
    return Csr(ptr, col, matrix.num_cols, take(matrix.value, entry), take(matrix.edge, entry))


def group_pairs(relation: Tensor, node: Tensor, num_relations: int, num_nodes: int) -> Grouping:
    fits = num_relations * num_nodes <= INDEX_LIMIT
    key = torch.add(node, relation if fits else relation.long(), alpha=num_nodes)
    key, order = torch.sort(key, stable=True)
    sizes = torch.unique_consecutive(key, return_counts=True)[1]
    members = Csr(offsets(sizes), order.int(), node.numel())
    first = members.col.index_select(0, members.ptr[:-1])
    relation = relation.index_select(0, first)
    per_relation = torch.bincount(relation, minlength=num_relations)
    return Grouping(members, relation, node.index_select(0, first), per_relation)
