"""The plan of ``out = S . segment_matmul(G . x, W)``.

A slot is one (relation, node) pair and one row of the matmul. A relation takes its slots from
its distinct sources (multiply, then sum) or its distinct destinations (sum, then multiply),
whichever are fewer. Source slots come first.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.csr import INDEX_LIMIT, Csr, count_up, offsets, take
from pyg_hetero_ext.kernels.lookup import Lookup
from pyg_hetero_ext.kernels.segments import Segments, Side
from pyg_hetero_ext.plan.edges import Edges, Groups, by_destination, by_source, read_edges
from pyg_hetero_ext.plan.graph import FROM_SLOTS, NORMS, TO_EDGES, Graph


@dataclass(eq=False)
class RelationalPlan:
    segments: Segments
    src: Side
    dst: Side

    @cached_property
    def lookup(self) -> Lookup:
        """For plans that have source slots only."""
        segments, node = self.segments, self.src.node
        sizes = node.new_zeros(segments.num_relations)
        sizes[segments.relations] = node.new_tensor(segments.sizes)
        slots = Csr(offsets(sizes), count_up(0, segments.num_rows, node), segments.num_rows)
        return Lookup(node, slots, self.src.collect.num_cols)


def build_plan(graph: Graph) -> RelationalPlan:
    return _build(graph, sources_only=False)


def build_source_plan(graph: Graph) -> RelationalPlan:
    """For look-ups and sparse features, which cannot be summed before they are multiplied."""
    return _build(graph, sources_only=True)


def _build(graph: Graph, sources_only: bool) -> RelationalPlan:
    options = graph.options
    edges = read_edges(graph)
    num_src, num_dst = options.num_src, options.num_dst
    ins, outs = by_destination(graph, edges), by_source(graph, edges)
    value = _coefficients(graph, edges, ins, outs)

    if options.view == FROM_SLOTS:
        num_src = options.num_slots
        edges = Edges(count_up(0, ins.node.numel(), ins.node), ins.node, ins.relation)
        ins = Groups(edges.relation, edges.dst, options.num_relations, num_dst)
        outs = Groups(edges.relation, edges.src, options.num_relations, num_src)
    if options.num_ids:
        num_src = options.num_ids
        edges = edges._replace(src=graph.tensors[-1].int().index_select(0, edges.src))
        outs = Groups(edges.relation, edges.src, options.num_relations, num_src)
    if options.view == TO_EDGES:
        num_dst = edges.dst.numel()
        edges = edges._replace(dst=count_up(0, num_dst, edges.dst))

    from_source = (outs.per_relation < ins.per_relation) | sources_only
    src_node, into_src_slots = _slots(outs, from_source, edges.dst, num_dst, value)
    dst_node, into_dst_slots = _slots(ins, ~from_source, edges.src, num_src, value)
    counts = torch.cat([outs.per_relation * from_source, ins.per_relation * ~from_source]).tolist()
    boundary, num_edges = src_node.numel(), edges.src.numel()
    segments = Segments(
        [count for count in counts if count],
        [at % options.num_relations for at, count in enumerate(counts) if count],
        options.num_relations,
        boundary,
    )
    return RelationalPlan(
        segments,
        Side(src_node, 0, into_dst_slots, boundary, num_edges),
        Side(dst_node, boundary, into_src_slots, 0, num_edges),
    )


def _slots(
    groups: Groups, chosen: Tensor, far_node: Tensor, num_far: int, value: Tensor | None
) -> tuple[Tensor, Csr]:
    """The nodes of the chosen relations' groups, and each group's sum over its edges' far ends."""
    kept = chosen.index_select(0, groups.relation).nonzero().view(-1)
    members = groups.members.select(kept)
    edge = members.col
    collect = Csr(members.ptr, far_node.index_select(0, edge), num_far, take(value, edge), edge)
    return groups.node.index_select(0, kept), collect


def _coefficients(graph: Graph, edges: Edges, ins: Groups, outs: Groups) -> Tensor | None:
    norm = NORMS[graph.options.norm]
    dtype = torch.float64 if graph.options.float64 else torch.float32
    if norm == "sum":
        return None
    if norm == "node":
        return torch.bincount(edges.dst).index_select(0, edges.dst).to(dtype).reciprocal_()
    degree = ins.degrees().to(dtype)
    if norm == "mean":
        return degree.reciprocal_()
    far_degree = outs.degrees() if norm == "sym" else _in_degree_of_sources(graph, edges, ins)
    product = degree.mul_(far_degree)
    return product.rsqrt().masked_fill_(product == 0, 0)


def _in_degree_of_sources(graph: Graph, edges: Edges, ins: Groups) -> Tensor:
    """For GCN, whose relations join the nodes of one type."""
    shift = edges.src.new_tensor([part.dst_offset - part.src_offset for part in graph.parts])
    num_dst = graph.options.num_dst
    keys = ins.relation.long() * num_dst + ins.node
    wanted = edges.relation.long() * num_dst + edges.src + shift.index_select(0, edges.relation)
    found = torch.searchsorted(keys, wanted).clamp_(max=keys.numel() - 1)
    return ins.sizes[found] * (keys[found] == wanted)


def build_segments(graph: Graph) -> Segments:
    """From the ``ptr`` of ``segment_matmul``."""
    ptr, num_rows = graph.tensors[0].tolist(), graph.options.num_src
    if num_rows >= INDEX_LIMIT:
        raise ValueError(f"inputs has {num_rows:,} rows; the limit is {INDEX_LIMIT:,}")
    sizes = [stop - start for start, stop in pairwise(ptr)]
    for at, size in enumerate(sizes):
        if size < 0:
            raise ValueError(f"ptr decreases from {ptr[at]} to {ptr[at + 1]} at position {at + 1}")
    if ptr[0] != 0 or ptr[-1] != num_rows:
        raise ValueError(
            f"ptr must run from 0 to the {num_rows} rows of inputs, got {ptr[0]} to {ptr[-1]}"
        )
    present = [at for at, size in enumerate(sizes) if size]
    return Segments([sizes[at] for at in present], present, len(sizes))
