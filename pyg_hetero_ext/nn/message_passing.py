"""PyG's ``MessagePassing``, with a ``propagate`` that fuses what it can."""

import contextlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg

from pyg_hetero_ext.graph.plan import unplanned
from pyg_hetero_ext.nn.messages.propagate import Routing, last_report, propagate


class MessagePassing(pyg.MessagePassing):
    """A drop-in for PyG's base class, with the same arguments.

    A ``message`` that is ``x_j`` times a number for each edge or head, perhaps plus a tensor, runs
    as one weighted sum that stores no row for each edge. Any other runs as it does in PyG.

    Attributes:
        edgewise: set it to declare that a message depends on its own edge alone, and on no
            statistic over edges. It names the arguments of ``message`` that have a row for each
            edge, besides ``edge_type``, ``edge_weight`` and those that PyG supplies. Messages are
            then made a few thousand at a time, and made again in the backward pass.
    """

    edgewise: tuple[str, ...] | None = None
    flow: str
    _user_args: list[str]

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keeps PyG from generating ``propagate``.

        PyG caches that code by class name, so a redefined subclass would run its old self, and a
        subclass built after its parent would ignore explainer masks.
        """

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> Any:
        """As in PyG's generated code, a pair is (sources, destinations) under either flow."""
        if self.flow == "target_to_source":
            ends = {name[:-2] for name in args if name.endswith(("_i", "_j"))}
            kwargs = {
                name: value[::-1] if name in ends and isinstance(value, (tuple, list)) else value
                for name, value in kwargs.items()
            }
        return super()._collect(args, edge_index, size, kwargs)

    def propagate(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        """PyG's message, aggregate and update. Our own layers may add a ``Routing``."""
        routing = kwargs.pop("routing") if isinstance(kwargs.get("routing"), Routing) else None
        plain = super().propagate if routing is None else None
        return propagate(self, unplanned(edge_index), size, kwargs, routing or Routing(), plain)

    def fusion_report(self) -> str:
        """Whether the last call's messages were fused, or what prevented that."""
        return last_report(self) or "No call has gone through propagate."


@contextlib.contextmanager
def fusing(conv: Any) -> Iterator[None]:
    """Lends our ``propagate`` to a layer on PyG's base class, unless it has one of its own."""
    kind, before = type(conv), conv.__dict__.get("propagate")
    stock = (pyg.MessagePassing.propagate, getattr(kind, "_jinja_propagate", None))
    plain = conv.propagate
    if getattr(plain, "__func__", plain) not in stock or conv.flow != "source_to_target":
        yield
        return

    def lent(conv: Any, edge_index: Any, *args: Any, size: Any = None, **kwargs: Any) -> Tensor:
        if args:  # PyG's generated code takes the layer's own arguments by position too.
            return plain(edge_index, *args, **kwargs, **({} if size is None else {"size": size}))
        return propagate(conv, edge_index, size, kwargs, Routing(), plain)

    conv.__dict__["propagate"] = MethodType(lent, conv)
    try:
        yield
    finally:
        conv.__dict__.pop("propagate", None)
        conv.__dict__.update({} if before is None else {"propagate": before})
