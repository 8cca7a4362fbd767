"""Facts about each edge, in the caller's order: its ends, its slot and its normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_shape
from pyg_hetero_ext.graph import norms
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wire
from pyg_hetero_ext.kernels.jobs import DST, SRC, Scales
from pyg_hetero_ext.kernels.memo import memoised
from pyg_hetero_ext.ops import twin
from pyg_hetero_ext.ops.operator import Call, Operator, edge_relations
from pyg_hetero_ext.ops.twin import EdgeList


@memoised
def edge_table(topology: Topology) -> Tensor:
    """[4, edges]: source, destination, relation and destination slot."""
    slot, relation = topology.edge_slots()[DST], edge_relations(topology)
    return torch.cat([topology.pairs(), torch.stack([relation, slot])])


class EdgeTable(Operator, name="edge_table"):
    """``edge_table``. The last size is the number of edges."""

    outputs, uses = (), ((),)

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        return [edge_table(call.topology).clone()], ()

    def twin(self, call: Call, graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        ends = [torch.cat([edges[side] for edges in graph]) for side in (SRC, DST)]  # type: ignore[misc]
        return [torch.stack([*ends, *twin.edge_slots(graph)])]

    def allocate(self, sizes: Sequence[int], like: Tensor, dtype: torch.dtype) -> list[Tensor]:
        return [like.new_empty((4, sizes[-1]), dtype=torch.long)]


class Coefficients(Operator, name="coefficients"):
    """Each edge's normalisation [edges]. The last size is the number of edges.

    With an operand, the norm is ``"sym"``, and degrees are sums of that operand.
    """

    outputs = ()

    def __init__(
        self,
        wires: Sequence[Wire],
        num_types: int,
        norm: str,
        groups: tuple[int, ...],
        weighted: bool,
    ) -> None:
        super().__init__(wires, num_types)
        self.norm, self.groups, self.uses = norm, groups, [[0] * weighted]

    def _factors(self, call: Call, operands: list[Any]) -> list[Tensor]:
        """For each side that has a factor, that of each edge."""
        topology = call.topology
        if operands:
            check_shape("edge_weight", operands[0], topology.num_edges)
            weight = operands[0].to(call.dtype)
            degrees = [norms.slot_sums(call.kit, topology, side, weight) for side in (SRC, DST)]
            scales: Scales = norms.symmetric(*degrees)
        else:
            scales = norms.scales(topology, self.norm, call.dtype, self.groups)
        sides = zip((scales.src, scales.dst), topology.edge_slots())
        return [scale.index_select(0, slot) for scale, slot in sides if scale is not None]

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        first, *rest = self._factors(call, operands)
        return [first * rest[0] if rest else first], ()

    def backward(
        self, call: Call, operands: list[Any], saved: Sequence[Tensor], grads: Any, *_: Any
    ) -> list[Tensor | None]:
        src, dst = self._factors(call, operands)
        change, slots = src * dst * grads[0], call.topology.edge_slots()
        terms = [
            norms.slot_sums(call.kit, call.topology, side, change)[slots[side]] * factor.square()
            for side, factor in enumerate((src, dst))
        ]
        return [(terms[0] + terms[1]) * -0.5]

    def twin(self, call: Call, graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        weights = operands or [torch.ones_like(edges.src, dtype=call.dtype) for edges in graph]
        return [torch.cat(twin.coefficients(graph, self.norm, self.groups, weights))]

    def allocate(self, sizes: Sequence[int], like: Tensor, dtype: torch.dtype) -> list[Tensor]:
        return [like.new_empty((sizes[-1],), dtype=dtype)]
