"""R-GCN's normalisation, computed once on the full graph."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_hetero_ext.checks import check_index, check_shape
from pyg_hetero_ext.nn.support.relational import check_edge_weight
from pyg_hetero_ext.ops.degree import edge_coefficients
from pyg_hetero_ext.ops.precision import sum_dtype
from pyg_hetero_ext.plan.adjacency import read_adjacency
from pyg_hetero_ext.plan.graph import Graph, Options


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
    graph = Graph(Options(*store.size()))
    graph.add("edge_index", adjacency, store.size())
    if edge_type is not None and count:
        check_index("edge_type", edge_type, device)
        check_shape("edge_type", edge_type, count)
        graph = graph.with_options(num_relations=int(edge_type.max()) + 1, typed=1)
        graph.tensors.append(edge_type)
    weight = store.get("edge_weight", torch.ones(count, device=device))
    check_edge_weight("edge_weight", weight, count, device)
    # On copies, so that no plan stays in the cache for as long as the full graph lives.
    graph.tensors = [tensor.clone() for tensor in graph.tensors]
    return weight * edge_coefficients(graph, "sym", weight.to(sum_dtype(weight.dtype)))
