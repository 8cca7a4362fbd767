"""SAGEConv, GCNConv, GraphConv, GATv2Conv and TransformerConv; the rules for GIN and LightGCN."""

import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import to_torch_csr_tensor

from pyg_hetero_ext import kernels, nn
from tests.helpers import (
    METADATA,
    Stack,
    assert_close,
    assert_same_model,
    hetero_graph,
    leaves,
    needs,
    random_edges,
    with_grads,
)

# The class, its arguments after the input width, and the shape of an edge's features, if any.
LAYERS = [
    ("SAGEConv", {}, None),
    ("SAGEConv", {"aggr": "sum", "normalize": True, "root_weight": False, "project": True}, None),
    ("GCNConv", {}, None),
    ("GCNConv", {"improved": True}, ()),
    ("GCNConv", {"normalize": False, "bias": False}, ()),
    ("GraphConv", {"aggr": "mean"}, ()),
    ("GATv2Conv", {"heads": 3}, None),
    ("GATv2Conv", {"heads": 2, "concat": False, "residual": True, "negative_slope": 0.5}, None),
    ("GATv2Conv", {"share_weights": True, "bias": False, "add_self_loops": False}, None),
    ("GATv2Conv", {"heads": 2, "edge_dim": 3}, (3,)),
    ("GATv2Conv", {"edge_dim": 1, "fill_value": 0.5}, ()),
    ("GATv2Conv", {"heads": 2, "edge_dim": 3, "flow": "target_to_source"}, (3,)),
    ("TransformerConv", {"heads": 3}, None),
    ("TransformerConv", {"heads": 2, "beta": True, "concat": False, "bias": False}, None),
    ("TransformerConv", {"heads": 2, "edge_dim": 3, "root_weight": False}, (3,)),
    ("TransformerConv", {"flow": "target_to_source"}, None),
]
UNFUSED = [
    ("SAGEConv", {"aggr": ["max", "mean"]}, None),
    ("SAGEConv", {"flow": "target_to_source"}, None),
    ("GCNConv", {"cached": True}, None),
    ("GraphConv", {"aggr": "max"}, ()),
    ("GATv2Conv", {"aggr": "mean"}, None),
    ("TransformerConv", {"aggr": "max"}, None),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=str)
NAMES = list(dict.fromkeys(name for name, _, _ in LAYERS))


def both(layer, width=6):
    name, options, _ = layer
    return [getattr(library, name)(width, 5, **options) for library in (nn, pyg)]


def graph(layer, sources=11, destinations=None, count=50):
    edge_index, shape = random_edges(sources, destinations or sources, count), layer[2]
    x = torch.randn(sources, 6)
    x = x if destinations is None else (x, torch.randn(destinations, 6))
    return x, edge_index, *([] if shape is None else [torch.rand(edge_index.size(1), *shape) + 0.5])


def assert_same(ours, theirs, *args, dtype=torch.float64, **options):
    # A softmax ignores the keys' bias, so its gradient is rounding noise in PyG.
    for conv in (ours, theirs):
        for name, parameter in conv.named_parameters():
            if name.endswith("lin_key.bias"):
                parameter.requires_grad_(False)
    assert_same_model(ours, theirs, *args, dtype=dtype, **options)


@each_layer
def test_equals_pyg_on_every_back_end(layer, kernel_device):
    ours, theirs = both(layer)
    assert_same(ours, theirs, *graph(layer), dtype=torch.float32, device=kernel_device)
    assert ours.fusion_report() == "No call has gone through propagate."


@pytest.mark.parametrize("layer", LAYERS + UNFUSED, ids=str)
@pytest.mark.parametrize(("sources", "count"), [(11, 50), (11, 0), (0, 0)])
def test_equals_pyg_in_float64(layer, sources, count):
    assert_same(*both(layer), *graph(layer, sources, None, count))


@pytest.mark.parametrize(
    "layer", [row for row in LAYERS if row[0] != "GCNConv" and "flow" not in row[1]], ids=str
)
def test_bipartite_graphs(layer):
    assert_same(*both(layer), *graph(layer, 11, 7))


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_hubs_and_wide_heads(name, edge_dim, kernel_device, monkeypatch):
    monkeypatch.setattr(kernels.backend(kernel_device).POLICY, "longest_softmax", 7)
    convs = [getattr(library, name)(6, 150, 2, edge_dim=edge_dim) for library in (nn, pyg)]
    given = graph((name, {}, edge_dim and (3,)), 3, None, 30)
    assert_same(*convs, *given, device=kernel_device)


@given(
    st.sampled_from(["GATv2Conv", "TransformerConv"]),
    st.integers(1, 12),
    st.integers(0, 700),
    st.integers(1, 20),
    st.integers(1, 40),
    st.sampled_from([None, 2]),
)
def test_any_shape(name, nodes, count, heads, channels, edge_dim):
    torch.manual_seed(count)
    given, found = (
        leaves(graph((name, {}, edge_dim and (2,)), nodes, None, count), torch.double),
        [],
    )
    for library in (nn, pyg):
        torch.manual_seed(0)
        conv = getattr(library, name)(6, channels, heads, edge_dim=edge_dim).double()
        out, *grads = with_grads(conv(*given), [given, list(conv.parameters())])
        # As one vector: in a tiny graph, some gradients are zero but for rounding.
        found.append([out, torch.cat([grad.flatten() for grad in grads])])
    assert_close(*found)


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
def test_a_hub_of_200_000_edges_keeps_its_digits(name, device):
    ours, theirs = both((name, {"heads": 2}, None))
    sources = torch.arange(200_000)
    x = (torch.rand(200_000, 6), torch.rand(2, 6))
    theirs.load_state_dict(ours.state_dict())
    edge_index = torch.stack([sources, sources % 2])
    found = ours.to(device)(tuple(t.to(device) for t in x), edge_index.to(device))
    assert_close(found, theirs.double()(tuple(t.double() for t in x), edge_index), torch.float32)


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_dropout_is_unbiased_and_has_its_gradients(name, edge_dim):
    conv = getattr(nn, name)(6, 2, 2, dropout=0.5, edge_dim=edge_dim).double()
    x, edge_index, *attr = leaves(graph((name, {}, edge_dim and (3,)), 5, None, 20), torch.float64)

    def layer(x, *attr):
        torch.manual_seed(1)
        return conv(x, edge_index, *attr)

    assert torch.autograd.gradcheck(layer, (x, *attr), fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, (x, *attr), fast_mode=True)
    draws = torch.stack([conv(x, edge_index, *attr).detach() for _ in range(1000)])
    standard_error = draws.std(0) / 1000**0.5
    assert ((draws.mean(0) - conv.eval()(x, edge_index, *attr)).abs() < 4.5 * standard_error).all()


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
def test_attention_weights(name):
    layer = (name, {"heads": 2, "edge_dim": 3}, (3,))
    assert_same(*both(layer), *graph(layer), return_attention_weights=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "kind",
    ["EdgeIndex", "int32", "csr", "Plan", pytest.param("Sparse", marks=needs("torch_sparse"))],
)
def test_adjacency_formats(name, kind):
    ours, theirs = (conv.double() for conv in both((name, {}, None)))
    ours.load_state_dict(theirs.state_dict())
    x, edge_index = torch.randn(11, 6).double(), random_edges(11, 11, 50).unique(dim=1)
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    edges = {
        "EdgeIndex": lambda: EdgeIndex(edge_index, sparse_size=(11, 11)),
        "int32": edge_index.int,
        "csr": lambda: to_torch_csr_tensor(edge_index.flip(0), size=11).double(),
        "Plan": lambda: ours.plan(edge_index),
        "Sparse": lambda: SparseTensor.from_edge_index(edge_index.flip(0), sparse_sizes=(11, 11)),
    }[kind]()
    assert_close(ours(x, edges), theirs(x, edge_index))


@pytest.mark.parametrize(
    "layer", [row for row in LAYERS + UNFUSED if "flow" not in row[1]], ids=str
)
def test_layer_plans(layer):
    convs = [
        both(layer, width)[0].double()
        for width in (6, 5 * layer[1].get("heads", 1) ** layer[1].get("concat", True))
    ]
    x, edge_index, *attr = leaves(graph(layer, 30, None, 40), torch.float64)
    plans, found = nn.layer_plans(edge_index, 3, 2), []
    for edges in (plans, [edge_index] * 2):
        out = convs[1](convs[0](x, edges[0], *attr).tanh(), edges[1], *attr)
        found.append(with_grads(out[:3], [x, attr, [list(conv.parameters()) for conv in convs]]))
    assert_close(*found)


@pytest.mark.parametrize("name", NAMES)
def test_lazy_sizes_copies_and_pickles(name):
    ours, theirs = both((name, {}, None), -1)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    x, edge_index = graph((name, {}, None))
    expected = theirs(x, edge_index)
    ours.load_state_dict(theirs.state_dict())
    ours(x, edge_index)
    torch.save(ours, file := io.BytesIO())
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(twin(x, edge_index), expected, torch.float32)


@pytest.mark.parametrize("name", NAMES)
def test_masks_and_hooks_are_obeyed(name):
    ours, theirs = (conv.double() for conv in both((name, {}, None)))
    ours.load_state_dict(theirs.state_dict())
    x, edge_index = leaves(graph((name, {}, None)), torch.float64)
    mask, plain, found = torch.randn(50).double().requires_grad_(), ours(x, edge_index), []
    for conv in (ours, theirs):
        set_masks(conv, mask, edge_index)
        found.append(with_grads(conv(x, edge_index), [x, mask]))
        clear_masks(conv)
    assert_close(*found)
    assert_close(ours(x, edge_index), plain)
    for conv in (ours, theirs):
        conv.register_message_forward_hook(lambda _, __, out: out.tanh())
    assert_close(ours(x, edge_index), theirs(x, edge_index))


def subclasses(library):
    class Distant(library.SAGEConv):
        def message(self, x_i, x_j):
            return x_j - x_i

    class Capped(library.GCNConv):
        def update(self, inputs):
            return inputs.tanh()

    class Flat(library.GATv2Conv):
        def edge_update(self, x_j, x_i):
            return (x_j * x_i).sum(2).sigmoid()

    class Linear(library.TransformerConv):
        def message(self, query_i, value_j):
            return query_i * value_j

    class Doubled(library.GraphConv):
        def forward(self, x, edge_index):
            return 2 * super().forward(x, edge_index)

    return [Distant(6, 5), Capped(6, 5), Flat(6, 5, 2), Linear(6, 5, 2), Doubled(6, 5)]


@pytest.mark.parametrize("at", range(5))
def test_subclasses_are_obeyed(at):
    for name in NAMES:  # PyG generates methods for a class once it has an instance.
        getattr(pyg, name)(6, 5)
    assert_same(subclasses(nn)[at], subclasses(pyg)[at], *graph(("", {}, None)))


@pytest.mark.parametrize("name", NAMES)
def test_bad_input(name):
    conv, (x, edge_index) = getattr(nn, name)(6, 5), graph((name, {}, None))
    with pytest.raises(IndexError, match=r"edge_index holds the \w+ node 2\d"):
        conv(x, edge_index + 10)
    with pytest.raises(ValueError, match=r"x must have shape \[nodes, 6\]"):
        conv(x[:, :5], edge_index)


def test_edge_features_must_fit_the_layer():
    x, edge_index = graph(("", {}, None))
    with pytest.raises(ValueError, match="without edge_dim"):
        nn.GATv2Conv(6, 5)(x, edge_index, torch.ones(50, 2))
    with pytest.raises(ValueError, match="edge_attr is None"):
        nn.TransformerConv(6, 5, edge_dim=2)(x, edge_index)
    conv = nn.TransformerConv(6, 5, edge_dim=2)
    conv(x, edge_index, torch.ones(50, 2))
    with pytest.raises(ValueError, match=r"edge_attr must have shape \[50, "):
        conv(x, edge_index, torch.ones(49, 2))


BATCHED = [
    lambda library: library.GATv2Conv(6, 2, 3, add_self_loops=False),
    lambda library: library.TransformerConv(6, 2, 3, beta=True),
    lambda library: library.SAGEConv(6, 6, normalize=True),
    lambda library: library.GraphConv(6, 6),
    lambda _: pyg.GINConv(pyg.MLP([6, 8, 6], norm="layer_norm"), train_eps=True),
    lambda _: pyg.GINConv(torch.nn.Identity(), aggr="mean"),
]


@pytest.mark.parametrize("make", BATCHED)
@pytest.mark.parametrize("library", [nn, pyg], ids=["ours", "PyG's"])
def test_batched_whoever_made_the_class(make, library):
    ours = nn.to_hetero(Stack(make(library)), METADATA)
    theirs = pyg.HeteroConv({kind: make(pyg) for kind in METADATA[1]}).double()
    for kind, conv in theirs.convs.items():
        ours.conv[kind].double().load_state_dict(conv.state_dict())
    for _ in range(2):  # The second call is a replay.
        x, edges = leaves(hetero_graph(), torch.float64)
        assert_close(with_grads(ours(x, edges), x), with_grads(theirs(x, edges), x))
    assert ours.batching_report() == "conv: 5 of 5 edge types batched"


class Light(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv = pyg.LGConv(**options)

    def forward(self, x, edge_index, edge_weight=None):
        return self.conv(x, edge_index, edge_weight)


@pytest.mark.parametrize("hooked", [False, True])
def test_lightgcn_between_two_types(hooked):
    buys = ("user", "buys", "item")
    model = nn.to_hetero(Light(), (["user", "item"], [buys]))
    if hooked:
        model.conv[buys].register_forward_hook(lambda *_: None)
    x = {"user": torch.tensor([[1.0], [3.0]]), "item": torch.tensor([[7.0]])}
    out = model(x, {buys: torch.tensor([[0, 1], [0, 0]])})
    assert out["item"].item() == pytest.approx(4 / math.sqrt(2))


@pytest.mark.parametrize("normalize", [True, False])
def test_lightgcn_within_one_type(normalize, kernel_device):
    knows = ("user", "knows", "user")
    model = nn.to_hetero(Light(normalize=normalize), (["user"], [knows]))
    exact = leaves(graph(("", {}, ())), torch.float64)
    for count in (2, 3):
        x, *edges = leaves(exact[:count], torch.float32, kernel_device)
        out = model({"user": x}, *[{knows: value} for value in edges])["user"]
        expected = with_grads(Light(normalize=normalize)(*exact[:count]), exact[:count])
        assert_close(with_grads(out, [x, edges]), expected, torch.float32)


def test_gcn_on_a_bipartite_graph():
    x, edge_index = leaves(graph(("", {}, None), 11, 7), torch.float64)
    matrix = (
        torch.zeros(7, 11)
        .double()
        .index_put_(tuple(edge_index.flip(0)), torch.ones(50).double(), True)
    )
    degrees = (matrix.sum(0) * matrix.sum(1, keepdim=True)).clamp(min=1)
    conv = nn.GCNConv(6, 5).double()
    for _ in ("fused", "hooked"):
        assert_close(conv(x, edge_index), matrix / degrees.sqrt() @ conv.lin(x[0]) + conv.bias)
        conv.register_message_forward_hook(lambda *_: None)


@pytest.mark.parametrize("layer", [LAYERS[0], LAYERS[9], LAYERS[13], LAYERS[14]], ids=str)
def test_every_dtype_is_kept(layer, kernel_device, dtype):
    ours, theirs = both(layer)
    theirs.double().load_state_dict(ours.to(kernel_device, dtype).state_dict())
    rounded = leaves(graph(layer), dtype, kernel_device)
    exact = leaves(rounded, torch.float64)
    found = with_grads(ours(*rounded), rounded[:1])
    assert {tensor.dtype for tensor in found} == {dtype}
    assert_close(found, with_grads(theirs(*exact), exact[:1]), dtype)


@pytest.mark.parametrize("name", ["GATv2Conv", "TransformerConv"])
def test_edge_features_with_unused_outputs(name, kernel_device):
    def layer(library):
        options = {"add_self_loops": False} if name == "GATv2Conv" else {}
        convs = {k: getattr(pyg, name)(6, 2, 2, edge_dim=3, **options) for k in METADATA[1]}
        return library.HeteroConv(convs).double()

    ours, theirs = layer(nn).to(kernel_device), layer(pyg)
    ours.load_state_dict(theirs.state_dict())
    given, found = (*hetero_graph(), {kind: torch.randn(25, 3) for kind in METADATA[1]}), []
    for conv, device in ((ours, kernel_device), (theirs, "cpu")):
        inputs = leaves(given, torch.float64, device)
        weights = [p for key, p in conv.named_parameters() if not key.endswith("lin_key.bias")]
        found.append(with_grads(conv(*inputs)["a"], [inputs, weights]))
    assert_close(*found)
