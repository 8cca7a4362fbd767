"""Each named model with its data preparation and training settings."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module

from pyg_hetero_ext.experiments import models
from pyg_hetero_ext.experiments.datasets import Task
from pyg_hetero_ext.nn import HANConv, to_hetero
from pyg_hetero_ext.transforms import AddNamedMetaPaths, RelationalNorm

MODELS = ("rgcn", "han", "han-metapaths", "gat", "sage", "hgt")


@dataclass
class Recipe:
    """Adam's settings and what it trains; ``hops`` is how far the model looks."""

    name: str
    task: Task
    build: Callable[[], Module]
    lr: float
    weight_decay: float
    epochs: int
    hops: int
    patience: int | None = None
    options: dict[str, Any] = field(default_factory=dict)


def with_zero_features(task: Task) -> Task:
    """The tutorials' preparation: one zero feature for each node without any."""
    data = copy.copy(task.data)
    for store in data.node_stores:
        if "x" not in store:
            store.x = torch.zeros(store.num_nodes, 1)
    return replace(task, data=data)


def with_metapaths(task: Task) -> Task:
    """Only the target nodes, joined by the task's meta-paths."""
    add = AddNamedMetaPaths(
        task.metapaths, drop_orig_edge_types=True, drop_unconnected_node_types=True
    )
    return replace(task, data=add(task.data))


def make_recipe(name: str, task: Task, **options: Any) -> Recipe:
    """``options`` go to the layers of ``"rgcn"``: ``norm``, ``num_bases``, ``num_blocks``."""
    if name not in MODELS:
        raise ValueError(f"name must be one of {MODELS}, got {name!r}")
    if name == "rgcn":
        recipe = _entity_rgcn(task, options) if task.target == "entity" else _rgcn(task, options)
        return replace(recipe, options=options)
    if options:
        raise ValueError(f"{list(options)} apply only to the model 'rgcn', not to {name!r}")
    if task.target == "entity":
        raise ValueError(f"{task.name} has no features, so only the model 'rgcn' fits it")
    if name == "han-metapaths":
        return _han_metapaths(with_metapaths(task))
    if name == "hgt":
        return Recipe(name, task, lambda: models.HGT(task), 0.01, 0.0, 50, hops=2)
    task = with_zero_features(task)

    def build() -> Module:
        if name == "han":
            metadata = task.data.metadata()
            return models.HAN(task, HANConv(-1, 128, metadata, 8, dropout=0.6, targets=task.target))
        model = (models.GAT if name == "gat" else models.SAGE)(task.num_classes)
        return models.Converted(task, model, to_hetero, aggr="sum", targets=task.target)

    return Recipe(name, task, build, 0.001, 0.001, 101, hops=2 if name == "sage" else 1)


def _rgcn(task: Task, options: dict[str, Any]) -> Recipe:
    if options.get("norm") == "sym":  # Stored, so that mini-batches see the full graph's degrees.
        task = replace(task, data=RelationalNorm()(task.data))
        options = {**options, "norm": None, "aggr": "sum"}
    return Recipe("rgcn", task, lambda: models.RGCN(task, **options), 0.005, 0.001, 100, hops=3)


def _entity_rgcn(task: Task, options: dict[str, Any]) -> Recipe:
    is_mutag = task.name == "mutag"
    if is_mutag:  # The paper's bases; the rest was chosen by cross-validation on the training set.
        options = {"num_bases": 30, "norm": "node", "root_weight": False, **options}
    decay = 5e-4 if is_mutag else 0.0
    return Recipe("rgcn", task, lambda: models.EntityRGCN(task, **options), 0.01, decay, 50, hops=2)


def _han_metapaths(task: Task) -> Recipe:
    def build() -> Module:
        conv = HANConv(
            -1, 64, task.data.metadata(), 8, dropout=0.6, act="elu", semantic_channels=128
        )
        return models.HAN(task, conv, dropout=0.6)

    return Recipe("han-metapaths", task, build, 0.005, 0.001, 200, hops=1, patience=100)
