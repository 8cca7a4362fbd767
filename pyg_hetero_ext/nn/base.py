"""The base of our convolutions: their schedule, and when they must go through ``propagate``."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.graph.plan import unplanned
from pyg_hetero_ext.nn.hooks import is_intercepted
from pyg_hetero_ext.nn.message_passing import MessagePassing

_STEPS = ("message", "aggregate", "update", "propagate", "edge_update", "edge_updater")


class FusedConv(MessagePassing):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._schedule = Schedule()

    def oriented(self, ends: Any) -> Any:
        """Sources and destinations, in the order in which this layer's flow lists them."""
        if self.flow == "source_to_target":
            return ends
        return ends.flip(0) if isinstance(ends, Tensor) else ends[::-1]

    def overrides(self, stock: type, names: Sequence[str] = _STEPS) -> bool:
        own = type(self)
        return own is not stock and any([getattr(own, n) is not getattr(stock, n) for n in names])

    def is_customised(self, stock: type) -> bool:
        """Whether this layer differs from ``stock`` in a way that needs ``propagate``."""
        return self.overrides(stock) or is_intercepted(self)

    def refuse_fused_step(self, edge_index: Any) -> None:
        """PyG would hand a sparse adjacency to a subclass's ``message_and_aggregate``."""
        if self.fuse and is_sparse(unplanned(edge_index)):
            raise NotImplementedError(
                f"{type(self).__name__}.message_and_aggregate is not used here, as it would be in "
                "PyG: pass edge_index as a [2, edges] tensor, and override message"
            )


def variant(conv: Any, **attributes: Any) -> Any:
    """``conv`` with other settings; parameters, hooks and masks stay shared."""
    twin = copy.copy(conv)
    twin.__dict__.update(attributes)
    if "propagate" in conv.__dict__:  # PyG binds one to the instance while it explains.
        twin.propagate = conv.__dict__["propagate"].__func__.__get__(twin)
    return twin
