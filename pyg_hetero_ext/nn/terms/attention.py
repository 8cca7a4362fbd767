"""Relations that attend over neighbours, many in one attention operator."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.softmax import Logits
from pyg_hetero_ext.nn.terms.totals import (
    Job,
    Totals,
    concatenate,
    edge_argument,
    separate,
)
from pyg_hetero_ext.ops.attention import attend, make_logits
from pyg_hetero_ext.ops.project import project
from pyg_hetero_ext.plan.graph import Graph, Options
from pyg_hetero_ext.tracing import worthwhile

# On the CPU, from this many cells on, a pass over them costs more than a few more calls.
_FEW_CELLS = 2**16


class AttentionTerm(NamedTuple):
    """Per head, ``out_i = sum over j -> i of alpha_ij h_j``, plus ``x_dst_i @ root + bias``.

    ``h = x @ weight`` at each end, and ``alpha`` is the softmax over ``j`` of
    ``leaky_relu(att_src . h_j + att_dst . h_i + edge_logit)``.

    Args:
        x_src: [sources, in].
        x_dst: [destinations, in], or ``None`` together with ``num_dst``.
        edge_index: the adjacency, in any format that the layers take.
        weight_src: [in, heads * channels], or ``None`` if both ends are projected already.
        weight_dst: likewise, for ``x_dst``.
        att_src: [1, heads, channels].
        att_dst: likewise.
        negative_slope: of the leaky ReLU.
        dropout: the share of ``alpha`` to drop in this call.
        edge_logit: [edges, heads].
        concat: whether the heads are concatenated or averaged.
        root: [in, output width].
        bias: [output width].
        self_loops: drops the given self-loops and appends one per node. ``edge_logit`` then
            follows the new edge list.
        transposed: whether the weights and ``root`` are [out, in], as linear layers store them.
    """

    x_src: Tensor
    x_dst: Tensor | None
    edge_index: Any
    weight_src: Tensor | None
    weight_dst: Tensor | None
    att_src: Tensor
    att_dst: Tensor
    negative_slope: float = 0.2
    dropout: float = 0.0
    edge_logit: Tensor | None = None
    concat: bool = True
    root: Tensor | None = None
    bias: Tensor | None = None
    self_loops: bool = False
    num_dst: int = 0
    transposed: bool = False


class Block(NamedTuple):
    """Relations that share their nodes at one end, laid out as [nodes, relations, ...]."""

    jobs: list[Job]
    start: int
    num_nodes: int


class AttentionBatch(NamedTuple):
    jobs: list[Job]
    graph: Graph
    values: Tensor
    logits: Logits
    destinations: list[Block]

    def split(self, out: Tensor) -> Sequence[Tensor]:
        """The rows of ``out`` for each block of destinations."""
        sizes = [block.num_nodes * len(block.jobs) for block in self.destinations]
        return out.split_with_sizes(sizes) if len(sizes) > 1 else [out]


def attention_batches(
    totals: Totals, jobs: list[Job], together: bool = False, with_values: bool = True
) -> list[AttentionBatch]:
    batches: dict[Hashable, list[Job]] = {}
    calls = separate(jobs, lambda some: 0 if together else _work(some))
    for call, job in zip(calls, jobs, strict=True):
        term = job.term
        options = (term.negative_slope, term.dropout, term.concat, *term.att_src.shape)
        absent = (term.edge_logit is None, term.weight_src is None)
        key = (call, *options, *absent)
        batches.setdefault(key, []).append(job)
    return [_join(totals, members, with_values) for members in batches.values()]


def _work(jobs: list[Job]) -> int:
    return sum([job.num_edges + sum(job.size) for job in jobs])


def add_attention(totals: Totals, batches: list[AttentionBatch]) -> None:
    for batch in batches:
        heads = attend(batch.graph, batch.values, batch.logits)
        rows = heads.flatten(1) if batch.jobs[0].term.concat else heads.mean(1)
        for block, out in zip(batch.destinations, batch.split(rows), strict=True):
            count = len(block.jobs)
            if count > 1:
                out = out.view(block.num_nodes, count, out.size(1))
                if len({job.group for job in block.jobs}) == 1:
                    totals.add(block.jobs[0].group, out.sum(1))
                    continue
            parts = out.unbind(1) if count > 1 else [out]
            for job, part in zip(block.jobs, parts, strict=True):
                totals.add(job.group, part, borrowed=True)
        for job in batch.jobs:
            totals.add_self(
                job.group, job.term.x_dst, job.term.root, job.term.bias, job.term.transposed
            )


def _blocks(
    jobs: list[Job], keys: list[int], end: int
) -> tuple[dict[int, Block], list[tuple[int, int]], int]:
    """The blocks at one end, each job's offset and stride, and the number of rows."""
    members: dict[int, list[Job]] = {}
    ranks = []
    for key, job in zip(keys, jobs, strict=True):
        ranks.append(len(members.setdefault(key, [])))
        members[key].append(job)
    blocks, total = {}, 0
    for key, inside in members.items():
        blocks[key] = Block(inside, total, inside[0].size[end])
        total = total + blocks[key].num_nodes * len(inside)
    places = [(blocks[key].start + rank, len(members[key])) for key, rank in zip(keys, ranks)]
    return blocks, places, total


def repeat_rows(x: Tensor, times: int) -> Tensor:
    return x if times == 1 else x.repeat(1, times)


def _head_dots(h: Tensor, ends: list[list[Tensor]]) -> list[Tensor]:
    """Each end's logits [nodes * vectors, heads] from projected features [nodes, width]."""
    _, heads, channels = (ends[0] or ends[1])[0].shape
    if h.is_cpu and h.element_size() >= 4 and worthwhile(h.numel() < _FEW_CELLS):
        rows = h.reshape(-1, 1, heads, channels)
        return [(rows * concatenate(end)).sum(3) if end else h for end in ends]
    vectors = concatenate(ends[0] + ends[1])
    matrix = torch.diag_embed(vectors.permute(2, 0, 1), dim1=0, dim2=3)
    logits = project(h, None, matrix.reshape(heads * channels, -1))
    return list(logits.split_with_sizes([len(end) * heads for end in ends], 1))


def _project(
    totals: Totals,
    at: int,
    sending: list[AttentionTerm],
    receiving: list[AttentionTerm],
    with_values: bool,
) -> list[Tensor]:
    """One input's values, source logits and destination logits.

    A projection that only feeds logits is folded into its attention vector.
    """
    x, terms = totals.inputs[at], sending + receiving
    ends = [[t.att_src for t in sending], [t.att_dst for t in receiving]]
    given: list[Any] = [t.weight_src for t in sending] + [t.weight_dst for t in receiving]
    if given[0] is None:
        return [repeat_rows(x, len(sending)) if sending else x, *_head_dots(x, ends)]
    features = totals.features(at)
    if with_values and len(sending) == 1 and all([weight is given[0] for weight in given]):
        h = project(x, features, given[0], None, terms[0].transposed)
        return [h, *_head_dots(h, ends)]
    vectors = concatenate(ends[0] + ends[1])
    count, heads, channels = vectors.shape
    valued = len(sending) if with_values else 0
    widths = [valued * heads * channels, len(sending) * heads, len(receiving) * heads]
    weights = [weight if term.transposed else weight.t() for term, weight in zip(terms, given)]
    joined = concatenate(weights)
    by_head = joined.reshape(count * heads, channels, -1)
    folded = torch.bmm(vectors.reshape(-1, 1, channels), by_head).squeeze(1)
    if x.is_cpu and worthwhile(x.size(0) * widths[0] >= _FEW_CELLS):  # Apart, values need no copy.
        logits = project(x, features, folded, None, True).split_with_sizes(widths[1:], 1)
        matrix = concatenate(weights[: len(sending)]) if receiving else joined
        return [project(x, features, matrix, None, True), *logits]
    matrix = concatenate([*weights[:valued], folded])
    return list(project(x, features, matrix, None, True).split_with_sizes(widths, 1))


def _join(totals: Totals, jobs: list[Job], with_values: bool) -> AttentionBatch:
    first = jobs[0].term
    _, heads, channels = first.att_src.shape
    src_keys = [totals.number(job.term.x_src) for job in jobs]
    dst_keys = [
        -1 - at if job.term.x_dst is None else totals.number(job.term.x_dst)
        for at, job in enumerate(jobs)
    ]
    sources, src_places, num_src = _blocks(jobs, src_keys, 0)
    destinations, dst_places, num_dst = _blocks(jobs, dst_keys, 1)
    graph = Graph(Options(num_src, num_dst, len(jobs)))
    for job, src, dst in zip(jobs, src_places, dst_places, strict=True):
        graph.add(
            edge_argument(job.key), job.adjacency, job.size, (*src, *dst), job.term.self_loops
        )

    projected = {}
    for at in {**sources, **destinations}:
        ends = [
            [job.term for job in end[at].jobs] if at in end else []
            for end in (sources, destinations)
        ]
        if at >= 0:
            projected[at] = _project(totals, at, ends[0], ends[1], with_values)
    joined = concatenate([projected[at][0].reshape(-1, heads, channels) for at in sources])
    src_logits = [projected[at][1].reshape(-1, heads) for at in sources]
    dst_logits = [
        projected[at][2].reshape(-1, heads) if at >= 0 else joined.new_zeros(block.num_nodes, heads)
        for at, block in destinations.items()
    ]
    edge = None if first.edge_logit is None else concatenate([job.term.edge_logit for job in jobs])
    logits = make_logits(
        joined,
        concatenate(src_logits),
        concatenate(dst_logits),
        edge,
        first.negative_slope,
        first.dropout,
    )
    return AttentionBatch(jobs, graph, joined, logits, list(destinations.values()))
