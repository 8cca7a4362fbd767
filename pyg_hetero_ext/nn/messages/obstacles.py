"""Whether a call's messages can be fused at all, and which argument would be deferred."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import INDEX_DTYPES
from pyg_hetero_ext.nn.hooks import has_hooks
from pyg_hetero_ext.nn.rules import LINEAR_AGGREGATIONS
from pyg_hetero_ext.tracing import is_traced


def obstacle(conv: Any, edge_index: Any, kwargs: Mapping[str, Any]) -> str | None:
    """Why this call's messages must be stored whatever ``message`` does, or ``None``."""
    if is_traced() or forward_ad._current_level >= 0 or torch._C._is_tracing():
        return "the code is being traced"
    is_pairs = type(edge_index) is Tensor and edge_index.layout == torch.strided
    if not (is_pairs or (isinstance(edge_index, EdgeIndex) and not conv.fuse)):
        return "edge_index is no plain [2, edges] tensor"
    if type(conv.aggr_module) not in LINEAR_AGGREGATIONS or has_hooks(conv.aggr_module):
        return f"aggr={conv.aggr!r} is no plain sum or mean"
    if type(conv).aggregate is not MessagePassing.aggregate or "aggregate" in conv.__dict__:
        return "aggregate is overridden"
    hooks = (conv._message_forward_pre_hooks, conv._message_forward_hooks)
    if any(hooks) or conv._aggregate_forward_pre_hooks or conv._aggregate_forward_hooks:
        return "a hook sees the messages"
    if conv.decomposed_layers > 1:
        return "decomposed_layers is set"
    if any(name.endswith(("_i", "_j")) for name in conv.inspector.get_param_names("update")):
        return "update takes values of edges"
    name, x = widest(conv, kwargs)
    if x is None:
        return "message takes no float features of its sources"
    if conv.node_dim not in (0, -x.dim()):
        return f"the nodes are not on the first axis of {name}"
    if edge_index.dim() != 2 or edge_index.dtype not in INDEX_DTYPES[:2]:
        return "edge_index is no plain [2, edges] tensor"
    if (
        edge_index.size(1) * x.shape[1:].numel()
        < kernels.backend(x.device).POLICY.fuse_messages_from
    ):
        return "so few messages are faster to store"
    return None


def of_end(conv: Any, kwargs: Mapping[str, Any], name: str) -> Any:
    """The nodes' value behind an argument such as ``x_j``; pairs are (sources, destinations)."""
    value = kwargs.get(name[:-2])
    return (
        value[name.endswith("_i")]
        if isinstance(value, (tuple, list)) and len(value) == 2
        else value
    )


def widest(conv: Any, kwargs: Mapping[str, Any]) -> tuple[str, Tensor | None]:
    """The one argument that is deferred. Any others, such as logits, are narrow and needed."""
    found: tuple[str, Tensor | None] = ("", None)
    for name in conv.inspector.get_param_names("message"):
        x = of_end(conv, kwargs, name) if name.endswith("_j") else None
        if x is None or type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided:
            continue
        is_wider = found[1] is None or x.shape[1:].numel() > found[1].shape[1:].numel()
        if is_wider and x.is_floating_point() and x.dim() > 1:
            found = name, x
    return found
