"""Relations that attend over neighbours, many in one attention operator."""

from collections.abc import Hashable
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

    def split(self, out: Tensor) -> list[Tensor]:
        """``out`` as [nodes, relations, heads, channels] for each block of destinations."""
        blocks = self.destinations
        sizes = [block.num_nodes * len(block.jobs) for block in blocks]
        parts = out.split_with_sizes(sizes) if len(blocks) > 1 else [out]
        return [
            part.reshape(block.num_nodes, len(block.jobs), *self.values.shape[1:])
            for part, block in zip(parts, blocks, strict=True)
        ]


def attention_batches(
    totals: Totals, jobs: list[Job], together: bool = False
) -> list[AttentionBatch]:
    batches: dict[Hashable, list[Job]] = {}
    calls = separate(jobs, lambda some: 0 if together else _work(some))
    for call, job in zip(calls, jobs, strict=True):
        term = job.term
        options = (term.negative_slope, term.dropout, term.concat, *term.att_src.shape)
        absent = (term.edge_logit is None, term.weight_src is None)
        key = (call, *options, *absent)
        batches.setdefault(key, []).append(job)
    return [_join(totals, members) for members in batches.values()]


def _work(jobs: list[Job]) -> int:
    return sum([job.adjacency.num_edges() + sum(job.size()) for job in jobs])


def add_attention(totals: Totals, batches: list[AttentionBatch]) -> None:
    for batch in batches:
        outs = batch.split(attend(batch.graph, batch.values, batch.logits))
        for block, out in zip(batch.destinations, outs, strict=True):
            out = out.flatten(2) if block.jobs[0].term.concat else out.mean(2)
            if len(block.jobs) > 1 and len({job.group for job in block.jobs}) == 1:
                totals.add(block.jobs[0].group, out.sum(1))
                continue
            parts = out.unbind(1) if len(block.jobs) > 1 else [out.squeeze(1)]
            for job, part in zip(block.jobs, parts, strict=True):
                totals.add(job.group, part.clone(memory_format=torch.contiguous_format))
        for job in batch.jobs:
            totals.add_self(job.group, job.term.x_dst, job.term.root, job.term.bias)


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
        blocks[key] = Block(inside, total, inside[0].size()[end])
        total = total + blocks[key].num_nodes * len(inside)
    places = [(blocks[key].start + rank, len(members[key])) for key, rank in zip(keys, ranks)]
    return blocks, places, total


def repeat_rows(x: Tensor, times: int) -> Tensor:
    return x if times == 1 else x.repeat(1, times)


def _project(
    totals: Totals, at: int, sending: list[AttentionTerm], receiving: list[AttentionTerm]
) -> list[Tensor]:
    """One input's values, source logits and destination logits, from a single product.

    A projection that only feeds logits is folded into its attention vector.
    """
    x = totals.inputs[at]
    vectors = concatenate([t.att_src for t in sending] + [t.att_dst for t in receiving])
    count, heads, channels = vectors.shape
    widths = [len(sending) * heads, len(receiving) * heads]
    if (sending or receiving)[0].weight_src is None:
        matrix = torch.diag_embed(vectors.permute(2, 0, 1), dim1=0, dim2=3)
        logits = project(x, None, matrix.reshape(heads * channels, -1))
        return [repeat_rows(x, len(sending)) if sending else x, *logits.split_with_sizes(widths, 1)]
    # Transposed, which is how linear layers store them, so that joining them is a plain copy.
    weights: list[Any] = [t.weight_src for t in sending] + [t.weight_dst for t in receiving]
    weights = [weight.t() for weight in weights]
    by_head = concatenate(weights).reshape(count * heads, channels, -1)
    folded = torch.bmm(vectors.reshape(-1, 1, channels), by_head).squeeze(1)
    matrix = concatenate([*weights[: len(sending)], folded])
    product = project(x, totals.features(at), matrix.t())
    return list(product.split_with_sizes([widths[0] * channels, *widths], 1))


def _join(totals: Totals, jobs: list[Job]) -> AttentionBatch:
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
            edge_argument(job.key), job.adjacency, job.size(), (*src, *dst), job.term.self_loops
        )

    projected = {}
    for at in {**sources, **destinations}:
        ends = [
            [job.term for job in end[at].jobs] if at in end else []
            for end in (sources, destinations)
        ]
        if at >= 0:
            projected[at] = _project(totals, at, *ends)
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
