"""Parameters whose sizes come from the first input, and reading the weights of linear layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, ParameterDict, UninitializedParameter
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import glorot, zeros

from pyg_hetero_ext.checks import check_float, check_shape
from pyg_hetero_ext.kernels.dense import beats_blas
from pyg_hetero_ext.ops.project import project
from pyg_hetero_ext.plan.features import Features


def is_lazy(parameter: Tensor | None) -> bool:
    return isinstance(parameter, UninitializedParameter)


def new_parameter(*shape: int) -> Any:
    """Lazy if a size is not positive."""
    return UninitializedParameter() if min(shape) <= 0 else Parameter(torch.empty(shape))


def materialise(parameter: Any, *shape: int) -> None:
    """Gives a lazy parameter its shape, and Glorot values or, for a vector, zeros."""
    if is_lazy(parameter):
        with torch.inference_mode(False):
            parameter.materialize(shape)
            (glorot if len(shape) > 1 else zeros)(parameter)


def reset_glorot(*parameters: Tensor | None) -> None:
    for parameter in parameters:
        if not is_lazy(parameter):
            glorot(parameter)


class LazyModule(Module):
    """Saves and loads its own parameters also while some are lazy."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, prefix, True)
        for key, value in own.items():
            destination[key] = value if keep_vars or is_lazy(value) else value.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, parameter in self._parameters.items():
            stored = state_dict.get(prefix + name)
            if stored is not None and not is_lazy(stored):
                materialise(parameter, *stored.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


class LazyParameterDict(LazyModule, ParameterDict):
    pass


def has_hooks(module: Module) -> bool:
    """Whether calling ``module`` does more than its class's ``forward`` and sizing itself."""
    state = module.__dict__
    count = count_hooks(
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return count > ("_hook" in state) or "forward" in state


def count_hooks(*tables: dict[int, Any]) -> int:
    if torch.compiler.is_compiling():  # Only this form makes it recompile for a new hook.
        return len([hook for table in tables for hook in table.values()])
    return sum(map(len, tables))


def is_plain_linear(module: Module | None) -> bool:
    """Whether reading the weights of ``module`` is as good as calling it."""
    return module is None or (type(module) in (Linear, torch.nn.Linear) and not has_hooks(module))


def linear_weight(linear: Any, name: Any, x: Tensor) -> Tensor:
    """The weight [out, in], after sizing it for ``x`` or checking ``x`` against it."""
    weight = linear.weight
    if type(weight) is Parameter and isinstance(x, Tensor):
        shape = x.shape
        fits = len(shape) == 2 and shape[1] == weight.shape[1]
        if fits and x.dtype == weight.dtype and x.device == weight.device:
            return weight
    check_float(name, x, weight)
    if is_lazy(weight):
        check_shape(name, x, "nodes", "features")
        with torch.inference_mode(False):
            linear(torch.empty(0, x.size(1), dtype=weight.dtype, device=x.device))
    check_shape(name, x, "nodes", linear.weight.size(1))
    return linear.weight


def apply_linear(linear: Any, name: Any, x: Tensor) -> Tensor:
    """``linear(x)``, skipping the zeros of ``x`` where that pays."""
    if not is_plain_linear(linear):
        return linear(x)
    weight, features = linear_weight(linear, name, x), Features.of(x)
    if features is None and x.layout == torch.strided and not beats_blas(x.size(0), weight):
        return linear(x)
    out = project(x, features, weight, transposed=True)
    return out if linear.bias is None else out.add_(linear.bias)
