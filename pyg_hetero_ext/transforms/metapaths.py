"""Meta-paths with readable names and a size check."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
from scipy.sparse import csr_array
from torch_geometric.data import HeteroData
from torch_geometric.transforms import AddMetaPaths

Path = Sequence[tuple[str, ...]]
_BYTES_PER_EDGE = 64  # at the peak of PyG's sparse product
_SAMPLED_ROWS = 16


class AddNamedMetaPaths(AddMetaPaths):
    """PyG's ``AddMetaPaths``, with edge types such as ``("author", "APA", "author")``.

    Args:
        metapaths: paths as PyG takes them, which are named by their node types' initials; or a
            dict of paths by name.
        max_edges: a meta-path with more edges is refused before it is built. By default, as many
            as fit in the free memory.
        **kwargs: PyG's other arguments.
    """

    def __init__(
        self,
        metapaths: Sequence[Path] | Mapping[str, Path],
        *args: Any,
        max_edges: int | None = None,
        **kwargs: Any,
    ) -> None:
        paths = list(metapaths.values() if isinstance(metapaths, Mapping) else metapaths)
        for path in paths:
            if len(path) < 2 or any(a[-1] != b[0] for a, b in pairwise(path)):
                raise ValueError(f"metapaths: {path} is not a chain of at least two edge types")
        super().__init__(paths, *args, **kwargs)
        self.names = (
            list(metapaths) if isinstance(metapaths, Mapping) else list(map(_initials, paths))
        )
        if len(set(self.names)) < len(paths):
            raise ValueError(
                f"metapaths get the names {self.names}; pass a dict to tell them apart"
            )
        self.max_edges = max_edges

    def forward(self, data: HeteroData) -> HeteroData:
        limit = self.max_edges
        if limit is None:
            limit = psutil.virtual_memory().available // _BYTES_PER_EDGE
        renamed = {}
        for at, (name, path) in enumerate(zip(self.names, self.metapaths)):
            old, new = ((path[0][0], label, path[-1][-1]) for label in (f"metapath_{at}", name))
            renamed[old] = new
            for kind in {old, new}.intersection(data.edge_types):
                raise ValueError(f"data already has the edge type {kind}")
            steps = [_adjacency(data, name, kind) for kind in path]
            if self.max_sample is None:
                _check_size(name, steps, limit)
        data = super().forward(data)
        for old, new in renamed.items():
            attributes = data[old].to_dict()
            del data[old]
            data[new].update(attributes)
        data.metapath_dict = {renamed[old]: path for old, path in data.metapath_dict.items()}
        return data


def _initials(path: Path) -> str:
    return "".join(kind[:1].upper() for kind in [path[0][0], *(step[-1] for step in path)])


def _adjacency(data: HeteroData, name: str, kind: tuple[str, ...]) -> csr_array:
    if data._to_canonical(kind) not in data.edge_types:
        raise ValueError(
            f"The meta-path {name} needs {kind}, which is not one of {data.edge_types}"
        )
    src, dst = data[kind].edge_index.cpu().numpy()
    return csr_array((np.ones(len(src), np.float32), (src, dst)), shape=data[kind].size())


def _check_size(name: str, steps: list[csr_array], limit: int) -> None:
    """Every prefix of the path gets built, so each must fit."""
    for length in range(2, len(steps) + 1):
        width = steps[length - 1].shape[1]
        bound = np.ones(width)
        for step in reversed(steps[:length]):
            bound = np.minimum(
                step @ bound, width
            )  # A node reaches no more ends than it has walks.
        if bound.sum() <= limit:
            continue
        rows = np.random.default_rng(0).choice(len(bound), _SAMPLED_ROWS, p=bound / bound.sum())
        reached = steps[0][rows]
        for step in steps[1:length]:
            reached = reached @ step
        estimate = int(bound.sum() * np.mean(np.diff(reached.indptr) / bound[rows]))
        if estimate > limit:
            raise MemoryError(
                f"The meta-path {name} has about {estimate:,} edges after {length} steps "
                f"({estimate * _BYTES_PER_EDGE / 1e9:.1f} GB to build), over the limit of "
                f"{limit:,}; pass max_sample to keep only some neighbours of each node"
            )
