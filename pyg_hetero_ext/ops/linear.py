"""Sums of linear messages, roots and biases, for any number of relations and node types."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_shape
from pyg_hetero_ext.graph.norms import UNSCALED, scales
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wire
from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import DST, DST_SLOTS, ONES, Job, Layout, Scales
from pyg_hetero_ext.ops.operator import Call, Grads, Operator


class PerEdge:
    """Operands with a row for each edge of one relation, as one tensor for all edges.

    Args:
        places: each adjacency's operand, or -1 if it has none and takes ``fill``.
    """

    def __init__(self, name: str, places: Sequence[int], fill: float) -> None:
        self.name, self.places, self.fill = name, places, fill

    def _counts(self, topology: Topology) -> list[int]:
        if len(self.places) == 1:
            return [topology.num_edges]
        return [stop - start for start, stop in pairwise(topology.edge_starts)]

    def join(self, call: Call, operands: Sequence[Any]) -> Tensor:
        first, parts = operands[max(self.places)], []
        for at, count in zip(self.places, self._counts(call.topology)):
            shape = (count, *first.shape[1:])
            if at >= 0 and operands[at].shape != shape:
                check_shape(self.name, operands[at], *shape)
            parts.append(first.new_full(shape, self.fill) if at < 0 else operands[at])
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(sum_dtype(call.dtype))

    def split(self, call: Call, grad: Tensor, needs: Sequence[bool], found: list[Any]) -> None:
        parts = grad.unsafe_split_with_sizes(self._counts(call.topology))
        for at, part in zip(self.places, parts):
            if at >= 0 and needs[at]:
                found[at] = part


def uses_of(jobs: Sequence[Job], num_outputs: int) -> list[list[int]]:
    uses: list[list[int]] = [[] for _ in range(num_outputs)]
    for job in jobs:
        uses[job.target] += job.weights if job.reads == ONES else (job.source, *job.weights)
    return uses


class Linear(Operator, name="linear"):
    """``out[i] = sum over edges j -> i of c * x[j] @ W[relation]``, plus jobs without edges.

    Args:
        jobs: the fields of each ``Job``.
        norm: one of ``NORMS``, which gives ``c``.
        edge_weights: each adjacency's operand that multiplies ``c``, or -1; or empty.
    """

    def __init__(
        self,
        wires: Sequence[Wire],
        num_types: int,
        features: Sequence[tuple[int, str]],
        outputs: Sequence[tuple[int, int]],
        jobs: Sequence[tuple[Any, ...]],
        norm: str = "sum",
        edge_weights: Sequence[int] = (),
    ) -> None:
        super().__init__(wires, num_types, features)
        self.outputs, self.norm = outputs, norm
        self.layout = Layout([Job(*job) for job in jobs], [width for _, width in outputs])
        self.places = [at for at, _ in outputs]
        self.uses = uses_of(self.layout.jobs, len(outputs))
        self.edge_weights = PerEdge("edge_weight", edge_weights, 1) if edge_weights else None
        routed = [job for job in self.layout.jobs if job.relation >= 0]
        for job in routed if edge_weights else ():
            self.uses[job.target] += [at for at in [edge_weights[job.relation]] if at >= 0]
        self.groups = tuple([job.target for job in routed]) if norm == "node" else ()
        self.padded = [job.source for job in routed if job.reads == DST_SLOTS]

    def factors(self, call: Call, operands: list[Any]) -> tuple[Scales, Tensor | None]:
        weight = None if self.edge_weights is None else self.edge_weights.join(call, operands)
        if self.norm == "sum":
            return UNSCALED, weight
        return scales(call.topology, self.norm, sum_dtype(call.dtype), self.groups), weight

    def forward(self, call: Call, operands: list[Any]) -> tuple[list[Tensor], Sequence[Tensor]]:
        rows, factors = list(map(call.sizes.__getitem__, self.places)), self.factors(call, operands)
        given = (self.layout, call.topology, operands, rows, call.working, *factors)
        return call.kit.linear_forward(*given), ()

    def backward(
        self,
        call: Call,
        operands: list[Any],
        saved: Sequence[Tensor],
        grads: Grads,
        live: tuple[bool, ...],
        needs: tuple[bool, ...],
    ) -> list[Tensor | None]:
        weights = self.edge_weights
        wants_edges = weights is not None and any(at >= 0 and needs[at] for at in weights.places)
        layout = self.layout if False not in live else self.layout.reaching(live)
        found, to_edges = call.kit.linear_backward(
            layout,
            call.topology,
            operands,
            grads,
            needs,
            call.working,
            *self.factors(call, operands),
            wants_edges,
        )
        if weights is not None and wants_edges:
            weights.split(call, to_edges, needs, found)
        for at in self.padded:  # Traced code has spare rows after the last slot.
            if needs[at]:
                found[at][call.topology.starts[DST][-1] :] = 0
        return found
