"""A layer replays its operator calls, and notices every edit in between."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.nn.utils import parametrize
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from pyg_hetero_ext.engine.tape import Tape
from pyg_hetero_ext.nn import rules
from tests.helpers import METADATA, Stack, assert_close, hetero_graph, leaves, loss_of, typed_edges

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")
FIRST = METADATA[1][0]


def each(library, make):
    return library.HeteroConv({kind: make() for kind in METADATA[1]})


def gat(library=pyg):
    return library.GATConv(6, 3, 2, add_self_loops=False)


# How to build each model, and where its first layer and one of that layer's weights are.
MODELS = {
    "sage": (lambda lib: each(lib, lambda: pyg.SAGEConv(6, 6)), lambda m: m.convs[FIRST], "lin_l"),
    "gat": (lambda lib: each(lib, gat), lambda m: m.convs[FIRST], "lin"),
    "converted": (
        lambda lib: lib.to_hetero(Stack(pyg.SAGEConv(6, 6), torch.nn.Linear(6, 6)), METADATA),
        lambda m: m.conv["a__to__b"],
        "lin_r",
    ),
    "han": (lambda lib: lib.HANConv(6, 6, METADATA, 2), lambda m: m, "k_lin"),
    "lone_gat": (gat, lambda m: m, "lin"),
    "rgcn": (lambda lib: lib.RGCNConv(6, 6, 5), lambda m: m, ""),
}


def inputs_for(name):
    if name in ("rgcn", "lone_gat"):
        return [torch.randn(17, 6).double(), *typed_edges()[: 1 + (name == "rgcn")]]
    return list(hetero_graph())


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def replace_parameter(conv, linear, _):
    linear.weight = torch.nn.Parameter(linear.weight.detach().flip(0))


def replace_data(conv, linear, _):
    linear.weight.data = linear.weight.data.mT.contiguous().mT * 3


def swap_module(conv, linear, name):
    if not name:
        pytest.skip("has no sub-module with weights")
    setattr(conv, name, torch.nn.Sequential(linear, torch.nn.Tanh()))


def change_attribute(conv, *_):
    if hasattr(conv, "negative_slope"):
        conv.negative_slope = 0.9
    else:
        conv.aggr_module = pyg.SumAggregation()


def hook_messages(conv, *_):
    conv.register_message_forward_hook(lambda _, __, out: out.tanh())


def drop_all(conv, *_):
    conv.dropout = 1.0
    conv.train()


EDITS = {
    "replaced_parameter": replace_parameter,
    "replaced_data": replace_data,
    "frozen": lambda conv, linear, _: linear.weight.requires_grad_(False),
    "parametrised": lambda _, linear, __: parametrize.register_parametrization(
        linear, "weight", Doubled()
    ),
    "forward_hook": lambda _, linear, __: linear.register_forward_hook(lambda _, __, out: -out),
    "message_hook": hook_messages,
    "attribute": change_attribute,
    "swapped_module": swap_module,
    "train": drop_all,
}


@pytest.fixture
def taped(monkeypatch):
    """The operator calls that were not replayed."""
    calls, run = [], Tape.run
    monkeypatch.setattr(Tape, "run", lambda *given, **more: calls.append(1) or run(*given, **more))
    return calls


def twins(name):
    ours, theirs = (MODELS[name][0](library).double().eval() for library in (nn, pyg))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_same_step(ours, theirs, inputs):
    results = []
    for model in (ours, theirs):
        model.zero_grad()
        out = model(*inputs)
        loss_of(out).backward()
        results.append([out, [parameter.grad for parameter in model.parameters()]])
    assert_close(*results, next(theirs.parameters()).dtype)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", MODELS)
def test_an_edit_between_calls_counts_as_in_pyg(taped, name, edit):
    models, (_, first_layer, path) = twins(name), MODELS[name]
    assert_same_step(*models, inputs_for(name))
    taped.clear()
    assert_same_step(*models, inputs_for(name))
    assert not taped
    for conv in map(first_layer, models):
        EDITS[edit](conv, conv.get_submodule(path), path)
    for _ in range(2):
        assert_same_step(*models, inputs_for(name))


@pytest.mark.parametrize("name", MODELS)
def test_another_dtype_and_back(name):
    models, inputs = twins(name), inputs_for(name)
    for dtype in (torch.float64, torch.float32, torch.float64):
        for _ in range(2):
            assert_same_step(*[model.to(dtype) for model in models], leaves(inputs, dtype))
    with pytest.raises(TypeError, match=r"dtype torch\.float32, but the weights are"):
        models[0](*leaves(inputs, torch.float32))


@pytest.mark.parametrize("name", ["sage", "gat", "han"])
def test_other_edge_types_orders_and_sizes(name):
    models = twins(name)
    for size in (5, 9, 2):
        x, edges = hetero_graph(sizes={"a": size, "b": 7, "c": 2 * size}, count=3 * size)
        fewer = {kind: index for kind, index in edges.items() if kind != ("c", "to", "a")}
        for given in (edges, fewer, dict(reversed(edges.items()))):
            assert_same_step(*models, (dict(reversed(x.items())), given))


@pytest.mark.parametrize("name", MODELS)
def test_bad_input_is_refused_after_good(name):
    model, (x, edges, *rest) = twins(name)[0], inputs_for(name)
    model(x, edges, *rest)

    def changed(given, change):
        return (
            {k: change(t) for k, t in given.items()} if isinstance(given, dict) else change(given)
        )

    for bad, kind, message in (
        ((changed(x, lambda t: t[:, :5]), edges), ValueError, r"\[nodes, 6\], got \[\d+, 5\]"),
        ((changed(x, lambda t: t[:2]), edges), IndexError, r"outside the range \[0, 2\)"),
        ((x, changed(edges, lambda t: t[:1])), ValueError, r"must have shape \[2, edges\]"),
        ((x, changed(edges, torch.Tensor.double)), TypeError, "must have an integer dtype"),
    ):
        with pytest.raises(kind, match=message):
            model(*bad, *rest)


def test_one_tensor_under_two_names_and_then_two():
    models, sizes = twins("sage"), dict.fromkeys("abc", 7)
    x, edges = hetero_graph(sizes=sizes)
    assert_same_step(*models, (dict.fromkeys(x, x["a"]), dict.fromkeys(edges, edges[FIRST])))
    assert_same_step(*models, (x, edges))


def test_a_users_rule_runs_in_each_call_and_replaces_ours(monkeypatch):
    (model, _), graph, factor = twins("sage"), hetero_graph(), [0.0]
    model(*graph)
    monkeypatch.setitem(rules.RULES, pyg.SAGEConv, rules.RULES[pyg.SAGEConv])

    @nn.register_rule(pyg.SAGEConv)
    def rule(conv, x, edge_index):
        norm = "sum" if factor[0] else "mean"
        return nn.LinearTerm(*rules.pair(x), edge_index, conv.lin_l.weight, norm, transposed=True)

    kind = ("b", "to", "c")
    for factor[0], aggr in ((0, "mean"), (1, "sum")):
        rows = pyg.SimpleConv(aggr)((graph[0]["b"], graph[0]["c"]), graph[1][kind])
        assert_close(model(*graph)["c"], rows @ model.convs[kind].lin_l.weight.t())


def test_each_replay_draws_its_own_dropout_mask(taped):
    conv, (x, edge_index) = nn.GATConv(6, 3, dropout=0.5).double(), inputs_for("lone_gat")
    outputs = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        outputs.append(conv(x, edge_index))
    assert len(taped) == 1
    assert torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0], outputs[1])


@pytest.mark.parametrize("name", ["sage", "han", "rgcn"])
def test_a_schedule_is_not_copied_and_keeps_nothing_alive(name):
    (model, _), inputs = twins(name), inputs_for(name)
    size = len(pickle.dumps(model))
    expected = model(*inputs)
    assert len(pickle.dumps(model)) == size
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(twin(*inputs), expected)
    gc.disable()
    try:
        watched = weakref.ref(parameter)
        del model, parameter, expected
        assert watched() is None
    finally:
        gc.enable()


def test_a_method_patched_on_the_class_is_noticed():
    class Patched(nn.RGCNConv):
        pass

    conv, x, edges = (
        Patched(6, 4, 5, root_weight=False, bias=False),
        torch.randn(17, 6),
        typed_edges(),
    )
    before = [conv(x, *edges) for _ in range(2)][1]
    Patched.message = lambda self, x_j, edge_type_ptr: 2 * x_j
    assert_close(conv(x, *edges), 2 * before, torch.float32)


def test_each_gradient_may_be_edited_while_the_others_are_saved():
    conv = nn.HeteroConv({kind: pyg.SAGEConv(6, 6) for kind in METADATA[1]}).double()
    grads = torch.autograd.grad(loss_of(conv(*hetero_graph())), list(conv.parameters()))
    rate = torch.ones((), dtype=torch.float64, requires_grad=True)
    sum((rate * grad.clamp_(-1, 1)).sum() for grad in grads).backward()
    assert_close(rate.grad, sum(grad.sum() for grad in grads))
