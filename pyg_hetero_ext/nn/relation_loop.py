"""R-GCN for subclasses that were written for PyG, which calls ``propagate`` once a relation.

Their methods may count on that: on statistics over one relation's edges, on ``index`` holding
nodes, or on ``update`` seeing nodes without neighbours.
"""

from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.engine.edges import Edges
from pyg_hetero_ext.nn.hooks import watches_messages, watches_sums
from pyg_hetero_ext.nn.messages.propagate import Routing
from pyg_hetero_ext.nn.relational import ZERO_WHEN_EMPTY

_SUMS = ("aggregate", "update", "propagate")
_PYG_PASSES = {"x", "x_i", "x_j", "edge_type_ptr"}


def is_written_for_pyg(conv: Any, stock: type) -> bool:
    """Whether the layer has code of the user's, which asks only for what PyG would pass."""
    is_custom = conv.overrides(stock) or watches_messages(conv) or watches_sums(conv)
    if conv.edgewise is not None and not (conv.overrides(stock, _SUMS) or watches_sums(conv)):
        return False  # It has declared that sharing a call makes no difference.
    return is_custom and all([name in _PYG_PASSES for name in conv._user_args])


def propagate_each(
    conv: Any, stock: type, edges: Edges, sources: Tensor, targets: Any, scale: Tensor | None
) -> Tensor:
    """``sources`` are features or ids. ``scale`` multiplies each edge's message."""
    table = edges.table()[0]
    size = edges.num_nodes()
    if conv._explain:
        mask = conv.explain_message(conv.weight.new_ones(table.size(1)), None)
        scale = mask if scale is None else scale * mask
    order = table[2].argsort(stable=True)
    counts = torch.bincount(table[2], minlength=conv.num_relations).tolist()
    tables = table[:, order].split(counts, 1)
    scales = [None] * len(counts) if scale is None else scale[order].split(counts)
    # Unless the user's code sees the sums, only the nodes that have edges need them.
    sees_sums = conv.overrides(stock, _SUMS) or watches_sums(conv)
    by_slot = not sees_sums and type(conv.aggr_module) in ZERO_WHEN_EMPTY
    has_features, first = sources.is_floating_point(), 0
    found: list[Tensor] = []
    weights: Any = None
    for relation, (own, factor) in enumerate(zip(tables, scales, strict=True)):
        x: Any = sources if targets is sources else (sources, targets)
        if not has_features:
            x = conv.weight_rows(sources.new_full(sources.shape, relation), sources)
        slots = {}
        if by_slot:
            stop = int(own[3].max()) + 1 if counts[relation] else first
            slots, first = {"index": own[3] - first, "dim_size": stop - first}, stop
        routing = Routing(factor, {}, slots, has_mask=True)
        given = {"size": conv.oriented(size), "routing": routing, "x": x, "edge_type_ptr": None}
        if factor is None and not slots and not conv._explain:
            del given["routing"]  # A subclass's own propagate may not know it.
        rows = conv.propagate(conv.oriented(own[:2]), **given)
        if by_slot:
            found.append(rows)
            continue
        if has_features:
            weights = conv.relation_weights(rows).unbind() if weights is None else weights
            blocks = weights[relation].view(-1, *weights[relation].shape[-2:])
            rows = torch.einsum(
                "nbi,bio->nbo", rows.unflatten(1, (len(blocks), -1)), blocks
            ).flatten(1)
        found = [rows if not found else found[0] + rows]
    if not by_slot:
        return found[0]
    rows = torch.cat(found)
    return conv.multiply_slots(edges, rows, conv.relation_weights(rows) if has_features else None)
