"""A trained model's prediction for every target node."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from pyg_hetero_ext.experiments.batches import Batches, make_batches
from pyg_hetero_ext.experiments.files import replace_file
from pyg_hetero_ext.experiments.labels import Labels
from pyg_hetero_ext.experiments.recipes import Recipe


class Predictions(NamedTuple):
    """A row for each target node. Real-valued labels have no ``probabilities``."""

    labels: Tensor
    probabilities: Tensor | None


def predict(
    model: Module, recipe: Recipe, batch_size: int | None = None, num_neighbors: int = 10
) -> Predictions:
    """Runs on the model's device, on the whole graph or in mini-batches; returns CPU tensors."""
    device, labels = next(model.parameters()).device, recipe.task.labels()
    batches = make_batches(recipe.task, recipe.hops, device, batch_size, num_neighbors)
    return predict_groups(model, batches, labels, [torch.arange(len(labels.y))])


@torch.no_grad()
def predict_groups(
    model: Module, batches: Batches, labels: Labels, groups: Iterable[Tensor]
) -> Predictions:
    """``groups`` of node ids hold each node once. Every process gets all the predictions."""
    out = next(model.eval().parameters()).new_zeros(len(labels.y), labels.width)
    for nodes in filter(len, groups):
        for batch in batches(nodes):
            out[batch.nodes] = model(batch.data)[batch.rows]
    if dist.is_initialized() and batches.is_shared:
        dist.all_reduce(out)
    return Predictions(*labels.decide(out.cpu()))


def write_predictions(path: Path, predictions: Predictions, nodes: Mapping[str, Tensor]) -> None:
    """As CSV, with each node's id and the part of ``nodes`` that it belongs to."""
    lines = (line.encode() for line in _lines(predictions, nodes))
    replace_file(path.resolve(), lines, "predictions file")


def _lines(predictions: Predictions, nodes: Mapping[str, Tensor]) -> Iterator[str]:
    header, tables = ["node", "split"], []
    for name, table in zip(("prediction", "probability"), predictions):
        if table is not None:
            header += [name] if table.dim() == 1 else [f"{name}_{j}" for j in range(table.size(1))]
            tables.append(table.reshape(len(table), -1).numpy())
    yield ",".join(header) + "\n"
    part_of = {node: part for part, ids in nodes.items() for node in ids.tolist()}
    for node, rows in enumerate(zip(*tables)):
        cells = (str(value) for row in rows for value in row)
        yield ",".join([str(node), part_of.get(node, ""), *cells]) + "\n"
