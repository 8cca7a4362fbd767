"""Parameters whose sizes come from the first input."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, ParameterDict, UninitializedParameter
from torch_geometric.nn.inits import glorot, zeros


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
