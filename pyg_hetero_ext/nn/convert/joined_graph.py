"""All types as one graph, whose nodes and edges are numbered type after type."""

import atexit
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from pyg_hetero_ext.checks import label
from pyg_hetero_ext.engine.edges import Edges, edge_argument
from pyg_hetero_ext.graph import cache
from pyg_hetero_ext.graph.formats import Adjacency, read_adjacency
from pyg_hetero_ext.graph.plan import Sorted
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wiring, check_size
from pyg_hetero_ext.kernels import streams
from pyg_hetero_ext.kernels.dense import sum_dtype, upload
from pyg_hetero_ext.kernels.jobs import DST, SRC
from pyg_hetero_ext.nn.schema import features_of, no_edges
from pyg_hetero_ext.tracing import is_traced

Spans = Mapping[Any, tuple[int, int]]  # By node type: its first id, and its number of nodes.


@dataclass(eq=False)
class JoinedGraph:
    """Edges [2, edges], and for each the number of its type.

    Attributes:
        frozen: keeps the two tensors in the cache of graphs, as a ``Plan`` does.
    """

    pairs: Tensor
    edge_type: Tensor
    num_types: int
    frozen: Sorted | None = None
    _derived: dict[Any, Any] = field(default_factory=dict)

    def _derive(self, make: Callable[..., Any], *sizes: Any) -> Any:
        """``make(self, *sizes)``, which is kept with the graph."""
        if self.frozen is None:
            return make(self, *sizes)
        if self._derived.get(make, (None,))[0] != sizes:
            with torch.inference_mode(False):
                self._derived[make] = sizes, make(self, *sizes)
            if streams.several:
                streams.built(self, make, self._derived[make])
        elif streams.several:
            streams.use(self, make, self._derived[make])
        return self._derived[make][1]

    def with_loops(self, count: int) -> "JoinedGraph":
        """The given self-loops make way for one per node; those have a type after the others."""
        return self._derive(_with_loops, count)

    def fanned_out(self, copies: int, num_rows: int) -> Adjacency:
        """Leads from each edge's number to its destination in each of ``copies`` tables of rows."""
        return self._derive(_fanned_out, copies, num_rows)[0]

    def gcn_shares(self, num_nodes: int, dtype: torch.dtype) -> Tensor:
        """Each edge's coefficient in a GCN, which counts the edges of all types."""
        return self._derive(_gcn_shares, num_nodes, sum_dtype(dtype))

    def not_loops(self) -> Tensor:
        return (self.pairs[0] != self.pairs[1]).nonzero().view(-1)

    def freeze(self, edges: Sorted) -> None:
        assert edges.edge_type is not None
        self.frozen, self.pairs, self.edge_type = edges, edges.parts[0], edges.edge_type

    def origin(self, edges: Tensor, layer: str) -> Tensor | slice:
        """Which of the graph's edges a layer's own ``edges`` begin with; the rest are its loops."""
        for chosen in (slice(None), self.not_loops()):
            own = self.pairs[:, chosen]
            head, tail = edges[:, : own.size(1)], edges[:, own.size(1) :]
            if torch.equal(head, own) and torch.equal(tail[0], tail[1]):
                return chosen  # type: ignore[return-value]
        if edges.size(1) == self.pairs.size(1):  # As in PyG, each edge has kept its place.
            return slice(None)
        raise ValueError(
            f"{layer} sends messages along {edges.size(1)} edges, which are not the "
            f"{self.pairs.size(1)} that it was given plus self-loops, so their types are unknown"
        )


def _with_loops(graph: JoinedGraph, count: int) -> JoinedGraph:
    kept, loops = graph.not_loops(), torch.arange(count, device=graph.pairs.device)
    pairs = torch.cat([graph.pairs[:, kept], loops.expand(2, -1)], 1)
    types = torch.cat([graph.edge_type[kept], torch.full_like(loops, graph.num_types)])
    looped = JoinedGraph(pairs, types, graph.num_types + 1)
    if graph.frozen is not None:
        looped.freeze(Sorted.of(["edge_index"], [pairs], types))
    return looped


def _gcn_shares(graph: JoinedGraph, num_nodes: int, dtype: torch.dtype) -> Tensor:
    return gcn_norm(graph.pairs, None, num_nodes, add_self_loops=False, dtype=dtype)[1]


def _fanned_out(graph: JoinedGraph, copies: int, num_rows: int) -> tuple[Adjacency, Sorted | None]:
    device = graph.pairs.device
    rows = graph.pairs[1] + num_rows * torch.arange(copies, device=device).unsqueeze(1)
    numbers = torch.arange(rows.size(1), device=device).expand_as(rows)
    pairs = torch.stack([numbers, rows]).flatten(1)
    frozen = None if graph.frozen is None else Sorted.of(["edge_index"], [pairs])
    return Adjacency(pairs if frozen is None else frozen.parts[0]), frozen


def spans_of(counts: Mapping[Any, int]) -> dict[Any, tuple[int, int]]:
    spans, first = {}, 0
    for kind, count in counts.items():
        spans[kind], first = (first, count), first + count
    return spans


# Found through the types' own topology, so that it is checked, and goes, as that one does.
_joined: "weakref.WeakKeyDictionary[Topology, tuple[Any, JoinedGraph]]" = (
    weakref.WeakKeyDictionary()
)
atexit.register(_joined.clear)  # They must leave the cache of graphs while that still exists.


def join(
    edge_types: Sequence[Any],
    parts: Mapping[Any, Any],
    ends: tuple[Spans, Spans],
    device: torch.device,
    scope: object,
) -> tuple[JoinedGraph, dict[Any, int]]:
    """The graph, whose ids are checked type by type, and the number of edges of each type."""
    edges, offsets, counts, none = Edges(scope), [], {}, None
    for kind in edge_types:
        if kind in parts:
            adjacency = _read(kind, parts[kind], device)
            counts[kind] = adjacency.num_edges()
            src: Any = features_of(ends[SRC], kind[0])
            dst: Any = features_of(ends[DST], kind[2])
        else:
            none = Adjacency(no_edges(device)) if none is None else none
            adjacency, src, dst = none, (0, 0), (0, 0)
        edges.add(edge_argument(kind), adjacency, src[1], dst[1])
        offsets.append([src[0], dst[0]])
    if is_traced():
        return _shifted(edges, torch.tensor(offsets, device=device)), counts
    topology = cache.find(Wiring(edges.wires), edges.tensors, edges.sized, scope, edges.sorted_side)
    known = _joined.get(topology)
    # A layer gets the pairs themselves, and might edit them.
    if known is None or known[0] != offsets or known[1].pairs._version:
        check_size(max([sum(span) for spans in ends for span in spans.values()], default=0))
        with torch.inference_mode(False):
            known = _joined[topology] = offsets, _frozen(topology, edges, offsets)
        if streams.several:
            streams.built(known[1], None, known[1])
    elif streams.several:
        streams.use(known[1], None, known[1])
    return known[1], counts


def _read(kind: Any, edges: Any, device: torch.device) -> Adjacency:
    adjacency = read_adjacency(edge_argument(kind), edges, device)
    if adjacency.values is not None and not bool((adjacency.values == 1).all()):
        raise ValueError(
            f"{label(edge_argument(kind))} is a sparse matrix with values, which a model with "
            "bases does not read: pass an edge index and edge weights"
        )
    return adjacency


def _shifted(edges: Edges, offsets: Tensor) -> JoinedGraph:
    table = edges.table()[0]
    return JoinedGraph(table[:2] + offsets[table[2]].t(), table[2], offsets.size(0))


def _frozen(topology: Topology, edges: Edges, offsets: list[list[int]]) -> JoinedGraph:
    """Shifting the ids keeps their order, so nothing is sorted again."""
    starts, count = topology.edge_starts, topology.num_edges
    shifts = [[row[side] for row in offsets] for side in (SRC, DST)]
    sizes = [stop - start for start, stop in pairwise(starts)]
    # What is added to the topology's index and to the pairs, and then the types, as runs.
    runs: list[tuple[int, int]] = []
    for slots, own in zip(topology.starts, shifts):  # A side's first row has its slots' nodes.
        runs += zip(own, [stop - start for start, stop in pairwise(slots)])
        runs.append((0, 4 * (count + 1) - slots[-1]))
    runs += [*zip(shifts[SRC], sizes), *zip(shifts[DST], sizes), *enumerate(sizes)]
    values, lengths = upload(list(zip(*runs)), topology.index.device)
    total = [8 * (count + 1), 2 * count, count]
    added = values.repeat_interleave(lengths, output_size=sum(total)).split_with_sizes(total)
    parts = [adjacency.pairs() for adjacency in Wiring(edges.wires).adjacencies(edges.tensors)]
    pairs = torch.cat(parts, 1) + added[1].view(2, count)
    bounds = [
        [bound and bound + shift for bound, shift in zip(*rows)]
        for rows in zip(topology.bounds, shifts)
    ]
    index = topology.index + added[0].view(2, 4, -1)
    shifted = Topology(index, starts, topology.starts, bounds, topology.longest)
    graph = JoinedGraph(pairs, added[2].long(), len(offsets))
    graph.freeze(Sorted(pairs, graph.edge_type, shifted))
    return graph
