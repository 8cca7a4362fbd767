"""The training loop, on one process or under ``torchrun``."""

import copy
import logging
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from pyg_hetero_ext import kernels
from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.experiments import checkpoint as checkpoints
from pyg_hetero_ext.experiments.batches import Batch, make_batches, rank_and_world
from pyg_hetero_ext.experiments.labels import Labels
from pyg_hetero_ext.experiments.predictions import Predictions, predict_groups
from pyg_hetero_ext.experiments.recipes import Recipe
from pyg_hetero_ext.experiments.settings import check_same_run, run_settings
from pyg_hetero_ext.experiments.splits import PARTS
from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.kernels.dense import order_free_dtype

log = logging.getLogger(__name__)


@dataclass
class Result:
    """``model`` holds the weights of ``best_epoch``; ``history`` has a value for each epoch.

    ``metrics["test"]`` has every test score, and ``metrics["val"]`` the one that chose the epoch.
    A part without nodes has no entry. The three scores that have fields of their own are ``None``
    then, and where the kind of labels lacks them. ``nodes`` has each part's node ids.
    """

    model: Module
    test_accuracy: float | None
    macro_f1: float | None
    val_accuracy: float | None
    best_epoch: int
    step_ms: float
    backend: str
    history: dict[str, list[float]]
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    nodes: dict[str, Tensor] = field(default_factory=dict)
    predictions: Predictions | None = None


def _outputs_and_labels(model: Module, batch: Batch, labels: Labels) -> tuple[Tensor, Tensor]:
    out = model(batch.data)[batch.rows]
    return out, labels.y[batch.nodes].to(out.device, non_blocking=True)


def batch_loss(model: Module, batch: Batch, labels: Labels) -> Tensor:
    """Scaled so that its average over the processes is the mean over the whole batch."""
    loss = labels.loss(*_outputs_and_labels(model, batch, labels))
    return loss * (rank_and_world()[1] / batch.size)


@torch.no_grad()
def _evaluate(
    model: Module, batches: Iterator[Batch], labels: Labels
) -> tuple[dict[str, float], float]:
    """The metrics and the mean loss, over all processes."""
    model.eval()
    sums, count = [], 0
    for batch in batches:
        out, y = _outputs_and_labels(model, batch, labels)
        tally = labels.tally(out, y).to(order_free_dtype(out.device))
        sums.append(torch.cat([tally.view(-1), labels.loss(out, y)[None]]))
        count += batch.size
    total = torch.stack(sums).sum(0)
    if dist.is_initialized():
        dist.all_reduce(total)
    return labels.metrics(total[:-1].view(tally.shape)), float(total[-1] / count)


def _train_epoch(
    model: Module, optimizer: torch.optim.Optimizer, batches: Iterator[Batch], labels: Labels
) -> tuple[float, float]:
    """The mean loss and the median milliseconds of a step."""
    model.train()
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = batch_loss(model, batch, labels)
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


def _announce_split(task: Task, nodes: dict[str, Tensor], seed: int) -> None:
    given = task.masks()
    if task.split is None and (drawn := [part for part in PARTS if part not in given]):
        log.warning(
            "%r has no %s, so seed %d drew %s nodes from the labelled ones%s.",
            task.target,
            " or ".join(f"{part}_mask" for part in drawn),
            seed,
            ", ".join(f"{len(nodes[part])} {part}" for part in drawn),
            " outside its masks" if given else "",
        )
    if not len(nodes["test"]):
        log.warning("No test node has a label, so there will be no test score.")


def _check_finite(model: Module, record: dict[str, float], epoch: int, kept: Path | None) -> None:
    """The weights count too, as an epoch's last step comes after its last loss."""
    weights = torch.stack([p.detach().sum() for p in model.parameters()])
    if not (all(map(math.isfinite, record.values())) and weights.isfinite().all()):
        raise FloatingPointError(
            f"The loss or the weights became NaN or infinite in epoch {epoch}. Very large features "
            "or edge weights are the usual cause: scale them to about 1"
            + (f". {kept} still holds epoch {epoch - 1}" if kept and epoch > 1 else "")
        )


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
    predict: bool = False,
) -> Result:
    """Trains, then tests the epoch with the best validation score, ties going to the loss.

    Without validation nodes the last epoch is tested. ``checkpoint`` is written after every
    epoch, and resumed from if it exists. ``num_workers`` processes sample the mini-batches and
    build their plans; the result does not depend on their number. ``predict`` fills in
    ``Result.predictions``.
    """
    task, device, (rank, world) = recipe.task, torch.device(device), rank_and_world()
    epochs = recipe.epochs if epochs is None else epochs
    check_positive("epochs", epochs)
    if batch_size is None and world > 1:
        raise ValueError(f"{world} processes need a batch_size, whose seed nodes they share")
    batches = make_batches(task, recipe.hops, device, batch_size, num_neighbors, num_workers)
    labels, nodes = task.labels(), task.nodes(seed)
    metric = labels.metric_names[0]
    _announce_split(task, nodes, seed)

    torch.manual_seed(seed)
    model = recipe.build()
    labels.adapt(model, nodes["train"])
    _evaluate(model.to(device), batches(nodes["train"][:world]), labels)  # Sizes lazy parameters.
    optimizer = torch.optim.Adam(
        model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True
    )
    state: dict[str, Any] = {"history": {}, "best_epoch": 0, "best_score": (-math.inf, 0.0)}
    path = None if checkpoint is None else Path(checkpoint)
    if path is not None:
        settings = run_settings(recipe, seed, batch_size and (batch_size, num_neighbors))
    if path is not None and path.exists():
        saved, state = checkpoints.load(path)
        check_same_run(path, saved, settings)
        checkpoints.load_weights(path, model, state["model"])
        names = state.get("parameters", state["model"])  # Format 1 has only the weights' order.
        checkpoints.load_optimizer_state(optimizer, state["optimizer"], model, names)
    state["parameters"] = [name for name, _ in model.named_parameters()]
    # A static graph may leave parameters unused, as those of types beyond the model's reach are.
    parallel = DistributedDataParallel(model, static_graph=True) if world > 1 else model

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
        loss, step_ms = _train_epoch(parallel, optimizer, batches(nodes["train"], order), labels)
        record, score = {"loss": loss, "step_ms": step_ms}, (0.0, float(epoch))
        if nodes["val"].numel():
            scores, record["val_loss"] = _evaluate(model, batches(nodes["val"]), labels)
            record[f"val_{metric}"] = scores[metric]
            score = (labels.sign * scores[metric], -record["val_loss"])
        _check_finite(model, record, epoch, path)
        for name, value in record.items():
            history.setdefault(name, []).append(value)
        bar.set_postfix({k: v for k, v in record.items() if k in ("loss", f"val_{metric}")}, False)
        if score > state["best_score"]:
            state.update(best_score=score, best_epoch=epoch, best=copy.deepcopy(model.state_dict()))
        if path is not None and rank == 0:
            state.update(model=model.state_dict(), optimizer=optimizer.state_dict())
            checkpoints.save(path, settings, state)
    bar.close()

    model.load_state_dict(state["best"])
    model.eval()
    test: dict[str, float] = {}
    val, predictions = {}, None
    if nodes["val"].numel():
        val = {metric: labels.sign * state["best_score"][0]}
    if nodes["test"].numel():
        _reseed(seed, 0)
        test, _ = _evaluate(model, batches(nodes["test"]), labels)
    if predict:
        _reseed(seed, 0)  # The test nodes go first, so that they get the samples that were scored.
        others = torch.ones_like(labels.known).index_fill(0, nodes["test"], False).nonzero()[:, 0]
        predictions = predict_groups(model, batches, labels, [nodes["test"], others])
    return Result(
        model,
        test.get("accuracy"),
        test.get("macro_f1"),
        val.get("accuracy"),
        state["best_epoch"],
        statistics.median(history["step_ms"]),
        f"{kernels.backend(device).NAME} ({device.type})",
        history,
        {part: scores for part, scores in (("val", val), ("test", test)) if scores},
        nodes,
        predictions,
    )
