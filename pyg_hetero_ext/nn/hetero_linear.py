"""Linear layers with a weight for each type."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from pyg_hetero_ext.checks import (
    check_float,
    check_index,
    check_positive,
    check_ranges,
    check_shape,
    check_tensor,
)
from pyg_hetero_ext.engine.schedule import Schedule
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.graph.features import densify
from pyg_hetero_ext.nn.keys import TypeDict, type_keys
from pyg_hetero_ext.nn.lazy import LazyModule, is_lazy, materialise
from pyg_hetero_ext.nn.linear import apply_each, apply_linear
from pyg_hetero_ext.ops.segment import typed_matmul
from pyg_hetero_ext.policy import Policy


class HeteroLinear(LazyModule, pyg.HeteroLinear):
    """``out[i] = x[i] @ weight[type_vec[i]] + bias[type_vec[i]]``, with PyG's arguments.

    Sorted types are noticed, so ``is_sorted`` changes neither the result nor the speed.
    """

    weight: Tensor
    bias: Tensor | None
    num_types: int
    out_channels: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        num_types: int,
        is_sorted: bool = False,
        **kwargs: Any,
    ) -> None:
        check_positive("num_types", num_types)
        super().__init__(in_channels, out_channels, num_types, is_sorted, **kwargs)

    def forward(self, x: Tensor, type_vec: Tensor) -> Tensor:
        """``x`` is [*, in_channels], and ``type_vec`` [*] has each row's type."""
        weight = self.weight
        if is_lazy(weight):
            self.initialize_parameters(self, (x,))
        bias = self.bias
        if not _is_usual(x, type_vec, weight):
            check_float("x", x, weight)
            check_index("type_vec", type_vec)
            type_vec = type_vec.to(weight.device)  # PyG's HGTConv makes its types on the CPU.
            check_shape("x", x, *(x.shape[:-1] or ["rows"]), weight.size(1))
            check_shape("type_vec", type_vec, *x.shape[:-1])
            x = densify(x, "x")
            if x.dim() > 2:
                flat = HeteroLinear.forward(self, x.flatten(0, -2), type_vec.flatten())
                return flat.unflatten(0, type_vec.shape)
        if self._has_own_product():
            check_ranges([("type_vec", "type", type_vec, self.num_types)])
            return super().forward(x, type_vec)
        if bias is not None and (bias.shape != weight.shape[::2] or bias.device != weight.device):
            check_tensor("bias", bias, weight.device)
            check_shape("bias", bias, *weight.shape[::2])
        return typed_matmul(x, type_vec, weight, bias)

    def _has_own_product(self) -> bool:
        """Whether one of the two methods that PyG's ``forward`` multiplies with is replaced."""
        own, stock, state = type(self), pyg.HeteroLinear, self.__dict__
        return (
            own.forward_naive is not stock.forward_naive
            or own.forward_segmm is not stock.forward_segmm
            or "forward_naive" in state
            or "forward_segmm" in state
        )

    def initialize_parameters(self, module: Module, input: tuple[Any, ...]) -> None:
        if input:  # A hook sees no keyword arguments; ``forward`` then calls this again.
            check_float("x", input[0], self.weight)
            with torch.inference_mode(False):
                super().initialize_parameters(module, input)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        stored = state_dict.get(f"{prefix}weight")
        if is_lazy(self.weight) and stored is not None and not is_lazy(stored):
            self.in_channels = stored.size(-2)
            materialise(self.weight, self.num_types, self.in_channels, self.out_channels)
            _drop_sizing_hook(self)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _is_usual(x: Any, type_vec: Any, weight: Tensor) -> bool:
    """Whether all checks would pass; making them costs as much as a small product."""
    return (
        isinstance(x, Tensor)
        and isinstance(type_vec, Tensor)
        and (x.layout, x.dtype, type_vec.dtype) == (torch.strided, weight.dtype, torch.long)
        and x.device == type_vec.device == weight.device
        and type_vec.ndim == 1
        and x.shape == (type_vec.shape[0], weight.shape[1])
    )


class HeteroDictLinear(pyg.HeteroDictLinear):
    """A ``Linear`` for each key of a dict, with PyG's arguments. A type may be any string."""

    def __init__(
        self,
        in_channels: int | dict[Any, int],
        out_channels: int,
        types: Any = None,
        **kwargs: Any,
    ) -> None:
        widths = in_channels if isinstance(in_channels, dict) else None
        keys = _module_keys([*(widths or ()), *(() if types is None else types)])
        super().__init__(
            in_channels if widths is None else {keys[kind]: n for kind, n in widths.items()},
            out_channels,
            None if types is None else [keys[kind] for kind in types],
            **kwargs,
        )
        self.types = types if widths is None else list(widths)
        self.in_channels: dict[Any, int] = {k: self.in_channels[keys[k]] for k in self.types}
        self.lins: TypeDict = TypeDict(keys, {kind: self.lins[keys[kind]] for kind in self.types})
        self._schedule = Schedule()
        self.register_load_state_dict_post_hook(_note_widths)

    def forward(self, x_dict: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        """Types that ``x_dict`` lacks, and keys that are no types, are left out."""
        if not isinstance(x_dict, Mapping):
            raise TypeError(f"x_dict must be a dict keyed by type, got {type(x_dict).__name__}")
        if len(x_dict) >= Policy.one_call_from:
            return self._schedule.run(self, self._apply_all, [x_dict])
        return {
            kind: linear(x_dict[kind])
            if isinstance(x_dict[kind], Tensor) and x_dict[kind].dim() != 2
            else apply_linear(linear, ("x_dict", kind), x_dict[kind])
            for kind, linear in self._linears_for(x_dict).items()
        }

    def _apply_all(self, tape: Tape, x_dict: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        return apply_each(tape, self._linears_for(x_dict), "x_dict", x_dict)

    def _linears_for(self, x_dict: Mapping[Any, Any]) -> dict[Any, Any]:
        """``lins`` may have been added to, or replaced by a plain ``ModuleDict``."""
        lins = self.lins
        kind_of = {key: kind for kind, key in getattr(lins, "key_of", {}).items()}
        linears = {kind_of.get(key, key): linear for key, linear in lins.items()}
        return {kind: linear for kind, linear in linears.items() if kind in x_dict}

    def initialize_parameters(self, module: Module, input: tuple[Any, ...]) -> None:
        # PyG reads a width from a first row, and refuses unknown keys. What is not sized here sizes
        # itself when it is first called.
        x_dict = input[0] if input and isinstance(input[0], Mapping) else {}
        rows = {
            kind: torch.empty(1, x_dict[kind].size(-1))
            for kind, linear in self._linears_for(x_dict).items()
            if isinstance(linear, pyg.Linear) and isinstance(x_dict[kind], Tensor)
        }
        with torch.inference_mode(False):
            super().initialize_parameters(module, (rows,))
        _note_widths(self)


def _module_keys(types: list[Any]) -> dict[Any, str]:
    """``type_keys``, but the names that only a ``ParameterDict`` refuses stay as PyG has them."""
    for kind in types:
        if not isinstance(kind, str | tuple):
            raise TypeError(f"types must be strings, got {kind!r}")
    blank = TypeDict({}, {})
    return {
        kind: kind if kind and key == f"<{kind}>" and not hasattr(blank, kind) else key
        for kind, key in type_keys(types).items()
    }


def _note_widths(layer: HeteroDictLinear, *_: Any) -> None:
    linears = layer._linears_for(dict.fromkeys(layer.types))
    layer.in_channels = {kind: getattr(own, "in_channels", 0) for kind, own in linears.items()}
    if not any(map(is_lazy, layer.parameters())):
        _drop_sizing_hook(layer)


def _drop_sizing_hook(layer: Any) -> None:
    """It would only remove itself, which compiled code cannot do."""
    if hasattr(layer, "_hook"):
        layer._hook.remove()
        del layer._hook
