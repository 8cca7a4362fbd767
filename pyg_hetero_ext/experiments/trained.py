"""A trained model, from its checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import Module

from pyg_hetero_ext.experiments import checkpoint as checkpoints
from pyg_hetero_ext.experiments.recipes import Recipe, make_recipe
from pyg_hetero_ext.experiments.settings import check_same_run, model_settings
from pyg_hetero_ext.experiments.task import Task

_TASK_SETTINGS = ("metapaths", "label_kind", "add_reverse_edges", "split")


def load_model(
    path: str | Path, task: Task | Recipe, same_graph: bool = True
) -> tuple[Module, Recipe]:
    """The best epoch's model, on the CPU and in evaluation mode, and its recipe.

    The model reads ``recipe.task.data``, which is the task's graph as training prepared it.

    Args:
        path: the file of ``--checkpoint``.
        task: the task that it was trained on, or the ``Recipe`` if that was your own.
        same_graph: whether to refuse other nodes, features or edges than those of training.
    """
    path = Path(path)
    saved, state = checkpoints.load(path)
    if isinstance(task, Recipe):
        recipe = task
    else:
        task = replace(task, **{key: saved[key] for key in _TASK_SETTINGS if key in saved})
        check_same_run(path, saved, {"target": task.target})
        recipe = make_recipe(saved["model"], task, **saved["options"])
    settings = model_settings(recipe)
    if not same_graph:
        del settings["dataset"], settings["graph"]
    check_same_run(path, saved, settings)
    with torch.random.fork_rng(devices=[]):  # The first weights are thrown away.
        model, labels = recipe.build(), recipe.task.labels()
        labels.adapt(model, labels.known)
        checkpoints.load_weights(path, model, state["best"])
    return model.eval(), recipe
