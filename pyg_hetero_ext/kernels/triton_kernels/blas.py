"""Roots and biases that run alone, on cuBLAS, straight from the caller's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.dense import sum_dtype
from pyg_hetero_ext.kernels.jobs import ONES, Job


def _as(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Calls no operator for what is right already."""
    tensor = tensor if tensor.shape == shape else tensor.view(shape)
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _weight(job: Job, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The sum of the job's weights as they are stored: a matrix, or a vector for a bias."""
    _, inputs, outputs = job.shape
    matrix = (outputs, inputs) if job.transposed else (inputs, outputs)
    shape = (outputs,) if job.reads == ONES else matrix
    total, *rest = map(operands.__getitem__, job.weights)
    if rest:
        parts = [part if part.shape == shape else part.view(shape) for part in (total, *rest)]
        total = torch.add(*parts) if len(parts) == 2 else torch.stack(parts).sum(0)
    return _as(total, shape, dtype)


def forward(
    jobs: Sequence[Job],
    operands: Sequence[Tensor],
    outputs: list[Any],
    rows: Sequence[int],
    dtype: torch.dtype,
) -> None:
    """Adds to ``outputs``, and makes those that are ``None``."""
    biases: dict[int, Tensor] = {}
    for job in jobs:
        if job.reads == ONES:
            bias = _weight(job, operands, dtype)
            biases[job.target] = bias + biases[job.target] if job.target in biases else bias
    for job in jobs:
        if job.reads == ONES:
            continue
        target, weight = job.target, _weight(job, operands, dtype)
        x = _as(operands[job.source], (rows[target], job.shape[1]), dtype)
        weight = weight.t() if job.transposed else weight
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
    jobs: Sequence[Job],
    operands: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
    found: list[Any],
    dtype: torch.dtype,
) -> None:
    """Adds to the gradients ``found``, and makes those that are ``None``."""
    for job in jobs:
        grad, wanted = grads[job.target], [*filter(needs.__getitem__, job.weights)]
        grad, shape = grad if grad.dtype is dtype else grad.to(dtype), (grad.shape[0], job.shape[1])
        if job.reads != ONES and needs[job.source]:
            x, weight, total = (
                operands[job.source],
                _weight(job, operands, dtype),
                found[job.source],
            )
            weight = weight if job.transposed else weight.t()
            if total is None:
                found[job.source] = _as(torch.mm(grad, weight), x.shape, x.dtype)
            elif (total.shape, total.dtype) == (shape, dtype):
                total.addmm_(grad, weight)
            else:
                total.add_(torch.mm(grad, weight).view(x.shape))
        if not wanted:
            continue
        first = operands[wanted[0]]
        if job.reads == ONES:
            outer = grad.sum(0, dtype=None if first.dtype is dtype else sum_dtype(dtype))
        else:
            x = _as(operands[job.source], shape, dtype)
            outer = torch.mm(grad.t(), x) if job.transposed else torch.mm(x.t(), grad)
        outer = _as(outer, first.shape, first.dtype)
        found[wanted[0]] = outer
        if len(wanted) > 1:
            rest = wanted[1:]
            copies = (
                [outer.clone()] if len(rest) == 1 else torch.stack([outer] * len(rest)).unbind()
            )
            for at, copy in zip(rest, copies):
                found[at] = _as(copy, operands[at].shape, operands[at].dtype)
