"""Each threshold picks the path that it names, and both paths give one answer."""

import math
from dataclasses import fields
from unittest.mock import patch

import pytest
import torch

from pyg_hetero_ext import kernels, nn, policy
from pyg_hetero_ext.graph.wiring import Wiring
from pyg_hetero_ext.kernels import dense, numba_kernels
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.numba_kernels import threads
from pyg_hetero_ext.kernels.torch_kernels import linear as by_job
from pyg_hetero_ext.nn import linear
from tests.helpers import METADATA, assert_close, hetero_graph, leaves, with_grads

SCANNING = {"scan_from": 1, "scan_width": 1, "max_density": 1}
# The threshold, a value that takes the path and one that does not, what only that path calls, and
# the settings under which the threshold decides.
THRESHOLDS = [
    ("longest_sum", 4, 10**6, (Csr, "pieces"), {}),
    ("longest_softmax", 3, 10**6, (Csr, "pieces"), {}),
    ("scan_from", 1, math.inf, (numba_kernels, "compress"), SCANNING),
    ("scan_width", 1, 7, (numba_kernels, "compress"), SCANNING),
    ("max_density", 1, 0.5, (numba_kernels, "compress"), SCANNING),
    ("compare_apart_from", math.inf, 1, (Wiring, "join"), {}),
    ("largest_weight", 1, math.inf, (by_job, "linear_forward"), {}),
    ("own_linear_from", 1, math.inf, (linear, "project"), {}),
    ("task_work", 1, 2**40, (threads, "_openmp"), {}),
    ("onednn_from", 1, 2**40, (torch.ops.mkldnn, "_linear_pointwise"), {"largest_weight": 1}),
    ("own_buffer_from", 2**40, 1, (torch.Tensor, "unsafe_split_with_sizes"), {}),
    ("huge_pages_from", 1, 2**40, (dense, "_ask_for_huge_pages"), {}),
]
# The Triton back end's own are forced by the tests of its jobs.
OF_TRITON = {"alone_from", "outer_programs", "outer_rows"}
OF_MESSAGES = {"fuse_messages_from", "piece_elements"}  # See nn/test_messages.py.
OF_TYPED_LINEARS = {"tiny_rows", "tiny_cells", "one_call_from"}  # See nn/test_hetero_linear.py.


def test_no_threshold_is_left_out():
    tested = {row[0] for row in THRESHOLDS} | OF_TRITON | OF_MESSAGES | OF_TYPED_LINEARS
    assert tested == {f.name for f in fields(policy.Policy)}


@pytest.mark.parametrize("row", THRESHOLDS, ids=lambda row: row[0])
def test_each_side_takes_its_path(monkeypatch, row):
    name, taken, passed, (owner, called), others = row
    if name == "onednn_from" and not dense._HAS_ONEDNN:
        pytest.skip("needs oneDNN")
    if name == "longest_sum":  # Numba's is compiled in.
        monkeypatch.setattr(kernels, "backend", lambda _: kernels.torch_kernels)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    limits = kernels.backend(torch.device("cpu")).POLICY
    for other, value in others.items():
        monkeypatch.setattr(limits, other, value)
    x, edges = leaves(hetero_graph(count=60), torch.float32)
    x = {kind: t.detach() for kind, t in x.items()}
    model = torch.nn.ModuleList([nn.HANConv(6, 4, METADATA, 2), torch.nn.Linear(4, 2)])

    def step():
        out = linear.apply_linear(model[1], "x", model[0](x, edges)["a"])
        return with_grads(out, list(model.parameters()))

    step()
    results = []
    for value in (taken, passed):
        monkeypatch.setattr(limits, name, value)
        original, calls = getattr(owner, called), []

        def spy(*given, original=original, calls=calls, **more):
            calls.append(1)
            return original(*given, **more)

        with patch.object(owner, called, spy):
            results.append(step())
        assert bool(calls) == (value == taken)
    assert_close(*results, torch.float32)
