"""Sorting a graph's edges, with one wait for the device."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.kernels.dense import upload


def sort_edges(
    pairs: Tensor, edge_starts: list[int], edge_type: Tensor | None, sorted_side: int | None = None
) -> tuple[Any, ...] | None:
    """The fields of a ``Topology``, or ``None`` if an id is negative or too large.

    Args:
        pairs: int64 [2, edges], contiguous and not empty.
        edge_starts: where each relation starts, then the number of edges. With ``edge_type``,
            int64 [edges], only its length counts.
        sorted_side: a side by whose nodes each relation claims to be sorted already.
    """
    count, relations, device = pairs.size(1), len(edge_starts) - 1, pairs.device
    given_starts = edge_starts
    numbers = torch.arange(max(count, relations) + 1, device=device)
    relation, checks = edge_type, list(torch.aminmax(pairs))
    if relation is None:
        relation = torch.bucketize(numbers[:count], upload(edge_starts[1:], device), right=True)
    else:
        checks += torch.aminmax(relation)
    key = pairs.add(relation, alpha=2**32)
    if sorted_side is None:
        key, edge = key.sort(stable=True)
    else:
        edge = numbers[:count].repeat(2, 1)
        key[1 - sorted_side], edge[1 - sorted_side] = key[1 - sorted_side].sort(stable=True)
        checks.append(key[sorted_side].diff(prepend=numbers[:1]).amin())
    key = F.pad(key, (0, 1), value=2**62)
    slot = F.pad(key.diff().ne(0).cumsum(1), (1, 0))
    ptr = torch.searchsorted(slot, numbers[: count + 1].repeat(2, 1)).clamp_(max=count)
    first = torch.searchsorted(key, (numbers[: relations + 1] << 32).repeat(2, 1)).clamp_(max=count)
    node = key.bitwise_and_(2**32 - 1)
    twin = torch.empty_like(edge).scatter_(1, edge, slot[:, :-1]).flip(0).gather(1, edge)
    index = pairs.new_empty(2, 4, count + 1, dtype=torch.int32)
    index[:, 0], index[:, 1] = node.gather(1, ptr), ptr
    index[:, 2, :-1], index[:, 3, :-1] = twin, edge

    last = node.gather(1, (first - 1).clamp_(min=0))
    summary = (first[0], slot.gather(1, first).view(-1), last.view(-1), ptr.diff().amax(1))
    found = torch.cat([*summary, torch.stack(checks)]).tolist()
    step = relations + 1
    edge_starts, *rows = (found[at * step : (at + 1) * step] for at in range(5))
    longest, (low, high, *rest) = found[5 * step : 5 * step + 2], found[5 * step + 2 :]
    bad_type = edge_type is not None and (rest[0] < 0 or rest[1] >= relations)
    if low < 0 or high >= INDEX_LIMIT or bad_type:
        return None
    if sorted_side is not None and rest[-1] < 0:
        return sort_edges(pairs, given_starts, edge_type)
    filled = [stop > start for start, stop in pairwise(edge_starts)]
    bounds = [[(node + 1) * some for node, some in zip(row[1:], filled)] for row in rows[2:]]
    return index, edge_starts, rows[:2], bounds, longest
