"""The three kinds of labels, each with its loss, its metrics and its predictions."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from pyg_hetero_ext.kernels.dense import order_free_dtype

METRIC_TITLES = {
    "accuracy": "accuracy",
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
}
_HOW_TO_CHOOSE = "--labels, or the task's label_kind,"


class Labels(ABC):
    """``y`` has a row for each node; ``known`` marks the nodes with any label."""

    kind: str
    metric_names: tuple[str, ...]  # The first one selects the epoch,
    sign = 1  # once multiplied by this, so that more is better.

    def __init__(self, y: Tensor, known: Tensor, width: int) -> None:
        self.y, self.known, self.width = y, known, width

    def adapt(self, model: Module, train_nodes: Tensor) -> None:  # noqa: B027
        """Fits a new model's outputs to the training labels."""

    @abstractmethod
    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        """Summed over the nodes."""

    @abstractmethod
    def tally(self, out: Tensor, y: Tensor) -> Tensor:
        """[statistics, width], which add up over batches and processes."""

    @abstractmethod
    def metrics(self, tally: Tensor) -> dict[str, float]: ...

    @abstractmethod
    def decide(self, out: Tensor) -> tuple[Tensor, Tensor | None]:
        """The predicted labels, and their probabilities if there are any."""


def _macro_f1(hits: Tensor, guessed: Tensor, actual: Tensor) -> float:
    return float((2 * hits / (guessed + actual)).nanmean().nan_to_num())


class SingleLabel(Labels):
    kind, metric_names = "single", ("accuracy", "macro_f1")

    def __str__(self) -> str:
        return f"single-label, {self.width} classes"

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(out, y, reduction="sum")

    def tally(self, out: Tensor, y: Tensor) -> Tensor:
        guess = out.argmax(1)
        return torch.stack(
            [ids.bincount(minlength=self.width) for ids in (y[guess == y], guess, y)]
        )

    def metrics(self, tally: Tensor) -> dict[str, float]:
        return {"accuracy": float(tally[0].sum() / tally[2].sum()), "macro_f1": _macro_f1(*tally)}

    def decide(self, out: Tensor) -> tuple[Tensor, Tensor | None]:
        return out.argmax(1), out.softmax(1)


class MultiLabel(Labels):
    kind, metric_names = "multi", ("micro_f1", "macro_f1")

    def __str__(self) -> str:
        return f"multi-label, {self.width} labels"

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        weight = y.isfinite() / self.width
        return F.binary_cross_entropy_with_logits(out, y.nan_to_num(), weight, reduction="sum")

    def tally(self, out: Tensor, y: Tensor) -> Tensor:
        guessed, actual = (out > 0) & y.isfinite(), y == 1
        return torch.stack([guessed & actual, guessed, actual]).sum(1)

    def metrics(self, tally: Tensor) -> dict[str, float]:
        return {"micro_f1": _macro_f1(*tally.sum(1, keepdim=True)), "macro_f1": _macro_f1(*tally)}

    def decide(self, out: Tensor) -> tuple[Tensor, Tensor | None]:
        return (out > 0).long(), out.sigmoid()


def _in_label_units(model: Any, _: Any, out: Tensor) -> Tensor:
    return out * model.label_scale + model.label_mean


class RealValued(Labels):
    """The model learns standardised values, so that the labels' unit does not matter."""

    kind, metric_names, sign = "real", ("rmse", "mae", "r2"), -1

    def __str__(self) -> str:
        return "real-valued" + f", {self.width} columns" * (self.width > 1)

    def adapt(self, model: Module, train_nodes: Tensor) -> None:
        y = self.y[train_nodes].double()
        mean = y.nanmean(0).nan_to_num()
        scale = (y - mean).square().nanmean(0).sqrt()
        self.mean, self.scale = mean.to(self.y), scale.where(scale > 0, 1).to(self.y)
        model.register_buffer("label_mean", self.mean.clone())
        model.register_buffer("label_scale", self.scale.clone())
        model.register_forward_hook(_in_label_units)

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        error = (out - y).where(y.isfinite(), 0) / self.scale.to(out)
        return error.square().sum() / self.width

    def tally(self, out: Tensor, y: Tensor) -> Tensor:
        y = y.to(order_free_dtype(y.device))
        error, centred = out - y, y - self.mean.to(y)
        terms = [torch.ones_like(y), error.square(), error.abs(), centred, centred.square()]
        return torch.stack(terms).where(y.isfinite(), 0).sum(1)

    def metrics(self, tally: Tensor) -> dict[str, float]:
        count, squared, absolute, first, second = tally
        variation = second - first.square() / count
        return {
            "rmse": float((squared.sum() / count.sum()).sqrt()),
            "mae": float(absolute.sum() / count.sum()),
            "r2": float((1 - squared / variation)[variation > 0].mean().nan_to_num()),
        }

    def decide(self, out: Tensor) -> tuple[Tensor, Tensor | None]:
        return out.squeeze(1), None


LABEL_KINDS = (SingleLabel.kind, MultiLabel.kind, RealValued.kind)


def read_labels(name: str, y: Tensor, kind: str | None) -> Labels:
    """``y``, which errors call ``name``, as labels of ``kind`` or of the kind that it shows."""
    if y.dim() not in (1, 2) or not y.numel():
        raise ValueError(f"{name} must have shape [nodes] or [nodes, labels], got {list(y.shape)}")
    y = y.reshape(len(y), -1)
    y = y if y.is_floating_point() else y.long()
    if y.isinf().any():
        raise ValueError(f"{name} holds infinite values; mark unknown labels with -1 or NaN")
    known = ~y.isnan()
    is_whole = bool((y[known] % 1 == 0).all())
    if not (is_whole and (y < -1).any()):  # Among -3, -2 and 0, a -1 is a value like the others.
        known &= y != -1
    values = y[known]
    if not values.numel() or values.min() == values.max():
        found = f"only the label {values[0].item()}" if values.numel() else "no label"
        raise ValueError(f"{name} holds {found}, as -1 and NaN mean unknown; classes start at 0")
    is_binary = is_whole and bool(values.min() == 0 and values.max() == 1)
    rows = known.any(1)
    is_one_hot = is_binary and bool(known[rows].all() and (y[rows].sum(1) == 1).all())
    if kind is None and y.size(1) > 1:
        kind = "single" if is_one_hot else "multi" if is_binary else "real"
    elif kind is None:
        is_class = not y.is_floating_point() or (is_whole and _counts_without_gaps(values))
        kind = "single" if is_class else "real"

    if kind == "single":
        if y.size(1) > 1 and not is_one_hot:
            raise ValueError(f"{name} has {y.size(1)} columns and is not one-hot, so not 'single'")
        if not is_whole or values.min() < 0 or int(values.max()) >= max(len(y), 100):
            raise ValueError(
                f"{name} runs from {values.min().item()} to {values.max().item()}, but classes are "
                "numbered 0, 1, 2 and so on, with -1 or NaN where unknown. Renumber them, or set "
                f"{_HOW_TO_CHOOSE} to 'real' if they are amounts"
            )
        classes = (y.argmax(1) if y.size(1) > 1 else y[:, 0]).long().where(rows, -1)
        return SingleLabel(classes, rows, max(y.size(1), int(classes.max()) + 1))
    if kind == "multi" and not is_binary:
        raise ValueError(f"{name} must hold 0 or 1 to be 'multi', with -1 or NaN where unknown")
    y = y.to(torch.get_default_dtype()).where(known, torch.nan)
    return (MultiLabel if kind == "multi" else RealValued)(y, rows, y.size(1))


def _counts_without_gaps(values: Tensor) -> bool:
    """Whether whole numbers are 0, 1, 2, ... or 1, 2, 3, ..., as classes stored beside NaN are."""
    distinct = values.unique()
    return int(distinct[0]) in (0, 1) and bool((distinct.diff() == 1).all())
