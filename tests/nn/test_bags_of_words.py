"""Skipping the zeros of the features changes no output and no weight's gradient."""

import pytest
import torch
from torch.nn import Module
from torch_geometric import nn as pyg
from torch_geometric.data import HeteroData

from pyg_hetero_ext import nn
from pyg_hetero_ext.graph.features import non_zeros
from pyg_hetero_ext.kernels import numba_kernels
from tests.helpers import Stack, assert_close, random_edges, with_grads
from tests.training.cases import bag_of_words

NODES, WORDS = 2048, 256
KINDS = [("a", "x", "a"), ("a", "y", "a")]
METADATA = (["a"], KINDS)
FORMS = {
    "dense": lambda x: x,
    "coo": torch.Tensor.to_sparse_coo,
    "csr": torch.Tensor.to_sparse_csr,
}


class Alone(Stack):
    def forward(self, x, edges):
        edge_index = edges[KINDS[0]]
        relations = [edge_index.sum(0) % 2] if hasattr(self.conv, "num_relations") else []
        return self.conv(x["a"], edge_index, *relations)


class LinearFirst(Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.conv = linear(WORDS, 4), pyg.SAGEConv(4, 4)

    def forward(self, x, edge_index):
        return self.conv(self.linear(x), edge_index)


def converted(make):
    return lambda library: library.to_hetero(make(), METADATA)


MODELS = {
    "gat": lambda library: Alone(library.GATConv(WORDS, 2, 2, residual=True)),
    "gat_two_projections": lambda library: Alone(library.GATConv((WORDS, WORDS), 2, 2)),
    "rgcn": lambda library: Alone(library.RGCNConv(WORDS, 4, 2)),
    "rgcn_bases": lambda library: Alone(library.RGCNConv(WORDS, 4, 2, num_bases=2)),
    "han": lambda library: library.HANConv(WORDS, 4, METADATA, 2),
    "pygs_linear": converted(lambda: LinearFirst(pyg.Linear)),
    "torchs_linear": converted(lambda: LinearFirst(torch.nn.Linear)),
    "converted_sage": converted(lambda: Stack(pyg.SAGEConv(WORDS, 4))),
    "converted_gcn": converted(lambda: Stack(pyg.GCNConv(WORDS, 4))),
    "converted_gat": converted(lambda: Stack(pyg.GATConv((WORDS, WORDS), 2, 2, residual=True))),
}


def results(model, *inputs):
    return with_grads(model(*inputs), list(model.parameters()))


@pytest.mark.parametrize("count", [300, 12_000], ids=["few_edges", "many_edges"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_layers_on_words_equal_pyg(name, form, count):
    ours, theirs = (MODELS[name](library).double() for library in (nn, pyg))
    ours.load_state_dict(theirs.state_dict())
    x = bag_of_words(NODES, WORDS)
    edges = {kind: random_edges(NODES, NODES, count) for kind in KINDS}
    assert_close(results(ours, {"a": FORMS[form](x)}, edges), results(theirs, {"a": x}, edges))


@pytest.mark.parametrize("form", FORMS)
def test_the_encoder_on_words_equals_its_linear_layer(form):
    x = bag_of_words(NODES, WORDS)
    encoder = nn.NodeEncoder(HeteroData(a={"x": x}), 4).double()
    weight, bias = encoder.parameters()
    expected = with_grads({"a": x @ weight.t() + bias}, [weight, bias])
    assert_close(results(encoder, {"a": FORMS[form](x)}), expected)


@pytest.mark.parametrize("is_typical", [True, False])
def test_the_scan_reserves_little_unless_its_sample_misleads(monkeypatch, is_typical):
    x, asked, compress = (torch.rand(NODES, WORDS) < 0.02).float(), [], numba_kernels.compress
    x[:: NODES // 32] *= is_typical  # the sampled rows
    monkeypatch.setattr(numba_kernels, "compress", lambda *a: asked.append(a[1]) or compress(*a))
    found = non_zeros(numba_kernels, "x", x, x.dtype)
    assert torch.equal(torch.stack([found.rows(), found.col], 1), x.nonzero().int())
    assert asked[0] < 0.06 and len(asked) == 2 - is_typical
