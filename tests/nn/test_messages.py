"""A user's own message gives PyG's result, whether it is fused, stored, or run in pieces."""

import copy
import io
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import set_hetero_masks
from torch_geometric.utils import softmax

from pyg_hetero_ext import nn, policy
from tests.helpers import (
    METADATA,
    Stack,
    assert_close,
    assert_same_model,
    hetero_graph,
    leaves,
    loss_of,
    random_edges,
    typed_edges,
    with_grads,
)

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")
E, HEADS, CHANNELS = 50, 2, 3


@pytest.fixture(autouse=True)
def _small_graphs_count(monkeypatch):
    for limits in (policy.NUMBA, policy.TORCH, policy.TRITON):
        monkeypatch.setattr(limits, "fuse_messages_from", 1)
        monkeypatch.setattr(limits, "piece_elements", 100)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


class Unchanged(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


def statement(edit):
    """A step that ignores what ``edit`` returns."""
    return lambda m, c: (edit(m, c), m)[1]


def by_head(m):
    return m.view(-1, HEADS, CHANNELS)


def edit_factor(m, c):
    factor = c.edge * 1
    out = m * factor
    factor.detach().numpy()[:] = 7 if not out.requires_grad else factor.detach().numpy()
    return out


def edit_addend(m, c):
    term = c.wide * 1
    alias, out = term[:, 0], m + term
    alias.zero_()
    return out


def edit_through_a_view(m, c):
    m = m * 2
    view = by_head(m)
    view[:, 0].add_(c.edge)
    return m


def without_grad(m, c):
    with torch.no_grad():
        scale = (m * 2).abs().sum(1, keepdim=True)
    return m * scale


# Each takes messages [edges, heads * channels] and the call's other values, and returns such.
FUSED = {
    "edge": lambda m, c: m * c.edge,
    "left": lambda m, c: c.edge.view(-1).unsqueeze(-1) * m,
    "head": lambda m, c: (by_head(m) * c.head.unsqueeze(-1)).flatten(1),
    "shared_head": lambda m, c: (m.unflatten(1, (HEADS, -1)) * c.head[0, :, None]).reshape(m.shape),
    "softmax": lambda m, c: torch.mul(m, softmax(c.edge, c.index)),
    "mask": lambda m, c: m * (c.edge > 0),
    "quotient": lambda m, c: m / (c.edge.square() + 1) / 3,
    "number": lambda m, c: -(0.5 * m.contiguous()) * c.edge.mean(),
    "sum": lambda m, c: c.wide + m,
    "sizes": lambda m, c: m * (m.size(0) + m.shape[1] + len(m) + m.dim()),
    "dropped": lambda m, c: m * F.dropout(c.edge, 0.5),
    "gate": lambda m, c: m * c.layer.gate(torch.cat([m, c.x_i], 1)).sigmoid(),
    "dot": lambda m, c: m * (m * c.x_i).sum(1, keepdim=True).tanh(),
}
STORED = {
    "channel": lambda m, c: m * c.wide,
    "relu": lambda m, c: m.relu(),
    "square": lambda m, c: m * m,
    "in_place": statement(lambda m, c: m.add_(c.wide)),
    "assigned": statement(lambda m, c: m.__setitem__((slice(None), 0), 1.0)),
    "data": statement(lambda m, c: m.data.clamp_(min=0)),
    "numpy": lambda m, c: m * float(m.detach().numpy().std()),
    "printed": statement(lambda m, c: c.layer.seen.append(str(m.detach()))),
    "centred": lambda m, c: m - m.mean(0),
    "kept": statement(lambda m, c: c.layer.seen.append(m)),
    "hook": statement(lambda m, c: m.requires_grad and m.register_hook(lambda g: g.clamp(max=0.1))),
    "function": lambda m, c: Reverse.apply(m),
    "identity_function": lambda m, c: Unchanged.apply(m),
    "checkpoint": lambda m, c: checkpoint(torch.mul, m, c.edge, use_reentrant=False),
    "script": lambda m, c: c.layer.scripted(m),
    "across_edges": lambda m, c: m.view(-1).flip(0).view(m.shape),
    "dropout": lambda m, c: F.dropout(m, 0.3),
    "edited_factor": edit_factor,
    "edited_addend": edit_addend,
    "edited_view": edit_through_a_view,
    "without_grad": without_grad,
    "ignored": lambda m, c: c.wide * 2,
}
STEPS = FUSED | STORED
SCRIPTED = torch.jit.CompilationUnit("def f(x):\n    return x.sin() * 2\n").f


Context = namedtuple("Context", "x_i index edge head wide layer")


def composed(base, steps, **options):
    class Composed(base):
        def __init__(self):
            super().__init__(**options)
            self.gate, self.seen = torch.nn.Linear(2 * HEADS * CHANNELS, 1), []

        scripted = staticmethod(SCRIPTED)

        def forward(self, x, edge_index, edge, head, wide):
            return self.propagate(edge_index, x=x, edge=edge, head=head, wide=wide)

        def message(self, x_j, x_i, index, edge, head, wide):
            self.calls = getattr(self, "calls", 0) + 1
            values = {"x_i": x_i, "index": index, "edge": edge, "head": head, "wide": wide}
            context = Context(**values, layer=self)
            for step in steps:
                x_j = STEPS[step](x_j, context)
            return x_j

    return Composed()


def inputs(dtype=torch.float64, device="cpu", flow="source_to_target"):
    x, edge_index = (torch.randn(11, 6), torch.randn(7, 6)), random_edges(11, 7, E)
    given = [torch.randn(E, width) for width in (1, HEADS, HEADS * CHANNELS)]
    return leaves(
        [x, edge_index if flow == "source_to_target" else edge_index.flip(0), *given], dtype, device
    )


class Reference(pyg.MessagePassing):
    """PyG's own code, which it would otherwise generate once for all classes of one name."""

    def _set_jittable_templates(self, raise_on_error=False):
        pass


def twins(steps, **options):
    ours, theirs = (
        composed(base, steps, **options).double() for base in (nn.MessagePassing, Reference)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def outcome(layer, given, order=1):
    torch.manual_seed(1)
    out = layer(*given)
    wrt = [*given[0], *given[2:], *layer.parameters()]
    if not out.requires_grad:
        return [out]
    kept = [t for t in layer.seen if torch.is_tensor(t)]
    loss = loss_of([out, kept]) + out.square().sum()
    grads = torch.autograd.grad(loss, wrt + kept, create_graph=order > 1, materialize_grads=True)
    if order > 1:
        grads = torch.autograd.grad(
            sum(g.square().sum() for g in grads), wrt, materialize_grads=True
        )
    return [out, *kept, *grads]


def assert_as_in_pyg(steps, order=1, **options):
    (ours, theirs), given = twins(steps, **options), inputs()
    try:
        expected = outcome(theirs, given, order)
    except RuntimeError as error:  # Such as an edit of what autograd has saved.
        assert "inplace" in str(error)
        return ours
    assert_close(outcome(ours, given, order), expected)
    assert [t for t in ours.seen if isinstance(t, str)] == [
        t for t in theirs.seen if isinstance(t, str)
    ]
    assert ours.calls == 1 and all(type(t) in (str, torch.Tensor) for t in ours.seen)
    return ours


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("step", STEPS)
def test_each_step(step, order):
    report = assert_as_in_pyg(
        ["edge", step] if step != "in_place" else [step], order
    ).fusion_report()
    assert report.startswith("fused") or step not in FUSED, report


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*STEPS, *FUSED]), max_size=5),
    st.sampled_from(["sum", "mean", "max"]),
    st.booleans(),
)
def test_any_composition(steps, aggr, has_grad):
    with torch.set_grad_enabled(has_grad):
        assert_as_in_pyg(steps, aggr=aggr)


@pytest.mark.parametrize("steps", [[], ["edge"], ["head", "sum", "edge"]], ids=str)
def test_back_ends_and_dtypes(kernel_device, dtype, steps):
    (ours, theirs), given = twins(steps, aggr="mean"), leaves(inputs(dtype), torch.float64)
    own = leaves(given, dtype, kernel_device)
    found = with_grads(ours.to(kernel_device, dtype)(*own), own)
    assert_close(found, with_grads(theirs(*given), given), dtype)
    assert ours.fusion_report() == "fused"


def test_a_fused_message_stores_nothing_as_wide_as_the_messages():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args, kwargs=None):
            out = func(*args, **(kwargs or {}))
            if type(out) is torch.Tensor and out.is_floating_point() and not out.is_meta:
                Sizes.largest = max(Sizes.largest, out.numel())
            return out

    (ours, _), given = twins(["head", "softmax"]), inputs()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        out = ours(*given)
    with Sizes():
        out.sum().backward()
    assert max(*saved, Sizes.largest) == E * HEADS


def test_the_report_names_the_obstacle(monkeypatch):
    for steps, options, expected in (
        (["relu"], {}, "not fused: relu needs the messages themselves"),
        (["kept"], {}, "not fused: the messages are kept after the call"),
        (["gate"], {}, "fused, but cat gathers x_j"),
        (["edge"], {"aggr": "max"}, "not fused: aggr='max' is no plain sum or mean"),
    ):
        layer = twins(steps, **options)[0]
        assert layer.fusion_report() == "No call has gone through propagate."
        for _ in range(2):
            layer(*inputs())
            assert layer.fusion_report() == expected
    monkeypatch.setattr(policy.NUMBA, "fuse_messages_from", E * 6 + 1)
    layer = twins(["edge"])[0]
    layer(*inputs())
    assert layer.fusion_report() == "not fused: so few messages are faster to store"


@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
def test_hooks(step):
    layers, given = twins(["edge"]), inputs()
    for layer in layers:
        getattr(layer, f"register_{step}_forward_hook")(lambda _, __, out: out.tanh())
    assert_close(*[outcome(layer, given) for layer in layers])


@pytest.mark.parametrize("steps", [["edge"], ["gate"], ["relu", "edge"]], ids=str)
def test_autocast_compile_and_func(steps):
    (ours, theirs), given = twins(steps), inputs()
    torch._dynamo.reset()
    expected = outcome(theirs, given)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(with_grads(compiled(*given), given), with_grads(theirs(*given), given))
    found = torch.func.grad(lambda edge: ours(*given[:2], edge, *given[3:]).sum())(given[2])
    assert_close(
        found, torch.autograd.grad(theirs(*given).sum(), given[2], materialize_grads=True)[0]
    )
    with torch.autocast("cpu", torch.bfloat16):
        mixed = [layer.float()(*leaves(given, torch.float32)) for layer in (ours, theirs)]
    assert mixed[0].dtype == mixed[1].dtype
    assert_close(mixed[0], expected[0], torch.bfloat16)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("takes_x_j", [False, True])
def test_a_message_that_calls_compiled_code(monkeypatch, fullgraph, takes_x_j):
    torch._dynamo.reset()
    compiled = torch.compile(lambda a, b: a.sin() * b, backend="aot_eager", fullgraph=fullgraph)
    monkeypatch.setitem(
        STEPS, "compiled", lambda m, c: m * compiled(m if takes_x_j else c.edge, c.edge)
    )
    (ours, theirs), given = twins(["compiled"]), inputs()
    for _ in range(2):
        assert_close(outcome(ours, given), outcome(theirs, given))


def test_flows_formats_and_bad_ids():
    (ours, theirs), given = twins(["head"]), inputs()
    expected = theirs(*given)
    for edges in (given[1].int(), EdgeIndex(given[1], sparse_size=(11, 7)), nn.Plan(given[1])):
        assert_close(ours(given[0], edges, *given[2:]), expected)
        assert ours.fusion_report() == "fused"
    ours.flow = "target_to_source"
    assert_close(ours(given[0], given[1].flip(0), *given[2:]), expected)
    with pytest.raises(IndexError, match="edge_index holds the source node 11"):
        ours(given[0], torch.tensor([[0], [11]]).expand(2, E), *given[2:])


def test_an_error_in_message_is_the_users():
    class Faulty(nn.MessagePassing):
        def message(self, x_j):
            return x_j * torch.ones(4, 1)

    with pytest.raises(RuntimeError, match=r"size of tensor a \(50\) must match"):
        Faulty().propagate(random_edges(9, 9, E), x=torch.ones(9, 3))


@pytest.mark.parametrize("make", [lambda: pyg.SimpleConv(), lambda: pyg.MFConv(6, 6, 2)])
def test_layers_on_pygs_base_class_gain_unchanged(make):
    ours, theirs = (library.to_hetero(Stack(make()), METADATA) for library in (nn, pyg))
    assert_same_model(ours, theirs, *hetero_graph())
    assert "(messages fused)" in ours.batching_report()
    assert all("propagate" not in vars(conv) for conv in ours.conv.values())
    torch.save(ours, io.BytesIO())


@pytest.mark.parametrize(
    "make, how",
    [
        (lambda: pyg.SAGEConv(6, 6), "batched"),
        (lambda: pyg.GraphConv(6, 6), "batched"),
        (lambda: pyg.GATConv(6, 6, add_self_loops=False), "an explainer's mask (messages fused)"),
    ],
)
def test_explainers_masks_stay_fused(make, how):
    (x, edges), model = hetero_graph(), Stack(make())
    masks = {kind: torch.randn(25).double().requires_grad_() for kind in edges}
    models = [library.to_hetero(copy.deepcopy(model), METADATA).double() for library in (nn, pyg)]
    models[0].load_state_dict(models[1].state_dict())
    for converted in models:
        set_hetero_masks(converted, masks, edges)
    assert_close(*[with_grads(converted(x, edges), masks) for converted in models])
    assert how in models[0].batching_report()


def test_hans_masks_stay_fused():
    x, edges = hetero_graph()
    masks = {kind: torch.randn(25).double() for kind in edges}
    han = nn.HANConv(6, 6, METADATA, 2).double()
    set_hetero_masks(han, masks, edges)
    han(x, edges)
    assert han.fusion_report() == "fused"


def test_a_gat_with_its_own_score():
    def subclass(base):
        class Squashed(base):
            def edge_update(self, alpha_j, alpha_i, index, ptr, dim_size):
                return softmax((alpha_j * alpha_i).tanh(), index, ptr, dim_size)

        return Squashed(6, 3, 2)

    ours = subclass(nn.GATConv)
    assert_same_model(ours, subclass(pyg.GATConv), torch.randn(11, 6), random_edges(11, 11, E))
    assert ours.fusion_report() == "fused"


def test_han_hands_dicts_on_to_message():
    class Weighted(nn.HANConv):
        def message(self, x_j, alpha_i, alpha_j, index, ptr, size_i, strength):
            out = super().message(x_j, alpha_i, alpha_j, index, ptr, size_i)
            return out if strength is None else out * strength[:, None]

    (x, edges), conv = hetero_graph(), Weighted(6, 6, METADATA, 2).double()
    strengths = {kind: torch.rand(25).double().requires_grad_() for kind in METADATA[1][1:]}
    masked = nn.HANConv(6, 6, METADATA, 2).double()
    masked.load_state_dict(conv.state_dict())
    set_hetero_masks(masked, strengths, edges, apply_sigmoid=False)
    found = with_grads(conv(x, edges, strength_dict=strengths), strengths)
    assert_close(found, with_grads(masked(x, edges), strengths))
    assert conv.fusion_report() == "fused"
    with pytest.raises(TypeError, match="unknown argument 'strenght_dict'"):
        conv(x, edges, strenght_dict=strengths)


class Gated(nn.RGCNConv):
    def __init__(self, wide, **options):
        super().__init__(6, 4, 5, **options)
        self.relations = torch.nn.Parameter(torch.randn(5, 6 if wide else 1))

    def message(self, x_j, edge_type, edge_attr, scale):
        return x_j * (edge_attr * self.embedded[edge_type]).sigmoid() * scale

    def forward(self, *given, **more):
        self.embedded = self.relations.tanh()  # No argument, and no parameter.
        return super().forward(*given, **more)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"norm": "sym"}, {"aggr": "sum", "num_blocks": 2}], ids=str
)
@pytest.mark.parametrize("way", ["fused", "pieces"])
def test_rgcn_with_a_gate(monkeypatch, way, options, order):
    conv = Gated(way == "pieces", **options).double()
    x, edge_attr, weight = leaves(
        [torch.randn(17, 6), torch.randn(90, 1), torch.rand(90) + 1], torch.float64
    )
    edges, wrt = typed_edges(), [x, edge_attr, weight, *conv.parameters()]

    def step():
        out = conv(x, *edges, weight, edge_attr=edge_attr, scale=2)
        grads = torch.autograd.grad(out.square().sum(), wrt, create_graph=True)
        return [out, *grads] if order == 1 else torch.autograd.grad(loss_of(grads), wrt)

    conv.edgewise = ("edge_attr",) if way == "pieces" else None
    found = step()
    assert conv.fusion_report() == ("fused" if way == "fused" else "run in pieces of 16 edges")
    monkeypatch.setattr(policy.NUMBA, "fuse_messages_from", 10**9)
    assert_close(found, step())


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_pieces_with_both_ends(kernel_device, aggr):
    (ours, theirs), given = twins(["channel", "relu", "gate"], aggr=aggr), inputs()
    ours.edgewise, own = ("edge", "head", "wide"), leaves(given, torch.float64, kernel_device)
    assert_close(outcome(ours.to(kernel_device), own), outcome(theirs, given))
    with torch.no_grad():
        assert_close(ours(*own), theirs(*given))
    ours.edgewise = ("edges",)
    with pytest.raises(ValueError, match="edgewise names 'edges'"):
        ours(*own)


def test_pieces_repeat_their_dropout_in_the_backward_pass():
    class Dropping(nn.MessagePassing):
        edgewise = ()

        def message(self, x_j):
            return F.dropout(x_j, 0.5)

    x, nodes = torch.ones(200, 6, requires_grad=True), torch.arange(200)
    out = Dropping().propagate(torch.stack([nodes, nodes]), x=x)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert 0.4 < (out == 0).float().mean() < 0.6 and not torch.equal(out[:16], out[16:32])
