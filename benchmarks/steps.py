"""Contenders for a whole training step of a reference model."""

import copy
from functools import lru_cache

import torch
from torch_geometric import nn as pyg

from benchmarks.graphs import dblp
from benchmarks.measure import Trial, parameter_shapes
from benchmarks.report import TARGETS
from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.experiments import models
from pyg_hetero_ext.experiments.recipes import with_metapaths, with_zero_features


@lru_cache(1)
def _prepared(load, metapaths):
    return with_metapaths(load()) if metapaths else with_zero_features(load())


def training_step(contender, load, name, tuned, device, dtype):
    """``tuned`` gives both sides any paper features as CSR, and ours ``targets``."""
    task = _prepared(load, name == "han-metapaths")
    library = ours if contender.startswith("ours") else pyg
    options = (
        {"targets": task.target} if library is ours and (tuned or contender == TARGETS) else {}
    )
    data, metadata = copy.copy(task.data).to(device), task.data.metadata()
    if name == "han":
        model = models.HAN(task, library.HANConv(-1, 128, metadata, 8, dropout=0.6, **options))
    elif name == "han-metapaths":
        model = models.HAN(task, library.HANConv(-1, 64, metadata, 8, dropout=0.6))
    else:
        homogeneous = (models.GAT if name == "gat" else models.SAGE)(task.num_classes)
        model = models.Converted(task, homogeneous, library.to_hetero, **options)
    model.to(device, dtype)
    x = {kind: t.to(dtype) for kind, t in data.x_dict.items()}
    if tuned and "paper" in x:
        x["paper"] = x["paper"].to_sparse_csr()
    edges = {kind: index.clone() for kind, index in data.edge_index_dict.items()}  # No plan yet.
    if "Plan" in contender:
        edges = {kind: ours.Plan(index) for kind, index in edges.items()}
    given = type("Graph", (), {"x_dict": x, "edge_index_dict": edges})
    call = model
    if "compiled" in contender:
        with torch.no_grad():
            model(given)
        call = torch.compile(model)
    rows = data[task.target].train_mask.nonzero().view(-1)

    def forward():
        if task.name == "batch":  # Each step of mini-batch training has new tensors.
            given.edge_index_dict = {kind: index.clone() for kind, index in edges.items()}
        return call(given)

    return Trial(model, forward, labels=(rows, data[task.target].y[rows]))


def han_for_dgl():
    trial = training_step("ours", dblp, "han-metapaths", False, "cpu", torch.float32)
    with torch.no_grad():
        trial.forward()  # Sizes the lazy parameters.
    task = _prepared(dblp, True)
    edges = {"__".join(kind): index for kind, index in task.data.edge_index_dict.items()}
    given = (task.target, task.data[task.target].x, edges, trial.labels, trial.model.conv.dropout)
    return "han", parameter_shapes(trial.model), *given
