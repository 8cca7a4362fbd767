"""A graph as operators get it: the caller's tensors, and constants that say how to read them."""

from collections.abc import Sequence
from operator import le

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import check_ranges, check_shape
from pyg_hetero_ext.graph.formats import Adjacency
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.csr import INDEX_LIMIT

# An adjacency's name, the places of its two ends among the sizes, whether it is flipped, whether
# it is compressed, and whether its self-loops are replaced by one for each node.
Wire = tuple[str, int, int, bool, bool, bool]


class Wiring:
    """The tensors are each adjacency's ids and, if it is compressed, its pointer.

    Each adjacency is one relation, unless there are ``num_types``: then a last tensor has the
    relation of each edge of the only adjacency.
    """

    def __init__(self, wires: Sequence[Wire], num_types: int = 0) -> None:
        self.names, self.src, self.dst, self.flips, self.compressed, self.loops = zip(*wires)
        self.num_types, self.has_loops = num_types, any(self.loops)
        self.is_plain = not any(self.flips + self.compressed)
        # Everything here that decides the topology.
        self.form = (num_types, *([] if self.is_plain else [self.flips, self.compressed]))

    def adjacencies(self, tensors: Sequence[Tensor]) -> list[Adjacency]:
        rest = iter(tensors)
        return [
            Adjacency(next(rest), next(rest) if compressed else None, flip)
            for flip, compressed in zip(self.flips, self.compressed)
        ]

    def count_loops(self, sizes: Sequence[int]) -> tuple[int, ...]:
        ends = zip(self.src, self.dst, self.loops)
        return tuple([min(sizes[src], sizes[dst]) * loops for src, dst, loops in ends])

    def fits(self, topology: Topology, sizes: Sequence[int]) -> bool:
        """Whether every node id has its row."""
        src, dst = topology.bounds
        if self.num_types:
            return max(src) <= sizes[self.src[0]] and max(dst) <= sizes[self.dst[0]]
        size = sizes.__getitem__
        return all(map(le, src, map(size, self.src))) and all(map(le, dst, map(size, self.dst)))

    def refuse(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> IndexError:
        """Finds an id that is out of range, and raises the error that names it."""
        checks = []
        for at, (name, adjacency) in enumerate(zip(self.names, self.adjacencies(tensors))):
            src, dst = adjacency.pairs(name)
            checks.append((name, "source node", src, min(sizes[self.src[at]], INDEX_LIMIT)))
            checks.append((name, "destination node", dst, min(sizes[self.dst[at]], INDEX_LIMIT)))
        if self.num_types:
            checks.append(("edge_type", "relation", tensors[-1], self.num_types))
        check_ranges(checks)
        return IndexError(f"One of {self.names} holds an id that is out of range")

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """All ids in one new tensor; for plain wirings [2, edges], and a third row of types."""
        if not self.is_plain:
            return torch.cat([tensor.reshape(-1) for tensor in tensors])
        if self.num_types:
            return torch.cat([tensors[0], tensors[1].unsqueeze(0)])
        return torch.cat(tensors, 1)  # type: ignore[arg-type]

    def build(
        self,
        tensors: Sequence[Tensor],
        joined: Tensor,
        loops: Sequence[int],
        sorted_side: int | None,
    ) -> Topology | None:
        """``None`` if an id is negative or too large."""
        edge_type = tensors[-1].long().contiguous() if self.num_types else None
        if self.is_plain and not any(loops):
            pairs = joined[:2] if self.num_types else joined
            counts = [tensor.shape[1] for tensor in tensors[: len(self.names)]]
        else:
            parts = [a.pairs(name) for name, a in zip(self.names, self.adjacencies(tensors))]
            if any(loops):
                parts, sorted_side = list(map(with_loops, parts, loops)), None
            pairs, counts = torch.cat(parts, 1), [part.shape[1] for part in parts]
        edge_starts = [0] * (self.num_types or 1)
        for count in counts:
            edge_starts.append(edge_starts[-1] + count)
        count = edge_starts[-1]
        check_size(count)
        if count == 0:
            return Topology.of_slots(edge_starts, pairs.device)
        sort = kernels.backend(pairs.device).sort_edges
        found = sort(pairs.long().contiguous(), edge_starts, edge_type, sorted_side)
        return None if found is None else Topology(*found)

    def check_types(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tensors, with the types as integers: a sparse matrix may hold them as floats."""
        edge_type = tensors[-1]
        if edge_type.shape != tensors[0].shape[-1:]:
            check_shape("edge_type", edge_type, tensors[0].shape[-1])
        if not edge_type.is_floating_point():
            return tensors
        whole = edge_type.long()
        if not torch.equal(whole.to(edge_type.dtype), edge_type):
            raise ValueError(
                f"edge_type holds {edge_type[whole != edge_type][0].item()}, no integer"
            )
        return [*tensors[:-1], whole]


def check_size(count: int) -> None:
    if count >= INDEX_LIMIT:
        raise ValueError(f"The graph has {count:,} nodes or edges; the limit is {INDEX_LIMIT:,}")


def with_loops(pairs: Tensor, count: int) -> Tensor:
    if count == 0:
        return pairs
    src, dst = pairs
    kept = (src != dst) | (src < 0) | (src >= count)  # A loop out of range stays, to be refused.
    return torch.cat([pairs[:, kept], torch.arange(count, device=pairs.device).expand(2, -1)], 1)
