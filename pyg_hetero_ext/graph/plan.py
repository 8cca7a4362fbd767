"""``Plan``: a graph that is checked and sorted once, and then trusted."""

from collections.abc import Mapping, Sequence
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


class Sorted:
    """Private edge tensors and their topology, which the cache knows while this object lives."""

    def __init__(self, tensors: list[Tensor], topology: Topology, typed: bool) -> None:
        self.tensors, self.topology, self.typed = tensors, topology, typed
        # Or torch 2.7's garbage collection may drop the cache's weak references to them.
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._entry = cache.freeze(tensors, topology, typed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sorted, (self.tensors, self.topology, self.typed)

    @staticmethod
    def of(names: Sequence[Any], tensors: list[Tensor], num_types: int = 0) -> "Sorted":
        """From an edge index for each name, or one and its edge types, which it then owns."""
        wiring = Wiring([(label(name), 0, 0, False, False, False) for name in names], num_types)
        tensors = list(wiring.check_types(tensors)) if num_types else tensors
        topology = wiring.build(tensors, wiring.join(tensors), (), None)
        if topology is None:
            raise wiring.refuse(tensors, [INDEX_LIMIT])
        return Sorted(tensors, topology, num_types > 0)


class Plan(Snapshot):
    """A private, sorted copy of a graph, to pass to a layer in place of the edge index.

    Layers use it without checking for changes, so their steps never wait for the GPU. Edits to the
    original tensors do not reach it.
    """

    def __init__(self, edge_index: Any, edge_type: Tensor | None = None) -> None:
        with torch.inference_mode(False):
            self._copy("edge_index", edge_index)
            tensors, num_types = [self.edge_index], 0
            if edge_type is not None:
                check_index("edge_type", edge_type, self.edge_index.device)
                self.edge_type = edge_type.clone(memory_format=torch.contiguous_format)
                tensors.append(self.edge_type)
                self.form = self.form and "typed"
                num_types = max(int(edge_type.max()) + 1, 1) if edge_type.numel() else 1
            self.sorted = Sorted.of(["edge_index"], tensors, num_types)

    def _copy(self, name: Any, edges: Any) -> None:
        given = read_adjacency(name, edges)
        if given.values is not None and given.values.requires_grad:
            raise ValueError(
                f"A Plan is a copy, so the values of {label(name)} would get no gradient: "
                "pass them as edge weights"
            )
        edges = unplanned(edges)
        self.edge_index = given.pairs(name).clone(memory_format=torch.contiguous_format)
        self.edge_type: Tensor | None = None
        self.matrix = edges.clone() if is_sparse(edges) else None
        values = None if given.values is None else given.values.clone()
        self.adjacency = Adjacency(self.edge_index, None, False, values, given.size)
        # None unless its tensors say everything, as a schedule assumes.
        self.form = "plain" if self.matrix is None and given.size == (None, None) else None

    def __repr__(self) -> str:
        return f"Plan(num_edges={self.edge_index.size(1)}, device={self.edge_index.device})"


def plan_each(edge_index_dict: Mapping[Any, Any]) -> dict[Any, Plan]:
    """A dict of ``Plan`` objects to pass in place of ``edge_index_dict``."""
    plans = {kind: Plan.__new__(Plan) for kind in edge_index_dict}
    names = [("edge_index_dict", kind) for kind in plans]
    with torch.inference_mode(False):
        for name, plan in zip(names, plans.values()):
            plan._copy(name, edge_index_dict[name[1]])
        tensors = [plan.edge_index for plan in plans.values()]
        together = Sorted.of(names, tensors) if plans else None
    for plan in plans.values():
        assert together is not None
        plan.sorted = together
    return plans


def unplanned(edges: Any) -> Any:
    """What a ``Plan`` stands for, as PyG treats each format differently; else ``edges``."""
    if not isinstance(edges, Plan):
        return edges
    return edges.edge_index if edges.matrix is None else edges.matrix


def edge_values(edges: Any, adjacency: Adjacency, edge_weight: Tensor | None) -> Tensor | None:
    """With a sparse adjacency, PyG's layers use its values and ignore ``edge_weight``."""
    return adjacency.values if is_sparse(unplanned(edges)) else edge_weight
