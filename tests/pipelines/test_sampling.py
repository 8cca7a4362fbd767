"""Mini-batches from PyG's loaders, and SparseTensor adjacency."""

import gc

import psutil
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.loader import DataLoader, LinkNeighborLoader, NeighborLoader
from torch_geometric.transforms import ToSparseTensor

from pyg_hetero_ext import nn
from pyg_hetero_ext.experiments import Task, make_recipe
from pyg_hetero_ext.experiments.models import RGCN
from pyg_hetero_ext.experiments.recipes import with_zero_features
from pyg_hetero_ext.experiments.synthetic import synthetic_dblp
from pyg_hetero_ext.graph import cache
from tests.helpers import (
    METADATA,
    assert_close,
    assert_same_model,
    error,
    hetero_graph,
    needs,
    typed_edges,
)
from tests.nn.test_han_conv import as_data
from tests.nn.test_to_hetero import Net

LAYERS = {
    "hetero_rgcn": lambda: nn.HeteroRGCNConv(6, 4, METADATA, norm="node"),
    "sage": lambda: nn.to_hetero(Net("sage"), METADATA, "mean"),
    "gat": lambda: nn.to_hetero(Net("our_gat"), METADATA),
    "hetero_conv": lambda: nn.HeteroConv({kind: pyg.GraphConv(6, 4) for kind in METADATA[1]}),
}


def sparse_graph():
    return as_data(*hetero_graph(sizes={"a": 60, "b": 50, "c": 40}, count=70))


def run(model, data, **options):
    return model(data.x_dict, data.edge_index_dict, **options)


def tiny_task():
    return Task("synthetic", synthetic_dblp(80, 120, 200, 2), "author")


@needs("pyg_lib")
@pytest.mark.parametrize("name", [*LAYERS, "han"])
def test_neighbor_and_link_loaders_equal_the_full_graph(name):
    data, options = sparse_graph(), {}
    model = (nn.HANConv(6, 4, METADATA) if name == "han" else LAYERS[name]()).double()
    full = run(model, data)
    if name == "han":
        options["semantic_weights_dict"] = run(model, data, return_semantic_attention_weights=True)[
            1
        ]
    for batch in NeighborLoader(data, [-1, -1], input_nodes="a", batch_size=16):
        seeds = batch["a"].n_id[: batch["a"].batch_size]
        assert_close(run(model, batch, **options)["a"][: len(seeds)], full["a"][seeds])
    kind = METADATA[1][0]
    for batch in LinkNeighborLoader(data, [-1, -1], edge_label_index=kind, batch_size=32):
        out = run(model, batch, **options)
        for end, rows in zip("ab", batch[kind].edge_label_index):
            assert_close(out[end][rows], full[end][batch[end].n_id[rows]])


@needs("pyg_lib")
def test_homogeneous_layers_on_sampled_batches():
    from torch_geometric.data import Data

    edge_index, edge_type = typed_edges(60, 60, 150)
    data = Data(torch.randn(60, 6).double(), edge_index, edge_type=edge_type)
    calls = {
        nn.RGCNConv(6, 4, 5): lambda d: (d.x, d.edge_index, d.edge_type),
        nn.RGCNConv(60, 4, 5): lambda d: (d.get("n_id"), d.edge_index, d.edge_type),
        nn.GATConv(6, 4): lambda d: (d.x, d.edge_index),
    }
    for conv, arguments in calls.items():
        full = conv.double()(*arguments(data))
        batches = NeighborLoader(data, [-1], batch_size=16)
        assert_close(torch.cat([conv(*arguments(b))[: b.batch_size] for b in batches]), full)


@needs("pyg_lib")
def test_stored_sym_coefficients_and_embeddings_survive_sampling():
    task = tiny_task()
    recipe, naive = make_recipe("rgcn", task, norm="sym"), RGCN(task, norm="sym").eval()
    model = recipe.build().eval()
    model.load_state_dict(naive.state_dict())
    full = naive(task.data)[:4]

    def sample(data):
        return next(iter(NeighborLoader(data, [-1] * 3, input_nodes="author", batch_size=4)))

    assert_close(model(sample(recipe.task.data))[:4], full, torch.float32)
    assert error(naive(sample(task.data))[:4], full) > 0.01


@needs("pyg_lib")
def test_trimmed_batches_equal_the_full_graph():
    data = sparse_graph()
    model = nn.to_hetero(pyg.GraphSAGE(6, 4, 2), METADATA).double()
    batch = next(iter(NeighborLoader(data, [-1, -1], input_nodes="a", batch_size=8)))
    hops = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes_dict,
        "num_sampled_edges_per_hop": batch.num_sampled_edges_dict,
    }
    assert_close(run(model, batch, **hops)["a"][:8], run(model, data)["a"][:8])


@needs("pyg_lib")
def test_memory_stays_flat_over_2000_batches():
    data = with_zero_features(tiny_task()).data
    loader = NeighborLoader(data, [4, 4], input_nodes="author")
    layers = [layer(-1, 8, data.metadata()) for layer in (nn.HeteroRGCNConv, nn.HANConv)]
    readings = []
    for step in range(2200):
        run(layers[step % 2], loader(torch.randint(80, (16,))))["author"].sum().backward()
        if step in (199, 2199):
            gc.collect()
            readings.append((cache.size(), psutil.Process().memory_info().rss))
    assert readings[1][0] <= readings[0][0]
    assert readings[1][1] - readings[0][1] < 10e6


@pytest.mark.parametrize("name", LAYERS)
def test_data_loader_over_small_graphs(name):
    graphs = [as_data(*hetero_graph(sizes={"a": n, "b": 4, "c": n % 2})) for n in range(1, 6)]
    model = LAYERS[name]().double()
    batched = [run(model, batch)["a"] for batch in DataLoader(graphs, batch_size=3)]
    assert_close(torch.cat(batched), torch.cat([run(model, graph)["a"] for graph in graphs]))


@needs("torch_sparse")
@pytest.mark.parametrize("name", [*LAYERS, "han", "gcn"])
def test_to_sparse_tensor(name):
    builders = LAYERS | {
        "han": lambda: nn.HANConv(6, 4, METADATA),
        "gcn": lambda: nn.to_hetero(pyg.GCN(6, 4, 2), METADATA),
    }
    data, model = sparse_graph().coalesce(), builders[name]().double()
    assert_close(model(data.x_dict, ToSparseTensor()(data).adj_t_dict), run(model, data))


@needs("torch_sparse")
@pytest.mark.parametrize("valued", [False, True])
def test_plans_and_weights_with_a_sparse_tensor_count_as_in_pyg(valued):
    data, kind = sparse_graph().coalesce(), ("a", "self", "a")
    weights = {kind: torch.rand(data[kind].num_edges).double()}
    matrix = ToSparseTensor()(data)[kind].adj_t.set_value(weights[kind] if valued else None, "coo")
    x, edges = data.x_dict, {kind: matrix}
    for conv, extra in (
        (pyg.SAGEConv(6, 4), ()),
        (pyg.GraphConv(6, 4), (weights,)),
        (pyg.GCNConv(6, 4, improved=True), ()),
        (pyg.GATConv(6, 4, edge_dim=1, add_self_loops=False), ()),
    ):
        ours, theirs = (library.HeteroConv({kind: conv}).double() for library in (nn, pyg))
        for given in (edges, ours.plan(edges)):
            assert_close(ours(x, given, *extra), theirs(x, edges, *extra))


@needs("torch_sparse")
@pytest.mark.parametrize("layer", ["sage", "graph"])
def test_values_of_a_sparse_tensor_count_as_in_pyg(layer):
    data = sparse_graph().coalesce()
    for store in data.edge_stores:
        store.edge_weight = torch.rand(store.num_edges).double()
    pair = [library.to_hetero(Net(layer), METADATA) for library in (nn, pyg)]
    assert_same_model(*pair, data.x_dict, ToSparseTensor()(data).adj_t_dict)
