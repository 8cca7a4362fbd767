"""What the two R-GCN layers share: their options, and the path through ``propagate``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import aggr as aggregations
from torch_geometric.typing import OptTensor

from pyg_hetero_ext.checks import check_positive, check_shape, check_tensor
from pyg_hetero_ext.nn.support.base import FusedConv, Routing
from pyg_hetero_ext.ops.degree import edge_coefficients, slot_edges
from pyg_hetero_ext.ops.precision import sum_dtype
from pyg_hetero_ext.ops.relational import relational_product
from pyg_hetero_ext.plan.graph import FROM_SLOTS, Graph

LINEAR_AGGREGATIONS = {aggregations.SumAggregation: "sum", aggregations.MeanAggregation: "mean"}
_ZERO_WHEN_EMPTY = (*LINEAR_AGGREGATIONS, aggregations.MaxAggregation, aggregations.MinAggregation)
# These pad every set to the largest or read it in order, so slots would change their result.
_REFUSED = (
    aggregations.EquilibriumAggregation,
    aggregations.GRUAggregation,
    aggregations.GraphMultisetTransformer,
    aggregations.LCMAggregation,
    aggregations.LSTMAggregation,
    aggregations.MLPAggregation,
    aggregations.PatchTransformerAggregation,
    aggregations.SetTransformerAggregation,
    aggregations.SortAggregation,
)


def check_edge_weight(name: Any, edge_weight: Any, num_edges: int, device: torch.device) -> None:
    check_tensor(name, edge_weight, device)
    check_shape(name, edge_weight, num_edges)


class RelationalConv(FusedConv):
    aggr_module: Any

    def __init__(
        self,
        out_channels: int,
        num_bases: int | None,
        num_blocks: int | None,
        aggr: Any,
        norm: str | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(aggr, node_dim=0, **kwargs)
        check_positive("out_channels", out_channels)
        if num_bases is not None and num_blocks is not None:
            raise ValueError(
                f"num_bases={num_bases} and num_blocks={num_blocks} cannot be used together"
            )
        for name, count in (("num_bases", num_bases), ("num_blocks", num_blocks)):
            if count is not None:
                check_positive(name, count)
        for module in self.modules():
            if isinstance(module, _REFUSED):
                raise ValueError(f"aggr={type(module).__name__} is not supported by R-GCN")
        if norm not in (None, "sym", "node"):
            raise ValueError(f"norm must be None, 'sym' or 'node', got {norm!r}")
        if norm is not None:
            if type(self.aggr_module) not in LINEAR_AGGREGATIONS:
                raise ValueError(f"norm={norm!r} needs aggr='mean' or 'sum', got {self.aggr!r}")
            self.aggr_module = aggregations.SumAggregation()
        self.out_channels, self.norm = out_channels, norm
        self.num_bases, self.num_blocks = num_bases, num_blocks

    def matrix_shape(self, width: int) -> tuple[int, ...]:
        """The shape of one relation's weight; negative where ``width`` is -1."""
        blocks = self.num_blocks
        if blocks is None:
            return (width, self.out_channels)
        for name, size in (("in_channels", width), ("out_channels", self.out_channels)):
            if size > 0 and size % blocks:
                raise ValueError(f"num_blocks={blocks} does not divide {name}={size}")
        return (blocks, width // blocks, self.out_channels // blocks)

    def fused_norm(self, stock: type) -> str | None:
        """The normalisation for the fused operators, or ``None`` if they cannot serve."""
        scaling = LINEAR_AGGREGATIONS.get(type(self.aggr_module))
        return None if scaling is None or self.is_customised(stock) else self.norm or scaling

    def message(self, x_j: Tensor, edge_type_ptr: OptTensor = None) -> Tensor:
        """The features of each edge's source, before the relation's weight is applied."""
        return x_j

    def propagate_slots(
        self,
        graph: Graph,
        x: tuple[Tensor | None, Tensor | None],
        weight_for: Callable[[Tensor], Tensor],
        norm: str | None,
        edge_weight: Tensor | None,
        routing: Routing,
        **kwargs: Any,
    ) -> Tensor:
        """One ``propagate`` for all relations, into slots; then each slot meets its weight."""
        table, num_slots = slot_edges(graph)
        like = routing.replace.get("x_j", x[0])
        ones = like.new_ones((), dtype=sum_dtype(like.dtype)).expand(table.size(1))
        scale = self._scale(graph, ones, norm, edge_weight, routing.scale)
        slots = {"index": table[3], "dim_size": num_slots, "size_i": num_slots}
        rows = self.propagate(
            self.oriented(table[:2]),
            size=self.oriented((graph.options.num_src, graph.options.num_dst)),
            routing=Routing(scale, {**routing.replace, **slots}),
            x=x[0] if x[0] is x[1] else x,
            edge_type=table[2],
            edge_type_ptr=None,
            edge_weight=edge_weight,
            **kwargs,
        )
        check_shape("the result of aggregate and update", rows, num_slots, "features")
        weight = weight_for(rows)
        width = weight.size(-2) * (weight.size(1) if weight.dim() == 4 else 1)
        check_shape(f"the result of message and aggr={self.aggr!r}", rows, num_slots, width)
        graph = graph.with_options(view=FROM_SLOTS, num_slots=num_slots, num_ids=0)
        if type(self.aggr_module) in _ZERO_WHEN_EMPTY or self.aggr_module is None:
            return relational_product(graph, rows, weight)
        # PyG also multiplies the aggregate of no neighbours, which is not always zero.
        first = table.new_zeros(2)
        empty = self.aggr_module(rows.new_zeros(2, width), first, dim_size=2, dim=0)[1]
        summed = weight.sum(0).view(-1, *weight.shape[-2:])
        everywhere = (empty.view(summed.size(0), 1, -1) @ summed).flatten()
        return relational_product(graph, rows - empty, weight) + everywhere

    def _scale(
        self,
        graph: Graph,
        ones: Tensor,
        norm: str | None,
        edge_weight: Tensor | None,
        mask: Tensor | None,
    ) -> Tensor | None:
        """What multiplies the messages. A ``message`` that asks for the weights applies them."""
        factors = [] if mask is None else [mask]
        if edge_weight is not None and "edge_weight" not in self._user_args:
            factors.append(edge_weight)
        if norm is not None:
            weight = ones if edge_weight is None else edge_weight.to(ones.dtype)
            factors.append(edge_coefficients(graph, norm, weight))
        scale = None
        for factor in factors:
            scale = factor if scale is None else scale * factor
        return scale
