"""The adjacency formats that PyG's layers accept, read without copying."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from pyg_hetero_ext.checks import check_index, check_pointer, check_shape, check_sparse, label


class Adjacency(NamedTuple):
    """Edges as two rows of node ids: sources then destinations, or the reverse if ``flip``.

    With ``ptr``, the first row is compressed and ``ids`` is the second alone. ``size`` holds
    the numbers of sources and destinations where the format records them, and ``sorted_row`` a
    row of ``ids`` that claims to be in order.
    """

    ids: Tensor
    ptr: Tensor | None = None
    flip: bool = False
    values: Tensor | None = None
    size: tuple[int | None, int | None] = (None, None)
    sorted_row: int | None = None

    def num_edges(self) -> int:
        return self.ids.size(-1)

    def pairs(self, name: Any = "edge_index") -> Tensor:
        """Int64 [2, edges]: the sources, then the destinations. The ids are not yet checked."""
        pairs = self.ids.long()
        if self.ptr is not None:
            check_pointer(name, self.ptr, self.num_edges())
            first = torch.repeat_interleave(self.ptr.diff().long(), output_size=self.num_edges())
            pairs = torch.stack([first, pairs])
        return pairs.flip(0) if self.flip else pairs


class Snapshot:
    """The base of ``Plan``: edges that nobody edits, which read as ``adjacency``."""

    adjacency: Adjacency


def read_adjacency(
    name: Any, edges: Any, device: torch.device | None = None, flow: str = "source_to_target"
) -> Adjacency:
    """Sparse matrices are transposed adjacencies, as in PyG: a row per destination."""
    if isinstance(edges, Adjacency):
        return edges
    flip = flow == "target_to_source"
    if isinstance(edges, Snapshot):
        adjacency = edges.adjacency
    elif isinstance(edges, EdgeIndex):
        row = 0 if edges.is_sorted_by_row else 1 if edges.is_sorted_by_col else None
        adjacency = Adjacency(edges.as_tensor(), None, False, None, edges.sparse_size(), row)
    elif isinstance(edges, Tensor) and edges.layout == torch.strided:
        adjacency = Adjacency(edges)
    elif flip:
        raise ValueError(f"flow='target_to_source' needs {label(name)} as a [2, edges] tensor")
    else:
        adjacency = _read_matrix(name, edges)
    check_index(name, adjacency.ids, device)
    if adjacency.ptr is None:
        check_shape(name, adjacency.ids, 2, "edges")
    else:
        rows = adjacency.size[int(adjacency.flip)] or 0
        check_shape(f"the pointer of {label(name)}", adjacency.ptr, rows + 1)
        check_shape(f"the indices of {label(name)}", adjacency.ids, "edges")
    if adjacency.values is not None:
        rest = adjacency.values.shape[1:]
        check_shape(f"the values of {label(name)}", adjacency.values, adjacency.num_edges(), *rest)
    if not flip:
        return adjacency
    size = (adjacency.size[1], adjacency.size[0])
    return Adjacency(adjacency.ids, None, True, adjacency.values, size, adjacency.sorted_row)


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
        check_sparse(name, matrix)
        matrix = matrix.coalesce()
        return Adjacency(matrix.indices(), None, True, matrix.values(), size)
    return Adjacency(matrix._indices(), None, True, matrix._values(), size)
