"""Roots and biases that run alone, on cuBLAS, straight from the caller's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.jobs import ONES
from pyg_hetero_ext.kernels.triton_kernels.program import Program


def _reshaped(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    fitted = list(operands)
    for at, shape in program.reshaped.items():
        fitted[at] = fitted[at].view(shape)
    return fitted


def _sum(operands: Sequence[Tensor], places: Sequence[int]) -> Tensor:
    parts = [*map(operands.__getitem__, places)]
    return parts[0] + parts[1] if len(parts) == 2 else torch.stack(parts).sum(0)


def forward(
    program: Program, operands: Sequence[Tensor], outputs: list[Any], rows: Sequence[int]
) -> None:
    """Adds to ``outputs``, and makes those that are ``None``."""
    operands = _reshaped(program, operands) if program.reshaped else operands
    dtype, products = program.dtype, []
    biases: dict[int, Tensor] = {}
    for job in program.alone:
        weight = _sum(operands, job.weights) if job.weights[1:] else operands[job.weights[0]]
        weight = weight if weight.dtype is dtype else weight.to(dtype)
        if job.reads == ONES:
            biases[job.target] = weight + biases[job.target] if job.target in biases else weight
        else:
            products.append((job, weight.t() if job.transposed else weight))
    for job, weight in products:
        x, target = operands[job.source], job.target
        x = x if x.dtype is dtype else x.to(dtype)
        if outputs[target] is not None:
            outputs[target].addmm_(x, weight)
        elif target in biases:
            outputs[target] = torch.addmm(biases.pop(target), x, weight)
        else:
            outputs[target] = torch.mm(x, weight)
    for target, bias in biases.items():
        if outputs[target] is None:
            outputs[target] = bias.repeat(rows[target], 1)
        else:
            outputs[target].add_(bias)


def backward(
    program: Program,
    operands: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
    found: list[Any],
) -> None:
    """Adds to the gradients ``found``, and makes those that are ``None``."""
    operands, dtype = _reshaped(program, operands) if program.reshaped else operands, program.dtype
    for job in program.alone:
        grad, wanted = grads[job.target], [*filter(needs.__getitem__, job.weights)]
        grad = grad if grad.dtype is dtype else grad.to(dtype)
        if job.reads != ONES and needs[job.source]:
            weight = _sum(operands, job.weights) if job.weights[1:] else operands[job.weights[0]]
            weight, total = (weight if job.transposed else weight.t()).to(dtype), found[job.source]
            if total is None:
                found[job.source] = torch.mm(grad, weight)
            elif total.ndim == 2 and total.dtype is dtype:
                total.addmm_(grad, weight)
            else:
                total.add_(torch.mm(grad, weight).view(total.shape))
        if not wanted:
            continue
        own = operands[wanted[0]].dtype
        wider = own if own.itemsize > dtype.itemsize else dtype
        if job.reads == ONES:
            outer = grad.sum(0, dtype=wider)
        else:
            x = operands[job.source].to(dtype)
            outer = torch.mm(grad.t(), x) if job.transposed else torch.mm(x.t(), grad)
        if len(wanted) > 2:
            copies = torch.stack([outer.to(wider)] * len(wanted)).unbind()
        else:
            copies = (outer, outer.clone()) if wanted[1:] else (outer,)
        for at, copy in zip(wanted, copies):
            found[at] = copy
