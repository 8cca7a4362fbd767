import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.utils import coalesce, to_torch_sparse_tensor

from pyg_hetero_ext.nn import GATConv
from tests.helpers import (
    METADATA,
    Stack,
    assert_close,
    assert_same_model,
    hetero_graph,
    needs,
    random_edges,
    with_grads,
)


class Subclass(GATConv):
    def message(self, x_j, alpha):
        return super().message(x_j, alpha)


LAYERS = pytest.mark.parametrize("layer", [GATConv, Subclass])


@LAYERS
@pytest.mark.parametrize("returned", [None, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"concat": False, "negative_slope": 0.5, "bias": False},
        {"add_self_loops": False, "residual": True},
        {"edge_dim": 2},
        {"edge_dim": 2, "fill_value": 0.5},
        {"edge_dim": 2, "add_self_loops": False},
        {"flow": "target_to_source"},
        {"aggr": "mean"},
    ],
)
def test_equals_pyg(device, layer, returned, options):
    ours, theirs = layer(-1, 5, 3, **options), pyg.GATConv(-1, 5, 3, **options)
    assert repr(ours) == repr(theirs).replace("GATConv", layer.__name__)
    graph = (torch.randn(11, 6), random_edges(11, 11, 40), torch.randn(40, 2))
    assert_same_model(ours, theirs, *graph, device=device, return_attention_weights=returned)


@LAYERS
@pytest.mark.parametrize("self_loops", [False, True])
def test_bipartite_equals_pyg(layer, self_loops):
    x, edge_index = (torch.randn(11, 6), torch.randn(7, 4)), random_edges(11, 7, 40)
    for inputs, options in ((x, {}), ((x[0], None), {"size": (11, 7)})):
        pair = [
            kind((6, 4), 5, 3, add_self_loops=self_loops, residual=True)
            for kind in (layer, pyg.GATConv)
        ]
        assert_same_model(*pair, inputs, edge_index, **options)
    pair = [
        kind((6, 4), 5, 3, add_self_loops=self_loops, flow="target_to_source")
        for kind in (layer, pyg.GATConv)
    ]
    # PyG mixes the two ends' sizes up under this flow, so they are equal here.
    assert_same_model(*pair, (x[0], torch.randn(11, 4)), edge_index.flip(0))


@LAYERS
@pytest.mark.parametrize("nodes", [0, 4])
def test_no_edges(layer, nodes):
    pair = [kind(6, 5, 3, add_self_loops=False) for kind in (layer, pyg.GATConv)]
    assert_same_model(*pair, torch.randn(nodes, 6), random_edges(0, 0, 0))


@LAYERS
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_adjacency_formats(layer, layout):
    conv, x, edge_index = layer(6, 5, 3), torch.randn(11, 6), coalesce(random_edges(11, 11, 40))
    expected, (edges, alpha) = conv(x, edge_index, return_attention_weights=True)
    matrix = to_torch_sparse_tensor(edge_index.flip(0), size=11, layout=layout)
    for adjacency in (matrix, EdgeIndex(edge_index), conv.plan(edge_index), edge_index.int()):
        assert_close(conv(x, adjacency), expected, torch.float32)
    assert_close(conv(x.to_sparse_csr(), edge_index), expected, torch.float32)
    if layout == torch.sparse_coo:
        _, (weights, _) = conv(x, matrix, return_attention_weights=True)
        dense = torch.zeros(11, 11, 3).index_put((edges[1], edges[0]), alpha)
        assert_close(weights.to_dense(), dense, torch.float32)


@needs("torch_sparse")
@LAYERS
@pytest.mark.parametrize("options", [{}, {"edge_dim": 2, "add_self_loops": False}])
def test_sparse_tensor_equals_pyg(layer, options):
    from torch_sparse import SparseTensor

    x, (src, dst) = torch.randn(11, 6).double(), coalesce(random_edges(11, 11, 40))
    values = torch.randn(src.numel(), 2).double() if options else None
    matrix = SparseTensor(row=dst, col=src, value=values, sparse_sizes=(11, 11))
    pair = [kind(6, 5, 3, **options) for kind in (layer, pyg.GATConv)]
    assert_same_model(*pair, x, matrix)
    assert_close(*[conv(x, matrix, return_attention_weights=True)[1].to_dense() for conv in pair])


def test_returned_weights_are_the_dropped_ones_that_were_used(device):
    conv = GATConv(6, 5, 3, dropout=0.6).to(device)
    x = torch.randn(11, 6, device=device)
    out, ((src, dst), alpha) = conv(
        x, random_edges(11, 11, 40).to(device), return_attention_weights=True
    )
    messages = alpha.unsqueeze(2) * conv.lin(x).view(11, 3, 5)[src]
    assert_close(out, torch.zeros_like(out).index_add(0, dst, messages.flatten(1)), torch.float32)
    assert 0.4 < (alpha == 0).float().mean() < 0.8


def test_masks_and_hooks_on_linear_layers_equal_pyg():
    graph, mask = (torch.randn(11, 6), random_edges(11, 11, 40)), torch.randn(40).double()
    for modify in (
        lambda conv: set_masks(conv, mask, graph[1]),
        lambda conv: conv.lin.register_forward_hook(lambda _, __, out: out.tanh()),
    ):
        pair = [GATConv(6, 5, 3), pyg.GATConv(6, 5, 3)]
        for conv in pair:
            modify(conv)
        assert_same_model(*pair, *graph)


def test_the_output_can_be_edited_in_place():
    conv, graph = (
        GATConv(6, 5, bias=False).double(),
        (torch.randn(11, 6).double(), random_edges(11, 11, 40)),
    )
    assert_close(
        *[with_grads(act(conv(*graph)), conv.att_src) for act in (torch.relu_, torch.relu)]
    )


def test_inside_pygs_own_converters():
    def converted(layer):
        conv = layer((-1, -1), 4, add_self_loops=False)
        return pyg.to_hetero(Stack(conv), METADATA)

    def wrapped(layer):
        return pyg.HeteroConv({k: layer((-1, -1), 4, add_self_loops=False) for k in METADATA[1]})

    for build in (converted, wrapped):
        assert_same_model(build(GATConv), build(pyg.GATConv), *hetero_graph())


@LAYERS
def test_bad_input(layer):
    conv, x, edge_index = layer(6, 5, edge_dim=2), torch.randn(4, 6), torch.tensor([[0], [1]])
    with pytest.raises(IndexError, match=r"edge_index holds the .*node 4"):
        conv(x, edge_index + 3)
    with pytest.raises(
        ValueError, match=r"edge_attr must have shape \[1, edge_dim\], got \[3, 2\]"
    ):
        conv(x, edge_index, torch.ones(3, 2))
    with pytest.raises(ValueError, match=r"size is \(4, 9\)"):
        conv(x, edge_index, size=(4, 9))
    with pytest.raises(ValueError, match=r"x must have shape \[nodes, 6\], got \[4, 5\]"):
        conv(x[:, :5], edge_index)
    with pytest.raises(ValueError, match="dropout must be between 0 and 1, got 6"):
        layer(6, 5, dropout=6)
