"""Whether something besides a module's own code wants to see its calls or its messages."""

from typing import Any

import torch
from torch.nn import Module
from torch_geometric.nn import MessagePassing


def has_hooks(module: Module) -> bool:
    """Whether calling ``module`` does more than its class's ``forward`` and sizing itself."""
    state = module.__dict__
    count = _count(
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return count > ("_hook" in state) or "forward" in state


def watches_messages(conv: MessagePassing) -> bool:
    """Whether a hook, or a method set on the instance, changes or sees each message."""
    hooks = _count(
        conv._message_forward_pre_hooks,
        conv._message_forward_hooks,
        conv._edge_update_forward_pre_hooks,
        conv._edge_update_forward_hooks,
    )
    return hooks > 0 or "message" in conv.__dict__ or "edge_update" in conv.__dict__


def watches_sums(conv: MessagePassing) -> bool:
    """The same for what the messages are aggregated to."""
    hooks = _count(
        conv._propagate_forward_pre_hooks,
        conv._propagate_forward_hooks,
        conv._aggregate_forward_pre_hooks,
        conv._aggregate_forward_hooks,
        conv._message_and_aggregate_forward_pre_hooks,
        conv._message_and_aggregate_forward_hooks,
    )
    patched = "aggregate" in conv.__dict__ or "update" in conv.__dict__
    return hooks > 0 or patched or (conv.aggr_module is not None and has_hooks(conv.aggr_module))


def is_intercepted(conv: MessagePassing) -> bool:
    """Whether either holds, or an explainer's mask is set."""
    return bool(conv._explain) or watches_messages(conv) or watches_sums(conv)


def _count(*tables: dict[int, Any]) -> int:
    if torch.compiler.is_compiling():  # Only this form makes it recompile for a new hook.
        return len([hook for table in tables for hook in table.values()])
    return sum(map(len, tables))
