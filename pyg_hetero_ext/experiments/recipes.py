"""Each named model with its data preparation and training settings.

To add one, write a function from a prepared task to a ``Recipe``, and list it in ``_RECIPES``.
Its keyword arguments are the options that it takes.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module

from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.experiments import models
from pyg_hetero_ext.experiments.datasets import is_dblp, is_entity_graph
from pyg_hetero_ext.experiments.metapaths import with_metapaths
from pyg_hetero_ext.experiments.preparation import prepared
from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.nn import HANConv, to_hetero
from pyg_hetero_ext.transforms import RelationalNorm


@dataclass
class Recipe:
    """Adam's settings and what it trains; ``hops`` is how far the model looks.

    ``source`` is the task before this model's own changes to it, such as meta-paths.
    """

    name: str
    task: Task
    build: Callable[[], Module]
    lr: float
    weight_decay: float
    epochs: int
    hops: int
    patience: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    source: Task | None = None


def with_zero_features(task: Task) -> Task:
    """The tutorials' preparation: one zero feature for each node without any."""
    data = copy.copy(task.data)
    for store in data.node_stores:
        if "x" not in store:
            store.x = torch.zeros(store.num_nodes, 1)
    return replace(task, data=data)


def make_recipe(name: str, task: Task, **options: Any) -> Recipe:
    """Checks the task, and prepares a copy of it for the model ``name``.

    ``options`` are ``num_layers`` for the models that may have several, and those of the layers of
    ``"rgcn"``: ``norm``, ``num_bases``, ``num_blocks``.
    """
    if name not in MODELS:
        raise ValueError(f"name must be one of {MODELS}, got {name!r}")
    for option in options:
        takers = [model for model in MODELS if _takes(_RECIPES[model], option)]
        if name not in takers:
            listed = " or ".join(map(repr, takers))
            raise ValueError(f"{option} applies only to the model {listed}, not to {name!r}")
    check_positive("num_layers", options.get("num_layers", 1))
    if is_entity_graph(task) and name != "rgcn":
        raise ValueError(f"{task.name} has no features, so only the model 'rgcn' fits it")
    task = prepared(task)
    make: Callable[..., Recipe] = _entity_rgcn if is_entity_graph(task) else _RECIPES[name]
    return replace(make(task, **options), options=options, source=task)


def _takes(make: Callable[..., Recipe], option: str) -> bool:
    signature = inspect.getfullargspec(make)
    return option in signature.args[1:] or signature.varkw is not None


def _rgcn(task: Task, num_layers: int = 3, **options: Any) -> Recipe:
    if options.get("norm") == "sym":  # Stored, so that mini-batches see the full graph's degrees.
        task = replace(task, data=RelationalNorm()(task.data))
        options = {**options, "norm": None, "aggr": "sum"}

    def build() -> Module:
        return models.RGCN(task, num_layers=num_layers, **options)

    return Recipe("rgcn", task, build, 0.005, 0.001, 100, hops=num_layers)


def _diagonal_rgcn(task: Task, num_layers: int = 6) -> Recipe:
    def build() -> Module:
        return models.DiagonalRGCN(task, num_layers=num_layers)

    return Recipe("rgcn-diagonal", task, build, 0.01, 5e-4, 75, hops=num_layers)


def _entity_rgcn(task: Task, num_layers: int = 2, **options: Any) -> Recipe:
    if num_layers != 2:
        raise ValueError(f"The model for {task.name} has two layers, got num_layers={num_layers}")
    is_mutag = task.name == "mutag"
    if is_mutag:  # The paper's bases; the rest was chosen by cross-validation on the training set.
        options = {"num_bases": 30, "norm": "node", "root_weight": False, **options}
    decay = 5e-4 if is_mutag else 0.0
    return Recipe("rgcn", task, lambda: models.EntityRGCN(task, **options), 0.01, decay, 50, hops=2)


def _hgt(task: Task, num_layers: int = 2) -> Recipe:
    def build() -> Module:
        return models.HGT(task, num_layers=num_layers)

    return Recipe("hgt", task, build, 0.01, 0.0, 50, hops=num_layers)


def _tutorial(name: str, task: Task, build: Callable[[Task], Module], hops: int) -> Recipe:
    if is_dblp(task):  # The published figures are for zeros in place of the conferences' features.
        task = with_zero_features(task)
    return Recipe(name, task, lambda: build(task), 0.001, 0.001, 101, hops)


def _han(task: Task) -> Recipe:
    def build(task: Task) -> Module:
        metadata = task.data.metadata()
        return models.HAN(task, HANConv(-1, 128, metadata, 8, dropout=0.6, targets=task.target))

    return _tutorial("han", task, build, hops=1)


def _converted(task: Task, model: Module) -> Module:
    return models.Converted(task, model, to_hetero, aggr="sum", targets=task.target)


def _gat(task: Task) -> Recipe:
    return _tutorial("gat", task, lambda t: _converted(t, models.GAT(t.num_classes)), hops=1)


def _sage(task: Task, num_layers: int = 2) -> Recipe:
    def build(task: Task) -> Module:
        return _converted(task, models.SAGE(task.num_classes, num_layers))

    return _tutorial("sage", task, build, hops=num_layers)


def _han_metapaths(task: Task) -> Recipe:
    # A meta-path skips the nodes within it. If those need embeddings, its ends take them instead.
    bare = {kind for kind, store in task.data.node_items() if "x" not in store}
    skips_bare = any(step[-1] in bare for path in task.metapaths for step in path if step)
    embedded = [task.target] if skips_bare and not is_dblp(task) else []
    task = with_metapaths(task)

    def build() -> Module:
        conv = HANConv(
            -1, 64, task.data.metadata(), 8, dropout=0.6, act="elu", semantic_channels=128
        )
        return models.HAN(task, conv, dropout=0.6, embedded=embedded)

    return Recipe("han-metapaths", task, build, 0.005, 0.001, 200, hops=1, patience=100)


_RECIPES: dict[str, Callable[..., Recipe]] = {
    "rgcn": _rgcn,
    "rgcn-diagonal": _diagonal_rgcn,
    "han": _han,
    "han-metapaths": _han_metapaths,
    "gat": _gat,
    "sage": _sage,
    "hgt": _hgt,
}
MODELS = tuple(_RECIPES)
