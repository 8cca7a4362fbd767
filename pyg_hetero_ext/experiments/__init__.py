"""Data sets, reference models and the training loop behind ``python -m pyg_hetero_ext``."""

from pyg_hetero_ext.experiments.checkpoint import load_optimizer_state
from pyg_hetero_ext.experiments.datasets import load_task
from pyg_hetero_ext.experiments.graph_file import load_graph
from pyg_hetero_ext.experiments.models import embed
from pyg_hetero_ext.experiments.predictions import Predictions, predict
from pyg_hetero_ext.experiments.recipes import Recipe, make_recipe
from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.experiments.trained import load_model
from pyg_hetero_ext.experiments.training import Result, train

__all__ = [
    "Predictions",
    "Recipe",
    "Result",
    "Task",
    "embed",
    "load_graph",
    "load_model",
    "load_optimizer_state",
    "load_task",
    "make_recipe",
    "predict",
    "train",
]
