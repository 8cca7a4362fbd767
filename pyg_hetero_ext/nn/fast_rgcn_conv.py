"""R-GCN whose ``message`` applies the weights and whose ``aggregate`` normalises."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.aggr import MeanAggregation
from torch_geometric.utils import scatter

from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.nn.messages.propagate import Routing
from pyg_hetero_ext.nn.rgcn_conv import RGCNConv, rgcn_rule
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS, built_in_rule
from pyg_hetero_ext.ops import segment_matmul


class FastRGCNConv(RGCNConv):
    """A drop-in for PyG's ``FastRGCNConv``: the arguments, result and speed of ``RGCNConv``.

    It differs for subclasses, which get one ``propagate`` over all edges, with PyG's division of
    the work between ``message`` and ``aggregate``. ``aggr`` is a sum or a mean.
    """

    def _stock(self) -> type:
        return FastRGCNConv

    def message(self, x_j: Tensor, edge_type: Tensor, edge_index_j: Any = None) -> Tensor:  # type: ignore[override]
        """[edges, out_channels]: each source's features, or its id, under its edge's weight."""
        if not x_j.is_floating_point():
            return self.weight_rows(edge_type, x_j)
        weight = self.relation_weights(x_j)
        if self.num_blocks is not None:
            by_block = x_j.unflatten(1, (self.num_blocks, -1))
            return torch.einsum("ebi,ebio->ebo", by_block, weight[edge_type]).flatten(1)
        edge_type, order = edge_type.sort(stable=True)
        ptr = torch.searchsorted(edge_type, torch.arange(len(weight) + 1, device=order.device))
        products = segment_matmul(x_j.index_select(0, order), ptr, weight)
        return products.index_select(0, order.argsort())

    def aggregate(  # type: ignore[override]
        self, inputs: Tensor, edge_type: Tensor, index: Tensor, dim_size: Any = None
    ) -> Tensor:
        """Sums the messages; for a mean, each over its destination's degree under its relation."""
        if type(self.aggr_module) is MeanAggregation:
            slot = index * self.num_relations + edge_type
            in_order = slot.sort().values
            degree = torch.searchsorted(in_order, slot, right=True) - torch.searchsorted(
                in_order, slot
            )
            inputs = inputs / degree.view(-1, *[1] * (inputs.dim() - 1))
        return scatter(inputs, index, 0, dim_size)

    def _propagate(
        self, edges: Edges, x_src: Any, x_dst: Any, edge_weight: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        if type(self.aggr_module) not in LINEAR_AGGREGATIONS:
            raise ValueError(f"FastRGCNConv sums or averages; for aggr={self.aggr!r} use RGCNConv")
        table = edges.table()[0]
        has_features = x_src is not None and x_src.is_floating_point()
        x: Any = densify(x_src) if has_features else self.source_ids(x_src)
        if x_dst is not x_src:
            x = (x, None if x_dst is None else densify(x_dst))
        scale = self.message_scale(edges, self.weight, self.norm, edge_weight)
        given = {} if scale is None else {"routing": Routing(scale)}
        if "edge_weight" in self._user_args:
            given["edge_weight"] = edge_weight
        size = self.oriented(edges.num_nodes())
        pairs = self.oriented(table[:2])
        return self.propagate(pairs, size=size, x=x, edge_type=table[2], **given, **kwargs)


built_in_rule(FastRGCNConv)(rgcn_rule)
