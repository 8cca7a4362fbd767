"""Roots and biases that run alone, on cuBLAS, straight from the caller's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.kernels.jobs import ONES, Job


def _weight(job: Job, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The sum of the job's weights as they are stored: a matrix, or a vector for a bias."""
    _, inputs, outputs = job.shape
    shape = (outputs, inputs) if job.transposed else (inputs, outputs)
    stored = shape if job.reads != ONES else (outputs,)
    parts = [operands[at] for at in job.weights]
    parts = [part if part.shape == stored else part.view(stored) for part in parts]
    total = parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)
    return total if total.dtype is dtype else total.to(dtype)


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
        x, weight, target = operands[job.source], _weight(job, operands, dtype), job.target
        x, weight = x if x.dtype is dtype else x.to(dtype), weight.t() if job.transposed else weight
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
        grad, wanted = grads[job.target], [at for at in job.weights if needs[at]]
        grad = grad if grad.dtype is dtype else grad.to(dtype)
        if job.reads != ONES and needs[job.source]:
            weight, total = _weight(job, operands, dtype), found[job.source]
            weight = weight if job.transposed else weight.t()
            if total is None:
                found[job.source] = torch.mm(grad, weight).to(operands[job.source].dtype)
            elif total.dtype is dtype:
                total.addmm_(grad, weight)
            else:
                total.add_(torch.mm(grad, weight))
        if not wanted:
            continue
        if job.reads == ONES:
            outer = grad.sum(0, dtype=torch.promote_types(dtype, operands[wanted[0]].dtype))
        else:
            x = operands[job.source].to(dtype)
            outer = torch.mm(grad.t(), x) if job.transposed else torch.mm(x.t(), grad)
        outer = outer.to(operands[wanted[0]].dtype)
        copies = [outer] if len(wanted) == 1 else torch.stack([outer] * len(wanted)).unbind()
        for at, copy in zip(wanted, copies):
            like = operands[at]
            found[at] = (copy if copy.shape == like.shape else copy.view(like.shape)).to(like.dtype)
