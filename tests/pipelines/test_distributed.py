"""Two ranks on this machine's loopback."""

import csv
import json
import os
import shlex
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_geometric import nn as pyg
from torch_geometric.data import Batch as Joined

from pyg_hetero_ext import nn
from pyg_hetero_ext.experiments import Task, make_recipe
from pyg_hetero_ext.experiments.batches import FullGraph, MiniBatches
from pyg_hetero_ext.experiments.synthetic import synthetic_dblp
from pyg_hetero_ext.experiments.training import batch_loss
from tests.helpers import METADATA, assert_close, hetero_graph, needs
from tests.nn.test_han_conv import as_data
from tests.nn.test_to_hetero import Net
from tests.shop import labels_of_kind, shop
from tests.training.harness import Run, assert_same_training, graph_for
from tests.training.test_loops import sgd

# Gloo names interfaces differently on Windows, and finds one by itself there.
LOOPBACK = {} if sys.platform == "win32" else {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
TRAIN = shlex.split(
    "-m pyg_hetero_ext train --batch-size 64 --epochs 5 --norm sym --device cpu --json"
)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def joined_graphs(rank):
    graphs = [as_data(*hetero_graph()) for _ in range(2)]
    graphs[1]["c", "to", "a"].edge_index = torch.empty(2, 0, dtype=torch.long)
    own, both = graphs[rank], Joined.from_data_list(graphs)
    models = [
        nn.HeteroRGCNConv(6, 4, METADATA, num_bases=2, targets="a"),
        nn.HANConv(6, 4, METADATA, targets="a"),
        *(nn.to_hetero(Net(layer), METADATA, targets="a") for layer in ("sage", "gat")),
    ]
    for model in models:
        options = {"batch_dict": both.batch_dict} if isinstance(model, nn.HANConv) else {}
        out = model.double()(both.x_dict, both.edge_index_dict, **options)
        expected, parallel = (
            gradients(model, out["a"].square().mean()),
            DistributedDataParallel(model),
        )
        for _ in range(2):  # DDP reports unused parameters in the second step.
            loss = parallel(own.x_dict, own.edge_index_dict)["a"].square().mean()
            assert_close(gradients(model, loss), expected)


def sampled_batches(_):
    task = Task("synthetic", synthetic_dblp(80, 120, 200, 2), "author")
    model, device = make_recipe("rgcn", task).build().eval(), torch.device("cpu")
    cases = []
    for seeds in (torch.arange(7), torch.arange(1)):  # Uneven shares; a rank without any.
        (whole,) = FullGraph(task, device)(seeds)
        cases.append((seeds, gradients(model, batch_loss(model, whole, task.labels()) / 2)))
    parallel = DistributedDataParallel(model)
    for seeds, expected in cases:
        (share,) = MiniBatches(task, device, 8, [-1] * 3)(seeds)
        assert_close(
            gradients(model, batch_loss(parallel, share, task.labels())), expected, torch.float32
        )


def unused_parameters(rank):
    """The ranks' losses leave out other types in each step, and at first none sees "sink"."""
    for case in ("han", "hetero_sage_sum", "hetero_mixed_sum", "converted_sage", "converted_gat"):
        runs = [Run(case, library, sgd) for library in (nn, pyg)]
        for run in runs:
            run.graph = graph_for(case, seed=rank)
            run.model = Picking(run.model)
            parallel = DistributedDataParallel(run.model, find_unused_parameters=True)
            for kinds in (("b", "b"), ("a", "sink"), ("b", "a")):
                parallel(kinds[rank], *run.graph).square().mean().backward()
                run.step()
        assert_same_training(*runs)


class Picking(torch.nn.Module):
    """Returns one type, since DDP looks for the parameters that the output does not depend on."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, kind, *graph):
        return self.model(*graph)[kind]


def on_rank(rank, store, check):
    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    check(rank)
    dist.destroy_process_group()


def test_gradients_equal_one_process_also_with_an_empty_relation(tmp_path):
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store", joined_graphs), nprocs=2)


def test_find_unused_parameters_trains_as_with_pyg(tmp_path):
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store", unused_parameters), nprocs=2)


@needs("pyg_lib")
def test_shares_of_a_mini_batch_give_its_gradients(tmp_path):
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store", sampled_batches), nprocs=2)


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, "-m", *launch.split()]


@needs("pyg_lib")
@pytest.mark.parametrize("workers", [0, 1])
def test_torchrun_trains(workers):
    command = [*torchrun(), "--nproc-per-node=2", *TRAIN, f"--num-workers={workers}"]
    output = subprocess.check_output(command, env=os.environ | LOOPBACK, text=True, timeout=90)
    assert output.count("test accuracy") == 1
    assert json.loads(output.splitlines()[-1])["test_accuracy"] > 0.85


@needs("pyg_lib")
def test_torchrun_scores_and_predicts_every_node_of_a_users_graph(tmp_path):
    data, graph, file = shop(), tmp_path / "shop.pt", tmp_path / "out.csv"
    data["customer"].y = y = labels_of_kind("real")
    # One layer does not reach the makers, so their embeddings get no gradient.
    data["maker", "makes", "product"].edge_index = torch.arange(30).repeat(2, 1)
    torch.save(data, graph)
    options = "--target customer --num-layers 1 --batch-size 47 --epochs 8 --device cpu --json"
    command = [*torchrun(), "--nproc-per-node=2", "-m", "pyg_hetero_ext", *options.split()]
    command += ["--data", graph, "--predictions", file, "--num-neighbors", "4"]
    output = subprocess.check_output(command, env=os.environ | LOOPBACK, text=True, timeout=90)
    result, rows = json.loads(output.splitlines()[-1]), list(csv.DictReader(file.open()))
    predicted = torch.tensor([float(row["prediction"]) for row in rows])
    tested = torch.tensor([row["split"] == "test" for row in rows])
    assert result["test_rmse"] == pytest.approx(
        float((predicted - y)[tested].square().mean() ** 0.5)
    )
    assert result["r2"] > 0.6
    assert len(rows) == 300 and (predicted - 59_000).abs().max() < 30_000


@needs("pyg_lib")
def test_two_agents_train_one_model():
    """As on two machines: both ranks have the local rank 0."""
    launch = [*torchrun(), "--nnodes=2", "--nproc-per-node=1"]
    options = {"env": os.environ | LOOPBACK, "stdout": subprocess.PIPE, "text": True}
    agents = [subprocess.Popen([*launch, f"--node-rank={at}", *TRAIN], **options) for at in (0, 1)]
    try:
        first, second = [agent.communicate(timeout=90)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
    assert json.loads(first.splitlines()[-1])["test_accuracy"] > 0.85
    assert not second
