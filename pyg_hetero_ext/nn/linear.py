"""Linear layers: reading their weights, and running them on the fused operator."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric.nn import Linear

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import check_float, check_shape
from pyg_hetero_ext.engine.batches import Batches, SelfTerm, project
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.nn.hooks import has_hooks
from pyg_hetero_ext.nn.lazy import is_lazy
from pyg_hetero_ext.tracing import constant, is_traced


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
    weight = linear_weight(linear, name, x)
    if x.layout == torch.strided and not is_traced():
        if x.size(0) * weight.numel() < kernels.backend(x.device).POLICY.own_linear_from:
            return linear(x)
    return project(name, x, weight, linear.bias, True)


def apply_each(
    tape: Tape, linears: Mapping[Any, Any], name: str, x_dict: Mapping[Any, Any]
) -> dict[Any, Tensor]:
    """``linears[kind](x_dict[kind])`` for each kind, in one call as far as they are plain."""
    selves, found = [], {}
    for kind, linear in linears.items():
        x = x_dict[kind]
        if is_plain_linear(linear) and not (isinstance(x, Tensor) and x.dim() != 2):
            weight = linear_weight(linear, (name, kind), x)
            width = constant(weight.size(0))
            selves.append(SelfTerm(kind, (name, kind), x, width, weight, linear.bias, True))
        else:
            found[kind], tape.is_void = linear(x), True
    found.update({kind: out for (kind, _), out in Batches(tape, [], selves).run().items()})
    return {kind: found[kind] for kind in linears}
