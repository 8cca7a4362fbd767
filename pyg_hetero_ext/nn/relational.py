"""What the two R-GCN layers share: their options, and the path through ``propagate``."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric.nn import aggr as aggregations
from torch_geometric.typing import OptTensor

from pyg_hetero_ext.checks import check_positive, check_shape
from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.engine.steps import LinearStep, block_shape
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.kernels.jobs import DST, DST_NODES, DST_SLOTS
from pyg_hetero_ext.nn.base import FusedConv, Routing
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS
from pyg_hetero_ext.tracing import constant

ZERO_WHEN_EMPTY = (*LINEAR_AGGREGATIONS, aggregations.MaxAggregation, aggregations.MinAggregation)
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

    def message_scale(
        self, edges: Edges, like: Tensor, norm: str | None, edge_weight: Tensor | None, *more: Any
    ) -> Tensor | None:
        """What multiplies the messages. A ``message`` that asks for the weights applies them."""
        factors = [*more, None if "edge_weight" in self._user_args else edge_weight]
        if norm is not None:
            factors.append(edges.coefficients(norm, like.dtype, edge_weight))
        scale = None
        for factor in factors:
            scale = scale if factor is None else factor if scale is None else scale * factor
        return scale

    def propagate_slots(
        self,
        edges: Edges,
        x: tuple[Tensor | None, Tensor | None],
        weight_for: Callable[[Tensor], Tensor] | None,
        routing: Routing,
        **kwargs: Any,
    ) -> Tensor:
        """One ``propagate`` for all relations, into slots; then each slot meets its weight."""
        table, num_slots = edges.table()
        slots = {"index": table[3], "dim_size": num_slots, "size_i": num_slots}
        rows = self.propagate(
            self.oriented(table[:2]),
            size=self.oriented(edges.num_nodes()),
            routing=Routing(routing.scale, {**routing.replace, **slots}),
            x=x[0] if x[0] is x[1] else x,
            edge_type=table[2],
            edge_type_ptr=None,
            **kwargs,
        )
        check_shape("the result of aggregate and update", rows, num_slots, "features")
        weight = None if weight_for is None else weight_for(rows)
        if type(self.aggr_module) in ZERO_WHEN_EMPTY or self.aggr_module is None:
            return self.multiply_slots(edges, rows, weight)
        # PyG also multiplies the aggregate of no neighbours, which is not always zero.
        nothing = rows.new_zeros(2, rows.size(1))
        empty = self.aggr_module(nothing, table.new_zeros(2), dim_size=2, dim=0)[1]
        out = self.multiply_slots(edges, rows - empty, weight)
        if weight is None:
            return out + empty * max(edges.num_types, 1)
        summed = weight.sum(0).view(-1, *weight.shape[-2:])
        return out + (empty.view(summed.size(0), 1, -1) @ summed).flatten()

    def multiply_slots(self, edges: Edges, rows: Tensor, weight: Tensor | None) -> Tensor:
        """Sums each destination slot's ``rows`` times its relation's ``weight`` into its node."""
        width = constant(self.out_channels)
        shape = (1, width, width) if weight is None else block_shape(weight.shape[1:])
        step = LinearStep(edges, rows if weight is None else weight)
        name = f"the result of message and aggr={self.aggr!r}"
        source = step.input(name, rows, shape, None)
        target = step.target(None, None, edges.nodes(DST), width)
        weights = () if weight is None else (step.operand(weight),)
        count = max(edges.num_types, 1)
        step.jobs.append((DST_SLOTS, source, DST_NODES, target, weights, shape, False, 0, count))
        return step.run(Tape(edges.scope))[None, ()]
