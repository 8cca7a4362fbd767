"""``Plan``: a graph that is checked and sorted once, and then trusted."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.checks import check_index, label
from pyg_hetero_ext.graph import cache
from pyg_hetero_ext.graph.formats import Adjacency, Snapshot, read_adjacency
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wiring
from pyg_hetero_ext.kernels.csr import INDEX_LIMIT


@dataclass(eq=False)
class Hop:
    """What one layer of ``layer_plans`` takes of a whole batch.

    Args:
        rows: by node type, how many of its first rows the layer computes. A graph with one set of
            nodes has the type ``None``.
        source_rows: the same for the rows that it reads.
        kept: each of its edges' number within that relation of the batch.
        whole: int32 [2, edges]: the batch's edges; a third row has their types, if they have any.
        spans: where each of the layer's relations lies in ``whole``.
        bound: no node id of the batch is as large.
    """

    rows: dict[Any, int]
    source_rows: dict[Any, int]
    kept: Tensor
    whole: Tensor
    spans: list[tuple[int, int]]
    bound: int


class Sorted:
    """Private edges and their topology, which the cache knows for as long as this object lives.

    It is a few buffers, whatever the number of relations, so that it travels fast.
    """

    def __init__(
        self, pairs: Tensor, edge_type: Tensor | None, topology: Topology, hop: Hop | None = None
    ) -> None:
        self.pairs, self.edge_type, self.topology, self.hop = pairs, edge_type, topology, hop
        self.starts = topology.edge_starts if edge_type is None else [0, topology.num_edges]
        self.parts = pairs.split_with_sizes(
            [stop - start for start, stop in pairwise(self.starts)], 1
        )
        tensors = self.parts if edge_type is None else (*self.parts, edge_type)
        # Or torch 2.7's garbage collection may drop the cache's weak references to them.
        self._storages = [pairs.untyped_storage(), tensors[-1].untyped_storage()]
        self._entry = cache.freeze(tensors, topology, edge_type is not None, self.buffers())
        self._moved: tuple[Any, Any] = (None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # Sending a tensor to another process moves it, but the cache knows these by address.
        edge_type = None if self.edge_type is None else self.edge_type.clone()
        return Sorted, (self.pairs.clone(), edge_type, self.topology, self.hop)

    @staticmethod
    def of(names: Sequence[Any], parts: list[Tensor], edge_type: Tensor | None = None) -> "Sorted":
        """Copies an int64 edge index for each name; or one, and its edge types."""
        pairs, tensors, num_types = torch.cat(parts, 1), parts, 0
        if edge_type is not None:
            check_index("edge_type", edge_type, pairs.device)
            edge_type = edge_type.to(torch.long, memory_format=torch.contiguous_format, copy=True)
            tensors = [pairs, edge_type]
            num_types = max(int(edge_type.max()) + 1, 1) if edge_type.numel() else 1
        wiring = Wiring([(label(name), 0, 0, False, False, False) for name in names], num_types)
        topology = wiring.build(
            wiring.check_types(tensors) if num_types else tensors, pairs, (), None
        )
        if topology is None:
            raise wiring.refuse(tensors, [INDEX_LIMIT])
        return Sorted(pairs, edge_type, topology)

    def buffers(self) -> list[Tensor]:
        own = [self.pairs, self.topology.index, *[self.edge_type] * (self.edge_type is not None)]
        return own + ([] if self.hop is None else [self.hop.kept, self.hop.whole])  # type: ignore[return-value]

    def moved(self, method: str, *args: Any, **kwargs: Any) -> "Sorted":
        """With that method of ``Tensor`` applied. All plans of a dict ask, and get one result."""
        request, (known, result) = (method, args, kwargs), self._moved
        found = result() if known == request else None
        if found is None:
            before = self.buffers()
            with torch.inference_mode(False):
                pairs, index, *rest = [getattr(t, method)(*args, **kwargs) for t in before]
                if pairs is self.pairs or pairs.dtype != torch.long:  # Only the device may change.
                    return self
                hop = self.hop and replace(self.hop, kept=rest[-2], whole=rest[-1])
                edge_type = None if self.edge_type is None else rest[0]
                found = Sorted(pairs, edge_type, self.topology.with_index(index), hop)
            self._moved = request, weakref.ref(found)
        return found


class Plan(Snapshot):
    """A private, sorted copy of a graph, to pass to a layer in place of the edge index.

    Layers use it without checking for changes, so their steps never wait for the GPU. Edits to the
    original tensors do not reach it. It can be pickled, pinned, and moved with ``to``.
    """

    def __init__(self, edge_index: Any, edge_type: Tensor | None = None) -> None:
        with torch.inference_mode(False):
            pairs, *rest = _read("edge_index", edge_index)
            self._fill(Sorted.of(["edge_index"], [pairs], edge_type), 0, *rest)

    @staticmethod
    def within(edges: Sorted, position: int, *rest: Any) -> "Plan":
        """The plan of one relation among ``edges``."""
        plan = Plan.__new__(Plan)
        plan._fill(edges, position, *rest)
        return plan

    def _fill(
        self,
        edges: Sorted,
        position: int,
        matrix: Any = None,
        values: Tensor | None = None,
        size: tuple[int | None, int | None] = (None, None),
    ) -> None:
        self.sorted, self.position, self.hop, self.matrix = edges, position, edges.hop, matrix
        self.edge_index, self.edge_type = edges.parts[position], edges.edge_type
        self.adjacency = Adjacency(self.edge_index, None, False, values, size)
        # For schedules: None, unless its tensors say all else that a layer reads.
        is_plain = matrix is None and size == (None, None)
        self.form = (self.edge_type is not None, self.hop is not None) if is_plain else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.within, (self.sorted, self.position, self.matrix, *self.adjacency[3:5])

    def _moved(self, method: str, *args: Any, **kwargs: Any) -> "Plan":
        edges = self.sorted.moved(method, *args, **kwargs)
        if edges is self.sorted:
            return self
        own = (self.matrix, self.adjacency.values)
        moved = [None if t is None else t.to(edges.pairs.device) for t in own]
        return Plan.within(edges, self.position, *moved, self.adjacency.size)

    # What PyG's batch.to(), .pin_memory() and their kin call on whatever a batch holds.
    def to(self, *args: Any, **kwargs: Any) -> "Plan":
        return self._moved("to", *args, **kwargs)

    def cpu(self) -> "Plan":
        return self._moved("cpu")

    def cuda(self, *args: Any, **kwargs: Any) -> "Plan":
        return self._moved("cuda", *args, **kwargs)

    def pin_memory(self) -> "Plan":
        return self._moved("pin_memory")

    def record_stream(self, stream: Any) -> None:
        for buffer in self.sorted.buffers():
            buffer.record_stream(stream)

    def __repr__(self) -> str:
        return f"Plan(num_edges={self.edge_index.size(1)}, device={self.edge_index.device})"


def _read(name: Any, edges: Any) -> tuple[Any, ...]:
    """The edges as pairs, and copies of what else their format holds."""
    given = read_adjacency(name, edges)
    if given.values is not None and given.values.requires_grad:
        raise ValueError(
            f"A Plan is a copy, so the values of {label(name)} would get no gradient: "
            "pass them as edge weights"
        )
    edges, values = unplanned(edges), None if given.values is None else given.values.clone()
    return given.pairs(name), edges.clone() if is_sparse(edges) else None, values, given.size


def plan_each(edge_index_dict: Mapping[Any, Any]) -> dict[Any, Plan]:
    """A dict of ``Plan`` objects to pass in place of ``edge_index_dict``."""
    if not edge_index_dict:
        return {}
    names = [("edge_index_dict", kind) for kind in edge_index_dict]
    with torch.inference_mode(False):
        found = [_read(name, edge_index_dict[name[1]]) for name in names]
        edges = Sorted.of(names, [own[0] for own in found])
    return {kind: Plan.within(edges, at, *found[at][1:]) for at, kind in enumerate(edge_index_dict)}


def unplanned(edges: Any) -> Any:
    """What a ``Plan`` stands for, as PyG treats each format differently; else ``edges``."""
    if not isinstance(edges, Plan):
        return edges
    return edges.edge_index if edges.matrix is None else edges.matrix


def edge_values(edges: Any, adjacency: Adjacency, edge_weight: Tensor | None) -> Tensor | None:
    """With a sparse adjacency, PyG's layers use its values and ignore ``edge_weight``."""
    return adjacency.values if is_sparse(unplanned(edges)) else edge_weight
