"""Lets the operators of a compiled step share one scan of their features.

They can only pass tensors to each other, and the non-zeros have no shape that is known in advance.
So the scan stays here, for as long as the ticket that stands for it lives.
"""

import itertools
import weakref

import torch
from torch import Tensor, UntypedStorage

from pyg_hetero_ext.plan.features import Features

_held: "weakref.WeakKeyDictionary[UntypedStorage, tuple[int, Features]]"
_held = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


@torch.library.custom_op("pyg_hetero_ext::ticket", mutates_args=())
def _ticket(x: Tensor) -> Tensor:
    number = next(_numbers)
    ticket = x.new_full((1,), number, dtype=torch.long)
    _held[ticket.untyped_storage()] = number, Features(x)
    return ticket


_ticket.register_fake(lambda x: x.new_empty(1, dtype=torch.long))


def ticket_for(features: Features) -> Tensor | None:
    x = features.x
    if features.ticket is None and torch.compiler.is_compiling() and x.layout == torch.strided:
        features.ticket = torch.ops.pyg_hetero_ext.ticket.default(x.detach())
    return features.ticket


def redeem(features: Features) -> Features:
    """The features that the ticket stands for. A ticket that was copied or overwritten is void."""
    ticket, x = features.ticket, features.x
    if ticket is None:
        return features
    number, held = _held.get(ticket.untyped_storage(), (0, features))
    return held if number == ticket.item() and held.x.is_set_to(x) else features
