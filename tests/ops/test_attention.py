import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_hetero_ext import kernels
from pyg_hetero_ext.engine.batches import Batches, Relation, attention_weights
from pyg_hetero_ext.engine.tape import Tape, draw_keys
from pyg_hetero_ext.kernels.softmax import Logits
from pyg_hetero_ext.kernels.torch_kernels import attention as tiled
from pyg_hetero_ext.nn import AttentionTerm
from tests.helpers import (
    TOLERANCE,
    assert_close,
    dense_attention,
    error,
    leaves,
    random_edges,
    with_grads,
)


def attend(edge_index, values, own, att_src, att_dst, edge=None, dropout=0.0):
    """The sums [destinations, heads, channels], the attention weights, and the mask's keys."""
    ends = (values.flatten(1), own.flatten(1), edge_index.to(values.device), None, None)
    term = AttentionTerm(*ends, att_src, att_dst, 0.2, dropout, edge)
    batches = Batches(Tape(), [Relation(None, None, term)])
    out, (step,) = batches.run()[None, ()], batches.step_of
    return out.view(own.shape), attention_weights(step, [term], Tape())[0], step.keys


def mask(keys, count, dropout):
    """[heads, edges]: zero, or the factor of an edge that is kept."""
    logits = Logits(torch.ones(1).double(), None, None, 0.2, keys.cpu(), dropout, count)
    return logits.kept(torch.arange(count, dtype=torch.int32)) * logits.rescale()


def dense(edge_index, values, own, att_src, att_dst, edge=None, kept=1):
    terms = ((values * att_src).sum(2), (own * att_dst).sum(2))
    return dense_attention(edge_index, values, *terms, edge, kept=kept)


def operands(size, shape, count):
    vectors = [torch.randn(1, *shape) / shape[1] ** 0.5 for _ in size]
    return [*[torch.randn(nodes, *shape) for nodes in size], *vectors, torch.randn(count, shape[0])]


def check(edge_index, size, shape, dtype, device, dropout=0.0, edge=False):
    count = edge_index.size(1)
    given = [t.to(dtype) for t in operands(size, shape, count)[: 4 + edge]]
    ours = leaves(given, dtype, device)
    out, alpha, keys = attend(edge_index, *ours, dropout=dropout)
    kept = mask(keys, count, dropout).t() if dropout else torch.ones(1)

    def plain(dtype):
        inputs = leaves(given, dtype)
        out, weights = dense(edge_index, *inputs, kept=kept.to(dtype))
        return [weights, *with_grads(out, inputs)]

    for found, exact, rounded in zip(
        [alpha, *with_grads(out, ours)], plain(torch.float64), plain(dtype), strict=True
    ):
        assert error(found, exact) <= max(TOLERANCE[dtype], 3 * error(rounded, exact))


@pytest.mark.parametrize(("dropout", "edge"), [(0, False), (0.6, True)])
@pytest.mark.parametrize("shape", [(3, 5), (3, 70)])
def test_matches_dense_softmax(kernel_device, dtype, shape, dropout, edge):
    edge_index = random_edges(7, 4, 90)  # The fifth destination has no neighbours.
    check(edge_index, (8, 5), shape, dtype, kernel_device, dropout, edge)


@pytest.mark.parametrize("scale", [30, 1e4, 1e30])
def test_huge_logits(kernel_device, scale):
    edge_index = torch.cartesian_prod(torch.arange(9), torch.arange(5)).t()
    *given, edge = operands((9, 6), (3, 5), 45)
    ours = leaves([*given[:2], given[2] * 0, given[3] * 0, scale * edge], torch.float32, kernel_device)
    exact = leaves(ours, torch.float64)
    found = with_grads(attend(edge_index, *ours)[0], ours)
    expected = with_grads(dense(edge_index, *exact)[0], exact)
    assert_close(found[:2], expected[:2], torch.float32)
    assert all(grad.isfinite().all() for grad in found)


def test_hubs_are_cut_and_merged(kernel_device, monkeypatch):
    monkeypatch.setattr(kernels.backend(kernel_device).POLICY, "longest_softmax", 7)
    monkeypatch.setattr(tiled, "_TILE_ELEMENTS", 50)
    check(random_edges(4, 4, 70), (5, 6), (3, 5), torch.float32, kernel_device, 0.6, True)


def test_a_hub_of_200_000_edges_keeps_its_digits(device):
    sources = torch.arange(200_000)
    edge_index = torch.stack([sources, sources * 0])
    values, vector = torch.rand(200_000, 3, 5, device=device), torch.randn(1, 3, 5, device=device)
    out = attend(edge_index, values, values[:1] * 0, vector, vector)[0]
    alpha = torch.nn.functional.leaky_relu((values.double() * vector).sum(2), 0.2).softmax(0)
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
    masks = [mask(draw_keys(9, "cpu"), 100_000, 0.6) * 0.4 for _ in range(2)]
    draws = torch.cat([*masks, masks[0].roll(1, 1)])
    assert (draws.mean(1) - 0.4).abs().max() < 0.007
    assert (draws.corrcoef() - torch.eye(24)).abs().max() < 0.015


def test_second_derivatives(kernel_device):
    edge_index, given = random_edges(4, 3, 9), operands((4, 3), (3, 5), 9)

    def layer(*tensors):
        torch.manual_seed(1)
        return attend(edge_index, *tensors, dropout=0.6)[0]

    assert torch.autograd.gradgradcheck(
        layer, leaves(given, torch.float64, kernel_device), fast_mode=True
    )
