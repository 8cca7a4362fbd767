"""R-GCN's normalisation, computed once on the full graph."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_hetero_ext.checks import check_edge_weight, check_index, check_shape
from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.graph.formats import read_adjacency


class RelationalNorm(BaseTransform):
    """Stores the coefficients of ``norm="sym"`` as ``edge_weight``, times any weights present.

    A sampled mini-batch lacks most of its sources' outgoing edges, so a layer that counts degrees
    in the batch gets them wrong. Apply this before sampling, and give the weights to a layer
    with ``aggr="sum"``.
    """

    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        for store in data.edge_stores:
            store.edge_weight = _coefficients(
                store, None if isinstance(data, HeteroData) else data.get("edge_type")
            )
        return data


def _coefficients(store: Any, edge_type: Tensor | None) -> Tensor:
    adjacency = read_adjacency("edge_index", store.get("edge_index"))
    count, device = adjacency.num_edges(), adjacency.ids.device
    edges = Edges()
    edges.add("edge_index", adjacency, *store.size())
    if edge_type is not None and count:
        check_index("edge_type", edge_type, device)
        check_shape("edge_type", edge_type, count)
        edges.add_types(edge_type, int(edge_type.max()) + 1)
    weight = store.get("edge_weight", torch.ones(count, device=device))
    check_edge_weight("edge_weight", weight, count, device)
    # On copies, so that nothing stays in the cache for as long as the full graph lives.
    edges.tensors = [tensor.clone() for tensor in edges.tensors]
    return weight * edges.coefficients("sym", weight.dtype, weight)
