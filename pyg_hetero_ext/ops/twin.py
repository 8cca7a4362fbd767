"""The parts of the operators' twins: their formulas in plain torch, on unsorted edges.

A twin stores a row for each edge. It serves what kernels cannot: second derivatives, ``vmap``,
forward-mode differentiation and ONNX. So it edits nothing in place, and reads no tensor's values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_hetero_ext.graph.norms import symmetric
from pyg_hetero_ext.graph.wiring import Wiring, with_loops
from pyg_hetero_ext.kernels.dense import order_free_dtype
from pyg_hetero_ext.kernels.jobs import ONES, ROWS, Job
from pyg_hetero_ext.kernels.softmax import Logits


class EdgeList(NamedTuple):
    """One adjacency. ``relation`` has each edge's, if there are ``count`` of them."""

    src: Tensor
    dst: Tensor
    num_src: int
    num_dst: int
    relation: Tensor | None = None
    count: int = 1  # type: ignore[assignment]

    def slots(self, node: Tensor) -> tuple[Tensor, int]:
        """A number for each (relation, node) pair, and a bound on those."""
        nodes = torch.sym_max(self.num_src, self.num_dst)
        return node if self.relation is None else node + self.relation * nodes, self.count * nodes


def checked(ids: Tensor, bound: int) -> Tensor:
    """The ids, through a look-up that fails for one that is too large."""
    return torch.arange(bound, device=ids.device).index_select(0, ids.long())


def read_edges(wiring: Wiring, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    """Each adjacency's edges as [2, edges], with its self-loops; and then any types."""
    found = []
    for at, adjacency in enumerate(wiring.adjacencies(tensors)):
        pairs, ends = adjacency.pairs(), (sizes[wiring.src[at]], sizes[wiring.dst[at]])
        found.append(with_loops(pairs, torch.sym_min(*ends)) if wiring.loops[at] else pairs)
    return [*found, checked(tensors[-1], wiring.num_types)] if wiring.num_types else found


def sum_into(rows: Tensor, index: Tensor, count: int) -> Tensor:
    cells = index.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
    return rows.new_zeros(count, *rows.shape[1:]).scatter_add(0, cells, rows)


def times(x: Tensor, weight: Tensor | None, shape: Sequence[int], transposed: bool) -> Tensor:
    """``x @ weight``, for one relation's weight of a ``Job``'s ``shape``."""
    if weight is None:
        return x
    blocks, inputs, outputs = shape
    weight = weight.reshape(blocks, *((outputs, inputs) if transposed else (inputs, outputs)))
    weight = weight.mT if transposed else weight
    return torch.cat([part @ block for part, block in zip(x.split(inputs, 1), weight.unbind())], 1)


def typed_times(x: Tensor, types: Tensor | None, weights: Tensor | None, job: Job) -> Tensor:
    """Each row times the weight of its type."""
    if weights is None or types is None:
        return times(x, weights, job.shape, job.transposed)
    members = [(types == at).nonzero().view(-1) for at in range(job.count)]
    parts = [
        times(x.index_select(0, rows), weight, job.shape, job.transposed)
        for rows, weight in zip(members, weights.reshape(job.count, -1).unbind())
    ]
    return sum_into(torch.cat(parts), torch.cat(members), x.size(0))


def weight_of(job: Job, operands: Sequence[Tensor]) -> Tensor | None:
    parts = [operands[at] for at in job.weights]
    return sum(parts[1:], parts[0]) if parts else None


def without_edges(
    jobs: Sequence[Job], operands: Sequence[Tensor], shapes: Sequence[tuple[int, int]]
) -> list[Tensor]:
    """Outputs of these shapes that hold the jobs' roots and biases."""
    outputs = [operands[0].new_zeros(shape) for shape in shapes]
    for job in [job for job in jobs if job.writes == ROWS]:
        weight = weight_of(job, operands)
        term = weight if job.reads == ONES else typed_times(operands[job.source], None, weight, job)
        assert term is not None
        outputs[job.target] = outputs[job.target] + term
    return outputs


def _degrees(edges: EdgeList, counted: Tensor, asked: Tensor, weight: Tensor) -> Tensor:
    """For each edge, the weights of its relation's edges whose ``counted`` end is its ``asked``."""
    return sum_into(weight, *edges.slots(counted)).index_select(0, edges.slots(asked)[0])


def coefficients(
    graph: Sequence[EdgeList], norm: str, groups: Sequence[int], weights: Sequence[Tensor]
) -> list[Tensor]:
    """Each edge's normalisation, by adjacency; degrees are sums of the ``weights``."""
    found, groups = [], groups or [0] * len(graph)
    for at, (edges, weight) in enumerate(zip(graph, weights)):
        src, dst = edges[:2]
        if norm == "node":
            rivals = [other for other, group in enumerate(groups) if group == groups[at]]
            totals = [sum_into(weights[r], graph[r].dst, edges.num_dst) for r in rivals]
            found.append(1 / torch.stack(totals).sum(0).index_select(0, dst))
        elif norm == "mean":
            found.append(1 / _degrees(edges, dst, dst, weight))
        else:
            far = _degrees(edges, src if norm == "sym" else dst, src, weight)
            scales = symmetric(far, _degrees(edges, dst, dst, weight))
            found.append(scales.src * scales.dst)  # type: ignore[operator]
    return found


def edge_slots(edges: Sequence[EdgeList]) -> tuple[Tensor, Tensor]:
    """Each edge's relation, and the rank of its (relation, destination) pair among all such."""
    relation = torch.cat(
        [
            torch.full_like(own.dst, at) if own.relation is None else own.relation
            for at, own in enumerate(edges)
        ]
    )
    keys, order = (relation * 2**32 + torch.cat([own.dst for own in edges])).sort()
    ranks = (keys != torch.cat([keys[:1], keys])[:-1]).long().cumsum(0)
    return relation, torch.zeros_like(ranks).scatter(0, order, ranks)


def attention_weights(
    logit: Tensor, dst: Tensor, count: int, keys: Tensor | None, dropout: float, numbers: Tensor
) -> Tensor:
    """The softmax of ``logit`` [edges, heads] for each of ``count`` destinations, after dropout.

    The mask follows from the ``keys`` and the edges' ``numbers``.
    """
    cells, lowest = (
        dst.unsqueeze(1).expand_as(logit),
        logit.new_full((count, logit.size(1)), -torch.inf),
    )
    peak = lowest.scatter_reduce(0, cells, logit.detach(), "amax")
    weight = (logit - peak.index_select(0, dst)).exp()
    total = sum_into(weight.to(order_free_dtype(weight.device)), dst, count).to(weight.dtype)
    alpha = weight / total.index_select(0, dst)
    if keys is None:
        return alpha
    mask = Logits(logit, logit, None, 1, keys, dropout, 0)
    return alpha * mask.kept(numbers.int()).t() * mask.rescale()


def gat_logits(
    edges: Sequence[Tensor], of_src: Tensor, of_dst: Tensor, of_edges: Tensor | None, slope: float
) -> Tensor:
    logit = of_src.index_select(0, edges[0]) + of_dst.index_select(0, edges[1])
    return F.leaky_relu(logit if of_edges is None else logit + of_edges, slope)
