import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import Module
from torch_geometric import nn as pyg
from torch_geometric.utils import dropout_edge, trim_to_layer

from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.nn import LinearTerm, register_rule, to_hetero
from tests.helpers import (
    METADATA,
    SIZES,
    Stack,
    assert_close,
    assert_same_model,
    dense_adjacencies,
    hetero_graph,
    loss_of,
    random_edges,
)

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types", "ignore:Found function")
LAYERS = {
    "sage": lambda: pyg.SAGEConv((-1, -1), 6),
    "sage_sum": lambda: pyg.SAGEConv(6, 6, "sum", root_weight=False, project=True, bias=False),
    "graph": lambda: pyg.GraphConv(-1, 6),
    "graph_mean": lambda: pyg.GraphConv(6, 6, "mean"),
    "gat": lambda: pyg.GATConv((-1, -1), 2, 3, add_self_loops=False),
    "gat_mean": lambda: pyg.GATConv(6, 6, 2, False, add_self_loops=False, residual=True),
    "our_gat": lambda: ours.GATConv(6, 2, 3, add_self_loops=False),
    "our_rgcn": lambda: ours.RGCNConv(-1, 6, 1, num_blocks=2, norm="sym"),
    "sage_max": lambda: pyg.SAGEConv(6, 6, "max"),
    "transformer": lambda: pyg.TransformerConv(6, 6),
    "no_rule": lambda: pyg.ResGatedGraphConv(6, 6),
}
ONE_TYPE = (["a"], [("a", "x", "a"), ("a", "y", "a")])


class Net(Module):
    """Two layers with a skip connection."""

    def __init__(self, layer="sage"):
        super().__init__()
        make = LAYERS.get(layer, layer)
        self.conv1, self.conv2, self.lin = make(), make(), pyg.Linear(-1, 6)

    def forward(self, x, edge_index):
        x = (self.conv1(x, edge_index) + self.lin(x)).tanh()
        return self.conv2(x, edge_index).relu_()


def model_with(forward, **parts):
    model = type("Model", (Module,), {"forward": forward})()
    for name, part in {"conv": LAYERS["sage"](), **parts}.items():
        setattr(model, name, part)
    return model


def assert_same_conversion(model, *args, metadata=METADATA, aggr="sum", **kwargs):
    theirs, converted = (
        pyg.to_hetero(copy.deepcopy(model), metadata, aggr),
        to_hetero(model, metadata, aggr),
    )
    assert_same_model(converted, theirs, *args, **kwargs)
    return converted


@pytest.mark.parametrize("aggr", ["sum", "max"])
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_equal_pyg(device, layer, aggr):
    model = assert_same_conversion(Net(layer), *hetero_graph(), aggr=aggr, device=device)
    assert ("5 of 5 edge types batched" in model.batching_report()) == (
        layer not in ("sage_max", "no_rule")
    )


@given(st.data())
def test_random_schemas_equal_pyg(data):
    node_types = list("abcd"[: data.draw(st.integers(1, 4))])
    ends = st.sampled_from(node_types)
    pairs = [(data.draw(ends), dst) for dst in node_types] + data.draw(
        st.lists(st.tuples(ends, ends), max_size=5)
    )
    metadata = (node_types, [(src, f"r{at}", dst) for at, (src, dst) in enumerate(pairs)])
    sizes = {kind: data.draw(st.integers(0, 9)) for kind in node_types}
    torch.manual_seed(data.draw(st.integers(0, 99)))
    graph = hetero_graph(6, metadata, sizes, data.draw(st.integers(0, 30)))
    aggr = data.draw(st.sampled_from(["sum", "mean", "mul", "max", "min"]))
    assert_same_conversion(
        Net(data.draw(st.sampled_from(list(LAYERS)))), *graph, metadata=metadata, aggr=aggr
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GraphSAGE(-1, 6, 3, 4, norm="batch_norm", jk="cat"),
        lambda: pyg.GraphSAGE((-1, -1), 6, 2, jk="lstm", act="prelu"),
        lambda: pyg.GAT(-1, 6, 2, heads=2, add_self_loops=False, norm="layer_norm"),
        lambda: Stack(LAYERS["sage"](), torch.nn.ReLU(inplace=True), pyg.MLP([6, 5, 4], norm=None)),
    ],
)
def test_pygs_models_equal_pyg(make):
    model, (x, edges) = make(), hetero_graph()
    theirs = pyg.to_hetero(copy.deepcopy(model), METADATA)
    assert_same_model(to_hetero(model, METADATA).eval(), theirs.eval(), x, edges)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"improved": True}, {"add_self_loops": False}, {"normalize": False}]
)
def test_gcn_equals_pyg(device, options, weighted):
    x, edges = hetero_graph(6, ONE_TYPE)
    weights = {kind: torch.rand(25) + 0.5 for kind in edges} if weighted else None
    model = assert_same_conversion(
        pyg.GCN(6, 4, 2, **options), x, edges, weights, metadata=ONE_TYPE, device=device
    )
    assert "alone" not in model.batching_report()


@pytest.mark.parametrize("generated", [False, True])
def test_pygs_sequential(generated):
    conv = LAYERS["sage"]()
    model = pyg.Sequential("x, edge_index", [(conv, "x, edge_index -> x"), torch.nn.ReLU()])
    later = pyg.Sequential("x", [(torch.nn.ReLU(), "x -> x")])
    for sequential in (model, later) if generated else ():
        # PyG generates forward if it can import the caller; the last one lands on the class.
        sequential._caller_module = "math"
        sequential._set_jittable_template(raise_on_error=True)
    converted, graph = to_hetero(model, METADATA).double(), hetero_graph()
    theirs = pyg.to_hetero(Stack(conv, torch.nn.ReLU()), METADATA).double()
    expected = theirs(*graph)
    converted.module_0.load_state_dict(theirs.conv.state_dict())
    assert_close(converted(*graph), expected)


def test_edge_level_inputs_and_outputs_equal_pyg():
    def forward(self, x, edge_index, edge_attr):
        edge_attr = self.mlp(edge_attr)
        return self.conv(x, edge_index, edge_attr), {"edges": edge_attr}

    mlp = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    model = model_with(forward, mlp=mlp, conv=pyg.GATConv(6, 4, edge_dim=2, add_self_loops=False))
    x, edges = hetero_graph()
    assert_same_conversion(model, x, edges, {kind: torch.randn(25, 3) for kind in edges})


def test_batched_features_equal_pyg():
    x, edges = hetero_graph()
    assert_same_conversion(Net(), {kind: torch.stack([t, -t]) for kind, t in x.items()}, edges)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_pooling_with_a_shared_head(aggr):
    def with_module(self, x, edge_index, batch):
        return self.head(self.pool(self.conv(x, edge_index), batch))

    def with_function(self, x, edge_index, batch):
        return self.head(pyg.global_mean_pool(self.conv(x, edge_index), batch))

    x, edges = hetero_graph()
    batch = {kind: torch.arange(size) % 2 for kind, size in SIZES.items()}
    model = model_with(with_module, pool=pyg.MeanAggregation(), head=torch.nn.Linear(6, 2))
    converted = assert_same_conversion(model, x, edges, batch, aggr=aggr)
    function = to_hetero(model_with(with_function, head=torch.nn.Linear(6, 2)), METADATA, aggr)
    assert_same_model(function, converted, x, edges, batch)


def test_bare_parameters_and_optional_arguments():
    def forward(self, x, edge_index, edge_weight=None, negate=False):
        x = x * self.scale + self.lin.bias
        out = (
            self.conv(x, edge_index)
            if edge_weight is None
            else self.conv(x, edge_index, 2 * edge_weight)
        )
        return self.lin(-out if negate else out)

    parts = {
        "conv": LAYERS["graph"](),
        "scale": torch.nn.Parameter(torch.randn(6)),
        "lin": pyg.Linear(6, 6),
    }
    model, (x, edges) = to_hetero(model_with(forward, **parts), METADATA).double(), hetero_graph()
    kind, weights = ("b", "to", "c"), {kind: torch.rand(25).double() for kind in edges}
    pair = tuple(x[end] * model.scale + model.lin[end].bias for end in "bc")
    assert_close(model(x, edges)["c"], model.lin["c"](model.conv[kind](pair, edges[kind])))
    expected = model.lin["c"](-model.conv[kind](pair, edges[kind], 2 * weights[kind]))
    assert_close(model(x, edges, weights, negate=True)["c"], expected)


def test_a_type_that_is_never_a_destination():
    metadata = (["a", "b"], [("a", "to", "b")])
    (x, edges), model = hetero_graph(6, metadata), to_hetero(Net(), metadata).double()
    out, none = model(x, edges), torch.empty(2, 0, dtype=torch.long)
    hidden = (model.conv1["a"](x["a"], none) + model.lin["a"](x["a"])).tanh()
    assert_close(out["a"], model.conv2["a"](hidden, none).relu())
    # Where PyG can convert such a model, its keys and its None remain.
    single = model_with(lambda self, x, edge_index: self.conv(x, edge_index))
    assert_same_conversion(single, x, edges, metadata=metadata)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("shared", [(), "conv"])
def test_gcn_and_gat_on_bipartite_relations(hooked, shared):
    metadata = (["a", "b"], [("a", "to", "b"), ("a", "self", "a")])
    x, edges = hetero_graph(6, metadata)
    across, within = metadata[1]
    for layer in (pyg.GCNConv, pyg.GATConv):
        model = model_with(lambda self, x, edge_index: self.conv(x, edge_index), conv=layer(6, 4))
        model = to_hetero(model, metadata, shared=shared).double()
        convs = {kind: model.conv if shared else model.conv[kind] for kind in metadata[1]}
        for conv in convs.values() if hooked else ():
            conv.register_forward_hook(lambda *_: None)
        out = model(x, edges)
        assert_close(out["a"], convs[within](x["a"], edges[within]))
        if layer is pyg.GCNConv:
            matrix = dense_adjacencies(edges[across], edges[across][0] * 0, 1, (13, 9), "sym")[0]
            assert_close(out["b"], matrix @ convs[across].lin(x["a"]))
        else:
            plain = pyg.GATConv(6, 4, add_self_loops=False).double()
            plain.load_state_dict(convs[across].state_dict())
            assert_close(out["b"], plain((x["a"], x["b"]), edges[across]))


@pytest.mark.parametrize("layer", ["sage", "gat", "transformer", "no_rule"])
def test_absent_equals_empty_and_typos_are_caught(layer):
    (x, edges), kind = hetero_graph(), ("c", "to", "a")
    model = to_hetero(Net(layer), METADATA, "mean").double()
    extra = {("c", "too", "a"): edges[kind]}
    assert_close(model(x, edges | extra), model(x, edges))
    empty = edges | {kind: edges.pop(kind)[:, :0]}
    assert_close(model(x, edges), model(x, empty))
    with pytest.raises(ValueError, match=r"lacks .*'c', 'to', 'a'.* unknown .*'too'"):
        model(x, edges | extra)


@pytest.mark.parametrize("layer", ["sage", "graph", "gat", "our_rgcn", "transformer", "no_rule"])
def test_an_absent_source_type_equals_an_empty_one(layer):
    x, edges = hetero_graph(sizes={"a": 13, "b": 9, "c": 0})
    model = to_hetero(Net(layer), METADATA, "mean").double()
    expected = model(x, edges)["a"]
    del x["c"]
    assert_close(model(x, {kind: e for kind, e in edges.items() if "c" not in kind})["a"], expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.TransformerConv(6, 6, edge_dim=-1),
        lambda: pyg.GINEConv(torch.nn.Linear(6, 6), edge_dim=-1),
        lambda: pyg.GATConv(6, 6, edge_dim=-1),
    ],
)
def test_absent_edge_attributes(make):
    def forward(self, x, edge_index, edge_attr):
        return self.conv(x, edge_index, edge_attr)

    (x, edges), last = hetero_graph(), METADATA[1][-1]
    edges[last] = edges[last][:, :0]
    attrs = {k: torch.randn(e.size(1), 1 + at).double() for at, (k, e) in enumerate(edges.items())}
    model = to_hetero(model_with(forward, conv=make()), METADATA).double()
    with torch.no_grad():
        model(
            x, edges | {last: torch.zeros(2, 1).long()}, attrs | {last: torch.ones(1, 5).double()}
        )
    expected = model(x, edges, attrs)
    del edges[last], attrs[last]
    assert_close(model(x, edges, attrs), expected)


def test_branches_behind_flags_are_copied_or_refused():
    def forward(self, x, edge_index, deep=False, mode="plain"):
        return self.conv(x, edge_index) if deep else self.lin(x) if mode == "linear" else x

    model = to_hetero(model_with(forward, lin=pyg.Linear(6, 6)), METADATA).double()
    assert len(model.conv) == 5
    with pytest.raises(ValueError, match="reach 'lin' in a way that conversion did not see"):
        model(*hetero_graph(), mode="linear")


def test_a_shared_layer_caches_no_graph():
    cached, plain = (
        to_hetero(Stack(pyg.GCNConv(6, 4, cached=c)), ONE_TYPE, shared="conv")
        for c in (True, False)
    )
    assert_same_model(cached, plain, *hetero_graph(6, ONE_TYPE))


def test_follows_train_and_eval():
    def forward(self, x, edge_index):
        edge_index, _ = dropout_edge(edge_index, 0.0, training=self.training)
        x = F.dropout(self.conv(x, edge_index), 1.0, training=self.training)
        return x + 1 if self.training else x

    model, graph = to_hetero(model_with(forward).eval(), METADATA).double(), hetero_graph()
    assert model(*graph)["a"].std() > 0
    assert torch.equal(model.train()(*graph)["a"], torch.ones(13, 6).double())
    assert model.eval()(*graph)["a"].std() > 0


def test_convolutions_in_sub_modules():
    outer = model_with(lambda self, x, edge_index: self.conv(x, edge_index), conv=Net())
    nested, flat, graph = (
        to_hetero(outer, METADATA).double(),
        pyg.to_hetero(Net(), METADATA).double(),
        hetero_graph(),
    )
    expected = flat(*graph)
    nested.conv.load_state_dict(flat.state_dict())
    assert_close(nested(*graph), expected)


def test_any_string_is_a_type_name():
    names = {"a": "my type", "b": "my-type", "c": "论文/v1.0"}
    renamed = {k: (names[k[0]], 'it\'s "to"' + k[1], names[k[2]]) for k in METADATA[1]}
    x, edges = hetero_graph()
    plain, odd = (
        to_hetero(Net("graph_mean"), m).double()
        for m in (METADATA, (list(names.values()), list(renamed.values())))
    )
    expected = {names[kind]: out for kind, out in plain(x, edges).items()}
    odd.load_state_dict(dict(zip(odd.state_dict(), plain.state_dict().values(), strict=True)))
    assert_close(
        odd({names[k]: t for k, t in x.items()}, {renamed[k]: t for k, t in edges.items()}),
        expected,
    )


def test_edge_arguments_with_other_names():
    def forward(self, x, graph, strength):
        return self.conv(x, graph, strength.abs())

    (x, edges), model = hetero_graph(), model_with(forward, conv=LAYERS["graph"]())
    weights = {kind: torch.rand(25).double() for kind in edges}
    with pytest.raises(ValueError, match=r"input_map=\{'strength': 'edge'\}"):
        to_hetero(model, METADATA).double()(x, edges, weights)
    model, kind = (
        to_hetero(model, METADATA, input_map={"strength": "edge"}).double(),
        ("b", "to", "c"),
    )
    assert_close(
        model(x, edges, weights)["c"],
        model.conv[kind]((x["b"], x["c"]), edges[kind], weights[kind]),
    )


def test_frozen_parameters_keep_their_values():
    model = Net("graph_mean")
    model.conv1.lin_rel.requires_grad_(False)
    converted = to_hetero(model, METADATA)
    before = converted.conv2["a__to__b"].lin_rel.weight.clone()
    converted.reset_parameters()
    assert not torch.equal(converted.conv2["a__to__b"].lin_rel.weight, before)
    for conv in converted.conv1.values():
        assert torch.equal(conv.lin_rel.weight, model.conv1.lin_rel.weight)
        assert not torch.equal(conv.lin_root.weight, model.conv1.lin_root.weight)


@pytest.mark.parametrize("aggr", ["sum", "semantic"])
@pytest.mark.parametrize("layer", ["sage", "gat"])
def test_targets_leave_no_unused_parameter(layer, aggr):
    graph, full = hetero_graph(), to_hetero(Net(layer), METADATA, aggr).double()
    expected = full(*graph)["c"]
    pruned = to_hetero(Net(layer), METADATA, aggr, targets=["c"]).double()
    pruned.load_state_dict(full.state_dict(), strict=True)
    out = pruned(*graph)
    assert_close(out, {"c": expected})
    assert (list(pruned.conv1), list(pruned.conv2)) == (["a__to__b", "b__to__c"], ["b__to__c"])
    loss_of(out).backward()
    assert all(parameter.grad is not None for parameter in pruned.parameters())


def test_pruning_keeps_in_place_statements():
    def forward(self, x, edge_index):
        x = self.conv(x, edge_index)
        x[:, :3].zero_()
        return x

    out = to_hetero(model_with(forward), METADATA, targets="c").double()(*hetero_graph())["c"]
    assert not out[:, :3].any() and out[:, 3:].all()


def test_a_branch_on_a_value_names_the_line():
    def forward(self, x, edge_index):
        return self.conv(x, edge_index) if x.sum() > 0 else x

    with pytest.raises(ValueError, match=r"test_to_hetero.py, line \d+, `return self.conv\(x"):
        to_hetero(model_with(forward), METADATA)


def test_trimming_to_layers_converts():
    def forward(self, x, edge_index, nodes_per_hop, edges_per_hop):
        for layer, conv in enumerate(self.convs):
            x, edge_index, _ = trim_to_layer(layer, nodes_per_hop, edges_per_hop, x, edge_index)
            x = conv(x, edge_index).relu()
        return x

    metadata = (["a", "b"], [("a", "to", "b"), ("b", "to", "a")])
    x, _ = hetero_graph(6, metadata, {"a": 4, "b": 4})
    edges = {kind: torch.tensor([[1, 2, 3], [0, 1, 1]]) for kind in metadata[1]}
    nodes, hops = {"a": [1, 1, 2], "b": [1, 1, 2]}, {kind: [1, 2] for kind in edges}
    sage = to_hetero(pyg.GraphSAGE(6, 6, 2), metadata).double()
    trimmed = sage(x, edges, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=hops)["a"]
    assert trimmed.size(0) == 2
    assert_close(trimmed[0], sage(x, edges)["a"][0])
    own = to_hetero(
        model_with(forward, conv=None, convs=pyg.GraphSAGE(6, 6, 2).convs), metadata
    ).double()
    own.load_state_dict(sage.state_dict())
    assert_close(own(x, edges, nodes, hops)["a"], trimmed.relu())


def test_semantic_merging():
    model = model_with(lambda self, x, edge_index: self.conv(x, edge_index))
    (x, edges), model = hetero_graph(), to_hetero(model, METADATA, "semantic").double()
    out, incoming = model(x, edges), [kind for kind in METADATA[1] if kind[2] == "a"]
    z = [model.conv[kind]((x[kind[0]], x["a"]), edges[kind]) for kind in incoming]
    expected, beta = model.semantic_attention["conv"](z)
    assert_close(out["a"], expected)
    assert_close([model.semantic_weights["conv"][kind] for kind in incoming], list(beta))


def test_shared_modules_keep_one_copy():
    (x, edges), model = hetero_graph(), to_hetero(Net(), METADATA, shared=["lin", "conv2"]).double()
    out, twin = model(x, edges), to_hetero(Net(), METADATA).double()
    twin.conv1 = model.conv1
    for name in ("lin", "conv2"):
        for key in list(getattr(twin, name)):
            getattr(twin, name)[key] = getattr(model, name)
    assert "lin.weight" in model.state_dict()
    assert_close(out, twin(x, edges))


def test_copies_pickles_plans_and_printing(capsys):
    (x, edges), model = (
        hetero_graph(),
        to_hetero(Net("transformer"), METADATA, debug=True, targets="a").double(),
    )
    expected, file = model(x, edges), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_close(twin(x, edge_index=twin.plan(edges)), expected)
    assert "conv conv1(%0, %1)" in capsys.readouterr().out
    assert "(b__to__a): TransformerConv(6, 6, heads=1)" in repr(model)


def test_hooks_subclasses_and_rules():
    class Doubled(pyg.GraphConv):
        def message(self, x_j, edge_weight):
            return 2 * x_j

    graph = hetero_graph()
    model = assert_same_conversion(Net(lambda: Doubled(6, 6)), *graph)
    expected = model(*graph)
    assert "there is no rule for Doubled" in model.batching_report()

    @register_rule(Doubled)
    def rule(conv, x, edge_index):
        x_src, x_dst = x if isinstance(x, tuple) else (x, x)
        weight, root = 2 * conv.lin_rel.weight.t(), conv.lin_root.weight.t()
        return LinearTerm(x_src, x_dst, edge_index, weight, root=root, bias=conv.lin_rel.bias)

    seen = []
    model.conv1["a__to__b"].register_message_forward_hook(lambda *_: seen.append(1))
    assert_close(model(*graph), expected)
    assert seen == [1]
    assert "1 of 5 edge types run alone: it has hooks" in model.batching_report()
    assert "conv2: 5 of 5 edge types batched" in model.batching_report()


@pytest.mark.parametrize("norm", ["sum", "sym"])
@pytest.mark.parametrize(("shape", "loops"), [((3, 1), False), ((1,), False), ((3,), True)])
def test_a_rule_with_the_wrong_edge_weights_is_refused(norm, shape, loops):
    class Weighted(Module):
        pass

    @register_rule(Weighted)
    def rule(_, x, edge_index):
        return LinearTerm(x, x, edge_index, torch.eye(2), norm, torch.ones(shape), self_loops=loops)

    layer, kind = ours.HeteroConv({ONE_TYPE[1][0]: Weighted()}), ONE_TYPE[1][0]
    with pytest.raises(ValueError, match=r"edge_weight.* must have shape"):
        layer({"a": torch.ones(4, 2)}, {kind: torch.tensor([[0, 1, 2], [1, 2, 3]])})


@pytest.mark.parametrize("aggr", ["sum", "cat"])
@pytest.mark.parametrize(
    "options",
    [{}, {"heads": 3}, {"residual": True, "concat": False}, {"edge_dim": 2}],
    ids=str,
)
def test_attention_on_many_nodes_with_few_edges(device, aggr, options):
    sizes, kinds = {"a": 9000, "b": 5000}, [("a", "x", "b"), ("b", "y", "a"), ("a", "z", "a")]
    x = {kind: torch.randn(count, 9) for kind, count in sizes.items()}
    edges = {kind: random_edges(sizes[kind[0]], 300, 2000) for kind in kinds}
    edges[kinds[1]] = random_edges(5000, 9000, 6000)
    extra = {"edge_attr_dict": {k: torch.randn(e.size(1), 2) for k, e in edges.items()}}

    def build(library, bias):
        settings = {"add_self_loops": False, "bias": bias, **options}
        return library.HeteroConv({k: pyg.GATConv((9, 9), 8, **settings) for k in kinds}, aggr)

    given = extra if "edge_dim" in options else {}
    # A bias's gradient is torch's sum of 9,000 cosines, which cancel beyond what float32 holds.
    for dtype, bias in ((torch.float64, True), (torch.float32, False)):
        assert_same_model(
            build(ours, bias), build(pyg, bias), x, edges, dtype=dtype, device=device, **given
        )


def test_bad_arguments():
    for options, message in (
        ({"aggr": "cat"}, "aggr .* got 'cat'"),
        ({"shared": ["con"]}, "shared names 'con'"),
        ({"input_map": {"y": "edge"}}, "input_map .* 'y'"),
    ):
        with pytest.raises(ValueError, match=message):
            to_hetero(Net(), METADATA, **options)
    x, edges = hetero_graph()
    with pytest.raises(ValueError, match="no features for the node type 'c'"):
        to_hetero(Net(), METADATA).double()({"a": x["a"], "b": x["b"]}, edges)


@pytest.mark.parametrize("aggr", ["sum", "mean", "min", "max", "cat", None])
def test_hetero_conv_equals_pyg(device, aggr):
    def build(wrapper):
        layers = ["sage", "graph", "gat", "no_rule", "graph_mean"]
        return wrapper({kind: LAYERS[name]() for kind, name in zip(METADATA[1], layers)}, aggr)

    (x, edges), pair = hetero_graph(), [build(ours.HeteroConv), build(pyg.HeteroConv)]
    assert (repr(pair[0]), pair[0].convs.keys()) == (repr(pair[1]), pair[1].convs.keys())
    weights = {("b", "to", "a"): torch.rand(25)}
    assert_same_model(*pair, x, edges, edge_weight_dict=weights, device=device)
    del edges["a", "to", "b"]
    assert_same_model(*pair, x, edges, device=device)
    assert "3 of 4 edge types batched" in pair[0].batching_report()
