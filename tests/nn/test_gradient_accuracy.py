"""Against float64, gradients are within the stated bound or three times plain torch's error."""

import copy
import random

import pytest
import torch
from torch.nn import Module
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from tests.helpers import TOLERANCE, Stack, error, random_edges

KINDS = [("a", "x", "a"), ("a", "y", "a")]
METADATA = (["a"], KINDS)
MANY = 100_000


def outcome(model, inputs, dtype, upstream):
    """The output, and by name the gradients of its product with ``upstream``."""
    model = copy.deepcopy(model).to(dtype)
    x, *rest = inputs
    x = x.to(dtype).requires_grad_()
    out = model(x, *rest)
    wanted = {"x": x, **dict(model.named_parameters())}
    return out, dict(zip(wanted, torch.autograd.grad(out, [*wanted.values()], upstream.to(dtype))))


def assert_accurate(ours, plain, inputs, upstream, dtype, bound, attention=True):
    """All are given the same numbers, rounded to ``dtype``."""
    ours.load_state_dict(plain.to(dtype).state_dict())
    inputs, upstream = (inputs[0].to(dtype), *inputs[1:]), upstream.to(dtype)
    exact_out, exact = outcome(plain, inputs, torch.float64, upstream)
    out, found = outcome(ours, inputs, dtype, upstream)
    allowed = dict.fromkeys(exact, bound)
    if attention:
        for name, grad in outcome(plain, inputs, dtype, upstream)[1].items():
            allowed[name] = max(bound, 3 * error(grad, exact[name]))
    assert error(out, exact_out) <= bound
    errors = {name: error(found[name], exact[name]) for name in exact}
    assert not {name: (e, allowed[name]) for name, e in errors.items() if not e <= allowed[name]}


class Typed(Stack):
    def forward(self, x, edges):
        return self.conv({"a": x}, edges)["a"]


class Untyped(Stack):
    def forward(self, x, edges):
        edge_index = torch.cat(list(edges.values()), 1)
        relations = [edge_index.sum(0) % 2] if hasattr(self.conv, "num_relations") else []
        return self.conv(x, edge_index, *relations)


class TwoGraphs(Stack):
    """The same edges on each half of the nodes; PyG's layer takes one graph at a time."""

    def forward(self, x, edges):
        half = len(x) // 2
        edges = {kind: edge_index % half for kind, edge_index in edges.items()}
        if isinstance(self.conv, pyg.HANConv):
            return torch.cat([self.conv({"a": part}, edges)["a"] for part in x.split(half)])
        edges = {kind: torch.cat([t, t + half], 1) for kind, t in edges.items()}
        return self.conv({"a": x}, edges, batch_dict={"a": torch.arange(len(x)) // half})["a"]


class Semantic(Module):
    """Merges the features with their squares, by the layer or by its formula."""

    def __init__(self, library, width, graphs):
        super().__init__()
        self.layer, self.graphs, self.by_formula = (
            nn.SemanticAttention(width),
            graphs,
            library is pyg,
        )

    def forward(self, x, _):
        xs, layer = torch.stack([x, x.square()]), self.layer
        if not self.by_formula:
            batch = torch.arange(len(x)) * self.graphs // len(x)
            return layer(xs, batch if self.graphs > 1 else None)[0]
        xs = xs.unflatten(1, (self.graphs, -1))
        keys = torch.nn.functional.linear(xs, layer.weight, layer.bias).tanh()
        scores = (keys.mean(2, keepdim=True) * layer.q).sum(3, keepdim=True)
        return (scores.softmax(0) * xs).sum(0).flatten(0, 1)


def hetero(conv):
    return lambda library, n, h: Typed(library.HeteroConv({kind: conv(n, h) for kind in KINDS}))


# Each takes the library, the width and the number of heads.
ATTENTION = {
    "gat": lambda library, n, h: Untyped(library.GATConv(n, n // h, h)),
    "han": lambda library, n, h: Typed(library.HANConv(n, n, METADATA, h)),
    "hetero_gat": hetero(lambda n, h: pyg.GATConv(n, n // h, h, add_self_loops=False)),
    "han_batch": lambda library, n, h: TwoGraphs(library.HANConv(n, n, METADATA, h)),
    "semantic": lambda library, n, _: Semantic(library, n, 1),
    "semantic_batch": lambda library, n, _: Semantic(library, n, 2),
}
LINEAR = {
    "rgcn": lambda library, n, _: Untyped(library.RGCNConv(n, n, 2, num_bases=2)),
    "hetero_sage": hetero(lambda n, _: pyg.SAGEConv(n, n)),
}
MODELS = {**ATTENTION, **LINEAR}


def on_a_grid(t):
    return (t * 32).round() / 32


@pytest.mark.parametrize("name", MODELS)
def test_long_sums_in_float32(name):
    ours, plain = (MODELS[name](library, 4, 2) for library in (nn, pyg))
    # Exact logits and positive projections keep rounding from crossing the kink of a ReLU.
    with torch.no_grad():
        for key, parameter in plain.named_parameters():
            parameter.copy_(on_a_grid(parameter.abs() if "proj" in key else parameter))
    x = on_a_grid(torch.rand(MANY, 4))
    edges = {kind: random_edges(MANY, MANY, count * MANY) for kind, count in zip(KINDS, (1, 2))}
    # Of one sign, as that of a real loss tends to be, so that running totals grow.
    upstream = torch.rand(MANY, 4)
    bound = TOLERANCE[torch.float32]
    assert_accurate(ours, plain, (x, edges), upstream, torch.float32, bound, name in ATTENTION)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_random_cases_in_half_precision(name, dtype, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    nodes, degree, width, heads = map(pick, ([20, 100, 600], [2, 5, 20], [8, 16, 32], [1, 2, 4]))
    ours, plain = (MODELS[name](library, width, heads) for library in (nn, pyg))
    edges = {kind: random_edges(nodes, nodes, degree * nodes) for kind in KINDS}
    x, upstream = torch.randn(2, nodes, width)
    bound = TOLERANCE[torch.bfloat16]
    assert_accurate(ours, plain, (x, edges), upstream, dtype, bound, name in ATTENTION)
