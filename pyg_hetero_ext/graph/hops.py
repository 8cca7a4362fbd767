"""``layer_plans``: for each layer, only the edges and rows that can reach a batch's seeds."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import check_index, check_positive, check_ranges, check_shape, label
from pyg_hetero_ext.graph.formats import read_adjacency
from pyg_hetero_ext.graph.plan import Hop, Plan, Sorted, unplanned
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import check_size
from pyg_hetero_ext.kernels.csr import INDEX_LIMIT
from pyg_hetero_ext.kernels.dense import upload
from pyg_hetero_ext.kernels.jobs import SRC

_ONE_TYPE = (None, None, None)  # The edge type of a graph with one set of nodes.


def layer_plans(
    edges: Any, seeds: Mapping[str, int] | int, num_layers: int, edge_type: Tensor | None = None
) -> list[Any]:
    """What to pass to each layer of a stack in place of ``edges``, from the first to the last.

    A layer then computes only the first rows of each node type, up to the last that a later layer
    reads. That is right for any graph, and tight for PyG's samplers, which number nodes by hop.

    Args:
        edges: an edge index [2, edges], or a dict of them by edge type.
        seeds: how many of the first nodes are wanted; by node type if ``edges`` is a dict.
        num_layers: the number of convolutions.
        edge_type: for one edge index, each edge's relation.
    """
    check_positive("num_layers", num_layers)
    has_types = isinstance(edges, Mapping)
    if has_types != isinstance(seeds, Mapping) or (has_types and edge_type is not None):
        raise TypeError(
            "edges and seeds must be two dicts without edge_type, or an edge index and a number; "
            f"got {type(edges).__name__} and {type(seeds).__name__}"
        )
    given: Any = edges if has_types else {_ONE_TYPE: edges}
    rows: dict[Any, int] = dict(seeds) if isinstance(seeds, Mapping) else {None: seeds}
    _check_seeds(rows, given)
    # By the schema alone, so that a relation takes part even if it is empty in this batch.
    reached, kinds = set(rows), []
    for _ in range(num_layers):
        kinds = [kind for kind in given if kind[2] in reached]
        reached.update([kind[0] for kind in kinds])
    plans = []
    with torch.inference_mode(False):
        batch = _Batch({kind: given[kind] for kind in kinds}, edge_type)
        for _ in range(num_layers):
            layer = batch.reaching(rows)
            plans.append(layer if has_types else layer[_ONE_TYPE])
            rows = next(iter(layer.values())).hop.source_rows  # type: ignore[union-attr]
    return plans[::-1]


def _check_seeds(rows: dict[Any, int], edges: Mapping[Any, Any]) -> None:
    for kind in edges:
        if not isinstance(kind, tuple) or len(kind) != 3:
            raise ValueError(f"edges: {kind!r} is not (source, relation, destination)")
    known = list(dict.fromkeys([end for kind in edges for end in (kind[0], kind[2])]))
    for kind, count in rows.items():
        name = "seeds" if kind is None else label(("seeds", kind))
        if not hasattr(count, "__index__") or isinstance(count, (bool, Tensor)):
            raise TypeError(f"{name} must be the number of seed nodes, got {count!r}")
        if count < 0 or kind not in known:
            raise ValueError(f"{name} must count nodes of one of {known}, got {count}")
        check_size(count)
        rows[kind] = int(count)
    if not any(kind[2] in rows for kind in edges):
        raise ValueError(f"No edge type leads to the seeds, {list(rows)}")


class _Batch:
    """All edges end to end, so that the work does not grow with the number of edge types."""

    def __init__(self, edges: Mapping[Any, Any], edge_type: Tensor | None) -> None:
        self.kinds = list(edges)
        names = ["edges" if kind is _ONE_TYPE else ("edges", kind) for kind in edges]
        parts = list(map(_edge_index, names, edges.values()))
        self.pairs, device = torch.cat(parts, 1).long(), parts[0].device
        counts = [part.shape[1] for part in parts]
        self.starts, self.edge_type, self.num_types = [0, *accumulate(counts)], edge_type, 0
        check_size(self.starts[-1])
        low, high = torch.stack(torch.aminmax(self.pairs)).tolist() if self.starts[-1] else (0, 0)
        if low < 0 or high >= INDEX_LIMIT:
            check_ranges([(name, "node", ids, INDEX_LIMIT) for name, ids in zip(names, parts)])
        self.bound, self.whole = high + 1, self.pairs.int()
        if edge_type is not None:
            check_index("edge_type", edge_type, device)
            check_shape("edge_type", edge_type, counts[0])
            check_ranges([("edge_type", "relation", edge_type, INDEX_LIMIT)])
            self.num_types = int(edge_type.max()) + 1 if counts[0] else 1
            self.whole = torch.cat([self.whole, edge_type.int().unsqueeze(0)])
        self.first_edges = upload(self.starts, device)
        self.relation = torch.repeat_interleave(
            self.first_edges.diff(), output_size=self.starts[-1]
        )

    def reaching(self, rows: dict[Any, int]) -> dict[Any, Plan]:
        """The plans of a layer that computes these first ``rows`` of each type."""
        device = self.pairs.device
        limits = upload([rows.get(kind[2], 0) for kind in self.kinds], device)
        kept = (self.whole[1] < limits.index_select(0, self.relation)).nonzero().view(-1)
        chosen = [at for at, kind in enumerate(self.kinds) if kind[2] in rows]
        cuts = torch.searchsorted(kept, self.first_edges).tolist()
        starts = [*[cuts[at] for at in chosen], cuts[-1]]
        pairs, edge_type = self.pairs.gather(1, kept.expand(2, -1)), None
        if self.edge_type is not None:
            edge_type, starts = self.edge_type[kept].long(), [0] * self.num_types + starts[1:]
        topology = Topology.of_slots(starts, device)
        if starts[-1]:
            topology = Topology(*kernels.backend(device).sort_edges(pairs, starts, edge_type))

        source_rows, spans = dict(rows), list(pairwise(self.starts))
        bounds = topology.bounds[SRC] if edge_type is None else [max(topology.bounds[SRC])]
        for at, bound in zip(chosen, bounds, strict=True):
            src = self.kinds[at][0]
            source_rows[src] = max(source_rows.get(src, 0), bound)
        kept -= self.first_edges.index_select(0, self.relation.index_select(0, kept))
        hop = Hop(rows, source_rows, kept, self.whole, [spans[at] for at in chosen], self.bound)
        edges = Sorted(pairs, edge_type, topology, hop)
        return {self.kinds[at]: Plan.within(edges, rank) for rank, at in enumerate(chosen)}


def _edge_index(name: Any, edges: Any) -> Tensor:
    is_usual = type(edges) is Tensor and edges.layout is torch.strided and edges.dtype is torch.long
    if is_usual and edges.ndim == 2 and edges.shape[0] == 2:
        return edges
    adjacency = read_adjacency(name, unplanned(edges))
    if adjacency.flip or adjacency.ptr is not None:
        raise TypeError(f"{label(name)} must be a [2, edges] tensor, and no sparse matrix")
    return adjacency.ids
