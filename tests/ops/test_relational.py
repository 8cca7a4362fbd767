"""The relational product on both back ends, through RGCNConv, against dense matrices."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_hetero_ext import policy
from pyg_hetero_ext.kernels import lookup
from pyg_hetero_ext.nn import RGCNConv
from tests.helpers import (
    assert_close,
    dense_adjacencies,
    dense_weights,
    leaves,
    typed_edges,
    with_grads,
)

NORMS = {"mean": {}, "sum": {"aggr": "sum"}, "sym": {"norm": "sym"}, "node": {"norm": "node"}}


def dense_rgcn(conv, norm, x, edge_index, edge_type, edge_weight):
    x_src, x_dst = x if isinstance(x, tuple) else (x, x)
    if x_src is None or not x_src.is_floating_point():
        rows = torch.eye(conv.in_channels, dtype=torch.float64)
        x_src = x_dst = rows if x_src is None else rows[x_src]
    size = (x_src.size(0), x_dst.size(0))
    adjacency = dense_adjacencies(
        edge_index, edge_type, conv.num_relations, size, norm, edge_weight
    )
    weight = dense_weights(conv.weight, conv.comp)
    return (adjacency @ x_src @ weight).sum(0) + x_dst @ conv.root + conv.bias


def check(conv, norm, x, edges, weighted, dtype, device, prepare=lambda x: x):
    torch.nn.init.normal_(conv.bias)
    exact_conv = copy.deepcopy(conv.to(dtype)).double()
    weight = (torch.rand(edges[1].numel()) + 0.5).to(dtype) if weighted else None
    ours, exact = (
        leaves([x, *edges, weight], dtype, device),
        leaves([x, *edges, weight], torch.float64),
    )
    ours[0] = prepare(ours[0])
    if torch.is_tensor(x) and not ours[0].requires_grad:
        exact[0] = exact[0].detach()
    out = conv.to(device)(*ours)
    assert out.dtype == dtype
    expected = dense_rgcn(exact_conv, norm, *exact)
    assert_close(
        with_grads(out, [ours, list(conv.parameters())]),
        with_grads(expected, [exact, list(exact_conv.parameters())]),
        dtype,
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_normalisations(kernel_device, norm, weighted):
    conv = RGCNConv((7, 3), 5, 5, **NORMS[norm])
    x = (torch.randn(17, 7), torch.randn(11, 3))
    check(conv, norm, x, typed_edges(17, 11), weighted, torch.float32, kernel_device)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((7, 5), {}),
        ((7, 5), {"num_bases": 2}),
        ((45, 63), {"num_blocks": 9}),
        ((66, 80), {"num_blocks": 2}),
    ],
)
def test_weights_and_dtypes(kernel_device, dtype, sizes, options):
    conv = RGCNConv(*sizes, 5, **options)
    check(conv, "mean", torch.randn(17, sizes[0]), typed_edges(), True, dtype, kernel_device)


@pytest.mark.parametrize("num_bases", [None, 3])
@pytest.mark.parametrize("ids", [None, torch.arange(17) * 5 % 7], ids=["none", "node_ids"])
def test_featureless(kernel_device, dtype, ids, num_bases):
    conv = RGCNConv(17, 5, 5, num_bases, norm="sym")
    check(conv, "sym", ids, typed_edges(), ids is None, dtype, kernel_device)


@pytest.mark.parametrize(
    ("bases", "width", "frozen"), [(33, 3, "weight"), (33, 3, "comp"), (2, 70, None)]
)
def test_featureless_bases_beyond_one_tile(kernel_device, bases, width, frozen):
    conv = RGCNConv(40, width, 5, bases)  # The last nodes have no edges.
    if frozen:
        conv.get_parameter(frozen).requires_grad_(False)
    check(conv, "mean", None, typed_edges(), False, torch.float32, kernel_device)


@pytest.mark.parametrize("nodes", [20, 100], ids=["few_slots", "past_tritons_limit"])
def test_featureless_bases_with_shared_ids(kernel_device, nodes):
    ids, edges = torch.arange(nodes) % 2, typed_edges(nodes, nodes, 2 * nodes)
    check(RGCNConv(2, 5, 5, 2), "mean", ids, edges, False, torch.float32, kernel_device)


def test_an_id_that_very_many_nodes_share_keeps_its_gradients_digits(device):
    nodes = torch.arange(200_000, device=device)
    conv = RGCNConv(2, 4, 1, 2, root_weight=False).to(device)
    conv(nodes % 2, torch.stack([nodes, nodes]), 0 * nodes).mul(0.1).sum().backward()
    expected = 0.1 * 100_000 * conv.comp.detach().double().view(2, 1, 1).expand(2, 2, 4)
    assert_close(conv.weight.grad, expected, torch.float32)


def test_bases_in_several_groups(kernel_device, monkeypatch):
    monkeypatch.setattr(lookup, "_ENTRIES_AT_ONCE", 100)
    check(RGCNConv(17, 5, 5, 5), "mean", None, typed_edges(), True, torch.float64, kernel_device)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 5}])
def test_sparse_features(kernel_device, layout, options):
    x = torch.randn(17, 20) * (torch.rand(17, 20) < 0.2)
    conv = RGCNConv(20, 5, 5, **options)
    check(
        conv,
        "mean",
        x,
        typed_edges(),
        True,
        torch.float32,
        kernel_device,
        lambda x: x.detach().to_sparse(layout=layout),
    )


@pytest.mark.parametrize("density", [0, 0.002, 0.07, 1])
def test_dense_bags_of_words(dtype, density):
    x = torch.randn(301, 1801) * (torch.rand(301, 1801) < density)
    x[-1, -1] = -1
    edges = typed_edges(301, 301, 900)
    check(RGCNConv(1801, 5, 5), "mean", x, edges, True, dtype, "cpu", torch.Tensor.detach)


@pytest.mark.parametrize("size", [(0, 0, 0), (6, 6, 0), (0, 6, 0), (6, 0, 0), (1, 1, 5)])
def test_empty_and_tiny_graphs(kernel_device, size):
    x = (torch.randn(size[0], 7), torch.randn(size[1], 7))
    check(RGCNConv(7, 5, 5), "mean", x, typed_edges(*size), True, torch.float32, kernel_device)


def test_hubs_and_long_relations(kernel_device, monkeypatch):
    monkeypatch.setattr(policy.TRITON, "longest_sum", 8)  # Short pieces need several launches.
    edge_index, edge_type = typed_edges(400, 400, 3000, 4)
    edge_index[0, :900], edge_index[1, -900:] = 3, 5
    edge_type[:700], edge_type[-700:] = 0, 1
    x = torch.randn(400, 7)
    check(RGCNConv(7, 5, 4), "mean", x, (edge_index, edge_type), True, torch.float32, kernel_device)


@pytest.mark.parametrize("options", [{}, {"num_blocks": 2}])
def test_wide_weights_go_to_blas(monkeypatch, options):
    monkeypatch.setattr(policy.NUMBA, "largest_weight", 1)
    monkeypatch.setattr(policy.NUMBA, "huge_pages_from", 1)
    conv = RGCNConv(6, 4, 5, **options)
    check(conv, "mean", torch.randn(17, 6), typed_edges(), True, torch.float64, "cpu")


@pytest.mark.parametrize("largest_block", [1, 35])
def test_large_float32_products(monkeypatch, largest_block):
    monkeypatch.setattr(policy.NUMBA, "onednn_from", 1)
    monkeypatch.setattr(policy.NUMBA, "largest_weight", largest_block)
    check(RGCNConv(7, 5, 5), "mean", torch.randn(17, 7), typed_edges(), True, torch.float32, "cpu")


def test_a_hub_of_200_000_edges_keeps_its_digits(device):
    conv = RGCNConv(7, 5, 1, aggr="sum", root_weight=False).to(device)
    x = torch.full((200_000, 7), 0.1, device=device)
    sources = torch.arange(200_000, device=device)
    out = conv(x, torch.stack([sources, sources * 0]))
    assert_close(out[0], x.double().sum(0) @ conv.weight[0].double(), torch.float32)


def test_sym_is_the_matrix_form_on_undirected_relations():
    adjacency = (torch.rand(3, 9, 9) < 0.3).double()
    adjacency = (adjacency + adjacency.mT + torch.eye(9)).clamp(max=1)
    edge_type, dst, src = adjacency.nonzero().t()
    conv, x = RGCNConv(4, 5, 3, norm="sym").double(), torch.randn(9, 4).double()
    root_of_degree = torch.diag_embed(adjacency.sum(2) ** -0.5)
    expected = (root_of_degree @ adjacency @ root_of_degree @ x @ conv.weight).sum(
        0
    ) + x @ conv.root
    assert_close(conv(x, torch.stack([src, dst]), edge_type), expected)


def test_sym_gives_a_zero_degree_no_weight():
    conv = RGCNConv(2, 2, 1, norm="sym", root_weight=False)
    weight = torch.tensor([0.0, 4.0], requires_grad=True)
    out = conv(torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]]), edge_weight=weight)
    assert_close(out, torch.tensor([[0], [0], [1]]) * conv.weight[0].sum(0), torch.float32)
    assert torch.autograd.grad(out.sum(), weight)[0].isfinite().all()


@given(
    st.tuples(st.integers(0, 20), st.integers(0, 20), st.integers(0, 80), st.integers(1, 30)),
    st.sampled_from(list(NORMS)),
    st.sampled_from([{}, {"num_bases": 2}, {"num_blocks": 3}]),
    st.booleans(),
)
def test_any_graph(size, norm, options, weighted):
    conv = RGCNConv(6, 9, size[3], **NORMS[norm], **options)
    x = (torch.randn(size[0], 6), torch.randn(size[1], 6))
    check(conv, norm, x, typed_edges(*size), weighted, torch.float64, "cpu")


@pytest.mark.parametrize("featureless", [False, True])
def test_second_derivatives(kernel_device, featureless):
    conv = RGCNConv(7, 5, 3, num_bases=2, norm="sym").to(kernel_device, torch.float64)
    edges = [t.to(kernel_device) for t in typed_edges(7, 7, 20, 3)]

    def layer(x, edge_weight, weight, comp):
        arguments = (None if featureless else x, *edges, edge_weight)
        return torch.func.functional_call(conv, {"weight": weight, "comp": comp}, arguments)

    given = leaves(
        [torch.randn(7, 7), torch.rand(20) + 0.5, conv.weight, conv.comp],
        torch.float64,
        kernel_device,
    )
    assert torch.autograd.gradgradcheck(layer, given, fast_mode=True)
