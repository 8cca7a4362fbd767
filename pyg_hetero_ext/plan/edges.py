"""A graph's edges as validated lists, and their groups by relation and node."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import label
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.plan.graph import Graph, Part


class Edges(NamedTuple):
    """Int32 lists in the caller's order, with each part's nodes placed in the whole graph."""

    src: Tensor
    dst: Tensor
    relation: Tensor


def check_ranges(checks: list[tuple[Any, str, Tensor, int]]) -> None:
    """Each (argument, kind of id, ids, bound) lies in ``[0, bound)``; waits for the device once."""
    checks = [check for check in checks if check[2].numel()]
    if not checks:
        return
    ends = torch.stack([end for _, _, ids, _ in checks for end in torch.aminmax(ids)]).tolist()
    for (name, kind, _, bound), low, high in zip(checks, ends[::2], ends[1::2], strict=True):
        if low < 0 or high >= bound:
            raise IndexError(
                f"{label(name)} holds the {kind} {low if low < 0 else high}, "
                f"outside the range [0, {bound})"
            )


def read_edges(graph: Graph) -> Edges:
    options, parts = graph.options, graph.parts
    pairs = [adjacency.endpoints() for adjacency in graph.adjacencies()]
    checks = []
    for name, part, (src, dst) in zip(graph.names, parts, pairs, strict=True):
        checks.append((name, "source node", src, part.num_src))
        checks.append((name, "destination node", dst, part.num_dst))
    if options.typed:
        relation = _whole_numbers(graph.tensors[1 + parts[0].compressed])
        checks.append(("edge_type", "relation", relation, options.num_relations))
    if options.num_ids:
        checks.append(("x", "node id", graph.tensors[-1], options.num_ids))
    check_ranges(checks)

    placed = [_place(part, *pair) for part, pair in zip(parts, pairs, strict=True)]
    src, dst = (torch.cat(ends) if len(ends) > 1 else ends[0] for ends in zip(*placed, strict=True))
    if not options.typed:
        sizes = src.new_tensor([part_src.numel() for part_src, _ in placed])
        relation = torch.repeat_interleave(sizes, output_size=src.numel())
    return Edges(src, dst, relation.int().contiguous())


def _whole_numbers(edge_type: Tensor) -> Tensor:
    """A sparse matrix may hold its relations as floats."""
    whole = edge_type.long()
    if edge_type.is_floating_point() and not torch.equal(whole.to(edge_type.dtype), edge_type):
        raise ValueError(f"edge_type holds {edge_type[whole != edge_type][0].item()}, no integer")
    return whole


def _place(part: Part, src: Tensor, dst: Tensor) -> tuple[Tensor, Tensor]:
    # Copies: a plan that shared the caller's memory would keep it alive and see its edits.
    src, dst = (end.to(torch.int32, copy=True).contiguous() for end in (src, dst))
    if part.self_loops:
        loops = torch.arange(min(part.num_src, part.num_dst), dtype=src.dtype, device=src.device)
        kept = src != dst
        src, dst = torch.cat([src[kept], loops]), torch.cat([dst[kept], loops])
    return _move(src, part.src_offset, part.src_stride), _move(
        dst, part.dst_offset, part.dst_stride
    )


def _move(node: Tensor, offset: int, stride: int) -> Tensor:
    if stride != 1:
        node *= stride
    return node.add_(offset) if offset else node


class Groups:
    """The distinct (relation, node) pairs among edges, in sorted order."""

    def __init__(self, relation: Tensor, node: Tensor, num_relations: int, num_nodes: int) -> None:
        found = kernels.backend(node.device).group_pairs(relation, node, num_relations, num_nodes)
        self.members, self.relation, self.node, self.per_relation = found

    @cached_property
    def sizes(self) -> Tensor:
        return self.members.lengths()

    @cached_property
    def of_edge(self) -> Tensor:
        """The group of each edge."""
        rows = self.members.rows()
        return torch.empty_like(rows).scatter_(0, self.members.col.long(), rows)

    def degrees(self) -> Tensor:
        """The size of each edge's group."""
        return self.sizes.index_select(0, self.of_edge)


def by_destination(graph: Graph, edges: Edges) -> Groups:
    return Groups(edges.relation, edges.dst, graph.options.num_relations, graph.options.num_dst)


def by_source(graph: Graph, edges: Edges) -> Groups:
    return Groups(edges.relation, edges.src, graph.options.num_relations, graph.options.num_src)


def build_in_groups(graph: Graph) -> Groups:
    return by_destination(graph, read_edges(graph))


def build_out_groups(graph: Graph) -> Groups:
    return by_source(graph, read_edges(graph))


def build_node_groups(graph: Graph) -> Groups:
    dst = read_edges(graph).dst
    return Groups(torch.zeros_like(dst), dst, 1, graph.options.num_dst)


def build_slot_edges(graph: Graph) -> tuple[Tensor, int]:
    """[4, edges]: source, destination, relation and destination slot; and the number of slots."""
    edges = read_edges(graph)
    slots = by_destination(graph, edges)
    return torch.stack([*edges, slots.of_edge]).long(), slots.node.numel()


def build_by_destination(graph: Graph) -> Csr:
    """The adjacency with a row per destination, and each entry's edge number."""
    src, dst, _ = read_edges(graph)
    shape = (graph.options.num_dst, graph.options.num_src)
    number = torch.arange(src.numel(), dtype=src.dtype, device=src.device)
    return Csr.from_entries(dst, src, shape, edge=number)
