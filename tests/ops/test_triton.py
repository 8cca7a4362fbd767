"""What the Triton back end promises besides right numbers."""

import importlib.util
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch

from pyg_hetero_ext import kernels
from pyg_hetero_ext.nn import HANConv, RGCNConv
from tests.helpers import hetero_graph, loss_of, typed_edges

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")


@needs_triton
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiles_ahead_of_time(architecture):
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(architecture)]
    output = subprocess.check_output(
        command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True
    )
    reports = [json.loads(line) for line in output.splitlines()]
    assert len({report["kernel"] for report in reports}) == 15
    for report in reports:
        if report["kernel"] == "sum_rows" and int(report["constants"]["WIDTH"]) in (64, 256):
            assert report["wide_loads"], report
        assert report["shared"] <= 99 * 1024, report  # The least that any sm_80 or later card has.
        assert not report["atomics"], report
        if report["kernel"] in ("multiply", "outer") and report["types"][0] != "*fp64":
            assert report["tensor_cores"], report
            assert report["wide_loads"] or report["constants"]["IN"] == "500", report
            assert report["spilled"] == 0 or architecture == 80, report


@pytest.fixture
def launches(monkeypatch):
    from pyg_hetero_ext.kernels import triton_kernels
    from pyg_hetero_ext.kernels.triton_kernels.launch import Kernel

    names = []
    monkeypatch.setattr(kernels, "backend", lambda _: triton_kernels)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *_: names.append(kernel.jitted.__name__))
    return names


@needs_triton
def test_launches_do_not_grow_with_the_relations(launches):
    for relations in (4, 400):
        launches.clear()
        x = torch.randn(60, 4, requires_grad=True)
        RGCNConv(4, 4, relations)(x, *typed_edges(60, 60, 800, relations)).sum().backward()
        assert launches.count("multiply") == 2
        assert len(launches) <= 9


@needs_triton
def test_edge_types_share_attention_launches(launches):
    x, edges = hetero_graph()
    loss_of(HANConv(6, 8, (list(x), list(edges))).double()(x, edges)).backward()
    assert (launches.count("_forward"), launches.count("_backward")) == (1, 1)


def test_cuda_without_triton_warns_once_and_uses_torch(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    kernels._cuda_backend.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = [kernels.backend(torch.device("cuda")).NAME for _ in range(2)]
    kernels._cuda_backend.cache_clear()
    assert names == ["torch", "torch"]
    assert len(caught) == 1


def test_importing_the_layers_loads_neither_triton_nor_matplotlib():
    script = (
        "import sys, torch_geometric; before = set(sys.modules); import pyg_hetero_ext.nn;"
        "print([m for m in set(sys.modules) - before if 'triton' in m or 'matplotlib' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
