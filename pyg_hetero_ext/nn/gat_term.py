"""A GAT layer's call as an ``AttentionTerm``; it reads PyG's ``GATConv`` and ours alike."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import utils
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.typing import SparseTensor

from pyg_hetero_ext.checks import check_ranges, check_shape, check_tensor
from pyg_hetero_ext.engine.terms import AttentionTerm
from pyg_hetero_ext.graph.formats import Adjacency, read_adjacency
from pyg_hetero_ext.graph.plan import unplanned
from pyg_hetero_ext.nn.linear import is_plain_linear, linear_weight
from pyg_hetero_ext.nn.semantic_attention import order_free


def why_not_fused(conv: Any) -> str | None:
    if type(conv.aggr_module) is not SumAggregation:
        return f"aggr={conv.aggr!r}"
    linears = (conv.lin, conv.lin_src, conv.lin_dst, conv.lin_edge, conv.res)
    return None if all([is_plain_linear(lin) for lin in linears]) else "a modified linear layer"


def count_nodes(
    conv: Any, x_src: Tensor, x_dst: Tensor | None, adjacency: Adjacency, size: Any
) -> tuple[int, int]:
    """The numbers of sources and destinations, even if ``x_dst`` is ``None``."""
    stated = (None, None) if size is None else size[:: 1 if conv.flow == "source_to_target" else -1]
    known = (None if x_dst is None else x_dst.size(0), stated[1], adjacency.size[1], x_src.size(0))
    counts = (x_src.size(0), [count for count in known if count is not None][0])  # noqa: RUF015
    if any([given is not None and given != count for given, count in zip(stated, counts)]):
        raise ValueError(f"size is {tuple(size)}, but x has {counts} nodes")
    return counts


def check_edge_attr(edge_attr: Tensor, adjacency: Adjacency) -> Tensor:
    check_tensor("edge_attr", edge_attr, adjacency.ids.device)
    edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
    check_shape("edge_attr", edge_attr, adjacency.num_edges(), "edge_dim")
    return edge_attr


def explicit_edges(
    conv: Any, edge_index: Any, edge_attr: Tensor | None, counts: tuple[int, int]
) -> tuple[Any, Tensor | None]:
    """The edges with the layer's self-loops, in the caller's format, and their attributes."""
    adjacency = read_adjacency("edge_index", edge_index, flow=conv.flow)
    src, dst = pairs = adjacency.pairs()
    check_ranges([("edge_index", "node", src, counts[0]), ("edge_index", "node", dst, counts[1])])
    edge_index = unplanned(edge_index)
    is_matrix = utils.is_sparse(edge_index)
    if edge_attr is None and adjacency.values is not None and adjacency.values.dim() > 1:
        edge_attr = adjacency.values
    if edge_attr is not None and conv.lin_edge is not None:
        edge_attr = check_edge_attr(edge_attr, adjacency)
    if not conv.add_self_loops:
        return edge_index, edge_attr
    has_attributes = edge_attr is not None or isinstance(edge_index, SparseTensor)
    if is_matrix and has_attributes and conv.lin_edge is not None:
        raise NotImplementedError(
            "edge_dim with add_self_loops=True needs edge_index as a [2, edges] tensor"
        )
    if isinstance(edge_index, SparseTensor):
        return edge_index.set_diag(), None
    if is_matrix:
        pairs, _ = utils.remove_self_loops(pairs)
        pairs, _ = utils.add_self_loops(pairs, num_nodes=min(counts))
        size = counts[::-1]
        return utils.to_torch_sparse_tensor(
            pairs.flip(0), None, size, layout=edge_index.layout
        ), None
    edge_index, given = utils.remove_self_loops(edge_index.long(), edge_attr)
    edge_index, filled = utils.add_self_loops(
        edge_index, None if given is None else order_free(given), conv.fill_value, min(counts)
    )
    return edge_index, None if given is None else filled.to(given.dtype)


def gat_term(
    conv: Any,
    x_src: Tensor,
    x_dst: Tensor | None,
    edge_index: Any,
    edge_attr: Tensor | None,
    size: Any,
    explicit: bool = False,
) -> tuple[AttentionTerm, Any]:
    """The term and, if ``explicit``, the edges that its attention weights belong to."""
    weight_src = linear_weight(conv.lin_src if conv.lin is None else conv.lin, "x", x_src)
    weight_dst = root = None
    if x_dst is not None:
        weight_dst = linear_weight(conv.lin_dst if conv.lin is None else conv.lin, "x", x_dst)
        root = None if conv.res is None else linear_weight(conv.res, "x", x_dst)
    adjacency = read_adjacency("edge_index", edge_index, x_src.device, conv.flow)
    counts = count_nodes(conv, x_src, x_dst, adjacency, size)
    self_loops, edge_logit = conv.add_self_loops, None
    if explicit or conv.lin_edge is not None:
        edge_index, edge_attr = explicit_edges(conv, edge_index, edge_attr, counts)
        if explicit:
            adjacency = Adjacency(*read_adjacency("edge_index", edge_index, flow=conv.flow)[:4])
            self_loops = False
        if edge_attr is not None and conv.lin_edge is not None:
            weight = linear_weight(conv.lin_edge, "edge_attr", edge_attr)
            folded = (weight.t().unflatten(1, (conv.heads, -1)) * conv.att_edge).sum(2)
            if (conv.add_self_loops and counts[0] > 0 and counts[1] > 0) or edge_attr.size(0) > 0:
                edge_logit = torch.mm(edge_attr, folded)
            else:
                # As in PyG, these parameters then get no gradient. With None in its place, a
                # schedule would replay this call for graphs that have edges.
                edge_logit = folded.new_empty(0, conv.heads)
    term = AttentionTerm(
        x_src,
        x_dst,
        adjacency,
        weight_src,
        weight_dst,
        conv.att_src,
        conv.att_dst,
        negative_slope=conv.negative_slope,
        dropout=conv.dropout if conv.training else 0.0,
        edge_logit=edge_logit,
        concat=conv.concat,
        root=root,
        bias=conv.bias,
        self_loops=self_loops,
        num_dst=counts[1],
        transposed=True,
    )
    return term, edge_index
