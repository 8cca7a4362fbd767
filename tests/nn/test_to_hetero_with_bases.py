import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_hetero_masks
from torch_geometric.utils import dropout_edge, to_torch_csr_tensor, trim_to_layer

from pyg_hetero_ext import kernels
from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.graph.wiring import Wiring
from pyg_hetero_ext.nn.convert import to_hetero_with_bases
from tests.helpers import (
    METADATA,
    SIZES,
    Stack,
    assert_close,
    assert_same_model,
    dense_attention,
    hetero_graph,
    leaves,
    with_grads,
)
from tests.nn.test_to_hetero import Net, model_with

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types", "ignore:Found function")
BATCHED = {
    "sage": lambda: pyg.SAGEConv(-1, 6),
    "sage_sum": lambda: pyg.SAGEConv(6, 6, "sum", root_weight=False, bias=False),
    "graph": lambda: pyg.GraphConv(6, 6),
    "gcn": lambda: pyg.GCNConv(6, 6, add_self_loops=False),
}
LAYERS = BATCHED | {
    "sage_max": lambda: pyg.SAGEConv(6, 6, "max"),
    "sage_project": lambda: pyg.SAGEConv(6, 6, project=True),
    "sage_normalize": lambda: pyg.SAGEConv(6, 6, normalize=True),
    "gin": lambda: pyg.GINConv(pyg.MLP([6, 5, 6], norm=None), train_eps=True),
    "gated": lambda: pyg.ResGatedGraphConv(6, 6),
    "light": lambda: pyg.LGConv(),
}
FIRST = {"a": 0, "b": 13, "c": 22}


def assert_same_conversion(model, *args, metadata=METADATA, bases=3, widths=None, **kwargs):
    converted = to_hetero_with_bases(model, metadata, bases, widths)
    theirs = pyg.to_hetero_with_bases(copy.deepcopy(model), metadata, bases, widths)
    assert [n for n, _ in converted.named_parameters()] == [n for n, _ in theirs.named_parameters()]
    assert_same_model(converted, theirs, *args, **kwargs)
    return converted


def convert(model, metadata=METADATA):
    return to_hetero_with_bases(model, metadata, 2).double()


def joined(x, edges):
    """The features, edges and edge types of one homogeneous graph."""
    parts = [e + torch.tensor([[FIRST[k[0]]], [FIRST[k[2]]]]) for k, e in edges.items()]
    types = [torch.full((e.size(1),), at) for at, e in enumerate(parts)]
    return torch.cat(list(x.values())), torch.cat(parts, 1), torch.cat(types)


@pytest.mark.parametrize("fuse_from", [0, 2**30])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_equal_pyg(device, monkeypatch, layer, fuse_from):
    policy = kernels.backend(torch.device(device)).POLICY
    monkeypatch.setattr(policy, "fuse_messages_from", fuse_from)
    model = assert_same_conversion(Net(LAYERS[layer]), *hetero_graph(), device=device)
    report = model.batching_report()
    assert ("bases batched" in report) == (layer in BATCHED)
    if layer in ("sage_project", "gin", "light"):
        assert ("(messages fused)" in report) == (fuse_from == 0)


@pytest.mark.parametrize("layer", ["sage", "gcn"])
def test_every_back_end_equals_pyg(kernel_device, layer):
    model = Stack(BATCHED[layer]() if layer == "gcn" else pyg.SAGEConv(6, 4))
    assert_same_conversion(model, *hetero_graph(), dtype=torch.float32, device=kernel_device)


@pytest.mark.parametrize("layer", ["graph", "gine", "gat"])
def test_autocast_and_second_derivatives(layer):
    model, x, edges, attrs = model_and_graph(layer)
    rows = x["c"].requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda rows: model(x | {"c": rows}, edges, attrs)["a"], [rows], fast_mode=True
    )
    expected = model(x, edges, attrs)
    with torch.autocast("cpu", torch.bfloat16):
        out = model.float()(*leaves((x, edges, attrs), torch.float32))
    assert_close(out, expected, torch.bfloat16)


@given(st.data())
def test_random_schemas_equal_pyg(data):
    node_types = list("abcd"[: data.draw(st.integers(1, 4))])
    ends = st.sampled_from(node_types)
    pairs = data.draw(st.lists(st.tuples(ends, ends), min_size=2, max_size=6))
    metadata = (node_types, [(src, f"r{at}", dst) for at, (src, dst) in enumerate(pairs)])
    sizes = {kind: data.draw(st.integers(0, 9)) for kind in node_types}
    torch.manual_seed(data.draw(st.integers(0, 99)))
    graph = hetero_graph(6, metadata, sizes, data.draw(st.integers(0, 30)))
    model = Net(LAYERS[data.draw(st.sampled_from([*BATCHED, "sage_max", "gin"]))])
    assert_same_conversion(model, *graph, metadata=metadata, bases=data.draw(st.integers(2, 4)))


def test_other_steps_see_all_types_together():
    def forward(self, x, edge_index, edge_attr):
        x = self.norm(self.conv(x, edge_index.flip(0), edge_attr.tanh()).tanh())
        x = self.second(x - x.mean(0), edge_index, self.weigh(edge_attr))
        return x, {"edges": x[edge_index[0]] * edge_attr}

    parts = {
        "unused": pyg.GraphConv(2, 2),
        "second": pyg.GraphConv(4, 4),
        "conv": pyg.GINEConv(torch.nn.Linear(4, 4)),
        "norm": torch.nn.BatchNorm1d(4),
        "weigh": torch.nn.Linear(4, 1),
    }
    x, edges = hetero_graph({"a": 6, "b": 3, "c": 5})
    attrs = {kind: torch.randn(25, 1 + at) for at, kind in enumerate(edges)}
    widths = {"edge_attr": 4, "x": 4}
    assert_same_conversion(model_with(forward, **parts), x, edges, attrs, widths=widths)


@pytest.mark.parametrize("count", [0, 25])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("options", [{}, {"edge_dim": 6, "aggr": "mean", "train_eps": True}])
def test_gine_equals_pyg(device, options, hooked, count):
    convs = torch.nn.ModuleList(pyg.GINEConv(pyg.Linear(6, 6), 0.3, **options) for _ in range(2))
    if hooked:
        convs[0].register_forward_hook(lambda _, __, out: out.sin())
    model, (x, edges) = (
        model_with(with_attributes, conv=None, convs=convs),
        hetero_graph(count=count),
    )
    attrs = {kind: torch.randn(count, 6) for kind in edges}
    model = assert_same_conversion(model, x, edges, attrs, device=device)
    assert model.batching_report().count("batched") == 2 - hooked


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SAGEConv", {}),
        ("SAGEConv", {"normalize": True}),
        ("GraphConv", {"aggr": "max"}),
        ("GCNConv", {}),
        ("GCNConv", {"cached": True}),
        ("GATv2Conv", {}),
        ("TransformerConv", {}),
    ],
)
def test_our_layers_equal_pygs_classes(name, options):
    models = [convert(Stack(getattr(library, name)(6, 4, **options))) for library in (ours, pyg)]
    assert_same_model(*models, *hetero_graph())


def test_our_rgcn_with_one_relation_equals_graph_conv():
    rgcn, graph = (
        convert(Stack(ours.RGCNConv(6, 4, 1))),
        convert(Stack(pyg.GraphConv(6, 4, "mean"))),
    )
    for own, other in zip(rgcn.conv.convs, graph.conv.convs):
        own.weight.data, own.root.data = other.lin_rel.weight.t()[None], other.lin_root.weight.t()
        own.bias, own.edge_type_weight = other.lin_rel.bias, other.edge_type_weight
    x, edges = hetero_graph()
    assert_close(rgcn(x, edges), graph(x, edges))


def test_batched_features_and_message_hooks_equal_pyg():
    (x, edges), model = hetero_graph(), Net(BATCHED["graph"])
    assert_same_conversion(model, {kind: torch.stack([t, -t]) for kind, t in x.items()}, edges)
    model.conv1.register_message_forward_hook(lambda _, __, out: out.tanh())
    assert_same_conversion(model, x, edges)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_gcns_own_loops_count_once(weighted, cached):
    model = convert(pyg.GCN(6, 4, 1, cached=cached))
    x, edges = hetero_graph()
    edges["a", "self", "a"][:, :2] = torch.tensor([3, 5])
    weights = {kind: torch.rand(25).double() + 0.5 for kind in edges}
    h, pairs, types = joined(x, edges)
    weight = torch.cat(list(weights.values())) if weighted else torch.ones(125).double()
    is_loop, loops = pairs[0] == pairs[1], torch.ones(27).double()
    loops[pairs[0, is_loop]] = weight[is_loop]

    def matrix(values):
        cells = tuple(pairs.flip(0)[:, ~is_loop])
        return loops.diag().index_put(cells, values[~is_loop], accumulate=True)

    scale, expected = matrix(weight).sum(1).rsqrt().diag(), 0
    for conv in model.convs[0].convs:
        mixed = matrix(weight * conv.edge_type_weight[0, types])
        expected = expected + scale @ mixed @ scale @ conv.lin(h) + conv.bias
    for _ in range(2):
        out = model(x, edges, weights if weighted else None)
        assert_close(torch.cat(list(out.values())), expected)


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("library", [pyg, ours])
def test_attention_is_weighed_after_its_softmax(library, loops):
    def forward(self, x, edge_index):
        x, (edges, alpha) = self.conv(x, edge_index, return_attention_weights=True)
        return x, edges, alpha

    model = convert(model_with(forward, conv=library.GATConv(6, 2, 3, add_self_loops=loops)))
    x, edges = hetero_graph()
    h, pairs, types = joined(x, edges)
    if loops:
        kept = pairs[0] != pairs[1]
        pairs = torch.cat([pairs[:, kept], torch.arange(27).expand(2, -1)], 1)
        types = F.pad(types[kept], (0, 27), value=5)
    expected, alphas = 0, []
    for conv in model.conv.convs:
        values, scale = conv.lin(h).view(-1, 3, 2), F.pad(conv.edge_type_weight[0], (0, 1), value=1)
        logits = [(values * vector).sum(2) for vector in (conv.att_src, conv.att_dst)]
        sums = dense_attention(pairs, values, *logits, kept=scale[types, None])[0]
        expected = expected + sums.flatten(1) + conv.bias
        alphas.append(dense_attention(pairs, values, *logits)[1])
    out, own, alpha = model(x, edges)
    assert_close(torch.cat(list(out.values())), expected)
    assert torch.equal(own["c", "to", "a"], edges["c", "to", "a"])
    assert_close(alpha, {k: torch.cat(alphas, 1)[types == at] for at, k in enumerate(edges)})


def with_attributes(self, x, edge_index, edge_attr):
    for conv in self.convs:
        x = conv(x, edge_index, edge_attr).tanh() + x
    return x


WITH_ATTRIBUTES = {
    "graph": (lambda: pyg.GraphConv(6, 6, "mean"), ()),
    "gine": (lambda: pyg.GINEConv(torch.nn.Linear(6, 6), edge_dim=2), (2,)),
    "gat": (lambda: pyg.GATConv(6, 3, 2, edge_dim=2), (2,)),
}


def model_and_graph(layer, **options):
    make, shape = WITH_ATTRIBUTES[layer]
    convs, (x, edges) = torch.nn.ModuleList([make(), make()]), hetero_graph(**options)
    attrs = {kind: torch.rand(e.size(1), *shape).double() for kind, e in edges.items()}
    return convert(model_with(with_attributes, conv=None, convs=convs)), x, edges, attrs


@pytest.mark.parametrize("layer", WITH_ATTRIBUTES)
def test_absent_equals_empty(layer):
    model, x, edges, attrs = model_and_graph(layer, sizes={"a": 13, "b": 9, "c": 0})
    first = METADATA[1][0]
    expected = model(x, edges | {first: edges[first][:, :0]}, attrs | {first: attrs[first][:0]})
    del x["c"], expected["c"]
    edges = {kind: e for kind, e in reversed(edges.items()) if "c" not in kind and kind != first}
    assert_close(model(x, edges, {kind: attrs[kind] for kind in edges}), expected)
    assert_close(model(x, edges, attrs), expected)
    with pytest.raises(ValueError, match=r"25 edges of the type \('a', 'self', 'a'\).* 0 rows"):
        model(x, edges, {("b", "to", "a"): attrs["b", "to", "a"]})


@pytest.mark.parametrize("layer", WITH_ATTRIBUTES)
def test_plans_and_layer_plans(layer):
    model, x, edges, attrs = model_and_graph(layer, sizes={"a": 40, "b": 30, "c": 20}, count=40)
    expected, parameters = model(x, edges, attrs), list(model.parameters())
    assert_close(model(x, model.plan(edges), attrs), expected)
    out = model(x, ours.layer_plans(edges, {"b": 4}, 2), attrs)
    assert_close(with_grads(out, parameters), with_grads({"b": expected["b"][:4]}, parameters))


def test_layer_plans_lack_the_degrees_of_gcn():
    x, edges = hetero_graph()
    with pytest.raises(ValueError, match="GCNConv counts its sources' edges"):
        convert(pyg.GCN(6, 6, 2))(x, ours.layer_plans(edges, {"b": 4}, 2))


def test_a_graph_is_sorted_once_and_never_stale(monkeypatch):
    model, (x, edges), sorts, build = convert(Net()), hetero_graph(), [], Wiring.build
    monkeypatch.setattr(Wiring, "build", lambda *args: sorts.append(1) or build(*args))
    graphs = []
    model.conv1.register_forward_pre_hook(lambda _, args: graphs.append(args[0]))
    with torch.inference_mode():
        model(x, edges)
    model(x, edges)["a"].sum().backward()
    assert len(sorts) == 1 and graphs[0] is graphs[1]
    edges["a", "to", "b"].numpy()[1] = 0
    assert_close(model(x, edges), model(x, copy.deepcopy(edges)))
    x["a"] = torch.cat([x["a"], x["a"]])
    assert_close(model(x, edges), model(x, copy.deepcopy(edges)))
    edges["c", "to", "a"][0, 0] = 5  # A row of the joined features, but not of its own type.
    with pytest.raises(IndexError, match=r"'c', 'to', 'a'.* 5"):
        model(x, edges)


def test_edits_of_the_model_are_noticed():
    model, graph = convert(Net(BATCHED["graph"])), hetero_graph()
    first, second = model.conv2.convs
    for edit in (
        lambda: setattr(second.lin_rel, "weight", torch.nn.Parameter(torch.randn(6, 6).double())),
        lambda: setattr(first.lin_rel, "bias", None),
        lambda: setattr(second, "aggr_module", pyg.MeanAggregation()),
        lambda: model.conv1.convs[1].register_forward_hook(lambda _, __, out: -out),
    ):
        before = [model(*graph) for _ in range(2)][1]
        edit()
        assert not torch.equal(model(*graph)["a"], before["a"])
        assert_close(model(*graph), copy.deepcopy(model)(*graph))


def test_sparse_adjacencies():
    model, (x, edges) = convert(Net()), hetero_graph()
    edges = {kind: e.unique(dim=1) for kind, e in edges.items()}
    sparse = {
        k: to_torch_csr_tensor(e.flip(0), size=(SIZES[k[2]], SIZES[k[0]])) for k, e in edges.items()
    }
    assert_close(model(x, sparse), model(x, edges))
    with pytest.raises(ValueError, match="sparse matrix with values"):
        model(x, {kind: 2 * matrix for kind, matrix in sparse.items()})


def test_modes_dropped_edges_sub_modules_and_pooling():
    def forward(self, x, edge_index, batch):
        edge_index, _ = dropout_edge(edge_index, 1.0, training=self.training)
        return pyg.global_add_pool(self.conv(x, edge_index), batch) * self.scale

    parts = {"conv": Net(BATCHED["graph"]), "scale": torch.nn.Parameter(torch.tensor(2.0))}
    model, flat = convert(model_with(forward, **parts)), convert(parts["conv"])
    (x, edges), batch = hetero_graph(), {k: torch.arange(n) % 2 for k, n in SIZES.items()}
    flat(x, edges)
    model.conv.load_state_dict(flat.state_dict())
    for training, seen in ((False, edges), (True, {}), (False, edges)):
        expected = sum(2 * pyg.global_add_pool(h, batch[k]) for k, h in flat(x, seen).items())
        assert_close(model.train(training)(x, edges, batch), expected)


def test_trimming_to_layers():
    metadata = (["a", "b"], [("a", "to", "b"), ("b", "to", "a")])
    x, _ = hetero_graph(6, metadata, {"a": 4, "b": 4})
    edges = {kind: torch.tensor([[1, 2, 3], [0, 1, 1]]) for kind in metadata[1]}
    nodes, hops = {"a": [1, 1, 2], "b": [1, 1, 2]}, {kind: [1, 2] for kind in edges}
    sage = convert(pyg.GraphSAGE(6, 6, 2), metadata)
    trimmed = sage(x, edges, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=hops)["b"]
    assert trimmed.size(0) == 2
    assert_close(trimmed[0], sage(x, edges)["b"][0])

    def forward(self, x, edge_index, nodes_per_hop, edges_per_hop):
        x, edge_index, _ = trim_to_layer(1, nodes_per_hop, edges_per_hop, x, edge_index)
        return x[edge_index[0]]

    sources = convert(model_with(forward), metadata)(x, edges, nodes, hops)
    assert_close(sources, {kind: x[kind[0]][1:2] for kind in edges})


def test_a_mask_leaves_gcns_own_loops_alone():
    batched, apart = (convert(pyg.GCN(6, 4, 1, cached=cached)) for cached in (False, True))
    apart.load_state_dict(batched.state_dict())
    x, edges = hetero_graph()
    edges["a", "self", "a"][:, 0] = 3
    masks = {kind: torch.rand(25).double() for kind in edges}
    for model in (batched, apart):
        set_hetero_masks(model, masks, edges)
    assert_close(batched(x, edges), apart(x, edges))


@pytest.mark.parametrize("layer", ["graph", "gin"])
def test_an_explainers_mask_multiplies_the_messages(layer):
    model, (x, edges) = convert(Net(LAYERS[layer])), hetero_graph()
    masks = {kind: (torch.rand(25) < 0.5).double() for kind in edges}
    expected = model(x, {kind: e[:, masks[kind].bool()] for kind, e in edges.items()})
    set_hetero_masks(model, masks, edges, apply_sigmoid=False)
    assert_close(model(x, edges), expected)
    clear_masks(model)


@pytest.mark.parametrize("layer", ["sage", "gin"])
def test_any_names_frozen_parameters_copies_and_pickles(layer):
    names = {"a": "my type", "b": "my-type", "c": "论文/v1.0"}
    renamed = {k: (names[k[0]], 'it\'s "to"' + k[1], names[k[2]]) for k in METADATA[1]}
    original = Stack(LAYERS[layer](), torch.nn.Linear(6, 2))
    original(torch.randn(2, 6), torch.zeros(2, 1).long())
    name, frozen = list(original.conv.named_parameters())[1]
    frozen.requires_grad_(False)
    metadata = (list(names.values()), list(renamed.values()))
    model = to_hetero_with_bases(original.double(), metadata, 2, {"x": 6})
    model.reset_parameters()
    assert all(torch.equal(conv.get_parameter(name), frozen) for conv in model.conv.convs)
    x, edges = hetero_graph({"a": 2, "b": 3, "c": 4})
    graph = {names[k]: t for k, t in x.items()}, {renamed[k]: t for k, t in edges.items()}
    expected, file = model(*graph), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_close(twin(*graph), expected)


def test_one_basis_keeps_the_layer_and_initialises_its_coefficients():
    original = Stack(pyg.GraphConv(6, 6))
    conv = to_hetero_with_bases(original, METADATA, 1).conv.convs[0]
    assert torch.equal(conv.lin_rel.weight, original.conv.lin_rel.weight)
    assert 0.01 < conv.edge_type_weight.abs().max() <= 1


@pytest.mark.parametrize("layer", ["graph", "gine", "gcn", "sage_max"])
def test_compiles_to_one_graph(layer):
    if layer in WITH_ATTRIBUTES:
        model, *graph = model_and_graph(layer)
    else:
        model, graph = convert(Stack(LAYERS[layer]())), hetero_graph()
    torch.compiler.reset()
    expected = with_grads(model(*graph), list(model.parameters()))
    # Bases that run one by one need a compiler that follows edits of a module's attributes.
    is_whole = layer != "sage_max" or torch.__version__ >= "2.13"
    compiled = torch.compile(model, backend="aot_eager", fullgraph=is_whole)
    assert_close(with_grads(compiled(*graph), list(model.parameters())), expected)


def test_bad_arguments():
    for options, message in (
        ({"num_bases": 0}, "num_bases .* 0"),
        ({"num_bases": 2, "in_channels": {"y": 4}}, "in_channels names 'y'"),
        ({"num_bases": 2, "in_channels": {"x": 0}}, r"in_channels\['x'\] .* 0"),
    ):
        with pytest.raises(ValueError, match=message):
            to_hetero_with_bases(Net(), METADATA, **options)
    x, edges = hetero_graph({"a": 6, "b": 3, "c": 6})
    with pytest.raises(ValueError, match=r"one width .*'b': \[9, 3\].* in_channels"):
        convert(Net())(x, edges)
    with pytest.raises(ValueError, match="no features for the node type 'b'"):
        convert(Net())({"a": x["a"], "c": x["c"]}, edges)
    fewer = model_with(lambda self, x, edge_index: self.conv(x, edge_index[:, :7]))
    with pytest.raises(ValueError, match="Only dropout_edge and trim_to_layer"):
        convert(fewer)(*hetero_graph())
