"""Operands for an edge type that a batch lacks, so that absent equals empty."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GINEConv

from pyg_hetero_ext.nn.convert.program import EDGE, NODE, Step
from pyg_hetero_ext.nn.schema import features_of, no_edges

# Where PyG's layers keep the widths of their sources and edges once these are known.
_SOURCE_WIDTHS = ("in_channels", "in_channels_l", "lin_l", "lin_rel", "lin_src", "lin_key", "lin")
_EDGE_WIDTHS = ("edge_dim", "lin_edge")


def _width(conv: Any, names: tuple[str, ...]) -> int | None:
    for name in names:
        width = getattr(conv, name, None)
        if isinstance(width, torch.nn.Module):
            width = getattr(width, "in_channels", None)
        if isinstance(width, (tuple, list)):
            width = width[0]
        if isinstance(width, int) and width > 0:
            return width
    return None


def without_edges(step: Step, kind: Any, conv: Any, values: dict[int, Any]) -> dict[int, Any]:
    """The values that ``step`` reads, with ``kind`` added as an edge type without edges."""
    src, _, dst = kind
    filled = {source.number: values[source.number] for source in step.inputs}
    nodes = [source.number for source in step.inputs if source.level == NODE]
    like: Tensor = filled[nodes[0]][dst] if nodes else torch.empty(0)

    def no_rows(width: int) -> Tensor:
        return torch.empty(0, width, dtype=like.dtype, device=like.device)

    if nodes and src not in filled[nodes[0]]:
        width = _width(conv, _SOURCE_WIDTHS)
        sources = features_of({}, src) if width is None else no_rows(width)
        filled[nodes[0]] = {src: sources, dst: like}
    for source in step.inputs:
        if source is step.adjacency:
            filled[source.number] = {kind: no_edges(like.device)}
        elif source.level == EDGE and source.number in step.required:
            empty = [other[:0] for other in filled[source.number].values()]
            width = _width(conv, ("lin",) if isinstance(conv, GINEConv) else _EDGE_WIDTHS)
            if width is not None:
                empty = [no_rows(width)]
            filled[source.number] = {kind: empty[0]} if empty else {}
    return filled
