"""Dense float64 references, random graphs and comparisons."""

import importlib.util
import os

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
METADATA = (
    ["a", "b", "c"],
    [("a", "to", "b"), ("b", "to", "a"), ("a", "self", "a"), ("c", "to", "a"), ("b", "to", "c")],
)
SIZES = {"a": 13, "b": 9, "c": 5}


def needs(package):
    """Skips without an optional package, unless PYG_HETERO_REQUIRE_EXTRAS is set."""
    missing = importlib.util.find_spec(package) is None
    optional = "PYG_HETERO_REQUIRE_EXTRAS" not in os.environ
    return pytest.mark.skipif(missing and optional, reason=f"needs {package}")


def error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-3))


def assert_close(actual, expected, dtype=torch.float64):
    """Compares tensors, or dicts and lists of them, by the norm of the difference."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, dtype)
    elif expected is None:
        assert actual is None
    else:
        assert error(actual, expected) <= TOLERANCE[dtype]


def loss_of(out):
    """A scalar in which every output element has its own weight, whatever the order of dicts."""
    floats = [t for t in tree_leaves(out) if torch.is_tensor(t) and t.is_floating_point()]
    weights = [
        torch.arange(t.numel(), device=t.device).double().cos().view(t.shape) for t in floats
    ]
    return sum((t * weight).sum() for t, weight in zip(floats, weights))


def with_grads(out, inputs):
    inputs = [t for t in tree_leaves(inputs) if torch.is_tensor(t) and t.requires_grad]
    return [out, *torch.autograd.grad(loss_of(out), inputs, materialize_grads=True)]


def leaves(tensors, dtype, device="cpu"):
    """Copies that need gradients; indices are only moved."""

    def convert(t):
        if not torch.is_tensor(t):
            return t
        if not t.is_floating_point():
            return t.to(device)
        return t.detach().to(device, dtype).requires_grad_()

    return tree_map(convert, tensors)


def assert_same_model(ours, theirs, *args, dtype=torch.float64, device="cpu", **kwargs):
    """State dicts load both ways; outputs and all gradients agree with ``theirs`` in float64."""
    theirs.double()
    reference_inputs = leaves((args, kwargs), torch.float64)
    with torch.no_grad():
        theirs(*reference_inputs[0], **reference_inputs[1])  # Sizes lazy parameters.
        for name, parameter in theirs.named_parameters():
            if "bias" in name:
                parameter.normal_()
    ours.double().load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    ours.to(device, dtype)
    results = []
    for model, inputs in (
        (ours, leaves((args, kwargs), dtype, device)),
        (theirs, reference_inputs),
    ):
        named = sorted(model.named_parameters())
        parameters = [p for _, p in named if not torch.nn.parameter.is_lazy(p)]
        results.append(with_grads(model(*inputs[0], **inputs[1]), [inputs, parameters]))
    assert_close(*results, dtype)


class Stack(torch.nn.Module):
    """A convolution, then layers that act on each node."""

    def __init__(self, conv, *rest):
        super().__init__()
        self.conv, self.rest = conv, torch.nn.Sequential(*rest)

    def forward(self, x, edge_index):
        return self.rest(self.conv(x, edge_index))


def random_edges(num_src, num_dst, count):
    count = count if num_src and num_dst else 0
    return torch.stack([torch.randint(max(n, 1), (count,)) for n in (num_src, num_dst)])


def typed_edges(num_src=17, num_dst=17, count=90, relations=5):
    """Relation 0 has few sources, 1 has few destinations, and the last has no edges."""
    edge_index = random_edges(num_src, num_dst, count)
    edge_type = torch.randint(max(relations - 1, 1), (edge_index.size(1),))
    edge_index[0, edge_type == 0] //= 6
    edge_index[1, edge_type == 1] //= 6
    return edge_index, edge_type


def hetero_graph(widths=6, metadata=METADATA, sizes=SIZES, count=25):
    widths = widths if isinstance(widths, dict) else dict.fromkeys(metadata[0], widths)
    x = {kind: torch.randn(sizes[kind], widths[kind], dtype=torch.float64) for kind in metadata[0]}
    return x, {kind: random_edges(sizes[kind[0]], sizes[kind[2]], count) for kind in metadata[1]}


def dense_adjacencies(edge_index, edge_type, relations, size, norm, edge_weight=None):
    """[relations, destinations, sources], normalised as the docs state."""
    cells = (edge_type, edge_index[1], edge_index[0])
    zeros = torch.zeros(relations, size[1], size[0], dtype=torch.float64)
    counts = zeros.index_put(cells, zeros.new_ones(edge_type.numel()), accumulate=True)
    matrix = counts if edge_weight is None else zeros.index_put(cells, edge_weight, accumulate=True)
    if norm == "mean":
        return matrix / counts.sum(2, keepdim=True).clamp(min=1)
    if norm == "node":
        return matrix / counts.sum((0, 2), keepdim=True).clamp(min=1)
    if norm == "sym":
        degrees = matrix.sum(2, keepdim=True) * matrix.sum(1, keepdim=True)
        return matrix * torch.where(degrees > 0, degrees.clamp(min=1e-100) ** -0.5, 0)
    return matrix


def dense_weights(weight, comp=None):
    if comp is not None:
        return torch.einsum("rb,bio->rio", comp, weight)
    return weight if weight.dim() == 3 else torch.stack([torch.block_diag(*w) for w in weight])


def dense_attention(edge_index, values, src, dst, edge=None, slope=0.2, kept=1):
    """Softmax over a [destinations, edges] incidence matrix; returns the sums and the weights."""
    logit = src[edge_index[0]] + dst[edge_index[1]] + (0 if edge is None else edge)
    incoming = (edge_index[1] == torch.arange(dst.size(0))[:, None]).unsqueeze(2)
    masked = F.leaky_relu(logit, slope).masked_fill(~incoming, torch.finfo(logit.dtype).min)
    alpha = masked.softmax(1) * incoming * kept
    return torch.einsum("neh,ehc->nhc", alpha, values[edge_index[0]]), alpha.sum(0)
