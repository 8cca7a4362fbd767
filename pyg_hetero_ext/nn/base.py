"""The base of the convolutions: when to leave the fused path, and ``propagate`` for then."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import is_sparse

from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.graph.plan import unplanned
from pyg_hetero_ext.nn.hooks import is_intercepted

_STEPS = ("message", "aggregate", "update", "propagate", "edge_update", "edge_updater")


class Routing(NamedTuple):
    """What a layer needs of ``propagate`` whatever a subclass's methods ask for."""

    scale: Tensor | None = None  # multiplies each edge's message
    replace: Mapping[str, Any] = {}  # stands in for arguments that PyG collects
    for_aggregate: Mapping[str, Any] = {}  # the same, once the messages are made
    has_mask: bool = False  # whether ``scale`` includes the explainer's mask


class FusedConv(MessagePassing):
    flow: str
    _user_args: list[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._schedule = Schedule()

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

    def propagate(
        self, edge_index: Any, size: Any = None, routing: Routing | None = None, **kwargs: Any
    ) -> Tensor:
        """PyG's message, aggregate and update, with ``routing`` applied in between."""
        if routing is None:
            return super().propagate(edge_index, size, **kwargs)
        for hook in self._propagate_forward_pre_hooks.values():
            edge_index, size, kwargs = hook(self, (edge_index, size, kwargs)) or (
                edge_index,
                size,
                kwargs,
            )
        size = self._check_input(edge_index, size)
        collected = self._collect(self._user_args, edge_index, size, kwargs)
        data = {name: value for name, value in collected.items() if value is not Parameter.empty}
        data.update(routing.replace)

        out = self._hooked_step("message", self.message, data)
        if self._explain and not routing.has_mask:
            out = self.explain_message(
                out, **self.inspector.collect_param_data("explain_message", data)
            )
        if routing.scale is not None:
            out = out * routing.scale.to(out.dtype).view(-1, *[1] * (out.dim() - 1))
        data.update(routing.for_aggregate)
        out = self._hooked_step("aggregate", self.aggregate, data, out)
        out = self.update(out, **self.inspector.collect_param_data("update", data))
        for hook in self._propagate_forward_hooks.values():
            changed = hook(self, (edge_index, size, kwargs), out)
            out = out if changed is None else changed
        return out

    def _hooked_step(
        self, name: str, step: Callable[..., Tensor], data: dict[str, Any], *inputs: Tensor
    ) -> Tensor:
        arguments = self.inspector.collect_param_data(name, data)
        for hook in getattr(self, f"_{name}_forward_pre_hooks").values():
            changed = hook(self, (arguments,))
            if changed is not None:
                arguments = changed[0] if isinstance(changed, tuple) else changed
        out = step(*inputs, **arguments)
        for hook in getattr(self, f"_{name}_forward_hooks").values():
            changed = hook(self, (arguments,), out)
            out = out if changed is None else changed
        return out
