"""The bases of PyG's ``GINEConv``, which can share most of their work on the edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GINEConv

from pyg_hetero_ext.nn.convert.joined_graph import JoinedGraph
from pyg_hetero_ext.nn.hooks import has_hooks, is_intercepted
from pyg_hetero_ext.nn.messages.propagate import weighted_sum
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS, not_linear, pair


def is_stock_gine(conv: Any) -> bool:
    return type(conv) is GINEConv and not (has_hooks(conv) or is_intercepted(conv))


def gine_outputs(
    convs: Sequence[Any],
    graph: JoinedGraph,
    scales: Tensor,
    /,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
) -> list[Tensor] | None:
    """Each basis's output, given ``scales`` [bases, edges]; ``None`` if each must run itself."""
    kinds = [(type(conv.aggr_module), conv.lin is None) for conv in convs]
    if any([kind != kinds[0] or not_linear(conv, x, size) for conv, kind in zip(convs, kinds)]):
        return None
    (x_src, x_dst), is_shared = pair(x), convs[0].lin is None
    if not isinstance(edge_attr, Tensor) or edge_attr.dim() != 2:
        return None
    if edge_attr.size(0) != scales.size(1) or (is_shared and edge_attr.size(1) != x_src.size(1)):
        return None
    rows, is_mean = x_dst.size(0), LINEAR_AGGREGATIONS[type(convs[0].aggr_module)] == "mean"

    def sums(messages: Tensor, scale: Tensor) -> Tensor:
        """[bases, destinations, width], for as many bases as ``scale`` has rows."""
        count = scale.size(0)
        given = (graph.fanned_out(count, rows), messages.relu_(), scale.reshape(-1, 1).to(messages))
        return weighted_sum(*given, count * rows, is_mean).unflatten(0, (count, rows))

    x_j = x_src.index_select(0, edge_index[0])
    if is_shared:  # Without weights of their own, all bases send the same messages.
        totals: Any = sums(x_j + edge_attr, scales).unbind()
    else:
        totals = [
            sums(x_j + c.lin(edge_attr), s).squeeze(0) for c, s in zip(convs, scales.split(1))
        ]
    return [c.nn(torch.addcmul(total, x_dst, 1 + c.eps)) for c, total in zip(convs, totals)]
