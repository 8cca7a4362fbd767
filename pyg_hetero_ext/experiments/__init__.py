"""Data sets, reference models and the training loop behind ``python -m pyg_hetero_ext``."""

from pyg_hetero_ext.experiments.checkpoint import load_optimizer_state
from pyg_hetero_ext.experiments.datasets import Task, load_task
from pyg_hetero_ext.experiments.models import embed
from pyg_hetero_ext.experiments.recipes import Recipe, make_recipe
from pyg_hetero_ext.experiments.training import Result, train

__all__ = [
    "Recipe",
    "Result",
    "Task",
    "embed",
    "load_optimizer_state",
    "load_task",
    "make_recipe",
    "train",
]
