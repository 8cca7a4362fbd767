from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_hetero_ext.ops import segment_matmul
from tests.helpers import assert_close, leaves, needs, with_grads


def reference(inputs, sizes, other, bias):
    parts = zip(inputs.split(sizes), other, bias)
    return torch.cat([rows @ weight + offset for rows, weight, offset in parts])


def check(sizes, width_in, width_out, dtype, device, ptr_device="cpu"):
    count = len(sizes)
    shapes = [(sum(sizes), width_in), (count, width_in, width_out), (count, width_out)]
    given = [torch.randn(shape).to(dtype) for shape in shapes]
    ptr = torch.tensor([0, *accumulate(sizes)], device=ptr_device)
    ours, exact = leaves(given, dtype, device), leaves(given, torch.float64)
    out = segment_matmul(ours[0], ptr, *ours[1:])
    assert out.dtype == dtype
    expected = reference(exact[0], sizes, *exact[1:])
    assert_close(with_grads(out, ours), with_grads(expected, exact), dtype)


@pytest.mark.parametrize("widths", [(7, 3), (40, 136)])
def test_matches_a_loop(kernel_device, dtype, widths):
    check([0, 300, 1, 0, 65, 0], *widths, dtype, kernel_device, kernel_device)


@pytest.mark.parametrize("sizes", [[0], [0, 0, 0]])
def test_zero_rows_are_accepted(kernel_device, sizes):
    check(sizes, 7, 3, torch.float32, kernel_device)


def test_long_segments_keep_their_digits(device):
    inputs, other = torch.rand(400_000, 32), torch.rand(2, 32, 32)
    results = []
    for dtype, where in ((torch.float32, device), (torch.float64, "cpu")):
        x, weight = leaves([inputs, other], dtype, where)
        out = segment_matmul(x, torch.tensor([0, 10, 400_000]), weight)
        results.append(torch.autograd.grad(out, weight, x))
    assert_close(*results, torch.float32)


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=30), st.integers(1, 20), st.integers(1, 20)
)
def test_any_sizes(sizes, width_in, width_out):
    check(sizes, width_in, width_out, torch.float64, "cpu")


def test_int32_ptr_and_strided_operands(kernel_device):
    inputs = torch.randn(14, 20, device=kernel_device).t()[::2, ::2]
    other = torch.randn(2, 3, 7, device=kernel_device).mT
    out = segment_matmul(inputs, torch.tensor([0, 9, 4, 9, 10], dtype=torch.int32)[::2], other)
    assert_close(out, reference(inputs.double(), [4, 6], other.double(), [0, 0]), torch.float32)


def test_second_derivatives(kernel_device):
    given = leaves(
        [torch.randn(5, 3), torch.randn(3, 3, 2), torch.randn(3, 2)], torch.float64, kernel_device
    )
    ptr = torch.tensor([0, 2, 2, 5])
    assert torch.autograd.gradgradcheck(
        lambda x, w, b: segment_matmul(x, ptr, w, b), given, fast_mode=True
    )


@needs("pyg_lib")
def test_matches_pyg_lib():
    import pyg_lib

    arguments = (
        torch.randn(9, 4),
        torch.tensor([0, 4, 9]),
        torch.randn(2, 4, 5),
        torch.randn(2, 5),
    )
    assert_close(segment_matmul(*arguments), pyg_lib.ops.segment_matmul(*arguments), torch.float32)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"ptr": torch.tensor([0, 7, 5])}, ValueError, "ptr decreases from 7 to 5"),
        ({"ptr": torch.tensor([1, 2, 5])}, ValueError, "ptr must run from 0 .* got 1 to 5"),
        ({"ptr": torch.tensor([0, 2, 6])}, ValueError, "5 rows of inputs, got 0 to 6"),
        ({"ptr": torch.tensor([0, 5])}, ValueError, r"ptr must have shape \[3\], got \[2\]"),
        ({"ptr": torch.tensor([0.0, 2, 5])}, TypeError, "ptr .* torch.float32"),
        ({"ptr": [0, 2, 5]}, TypeError, "ptr must be a tensor, got list"),
        ({"inputs": torch.ones(5, 4)}, ValueError, r"inputs .* got \[5, 4\]"),
        ({"inputs": torch.ones(5, 3).double()}, TypeError, "inputs has dtype torch.float64"),
        ({"inputs": torch.ones(5, 3, device="meta")}, ValueError, "inputs is on device meta"),
        ({"other": torch.ones(3, 2)}, ValueError, r"other .* got \[3, 2\]"),
        ({"bias": torch.ones(2)}, ValueError, r"bias must have shape \[2, 2\]"),
    ],
)
def test_bad_input(change, kind, message):
    good = {
        "inputs": torch.ones(5, 3),
        "ptr": torch.tensor([0, 2, 5]),
        "other": torch.ones(2, 3, 2),
    }
    with pytest.raises(kind, match=message):
        segment_matmul(**good | change)
