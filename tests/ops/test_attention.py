import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_hetero_ext import kernels
from pyg_hetero_ext.kernels.torch_kernels import attention as tiled
from pyg_hetero_ext.ops.attention import attend, attention_weights, make_logits
from pyg_hetero_ext.plan.adjacency import Adjacency
from pyg_hetero_ext.plan.graph import Graph, Options
from tests.helpers import (
    TOLERANCE,
    assert_close,
    dense_attention,
    error,
    leaves,
    random_edges,
    with_grads,
)


def graph_of(edge_index, size, device):
    graph = Graph(Options(*size))
    graph.add("edge_index", Adjacency(edge_index.to(device)), size)
    return graph


def check(edge_index, size, shape, dtype, device, dropout=0.0, edge=False, scale=1):
    heads, count = shape[0], edge_index.size(1)
    given = [torch.randn(size[0], *shape), *(scale * torch.randn(n, heads) for n in (*size, count))]
    given = [t.to(dtype) for t in given[: 3 + edge]]
    ours = leaves(given, dtype, device)
    logits = make_logits(*ours[:3], ours[3] if edge else None, 0.2, dropout)
    graph, kept = graph_of(edge_index, size, device), torch.ones(1)
    if dropout:
        numbers = torch.arange(count, dtype=torch.int32, device=device)
        kept = logits.kept(numbers).t().cpu().double() * logits.rescale()
    alpha = attention_weights(graph, logits)
    actual = with_grads(attend(graph, ours[0], logits), ours)

    def plain(dtype):
        inputs = leaves(given, dtype)
        out, weights = dense_attention(edge_index, *inputs, kept=kept.to(dtype))
        return [weights, *with_grads(out, inputs)]

    for found, exact, rounded in zip(
        [alpha, *actual], plain(torch.float64), plain(dtype), strict=True
    ):
        assert error(found, exact) <= max(TOLERANCE[dtype], 3 * error(rounded, exact))


@pytest.mark.parametrize(("dropout", "edge"), [(0, False), (0.6, True)])
@pytest.mark.parametrize("shape", [(3, 5), (3, 70)])
def test_matches_dense_softmax(kernel_device, dtype, shape, dropout, edge):
    edge_index = random_edges(7, 4, 90)  # The fifth destination has no neighbours.
    check(edge_index, (8, 5), shape, dtype, kernel_device, dropout, edge)


@pytest.mark.parametrize("scale", [30, 1e4, 1e30])
def test_huge_logits(kernel_device, scale):
    size, edge_index = (9, 6), torch.cartesian_prod(torch.arange(9), torch.arange(5)).t()
    values, src, dst = leaves(
        [torch.randn(9, 3, 5), scale * torch.randn(9, 3), torch.zeros(6, 3)],
        torch.float32,
        kernel_device,
    )
    out = attend(
        graph_of(edge_index, size, kernel_device),
        values,
        make_logits(values, src, dst, None, 0.2, 0),
    )
    exact = leaves([values, src, dst], torch.float64)
    found, expected = (
        with_grads(out, [values, src, dst]),
        with_grads(dense_attention(edge_index, *exact)[0], exact),
    )
    assert_close(found[:2], expected[:2], torch.float32)
    assert all(grad.isfinite().all() for grad in found)


def test_hubs_are_cut_and_merged(kernel_device, monkeypatch):
    monkeypatch.setattr(kernels.backend(kernel_device), "LONGEST_SOFTMAX", 7)
    monkeypatch.setattr(tiled, "_TILE_ELEMENTS", 50)
    check(random_edges(4, 4, 70), (5, 6), (3, 5), torch.float32, kernel_device, 0.6, True)


def test_a_hub_of_200_000_edges_keeps_its_digits(device):
    sources = torch.arange(200_000)
    edge_index = torch.stack([sources, sources * 0])
    values, src = torch.rand(200_000, 3, 5, device=device), torch.randn(200_000, 3, device=device)
    logits = make_logits(values, src, src[:1] * 0, None, 0.2, 0)
    out = attend(graph_of(edge_index, (200_000, 1), device), values, logits)
    alpha = torch.nn.functional.leaky_relu(src.double(), 0.2).softmax(0)
    assert_close(out[0], (alpha.unsqueeze(2) * values).sum(0), torch.float32)


@pytest.mark.parametrize("size", [(0, 0), (3, 0), (0, 3), (3, 3)])
def test_no_edges(kernel_device, size):
    check(random_edges(*size, 0), size, (3, 5), torch.float32, kernel_device)


@given(
    st.integers(1, 12),
    st.integers(1, 12),
    st.integers(0, 200),
    st.integers(1, 4),
    st.sampled_from([0, 0.3, 1]),
)
def test_any_graph(num_src, num_dst, count, heads, dropout):
    size = (num_src, num_dst)
    check(random_edges(*size, count), size, (heads, 3), torch.float64, "cpu", dropout, count % 2)


def test_dropout_masks_are_fair_and_independent():
    values, numbers = torch.ones(1, 8, 1), torch.arange(100_000, dtype=torch.int32)
    masks = [
        make_logits(values, values[..., 0], values[..., 0], None, 0.2, 0.6).kept(numbers)
        for _ in range(2)
    ]
    draws = torch.cat([*masks, masks[0].roll(1, 1)])
    assert (draws.mean(1) - 0.4).abs().max() < 0.007
    assert (draws.corrcoef() - torch.eye(24)).abs().max() < 0.015


def test_second_derivatives(kernel_device):
    graph = graph_of(random_edges(4, 3, 9), (4, 3), kernel_device)
    given = [torch.randn(shape) for shape in ((4, 3, 5), (4, 3), (3, 3), (9, 3))]

    def layer(values, *terms):
        torch.manual_seed(1)
        return attend(graph, values, make_logits(values, *terms, 0.2, 0.6))

    assert torch.autograd.gradgradcheck(
        layer, leaves(given, torch.float64, kernel_device), fast_mode=True
    )
