"""The training loop, on one process or under ``torchrun``."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.experiments import checkpoint as checkpoints
from pyg_hetero_ext.experiments.batches import Batch, FullGraph, MiniBatches, rank_and_world
from pyg_hetero_ext.experiments.recipes import Recipe
from pyg_hetero_ext.kernels.dense import order_free_dtype

Batches = Callable[..., Iterator[Batch]]


@dataclass
class Result:
    """``model`` holds the weights of ``best_epoch``; ``history`` has a value for each epoch."""

    model: Module
    test_accuracy: float
    macro_f1: float
    val_accuracy: float | None
    best_epoch: int
    step_ms: float
    backend: str
    history: dict[str, list[float]]


def batch_loss(model: Module, batch: Batch, target: str) -> Tensor:
    """Scaled so that its average over the processes is the mean over the whole batch."""
    logits, labels = model(batch.data)[batch.rows], batch.data[target].y[batch.rows]
    return F.cross_entropy(logits, labels, reduction="sum") * (rank_and_world()[1] / batch.size)


@torch.no_grad()
def _evaluate(model: Module, batches: Iterator[Batch], target: str) -> tuple[Tensor, float]:
    """The confusion matrix [labels, predictions] and the mean loss, over all processes."""
    model.eval()
    sums = []
    for data, rows, _ in batches:
        logits, labels = model(data)[rows], data[target].y[rows]
        classes = logits.size(1)
        counts = torch.bincount(labels * classes + logits.argmax(1), minlength=classes**2)
        loss = F.cross_entropy(logits, labels, reduction="sum")
        sums.append(torch.cat([counts.to(order_free_dtype(counts.device)), loss[None]]))
    total = torch.stack(sums).sum(0)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total[:-1].view(classes, classes), float(total[-1] / total[:-1].sum())


def _accuracy(confusion: Tensor) -> float:
    return float(confusion.trace() / confusion.sum())


def _macro_f1(confusion: Tensor) -> float:
    return float((2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1))).nanmean())


def _train_epoch(
    model: Module, optimizer: torch.optim.Optimizer, batches: Iterator[Batch], target: str
) -> tuple[float, float]:
    """The mean loss and the median milliseconds of a step."""
    model.train()
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = batch_loss(model, batch, target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return statistics.fmean(losses), 1000 * statistics.median(seconds)


def _reseed(seed: int, epoch: int) -> torch.Generator:
    """Each epoch's randomness follows from its number, so a resumed run repeats it.

    Returns a generator that all processes share; torch's own differs among them.
    """
    shared = torch.Generator().manual_seed((seed * 1_000_003 + epoch) % 2**63)
    torch.manual_seed(int(torch.randint(2**31, (), generator=shared)) + rank_and_world()[0])
    return shared


def train(
    recipe: Recipe,
    seed: int = 0,
    epochs: int | None = None,
    device: str | torch.device = "cpu",
    batch_size: int | None = None,
    num_neighbors: int = 10,
    checkpoint: str | Path | None = None,
    progress: bool = True,
    num_workers: int = 0,
) -> Result:
    """Trains, then tests the epoch with the best validation accuracy, ties going to the loss.

    Without validation nodes the last epoch is tested. ``checkpoint`` is written after every
    epoch, and resumed from if it exists. ``num_workers`` processes sample the mini-batches and
    build their plans; the result does not depend on their number.
    """
    task, device, (rank, world) = recipe.task, torch.device(device), rank_and_world()
    epochs = recipe.epochs if epochs is None else epochs
    check_positive("epochs", epochs)
    if batch_size is None and world > 1:
        raise ValueError(f"{world} processes need a batch_size, whose seed nodes they share")
    if num_workers < 0:
        raise ValueError(f"num_workers must not be negative, got {num_workers}")
    if batch_size is None and num_workers:
        raise ValueError(f"num_workers={num_workers} needs a batch_size, as workers sample batches")
    batches: Batches = (
        FullGraph(task, device)
        if batch_size is None
        else MiniBatches(task, device, batch_size, [num_neighbors] * recipe.hops, num_workers)
    )
    nodes = {
        split: task.data[task.target][f"{split}_mask"].nonzero().view(-1)
        for split in ("train", "val", "test")
    }

    torch.manual_seed(seed)
    model = recipe.build().to(device)
    _evaluate(model, batches(nodes["train"][:world]), task.target)  # Sizes lazy parameters.
    optimizer = torch.optim.Adam(
        model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True
    )
    settings = {
        "dataset": task.name,
        "model": recipe.name,
        "options": recipe.options,
        "seed": seed,
        "sampling": batch_size and (batch_size, num_neighbors),
    }
    state: dict[str, Any] = {"history": {}, "best_epoch": 0, "best_score": (-1.0, 0.0)}
    if checkpoint is not None and (saved := checkpoints.load(Path(checkpoint), settings)):
        state = saved
        model.load_state_dict(state["model"])
        names = state.get("parameters", state["model"])  # Format 1 has only the weights' order.
        checkpoints.load_optimizer_state(optimizer, state["optimizer"], model, names)
    state["parameters"] = [name for name, _ in model.named_parameters()]
    parallel = DistributedDataParallel(model) if world > 1 else model

    history, done = state["history"], len(state["history"].get("loss", ()))
    bar = tqdm(
        range(done + 1, epochs + 1),
        f"{recipe.name} on {task.name}",
        epochs,
        initial=done,
        unit="epoch",
        disable=not progress or rank > 0,
    )
    for epoch in bar:
        if recipe.patience is not None and epoch - state["best_epoch"] > recipe.patience:
            break
        order = _reseed(seed, epoch)
        loss, step_ms = _train_epoch(
            parallel, optimizer, batches(nodes["train"], order), task.target
        )
        record, score = {"loss": loss, "step_ms": step_ms}, (0.0, float(epoch))
        if nodes["val"].numel():
            confusion, record["val_loss"] = _evaluate(model, batches(nodes["val"]), task.target)
            record["val_accuracy"] = _accuracy(confusion)
            score = (record["val_accuracy"], -record["val_loss"])
        for name, value in record.items():
            history.setdefault(name, []).append(value)
        bar.set_postfix({k: v for k, v in record.items() if k in ("loss", "val_accuracy")}, False)
        if score > state["best_score"]:
            state.update(best_score=score, best_epoch=epoch, best=copy.deepcopy(model.state_dict()))
        if checkpoint is not None and rank == 0:
            state.update(model=model.state_dict(), optimizer=optimizer.state_dict())
            checkpoints.save(Path(checkpoint), settings, state)
    bar.close()

    model.load_state_dict(state["best"])
    _reseed(seed, 0)
    confusion, _ = _evaluate(model, batches(nodes["test"]), task.target)
    return Result(
        model,
        _accuracy(confusion),
        _macro_f1(confusion),
        state["best_score"][0] if nodes["val"].numel() else None,
        state["best_epoch"],
        statistics.median(history["step_ms"]),
        f"{kernels.backend(device).NAME} ({device.type})",
        history,
    )
