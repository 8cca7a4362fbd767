"""Sorting a graph's edges in a dozen calls, with one wait for the device.

Both sides' edges lie in one list of twice their number, under keys of (half, relation, node).
If a side is sorted already it is the second half, and only the first gets sorted.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.kernels.dense import upload
from pyg_hetero_ext.kernels.torch_kernels import indexing
from pyg_hetero_ext.kernels.triton_kernels.launch import Config, Kernel, ceil_div, count_below

_BLOCK = 512
_CONFIG = Config((_BLOCK,))
_INDEX_LIMIT = tl.constexpr(INDEX_LIMIT)


@Kernel
def _make_keys(
    pairs: tl.tensor,
    relation_of: tl.tensor,
    keys: tl.tensor,
    summary: tl.tensor,
    count: tl.int32,
    relations: tl.int32,
    swap: tl.int32,
    BLOCK: tl.constexpr,
    TYPED: tl.constexpr,
) -> None:
    """``relation_of`` has each edge's type, or where each relation starts."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, half = at < 2 * count, (at >= count).to(tl.int32)
    edge, zero = at - half * count, tl.zeros_like(at)
    node = tl.load(pairs + (half ^ swap) * count + edge, live, 0)
    if TYPED:
        relation = tl.load(relation_of + edge, live, 0)
    else:
        relation = count_below(relation_of, zero, zero + relations, edge + 1, 1).to(tl.int64) - 1
    bad = (node < 0) | (node >= _INDEX_LIMIT) | (relation < 0) | (relation >= relations)
    tl.store(summary + zero, 1, live & bad)
    tl.store(keys + at, tl.where(bad, 0, (half * relations + relation) << 32 | node), live)


@triton.jit
def _key(
    ordered: tl.tensor, keys: tl.tensor, num_sorted: tl.int32, at: tl.tensor, live: tl.tensor
) -> tl.tensor:
    moved = at < num_sorted
    return tl.load(ordered + at, live & moved, 0) + tl.load(keys + at, live & ~moved, 0)


@Kernel
def _mark_slots(
    ordered: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    opens: tl.tensor,
    rank: tl.tensor,
    summary: tl.tensor,
    count: tl.int32,
    num_sorted: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Marks the entries that open a slot, and notes where the sort has put each edge."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, follows = at < 2 * count, (at != 0) & (at != count)
    key = _key(ordered, keys, num_sorted, at, live)
    before = _key(ordered, keys, num_sorted, at - 1, live & follows)
    tl.store(opens + at, (~follows | (key != before)).to(tl.int32), live)
    tl.store(summary + 1 + tl.zeros_like(at), 1, live & (key < before))
    tl.store(rank + tl.load(order + at, at < num_sorted, at), at, live)


@Kernel
def _write_index(
    ordered: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    opened: tl.tensor,
    rank: tl.tensor,
    index: tl.tensor,
    summary: tl.tensor,
    count: tl.int32,
    num_sorted: tl.int32,
    swap: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """``opened`` counts the slots up to each entry. A valid graph is all that gets written."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = (at < 2 * count) & (tl.load(summary) + tl.load(summary + 1) == 0)
    half, first_half = (at >= count).to(tl.int32), tl.load(opened + count - 1)
    entry, number = at - half * count, tl.load(opened + at, live, 0)
    slot, opens = (
        number - 1 - half * first_half,
        number != tl.load(opened + at - 1, live & (at > 0), 0),
    )
    edge = tl.load(order + at, live & (at < num_sorted), at) - half * count
    twin = tl.load(opened + tl.load(rank + (1 - half) * count + edge, live, 0), live, 0)
    stride = count.to(tl.int64) + 1
    side = index + (half ^ swap) * 4 * stride
    tl.store(side + slot, _key(ordered, keys, num_sorted, at, live) & _INDEX_LIMIT, live & opens)
    tl.store(side + stride + slot, entry, live & opens)
    tl.store(side + stride + slot + 1, count, live & (entry == count - 1))
    tl.store(side + 2 * stride + entry, twin - 1 - (1 - half) * first_half, live)
    tl.store(side + 3 * stride + entry, edge, live)


@Kernel
def _summarise(
    ordered: tl.tensor,
    keys: tl.tensor,
    opened: tl.tensor,
    index: tl.tensor,
    summary: tl.tensor,
    count: tl.int32,
    num_sorted: tl.int32,
    relations: tl.int32,
    swap: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """After two flags come, for each half: its relations' first entries, first slots and bounds,
    and the longest slot that each program has seen.
    """
    programs, half = tl.num_programs(0) // 2, tl.program_id(0) % 2
    at = tl.program_id(0) // 2 * BLOCK + tl.arange(0, BLOCK)
    valid = tl.load(summary) + tl.load(summary + 1) == 0
    own = summary + 2 + half * (3 * (relations + 1) + programs)
    start, skipped = half * count, half * tl.load(opened + count - 1)
    live, low = valid & (at <= relations), start + tl.zeros_like(at)
    high, key = tl.where(live, low + count, low), (half * relations + at).to(tl.int64) << 32
    if start >= num_sorted:
        ordered = keys
    first = count_below(ordered, low, high, key, 1)
    stop = count_below(ordered, first, high, key + 2**32, 1)
    last_node = tl.load(ordered + stop - 1, live & (stop > first), 0) & _INDEX_LIMIT
    tl.store(own + at, first - start, live)
    tl.store(
        own + relations + 1 + at, tl.load(opened + first - 1, live & (first > 0), 0) - skipped, live
    )
    tl.store(own + 2 * (relations + 1) + at, last_node + 1, live & (stop > first))
    ptr = index + ((half ^ swap) * 4 + 1) * (count.to(tl.int64) + 1)
    is_slot = valid & (at < tl.load(opened + start + count - 1) - skipped)
    length = tl.load(ptr + at + 1, is_slot, 0) - tl.load(ptr + at, is_slot, 0)
    tl.store(own + 3 * (relations + 1) + tl.program_id(0) // 2, tl.max(length))


def sort_edges(
    pairs: Tensor, edge_starts: list[int], edge_type: Tensor | None, sorted_side: int | None = None
) -> tuple[Any, ...] | None:
    """As in the torch kernels."""
    count, relations = pairs.size(1), len(edge_starts) - 1
    if 2 * max(count, relations) + _BLOCK > INDEX_LIMIT:
        return indexing.sort_edges(pairs, edge_starts, edge_type, sorted_side)
    swap, programs = int(sorted_side == 0), ceil_div(2 * count, _BLOCK)
    blocks, step = ceil_div(max(count, relations + 1), _BLOCK), relations + 1
    padded = programs * _BLOCK
    sizes = [padded, padded, 2 + 2 * (3 * step + blocks)]
    opened, rank, summary = pairs.new_zeros(sum(sizes), dtype=torch.int32).split_with_sizes(sizes)
    keys = pairs.new_empty(2 * count)
    index = opened.new_empty(2, 4, count + 1)

    relation_of = upload(edge_starts, pairs.device) if edge_type is None else edge_type.contiguous()
    config = Config((_BLOCK, edge_type is not None))
    _make_keys(programs, (pairs, relation_of, keys, summary), (count, relations, swap), config)
    ordered, order = (keys if sorted_side is None else keys[:count]).sort(stable=True)
    sizes = [count, order.numel()]
    _mark_slots(programs, (ordered, keys, order, opened, rank, summary), (*sizes,), _CONFIG)
    opened.cumsum_(0)
    tensors = (ordered, keys, order, opened, rank, index, summary)
    _write_index(programs, tensors, (*sizes, swap), _CONFIG)
    _summarise(
        2 * blocks, (ordered, keys, opened, index, summary), (*sizes, relations, swap), _CONFIG
    )

    bad_id, unsorted, *found = summary.tolist()
    if bad_id or unsorted:
        return None if bad_id else sort_edges(pairs, edge_starts, edge_type)
    halves = found[: len(found) // 2], found[len(found) // 2 :]
    src, dst = halves[swap], halves[1 - swap]
    starts = [src[step : 2 * step], dst[step : 2 * step]]
    bounds = [src[2 * step : 3 * step - 1], dst[2 * step : 3 * step - 1]]
    return index, src[:step], starts, bounds, [max(src[3 * step :]), max(dst[3 * step :])]
