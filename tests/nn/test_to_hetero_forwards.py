"""Ways to write ``forward`` that plain tracing refuses, and the errors for those that remain."""

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.nn.convert import to_hetero, to_hetero_with_bases
from tests.helpers import METADATA, SIZES, assert_close, hetero_graph, loss_of
from tests.nn.test_to_hetero import model_with

CONVERTERS = [to_hetero, lambda model, metadata: to_hetero_with_bases(model, metadata, 2)]
both = pytest.mark.parametrize("convert", CONVERTERS, ids=["copies", "bases"])


def plain(self, x, edge_index, edge_weight=None):
    return self.conv(x, edge_index, edge_weight)


def converted(convert, forward, **parts):
    return convert(model_with(forward, **{"conv": pyg.GraphConv(6, 6), **parts}), METADATA).double()


@both
@pytest.mark.parametrize("wrapper", [pyg.GAE, lambda model: pyg.GAE(pyg.GAE(model))])
def test_gae_takes_its_encoders_arguments(convert, wrapper):
    encoder, (x, edges) = model_with(plain, conv=pyg.GraphConv(6, 6)), hetero_graph()
    model, alone = (convert(m, METADATA).double() for m in (wrapper(encoder), encoder))
    alone.load_state_dict(dict(zip(alone.state_dict(), model.state_dict().values(), strict=True)))
    weights = {kind: torch.rand(25).double() for kind in edges}
    assert_close(model(x, edge_index=edges), alone(x, edges))
    assert_close(model(x, edges, edge_weight=weights), alone(x, edges, weights))


def unpacking(self, *args):
    x, graph, strength = args
    return self.conv(x, graph, strength)


@both
@pytest.mark.parametrize(
    "forward",
    [
        unpacking,
        lambda self, x, *edges: self.conv(x, *edges),
        lambda self, *args: self.conv(args[0] + 0, *args[1:]),
        lambda self, x, graph, strength, /: self.conv(x, graph, strength),
    ],
)
def test_unnamed_arguments(convert, forward):
    model, named, (x, edges) = (
        converted(convert, forward),
        converted(convert, plain),
        hetero_graph(),
    )
    named.load_state_dict(model.state_dict())
    weights = {kind: torch.rand(25).double() for kind in edges}
    assert_close(model(x, edges, weights), named(x, edges, weights))


def filled(x):
    made = torch.zeros(x.size(0), 2, dtype=x.dtype)
    made[:, 1] = x[:, 0]
    return made


@both
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.zeros(x.size(0), 2),
        lambda x: torch.ones(x.shape[0], 2, device=x.device, dtype=x.dtype),
        lambda x: torch.full((x.size(0), 2), 3.0),
        lambda x: torch.empty(x.size(0), 2).fill_(4),
        lambda x: torch.randn(x.size(0), 2) * 0 + torch.rand(x.size(0), x.size(1) // 3).floor(),
        lambda x: torch.arange(x.size(1)).repeat(x.size(0), 1),
        lambda x: torch.ones(len(x), 2),
        lambda x: x.new_ones(x.size(0), 2),
        filled,
    ],
)
def test_tensors_made_from_sizes(convert, make):
    zeros, (x, edges) = torch.zeros, hetero_graph()
    model = converted(convert, lambda self, x, edge_index: (self.conv(x, edge_index), make(x)))
    assert_close(model(x, edges)[1], {kind: make(rows) for kind, rows in x.items()})
    assert torch.zeros is zeros and "len" not in globals()


@both
def test_one_size_serves_several_layers_of_a_plan(convert):
    def forward(self, x, edge_index):
        count = x.size(0)
        x = self.conv(x + torch.ones(count, 6), edge_index)
        return torch.cat([x, torch.ones(count, 2)], 1)

    model, (x, edges) = converted(convert, forward), hetero_graph()
    out = model(x, ours.layer_plans(edges, {"a": 2}, 1))
    assert_close(out["a"], model(x, edges)["a"][:2])


def attending(self, x, edge_index):
    x, (edges, alpha) = self.conv(x, edge_index, return_attention_weights=True)
    return x.relu(), edges, alpha.mean(1)


@pytest.mark.parametrize("layer", [pyg.GATConv, ours.GATConv, pyg.GATv2Conv, pyg.TransformerConv])
def test_attention_weights_come_back_by_edge_type(layer):
    model, (x, edges) = converted(to_hetero, attending, conv=layer(6, 2, 3)), hetero_graph()
    out, own, alpha = model(x, edges)
    sums = dict.fromkeys(SIZES, 0)
    assert list(own) == list(alpha) == METADATA[1]
    for kind, conv in zip(METADATA[1], model.conv.values(), strict=True):
        h, expected = conv((x[kind[0]], x[kind[2]]), edges[kind], return_attention_weights=True)
        sums[kind[2]] = sums[kind[2]] + h
        assert torch.equal(own[kind], expected[0])
        assert_close(alpha[kind], expected[1].mean(1))
    assert_close(out, {kind: h.relu() for kind, h in sums.items()})


def test_attention_weights_behind_a_flag_with_targets():
    def forward(self, x, edge_index, explain=False):
        return self.conv(x, edge_index, return_attention_weights=explain or None)

    model = to_hetero(model_with(forward, conv=pyg.GATConv(6, 2)), METADATA, targets="b").double()
    (x, edges), kind = hetero_graph(), ("a", "to", "b")
    out, attention = model(x, edges, True)
    assert_close(out, model(x, edges))
    assert list(attention) == [kind] and torch.equal(attention[kind][0], edges[kind])
    loss_of(out).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    with pytest.raises(ValueError, match=r"layer plans: it returns attention weights"):
        model(x, ours.layer_plans(edges, {"b": 2}, 1), True)


@both
@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, data: self.conv(data.x, data.edge_index), "'edge_index' from .* 'data'"),
        (lambda self, g: self.conv(g["x"], g["edge_index"].long()), "'edge_index' from .* 'g'"),
        (lambda self, x: x if x.size(0) > 3 else -x, "branches on a tensor"),
        (lambda self, *args: args[1] if args[1].sum() else -args[0], "branches on a tensor"),
        (lambda self, x: [row for row in x], "loops over a tensor"),  # noqa: C416
        (lambda self, x: [x for _ in range(x.size(1))], "as a Python number"),
        (lambda self, x: x * float(x.sum()), "as a Python number"),
        (lambda self, x: x * self.misspelt, "no attribute 'misspelt'\nforward its"),
        (lambda self, x: self.conv(x), "missing a required argument: 'edge_index'"),
    ],
)
def test_errors_name_their_cause(convert, forward, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        converted(convert, forward)
    assert ("branches" in str(raised.value)) == ("branches" in cause)
