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
from pyg_hetero_ext.ops import twin
from pyg_hetero_ext.ops.operator import Call, Grads, Operator
from pyg_hetero_ext.ops.twin import EdgeList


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

    def of(self, at: int, operands: Sequence[Tensor], edges: EdgeList) -> Tensor | None:
        """One adjacency's operand, for a twin."""
        if self.places[at] < 0:
            return None
        rows = operands[self.places[at]]
        if not torch.compiler.is_compiling():  # There, the number of edges may be unknown.
            check_shape(self.name, rows, edges.src.size(0), *rows.shape[1:])
        return rows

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

    def twin(self, call: Call, graph: list[EdgeList], operands: list[Tensor]) -> list[Tensor]:
        outputs = twin.without_edges(self.layout.jobs, operands, self.shapes(call.sizes))
        factors: list[Any] = [None] * len(graph)
        if self.norm != "sum":
            ones = [torch.ones_like(edges.src, dtype=operands[0].dtype) for edges in graph]
            factors = twin.coefficients(graph, self.norm, self.groups, ones)
        for job in [job for job in self.layout.jobs if job.relation >= 0]:
            edges, weights = graph[job.relation], self.edge_weights
            rows, nodes = self.messages(call, job, edges, operands)
            weight = None if weights is None else weights.of(job.relation, operands, edges)
            for factor in (factors[job.relation], weight):
                rows = rows if factor is None else rows * factor.unsqueeze(1)
            outputs[job.target] = outputs[job.target] + twin.sum_into(rows, nodes, edges.num_dst)
        return outputs

    def messages(
        self, call: Call, job: Job, edges: EdgeList, operands: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """For the twin: a job's product for each edge or slot, and the node that it goes to."""
        x, weight = operands[job.source], twin.weight_of(job, operands)
        if job.reads == DST_SLOTS:  # A spare row's relation is none, and its node is the first.
            relation, slot = twin.edge_slots([edges])
            spare = slot.new_full((x.size(0),), -1)
            relation, node = (spare.scatter(0, slot, own) for own in (relation, edges.dst))
            x = torch.where(node.unsqueeze(1) < 0, 0, x)
            return twin.typed_times(x, relation, weight, job), node.clamp(min=0)
        if edges.relation is None:
            return twin.typed_times(x, None, weight, job).index_select(0, edges.src), edges.dst
        return twin.typed_times(
            x.index_select(0, edges.src), edges.relation, weight, job
        ), edges.dst
