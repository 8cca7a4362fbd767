"""Relations that sum or average linear messages, many in one relational product."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_shape
from pyg_hetero_ext.nn.support.schema import no_edges
from pyg_hetero_ext.nn.terms.totals import (
    Job,
    Totals,
    concatenate,
    edge_argument,
    separate,
    stack,
)
from pyg_hetero_ext.ops.project import project
from pyg_hetero_ext.ops.relational import relational_product
from pyg_hetero_ext.plan.adjacency import Adjacency
from pyg_hetero_ext.plan.features import Features
from pyg_hetero_ext.plan.graph import NORMS, Graph, Options, replaced
from pyg_hetero_ext.tracing import worthwhile

# The multiplications that take about as long as the host needs for one relational product.
_CALL_ON_CPU, _CALL_ON_GPU = 2**22, 2**33
# Those up to which a root gains more from sharing a call than its loops cost the plan.
_LOOPS_ON_CPU, _LOOPS_ON_GPU = 2**21, 2**27


class LinearTerm(NamedTuple):
    """``out_i = x_dst_i @ root + bias + sum over j -> i of c_ij * x_src_j @ weight``.

    Args:
        x_src: [sources, in].
        x_dst: [destinations, any width].
        edge_index: the adjacency, in any format that the layers take.
        weight: [in, out], or [blocks, in / blocks, out / blocks].
        norm: ``c_ij``: ``"sum"``, ``"mean"`` or ``"sym"``, as for ``RGCNConv``; or ``"gcn"``,
            which takes the in-degree at both ends and no ``edge_weight``.
        edge_weight: [edges]; multiplies ``c_ij``.
        root: [width of ``x_dst``, out].
        bias: [out].
        self_loops: drops the given self-loops and appends one per node. ``edge_weight`` then
            follows the new edge list.
        transposed: whether ``weight`` and ``root`` are [out, in], as linear layers store them.
    """

    x_src: Tensor
    x_dst: Tensor
    edge_index: Any
    weight: Tensor
    norm: str = "sum"
    edge_weight: Tensor | None = None
    root: Tensor | None = None
    bias: Tensor | None = None
    self_loops: bool = False
    transposed: bool = False


class LinearBatch(NamedTuple):
    """Several relations as one graph, with their sources and their outputs end to end."""

    jobs: list[Job]
    graph: Graph
    x: Tensor
    features: Features | None
    weight: Tensor
    edge_weight: Tensor | None


def add_linear(
    totals: Totals, jobs: list[Job], product: Callable[[LinearBatch], Tensor] | None = None
) -> None:
    """Runs the terms. A ``product`` replaces the fused one, and gets as few batches as can be."""
    if product is None and len({job.term.weight.shape for job in jobs}) > 1:
        jobs = _even_out_widths(totals, jobs)
    batches: dict[Hashable, list[Job]] = {}
    calls = separate(jobs, lambda some: _work(totals, some) if product is None else 0)
    for call, job in zip(calls, jobs, strict=True):
        term = job.term
        if term.norm not in NORMS:
            raise ValueError(f"norm must be one of {NORMS}, got {term.norm!r}")
        if term.edge_weight is not None:
            edges = "edges and loops" if term.self_loops else job.num_edges
            check_shape(("edge_weight", job.key), term.edge_weight, edges)
        source = totals.number(term.x_src)
        skips_zeros = product is None and totals.features(source) is not None
        key = (
            call,
            source if skips_zeros else -1,
            term.norm,
            term.edge_weight is None,
            term.transposed,
        )
        batches.setdefault((*key, *term.weight.shape), []).append(job)
        totals.add_self(job.group, term.x_dst, term.root, term.bias, term.transposed)

    for members in batches.values():
        sizes = {job.group: job.size[1] for job in members}
        if product is None:
            members = members + _roots_as_loops(totals, members)
        batch = _join(totals, members, sizes, fused=product is None)
        if product is None:
            first = members[0].term
            out = relational_product(
                batch.graph,
                batch.x,
                batch.weight,
                first.norm,
                batch.edge_weight,
                batch.features,
                first.transposed,
            )
        else:
            out = product(batch)
        # Copies, not views: an in-place edit of one output must not touch the others' history.
        parts = (
            torch.ops.aten.split_with_sizes_copy(out, [*sizes.values()])
            if len(sizes) > 1
            else [out]
        )
        for group, part in zip(sizes, parts, strict=True):
            totals.add(group, part)


def _work(totals: Totals, jobs: list[Job]) -> int:
    """The edges, unless a call of their own would spend more on passing over the nodes."""
    edges = sum([job.num_edges for job in jobs])
    sources = {totals.number(job.term.x_src): job.size[0] for job in jobs}
    return edges if worthwhile(2 * edges >= sum(sources.values()) + jobs[0].size[1]) else 0


def _even_out_widths(totals: Totals, jobs: list[Job]) -> list[Job]:
    """Projects sources up front where that costs less than a call for each of their widths."""
    evened, identities = [], {}
    for job in jobs:
        x, weight = job.term.x_src, job.term.weight
        budget = _CALL_ON_CPU if x.is_cpu else _CALL_ON_GPU
        rows = x.size(0)
        cheap = worthwhile(rows * weight.numel() <= budget) and worthwhile(
            rows <= 2 * job.num_edges + 1024
        )
        if cheap and weight.dim() == 2 and weight.size(0) != weight.size(1):
            width = weight.size(0 if job.term.transposed else 1)
            if width not in identities:
                identities[width] = torch.eye(width, dtype=weight.dtype, device=weight.device)
            x = project(x, totals.features(totals.number(x)), weight, None, job.term.transposed)
            job = replaced(job, term=replaced(job.term, x_src=x, weight=identities[width]))
        evened.append(job)
    return evened


def _roots_as_loops(totals: Totals, jobs: list[Job]) -> list[Job]:
    """Small root products join the batch, as relations of self-loops alone."""
    first = jobs[0].term
    if first.edge_weight is not None or totals.features(totals.number(first.x_src)) is not None:
        return []
    budget, loops = _LOOPS_ON_CPU if first.x_src.is_cpu else _LOOPS_ON_GPU, []
    empty = Adjacency(no_edges(first.x_src.device))
    for job in {job.group: job for job in jobs}.values():
        x, count = job.term.x_dst, job.size[1]
        if (
            worthwhile(count * first.weight.numel() <= budget)
            and totals.features(totals.number(x)) is None
        ):
            root = totals.take_root(job.group, x, first)
            if root is not None:
                term = LinearTerm(x, x, empty, root, self_loops=True)
                loops.append(Job(job.key, job.group, term, empty, (count, count), 0))
    return loops


def _starts(sizes: dict[Any, int]) -> tuple[dict[Any, int], int]:
    starts, total = {}, 0
    for key, size in sizes.items():
        starts[key] = total
        total = total + size
    return starts, total


def _join(totals: Totals, jobs: list[Job], sizes: dict[Hashable, int], fused: bool) -> LinearBatch:
    sources = [totals.number(job.term.x_src) for job in jobs]
    # In order, so that batches with the same sources share one copy of them.
    src_starts, num_src = _starts({at: totals.inputs[at].size(0) for at in sorted(set(sources))})
    dst_starts, num_dst = _starts(sizes)
    graph = Graph(Options(num_src, num_dst, len(jobs)))
    for source, job in zip(sources, jobs, strict=True):
        placement = (src_starts[source], 1, dst_starts[job.group], 1)
        graph.add(edge_argument(job.key), job.adjacency, job.size, placement, job.term.self_loops)
    features = totals.features(sources[0]) if fused else None
    x = totals.joined(tuple(src_starts)) if features is None else features.x
    weights = [job.term.edge_weight for job in jobs]
    edge_weight = None if weights[0] is None else concatenate(weights)
    weight = stack([job.term.weight for job in jobs])
    return LinearBatch(jobs, graph, x, features, weight, edge_weight)
