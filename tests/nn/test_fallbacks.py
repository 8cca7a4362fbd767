"""Each setting that a batching rule must decline, or treat apart, gives PyG's result."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import coalesce, to_torch_coo_tensor

from pyg_hetero_ext import nn
from tests.helpers import assert_close, needs, random_edges, with_grads

KIND = ("a", "to", "a")
NODES = WIDTH = 6  # Equal, so that aggregating along the wrong axis raises nothing.
LAYERS = {
    "sage": lambda _, **options: pyg.SAGEConv(WIDTH, 4, **options),
    "graph": lambda _, **options: pyg.GraphConv(WIDTH, 4, **options),
    "gcn": lambda _, **options: pyg.GCNConv(WIDTH, WIDTH, **options),
    "gat": lambda _, **options: pyg.GATConv(WIDTH, 2, 2, **options),
    "gat_pair": lambda _, **options: pyg.GATConv((WIDTH, WIDTH), 2, 2, **options),
    "our_gat": lambda library, **options: library.GATConv(WIDTH, 2, 2, **options),
    "rgcn": lambda library, count=1, **options: library.RGCNConv(WIDTH, 4, count, **options),
}


def features(*batch):
    return torch.randn(*batch, NODES, WIDTH, dtype=torch.float64)


def edges():
    """Without duplicates, and with a self-loop."""
    return coalesce(torch.cat([random_edges(NODES, NODES, 16), torch.zeros(2, 1).long()], 1))


def pair_of(layer, change=lambda conv: None, **options):
    ours, theirs = (
        library.HeteroConv({KIND: LAYERS[layer](library, **options)}).double()
        for library in (nn, pyg)
    )
    ours.load_state_dict(theirs.state_dict())
    for model in (ours, theirs):
        change(model.convs[KIND])
    return ours, theirs


def call(model, *args, **kwargs):
    conv = model.convs[KIND]
    if type(conv) is pyg.RGCNConv and conv.num_relations == 1 and len(args) == 2:
        kwargs = {"edge_type": torch.zeros_like(args[1][0]), **kwargs}  # PyG insists on it.
    named = {f"{name}_dict": {KIND: value} for name, value in kwargs.items()}
    return with_grads(model(*({KIND: value} for value in args), **named), list(model.parameters()))


def assert_equals_pyg(models, *args, **kwargs):
    assert_close(*(call(model, *args, **kwargs) for model in models))


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        *((layer, {"aggr": "max"}) for layer in LAYERS),
        *((layer, {"flow": "target_to_source"}) for layer in LAYERS),
        *((layer, {"aggr": "mean"}) for layer in ("gcn", "gat", "our_gat")),
        *((layer, {"node_dim": -1}) for layer in ("sage", "graph")),
        ("sage", {"normalize": True}),
        ("sage", {"project": True}),
        ("sage", {"root_weight": False}),
        ("sage", {"aggr": ["mean", "sum"]}),
        ("gcn", {"normalize": False}),
    ],
    ids=str,
)
def test_options_equal_pyg(layer, options):
    assert_equals_pyg(pair_of(layer, **options), features(), edges())


def test_a_subclass_of_an_aggregation_is_obeyed():
    class Doubled(pyg.SumAggregation):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    for layer in ("sage", "gat"):
        assert_equals_pyg(pair_of(layer, aggr=Doubled()), features(), edges())


@pytest.mark.parametrize("how", ["hook", "subclass"])
@pytest.mark.parametrize(
    ("layer", "name", "options"),
    [
        ("sage", "lin_l", {}),
        ("sage", "lin_r", {}),
        ("sage", "lin", {"project": True}),
        ("graph", "lin_rel", {}),
        ("graph", "lin_root", {}),
        ("gcn", "lin", {}),
        ("gat", "lin", {}),
        ("our_gat", "lin", {}),
        ("gat", "res", {"residual": True}),
        ("gat", "lin_edge", {"edge_dim": 1}),
        ("gat_pair", "lin_src", {}),
        ("gat_pair", "lin_dst", {}),
    ],
    ids=str,
)
def test_a_modified_linear_layer_is_called(layer, name, options, how):
    class Bent(pyg.Linear):
        def forward(self, x):
            return super().forward(x).sin()

    def change(conv):
        if how == "hook":
            getattr(conv, name).register_forward_hook(lambda _, __, out: out.sin())
        else:
            getattr(conv, name).__class__ = Bent

    edge_index = edges()
    edge_attr = [torch.randn(edge_index.size(1), 1).double()] if name == "lin_edge" else []
    assert_equals_pyg(pair_of(layer, change, **options), features(), edge_index, *edge_attr)


@pytest.mark.parametrize("layer", ["sage", "gcn", "gat"])
@pytest.mark.parametrize(
    "register",
    [
        lambda conv: conv.register_forward_hook,
        lambda conv: conv.register_message_forward_hook,
        lambda conv: conv.aggr_module.register_forward_hook,
    ],
    ids=["layer", "message", "aggregation"],
)
def test_a_hook_is_called(layer, register):
    models = pair_of(layer, lambda conv: register(conv)(lambda _, __, out: out.sin()))
    assert_equals_pyg(models, features(), edges())


@pytest.mark.parametrize("layer", ["sage", "graph", "gcn"])
def test_batched_features_equal_pyg(layer):
    assert_equals_pyg(pair_of(layer), features(NODES), edges())


@pytest.mark.parametrize("layer", ["sage", "graph", "gat", "our_gat"])
@pytest.mark.parametrize("size", [None, (NODES, NODES + 2)], ids=str)
def test_destinations_without_features_equal_pyg(layer, size):
    assert_equals_pyg(pair_of(layer), (features(), None), edges(), size=size)


@pytest.mark.parametrize("layer", ["sage", "graph"])
def test_a_size_that_contradicts_the_features_is_an_error(layer):
    for model in pair_of(layer):
        with pytest.raises(ValueError, match="size"):
            call(model, (features(), features()), edges(), size=(NODES + 2, NODES))


@pytest.mark.parametrize("x", [None, torch.arange(NODES).flip(0)], ids=["none", "ids"])
def test_featureless_rgcn_equals_pyg(x):
    assert_equals_pyg(pair_of("rgcn"), x, edges())


def test_rgcn_with_several_relations_equals_pyg():
    edge_index = edges()
    assert_equals_pyg(pair_of("rgcn", count=3), features(), edge_index, edge_index.sum(0) % 3)


def test_rgcn_checks_its_edge_types():
    edge_index = edges()
    with pytest.raises((ValueError, IndexError), match="edge_type"):
        call(pair_of("rgcn")[0], features(), edge_index, torch.ones_like(edge_index[0]))
    with pytest.raises((ValueError, TypeError), match="edge_type"):
        call(pair_of("rgcn", count=3)[0], features(), edge_index)


def test_rgcn_refuses_an_argument_that_it_does_not_know():
    with pytest.raises(TypeError, match="edge_colour"):
        call(pair_of("rgcn")[0], features(), edges(), edge_colour=torch.ones(1))


def test_a_cached_gcn_keeps_its_first_graph():
    models = pair_of("gcn", cached=True)
    for _ in range(2):
        assert_equals_pyg(models, features(), edges())


@pytest.mark.parametrize("layer", ["sage", "graph", "gcn"])
@pytest.mark.parametrize(
    "form", ["torch", pytest.param("torch_sparse", marks=needs("torch_sparse"))]
)
def test_the_values_of_a_sparse_adjacency_count_as_in_pyg(layer, form):
    edge_index = edges()
    values, size = torch.rand(edge_index.size(1)).double() + 0.5, (NODES, NODES)
    if form == "torch":
        adjacency = to_torch_coo_tensor(edge_index, values, size).to_sparse_csr()
    else:
        from torch_sparse import SparseTensor

        adjacency = SparseTensor.from_edge_index(edge_index, values, size)
    assert_equals_pyg(pair_of(layer), features(), adjacency)


@pytest.mark.parametrize("layer", ["graph", "gcn"])
def test_edge_weights_equal_pyg(layer):
    edge_index = edges()
    weight = torch.rand(edge_index.size(1)).double() + 0.5
    assert_equals_pyg(pair_of(layer), features(), edge_index, weight)


@pytest.mark.parametrize("layer", ["gat", "our_gat"])
def test_attention_weights_are_returned(layer):
    assert_equals_pyg(pair_of(layer), features(), edges(), return_attention_weights=True)
