"""The adjacency formats that PyG layers accept, and ``Plan``, read without copying."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.checks import check_index, check_shape, label
from pyg_hetero_ext.plan import cache


class Adjacency(NamedTuple):
    """Edges as two rows of node ids: sources then destinations, or the reverse if ``flip``.

    With ``ptr``, the first row is compressed and ``ids`` is the second alone. ``size`` holds
    the numbers of sources and destinations where the format records them.
    """

    ids: Tensor
    ptr: Tensor | None = None
    flip: bool = False
    values: Tensor | None = None
    size: tuple[int | None, int | None] = (None, None)

    def num_edges(self) -> int:
        return self.ids.size(-1)

    def endpoints(self) -> tuple[Tensor, Tensor]:
        if self.ptr is None:
            first, second = self.ids.unbind()
        else:
            first = torch.repeat_interleave(self.ptr.diff(), output_size=self.num_edges())
            second = self.ids
        return (second, first) if self.flip else (first, second)


class Plan:
    """A private copy of a graph, to pass to a layer in place of the edge index.

    Layers build their index structures for it in the first step and then use them without
    checking for changes, so later steps never wait for the GPU. Edits to the original tensors
    do not reach it.
    """

    def __init__(self, edge_index: Any, edge_type: Tensor | None = None) -> None:
        adjacency = read_adjacency("edge_index", edge_index)
        if edge_type is not None:
            check_index("edge_type", edge_type, adjacency.ids.device)
        if adjacency.values is not None and adjacency.values.requires_grad:
            raise ValueError(
                "A Plan is a copy, so the values of edge_index would get no gradient: "
                "pass them as edge weights"
            )
        edges = unplanned(edge_index)
        pairs, matrix = (
            torch.stack(adjacency.endpoints()),
            edges.clone() if is_sparse(edges) else None,
        )
        self.__setstate__((pairs, edge_type, adjacency.values, adjacency.size, matrix))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.edge_index, self.edge_type, self.values, self.size, self.matrix

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        tensors: list[Any] = [None if t is None else cache.freeze(t) for t in state[:3]]
        self.edge_index, self.edge_type, self.values = tensors
        self.size, self.matrix = state[3:]
        # Or torch 2.7's garbage collection may drop the cache's weak references to them.
        self._storages = [t.untyped_storage() for t in tensors if t is not None]

    def __repr__(self) -> str:
        return f"Plan(num_edges={self.edge_index.size(1)}, device={self.edge_index.device})"


def unplanned(edges: Any) -> Any:
    """What a ``Plan`` stands for, as PyG treats each format differently; else ``edges``."""
    if not isinstance(edges, Plan):
        return edges
    return edges.edge_index if edges.matrix is None else edges.matrix


def edge_values(edges: Any, adjacency: Adjacency, edge_weight: Tensor | None) -> Tensor | None:
    """With a sparse adjacency, PyG's layers use its values and ignore ``edge_weight``."""
    return adjacency.values if is_sparse(unplanned(edges)) else edge_weight


def plan_each(edge_index_dict: Mapping[Any, Any]) -> dict[Any, Plan]:
    """A dict of ``Plan`` objects to pass in place of ``edge_index_dict``."""
    return {kind: Plan(edges) for kind, edges in edge_index_dict.items()}


def read_adjacency(
    name: Any, edges: Any, device: torch.device | None = None, flow: str = "source_to_target"
) -> Adjacency:
    """Sparse matrices are transposed adjacencies, as in PyG: a row per destination."""
    if isinstance(edges, Adjacency):
        return edges
    flip = flow == "target_to_source"
    if isinstance(edges, Plan):
        adjacency = Adjacency(edges.edge_index, None, flip, edges.values, edges.size)
    elif isinstance(edges, EdgeIndex):
        adjacency = Adjacency(edges.as_tensor(), None, flip, None, edges.sparse_size())
    elif isinstance(edges, Tensor) and edges.layout == torch.strided:
        adjacency = Adjacency(edges, None, flip)
    elif flip:
        raise ValueError(f"flow='target_to_source' needs {label(name)} as a [2, edges] tensor")
    else:
        adjacency = _read_matrix(name, edges)
    check_index(name, adjacency.ids, device)
    if adjacency.ptr is None:
        check_shape(name, adjacency.ids, 2, "edges")
    if flip:
        return Adjacency(*adjacency[:4], (adjacency.size[1], adjacency.size[0]))
    return adjacency


def _read_matrix(name: Any, matrix: Any) -> Adjacency:
    if not isinstance(matrix, (Tensor, SparseTensor)):
        raise TypeError(
            f"{label(name)} must be a tensor, a sparse matrix or a Plan, "
            f"got {type(matrix).__name__}"
        )
    size = (matrix.size(1), matrix.size(0))
    if isinstance(matrix, SparseTensor):
        ptr, col, values = matrix.csr()
        return Adjacency(col, ptr, True, values, size)
    if matrix.layout == torch.sparse_csr:
        return Adjacency(matrix.col_indices(), matrix.crow_indices(), True, matrix.values(), size)
    if matrix.layout == torch.sparse_csc:
        return Adjacency(matrix.row_indices(), matrix.ccol_indices(), False, matrix.values(), size)
    if matrix.layout != torch.sparse_coo:
        raise TypeError(f"{label(name)} has the unsupported layout {matrix.layout}")
    if matrix.requires_grad:
        matrix = matrix.coalesce()
        return Adjacency(matrix.indices(), None, True, matrix.values(), size)
    return Adjacency(matrix._indices(), None, True, matrix._values(), size)
