"""Layer plans give the seeds what the whole batch would, with the same gradients."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import HGTLoader, LinkNeighborLoader, NeighborLoader

from pyg_hetero_ext import nn
from pyg_hetero_ext.graph.wiring import Wiring
from pyg_hetero_ext.transforms import AddLayerPlans
from tests.helpers import METADATA, assert_close, hetero_graph, leaves, loss_of, needs, typed_edges
from tests.nn.test_han_conv import as_data
from tests.nn.test_to_hetero import LAYERS, Net, model_with

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types", "ignore:The copies of")
SIZES, SEEDS = {"a": 40, "b": 30, "c": 20}, {"c": 3}


def batch(count=30):
    return leaves(hetero_graph(sizes=SIZES, count=count), torch.float64)


def per_edge(edges, *shape):
    return {
        k: (torch.rand(e.size(1), *shape).double() + 0.5).requires_grad_() for k, e in edges.items()
    }


def assert_same_seeds(model, whole, planned, seeds, inputs=()):
    """Outputs are equal, and so are gradients, down to which of them are ``None``."""
    results = []
    for call in (whole, planned, planned):  # The third call may be a replay.
        out = call()
        if call is whole:
            out = (
                {k: out[k][:n] for k, n in seeds.items()} if isinstance(out, dict) else out[:seeds]
            )
        wrt = [*model.parameters(), *torch.utils._pytree.tree_leaves(inputs)]
        wrt = [t for t in wrt if t.is_floating_point() and not torch.nn.parameter.is_lazy(t)]
        ordered = [out[kind] for kind in seeds] if isinstance(out, dict) else out
        results.append([out, *torch.autograd.grad(loss_of(ordered), wrt, allow_unused=True)])
    for found in results[1:]:
        assert_close(found, results[0])


def assert_converted(model, x, edges, *more, seeds=SEEDS, layers=2, metadata=METADATA, **options):
    model = nn.to_hetero(model, metadata, **options).double()
    plans = nn.layer_plans(edges, seeds, layers)
    calls = [lambda given=given: model(x, given, *more) for given in (edges, plans)]
    assert_same_seeds(model, *calls, seeds, (x, more))
    return model


def assert_stack(convs, x, edges, *more, **keywords):
    convs, plans = torch.nn.ModuleList(convs).double(), nn.layer_plans(edges, SEEDS, len(convs))

    def run(each):
        h = x
        for conv, own in zip(convs, each):
            h = {kind: t.tanh() for kind, t in conv(h, own, *more, **keywords).items()}
        return h

    inputs = (x, more, {k: v for k, v in keywords.items() if k != "semantic_weights_dict"})
    assert_same_seeds(convs, lambda: run([edges] * len(convs)), lambda: run(plans), SEEDS, inputs)


def test_each_layer_gets_only_what_reaches_the_seeds():
    kinds = [("b", "to", "a"), ("c", "to", "b"), ("a", "to", "d"), ("e", "to", "a")]
    edges = dict(zip(kinds, map(torch.tensor, ([[1, 5], [0, 2]], [[3, 7], [1, 5]], [[0], [0]]))))
    edges[kinds[3]] = torch.empty(2, 0, dtype=torch.long)
    first, last = nn.layer_plans(edges, {"a": 1}, 2)
    assert {kind: plan.edge_index.tolist() for kind, plan in last.items()} == {
        kinds[0]: [[1], [0]],
        kinds[3]: [[], []],
    }
    assert list(first) == [kinds[0], kinds[1], kinds[3]]
    assert first[kinds[1]].edge_index.tolist() == [[3], [1]]
    assert first[kinds[1]].hop.rows == {"a": 1, "b": 2, "e": 0}


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
@pytest.mark.parametrize("layer", LAYERS)
def test_converted_layers(layer, aggr):
    assert_converted(Net(layer), *batch(), aggr=aggr)


@given(st.data())
def test_any_schema_graph_and_seeds(data):
    node_types = list("abcd"[: data.draw(st.integers(1, 4))])
    ends = st.sampled_from(node_types)
    pairs = [(data.draw(ends), "a"), *data.draw(st.lists(st.tuples(ends, ends), max_size=6))]
    metadata = (node_types, [(src, f"r{at}", dst) for at, (src, dst) in enumerate(pairs)])
    torch.manual_seed(data.draw(st.integers(0, 99)))
    sizes = {kind: data.draw(st.integers(1, 12)) for kind in node_types}
    x, edges = leaves(
        hetero_graph(6, metadata, sizes, data.draw(st.integers(0, 12))), torch.float64
    )
    seeds = {kind: data.draw(st.integers(1, sizes[kind])) for kind in ("a", pairs[-1][0])}
    make = data.draw(st.sampled_from([pyg.SAGEConv, pyg.GCNConv, pyg.GATConv]))
    assert_converted(Net(lambda: make(6, 6)), x, edges, seeds=seeds, metadata=metadata)


@pytest.mark.parametrize("jk", [None, "cat", "max", "lstm"])
def test_jumping_knowledge_and_norms(jk):
    model = pyg.GraphSAGE(6, 6, 3, 4, jk=jk, norm="layer_norm", norm_kwargs={"mode": "node"})
    assert_converted(model, *batch(), layers=3, targets="c")


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", [{}, {"improved": True}, {"add_self_loops": False}])
def test_gcn_takes_the_whole_batchs_degrees(options, weighted, hooked):
    x, edges = batch(80)
    model = pyg.GCN(6, 4, 2, **options)
    for conv in model.convs if hooked else ():
        conv.register_forward_hook(lambda *_: None)
    assert_converted(model, x, edges, *[per_edge(edges)] * weighted, seeds={"a": 4})


def test_parallel_layers_edge_modules_and_edits_in_place():
    def forward(self, x, edge_index, edge_attr):
        h = self.conv(x, edge_index, self.mlp(edge_attr))
        view = h[:, :4]
        h[:, :2].mul_(2)
        h.relu_()
        return (self.mean(h, edge_index) + h).tanh_() * self.spread(view, edge_index) + x

    conv = pyg.GATConv(6, 6, edge_dim=2)
    parts = {"mean": LAYERS["sage"](), "spread": LAYERS["graph"](), "mlp": torch.nn.Linear(3, 2)}
    x, edges = batch(80)
    model = model_with(forward, conv=conv, **parts)
    assert_converted(model, x, edges, per_edge(edges, 3), seeds={"a": 4, "c": 2})


def test_absent_edge_types_and_sparse_features():
    x, edges = batch()
    del edges["a", "self", "a"]
    model = assert_converted(Net(lambda: pyg.GCNConv(6, 6)), x, edges, seeds={"a": 4})
    del edges["c", "to", "a"]
    assert_close(model(x, nn.layer_plans(edges, {"a": 4}, 2))["a"], model(x, edges)["a"][:4])
    sparse = {kind: t.detach().to_sparse_csr() for kind, t in x.items()}
    assert_close(model(sparse, nn.layer_plans(edges, SEEDS, 2))["c"], model(x, edges)["c"][:3])


class Gated(nn.HeteroRGCNConv):
    def message(self, x_j, x_i):
        return x_j * x_i.sigmoid()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("layer", [nn.HeteroRGCNConv, Gated])
@pytest.mark.parametrize("options", [{}, {"norm": "sym"}, {"norm": "node", "num_bases": 2}])
def test_stacks_of_rgcn(options, layer, weighted):
    x, edges = batch(60)
    convs = [layer(6, 6, METADATA, **options) for _ in range(3)]
    assert_stack(convs, x, edges, *[per_edge(edges)] * weighted)


def test_stacks_of_hetero_conv():
    x, edges = batch(60)
    layers = [
        lambda: pyg.GraphConv(6, 6),
        lambda: nn.RGCNConv(6, 6, 1, norm="sym"),
        lambda: pyg.GraphConv(6, 6, "max"),
        lambda: nn.RGCNConv(6, 6, 1, aggr="max"),
        lambda: pyg.GraphConv(6, 6, "mean"),
    ]
    convs = [nn.HeteroConv({k: make() for k, make in zip(METADATA[1], layers)}) for _ in range(3)]
    assert_stack(convs, x, edges, edge_weight_dict=per_edge(edges))


def test_han_takes_its_semantic_mean_over_the_computed_rows():
    (x, edges), conv = batch(60), nn.HANConv(6, 6, METADATA, 2).double()
    (plan,) = nn.layer_plans(edges, {"a": 5}, 1)
    incoming = [kind for kind in edges if kind[2] == "a"]
    z = [conv(x, {kind: edges[kind]})["a"][:5] for kind in incoming]
    expected = pyg.conv.han_conv.group(z, conv.q, conv.k_lin)[0]
    assert_same_seeds(conv, lambda: {"a": expected}, lambda: conv(x, plan), {"a": 5}, x)
    beta = dict.fromkeys(edges, torch.tensor(0.4).double())
    assert_stack(
        [nn.HANConv(6, 6, METADATA, 2) for _ in range(2)], x, edges, semantic_weights_dict=beta
    )


class WithAttributes(nn.RGCNConv):
    def message(self, x_j, gate, time_i):
        return x_j * gate * time_i


@pytest.mark.parametrize("first", ["features", "none", "ids"])
@pytest.mark.parametrize("norm", [None, "sym", "node"])
def test_one_set_of_nodes(first, norm):
    edge_index, edge_type = typed_edges(60, 60, 120)
    x = {"features": torch.randn(60, 60).double(), "none": None, "ids": torch.randperm(60)}[first]
    convs = [
        nn.RGCNConv(60, 4, 5, norm=norm),
        nn.GATConv(4, 4, edge_dim=4),
        WithAttributes(4, 4, 5, norm=norm),
    ]
    convs, time = torch.nn.ModuleList(convs).double(), torch.rand(60, 1).double()
    weight, gate = leaves([torch.rand(120) + 0.5, torch.rand(120, 4)], torch.float64)

    def run(a, b, c):
        h = convs[1](convs[0](x, *a, edge_weight=weight), b[0], gate)
        return convs[2](h, *c, gate=gate, time=time[: len(h)])

    plans = [(plan,) for plan in nn.layer_plans(edge_index, 4, 3, edge_type)]
    whole = [(edge_index, edge_type)] * 3
    assert_same_seeds(convs, lambda: run(*whole), lambda: run(*plans), 4, (weight, gate))


def test_compiled_models_take_plans():
    torch._dynamo.reset()
    (x, edges), model = batch(), nn.to_hetero(Net(), METADATA).double()
    expected = model(x, edges)["c"][:3]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, nn.layer_plans(edges, SEEDS, 2))["c"], expected)


def test_hetero_conv_with_targets_loads_a_full_checkpoint():
    def build(**options):
        return nn.HeteroConv({kind: pyg.SAGEConv(6, 4) for kind in METADATA[1]}, **options).double()

    graph, full, pruned = hetero_graph(), build(), build(targets=["b", "c"])
    pruned.load_state_dict(full.state_dict(), strict=True)
    out = pruned(*graph)
    assert_close(out, {kind: full(*graph)[kind] for kind in "bc"})
    loss_of(out).backward()
    assert len(pruned.convs) == 2 and all(p.grad is not None for p in pruned.parameters())
    with pytest.raises(ValueError, match=r"targets .* got \['d'\]"):
        build(targets="d")


def test_plans_travel_without_being_sorted_again(monkeypatch):
    (x, edges), model = batch(), nn.to_hetero(Net(), METADATA).double()
    data, expected = as_data(x, edges), model(x, edges)["c"][:3]
    data["c"].batch_size = 3
    data = AddLayerPlans(2)(data)
    monkeypatch.setattr(Wiring, "build", None)
    moved = copy.copy(data).apply(lambda value: value.to("cpu", copy=True))
    first, second, *_ = moved.plans[0].values()
    assert first.sorted is second.sorted is not next(iter(data.plans[0].values())).sorted
    for plans in (pickle.loads(pickle.dumps(data.plans)), moved.plans, data.clone().plans):
        assert_close(model(x, plans)["c"], expected)
    assert {plan.edge_index.device.type for plan in data.to("meta").plans[1].values()} == {"meta"}


def loaders(data):
    kind, options = METADATA[1][0], {"batch_size": 8, "transform": AddLayerPlans(2)}
    nodes, links = {"input_nodes": "a", **options}, {"edge_label_index": kind, **options}
    yield NeighborLoader(data, [3, 3], num_workers=1, **nodes)
    yield NeighborLoader(data, [3, 3], disjoint=True, **nodes)
    yield NeighborLoader(data, [3, 3], time_attr="time", **nodes)
    yield LinkNeighborLoader(data, [3, 3], neg_sampling="binary", **links)
    yield LinkNeighborLoader(data, [3, 3], neg_sampling="triplet", **links)


@needs("pyg_lib")
@needs("torch_sparse")
def test_samplers_batches_are_cut_tightly():
    data = as_data(*hetero_graph(sizes={"a": 300, "b": 200, "c": 100}, count=900))
    for store in data.node_stores:
        store.time = torch.randint(50, (store.num_nodes,))
    model = nn.to_hetero(Net(), METADATA).double()
    hgt = HGTLoader(data, [8, 8], "a", batch_size=8, transform=AddLayerPlans(2))
    for loader in (*loaders(data), hgt):
        sampled = next(iter(loader))
        out, whole = (model(sampled.x_dict, e) for e in (sampled.plans, sampled.edge_index_dict))
        assert_close(out, {kind: whole[kind][: len(rows)] for kind, rows in out.items()})
        if loader is not hgt:
            hops = [next(iter(plan.values())).hop for plan in sampled.plans]
            for count, hop in zip((2, 1), hops):
                first = {k: sum(n[:count]) for k, n in sampled.num_sampled_nodes_dict.items()}
                assert hop.rows == {kind: first[kind] for kind in hop.rows}


@needs("pyg_lib")
def test_a_homogeneous_loader():
    edge_index, edge_type = typed_edges(60, 60, 150)
    data, conv = (
        Data(torch.randn(60, 6).double(), edge_index, edge_type=edge_type),
        nn.RGCNConv(6, 4, 5).double(),
    )
    loader = NeighborLoader(data, [-1], batch_size=16, transform=AddLayerPlans(1))
    assert_close(
        torch.cat([conv(b.x, b.plans[0]) for b in loader]), conv(data.x, edge_index, edge_type)
    )


def test_mistakes_are_named():
    x, edges = batch()
    plans, model = nn.layer_plans(edges, SEEDS, 2), nn.to_hetero(Net(), METADATA).double()
    pooled = model_with(
        lambda self, x, edge_index: pyg.global_add_pool(self.conv(x, edge_index), None)
    )
    flipped = model_with(lambda self, x, edge_index: self.conv(x, edge_index.flip(0)))
    conv, kind = nn.HeteroRGCNConv(6, 6, METADATA).double(), METADATA[1][-1]
    for call, error, message in (
        (lambda: model(x, plans[1:]), ValueError, "plans for 1 layers, but the model has 2"),
        (lambda: model(x, plans[0]), ValueError, "one layer's plan: pass the whole list"),
        (lambda: nn.to_hetero(pooled, METADATA)(x, plans[1:]), ValueError, "pools with global_add"),
        (
            lambda: nn.to_hetero(flipped, METADATA)(x, plans[1:]),
            ValueError,
            "flip reads edge_index",
        ),
        (lambda: conv({k: t[:1] for k, t in x.items()}, plans[1]), ValueError, "its first 3 rows"),
        (lambda: conv(x, plans[1], {kind: torch.ones(2)}), ValueError, r"passed whole.*\[30\]"),
        (lambda: nn.layer_plans(edges, {"d": 1}, 1), ValueError, r"seeds\['d'\] .* one of \['a'"),
        (lambda: nn.layer_plans(edges, {"a": torch.arange(3)}, 1), TypeError, "number of seed"),
        (lambda: nn.layer_plans(edges, 3, 1), TypeError, "two dicts"),
        (lambda: nn.layer_plans(edges, SEEDS, 0), ValueError, "num_layers must be positive"),
        (
            lambda: nn.layer_plans({kind: -edges[kind] - 1}, SEEDS, 1),
            IndexError,
            "holds the node -",
        ),
        (
            lambda: nn.layer_plans({kind: edges[kind]}, {"b": 1}, 1),
            ValueError,
            "No edge type leads",
        ),
        (lambda: AddLayerPlans(1)(HeteroData()), ValueError, "finds no seeds"),
    ):
        with pytest.raises(error, match=message):
            call()
