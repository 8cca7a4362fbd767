"""Sorting a graph's edges. Ids are bounded, so sorting is counting."""

from array import array
from typing import Any

import torch
from numba import int64
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.kernels.numba_kernels.launch import Ints, Kernel, Longs, at_address
from pyg_hetero_ext.kernels.numba_kernels.simd import given, helper
from pyg_hetero_ext.kernels.numba_kernels.threads import count_threads

_MOST_COUNTERS = 2**18  # They should stay in the cache.
_GROUP, _SORT, _PAIR = range(3)


@helper
def _group(edge: Ints, starts: Longs, edge_type: Longs, count: int, relations: int) -> bool:
    """Lists the edges by relation, and fills ``starts``. False if a relation is out of range."""
    for relation in range(relations + 1):
        starts[relation] = 0
    for at in range(count):
        if not 0 <= edge_type[at] < relations:
            return False
        starts[edge_type[at] + 1] += 1
    total = 0
    for relation in range(1, relations + 1):
        starts[relation], total = total, total + starts[relation]
    for at in range(count):  # This turns the start of each run into its end.
        place = starts[edge_type[at] + 1]
        edge[place], starts[edge_type[at] + 1] = at, place + 1
    return True


@helper
def _radix_sort(
    edge: Ints, spare: Ints, counters: Ints, room: int, node: Longs, count: int, largest: int
) -> None:
    """Sorts ``edge`` by ``node[edge]``, in as few passes as about ``2 * count`` counters allow."""
    bits, most = 1, 4
    while largest >> bits:
        bits += 1
    while 2 << most <= min(2 * count, room):
        most += 1
    passes = (bits + most - 1) // most
    digit = (bits + passes - 1) // passes
    source, target, mask = edge, spare, (1 << digit) - 1
    for shift in range(0, passes * digit, digit):
        for key in range(mask + 1):
            counters[key] = 0
        for at in range(count):
            counters[node[source[at]] >> shift & mask] += 1
        total = 0
        for key in range(mask + 1):
            counters[key], total = total, total + counters[key]
        for at in range(count):
            key = node[source[at]] >> shift & mask
            target[counters[key]] = source[at]
            counters[key] += 1
        source, target = target, source
    for at in range(count if passes & 1 else 0):
        edge[at] = spare[at]


@helper
def _sort_side(
    rows: Ints, slot_of: Ints, counters: Ints, room: int, node: Longs, edge_starts: Longs,
    summary: Longs, count: int, relations: int,
) -> None:  # fmt: skip
    """``summary`` gets the slots' starts, the bounds, and the longest slot or, for bad ids, -1."""
    stride, slots = count + 1, 0
    slot_node, ptr, spare, edge = rows, rows + stride, rows + 2 * stride, rows + 3 * stride
    for relation in range(relations):
        first, stop = edge_starts[relation], edge_starts[relation + 1]
        largest, least, in_order = -1, 0, True
        for at in range(first, stop):
            current = node[edge[at]]
            in_order &= current >= largest
            largest, least = max(largest, current), min(least, current)
        if least < 0 or largest >= INDEX_LIMIT:
            summary[2 * relations + 1] = -1
            return
        if not in_order:
            _radix_sort(edge + first, spare + first, counters, room, node, stop - first, largest)
        summary[relation], summary[relations + 1 + relation], previous = slots, largest + 1, -1
        for at in range(first, stop):
            current = node[edge[at]]
            slot_node[slots], ptr[slots] = current, at
            slots, previous = slots + (current != previous), current
            slot_of[edge[at]] = slots - 1
    ptr[slots], summary[relations], longest = count, slots, 0
    for slot in range(slots):
        longest = max(longest, ptr[slot + 1] - ptr[slot])
    summary[2 * relations + 1] = longest


@Kernel
def _sort(
    task: int, _: int, index: Ints, scratch: Ints, pairs_at: int, edge_type_at: int,
    summary_at: int, count: int, relations: int, room: int, first_step: int, last_step: int,
    sides: int,
) -> None:  # fmt: skip
    pairs, edge_type = at_address(pairs_at, int64(0)), at_address(edge_type_at, int64(0))
    edge_starts, stride, part = at_address(summary_at, int64(0)), count + 1, 2 * relations + 2
    summary, edge = edge_starts + (relations + 1), index + 3 * stride
    for step in range(first_step, last_step + 1):
        if step == _GROUP:
            if given(edge_type) and not _group(edge, edge_starts, edge_type, count, relations):
                summary[part - 1] = -1
            for at in range(count):
                edge[at] = edge[4 * stride + at] = edge[at] if given(edge_type) else at
        for side in range(task, task + sides):
            rows, own = index + 4 * side * stride, scratch + side * (count + room)
            if min(summary[part - 1], summary[2 * part - 1]) < 0:
                return
            if step == _SORT:
                node, found = pairs + side * count, summary + side * part
                _sort_side(rows, own, own + count, room, node, edge_starts, found, count, relations)
            other = scratch + (1 - side) * (count + room)
            for at in range(count if step == _PAIR else 0):
                rows[2 * stride + at] = other[rows[3 * stride + at]]


def sort_edges(
    pairs: Tensor, edge_starts: list[int], edge_type: Tensor | None, sorted_side: int | None = None
) -> tuple[Any, ...] | None:
    """As the torch kernel does. It needs no ``sorted_side``, since it notices sorted relations."""
    count, relations = pairs.shape[1], len(edge_starts) - 1
    room, part = min(2 * count + 16, _MOST_COUNTERS), 2 * relations + 2
    index = torch.empty(2, 4, count + 1, dtype=torch.int32, device="cpu")
    tensors = (index, index.new_empty(2 * (count + room)))
    summary = array("q", edge_starts + [0] * (2 * part))
    types = 0 if edge_type is None else edge_type.data_ptr()
    numbers = (pairs.data_ptr(), types, summary.buffer_info()[0], count, relations, room)
    if count_threads(4 * count) == 1:
        _sort(1, torch.float32, tensors, *numbers, _GROUP, _PAIR, 2)
    else:
        for step in (_GROUP, _SORT, _PAIR):
            _sort(1 if step == _GROUP else 2, torch.float32, tensors, *numbers, step, step, 1)
    found, cut = summary.tolist(), relations + 1
    src, dst = found[cut : cut + part], found[cut + part :]
    if src[-1] < 0 or dst[-1] < 0:
        return None
    bounds = [src[cut:-1], dst[cut:-1]]
    return index, found[:cut], [src[:cut], dst[:cut]], bounds, [src[-1], dst[-1]]
