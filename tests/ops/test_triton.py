"""What the Triton back end promises besides right numbers."""

import gc
import importlib.util
import json
import os
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

from pyg_hetero_ext import kernels
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels.jobs import DST_NODES, SRC_NODES, Job, Layout, Scales

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")


@needs_triton
@pytest.mark.parametrize("arguments", ["--all 90", "75 80 86 89 120"])
def test_compiles_ahead_of_time(arguments):
    command = [sys.executable, "-m", "tests.ops.compile_kernels", *arguments.split()]
    output = subprocess.check_output(
        command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True
    )
    reports = [json.loads(line) for line in output.splitlines()]
    architectures = {int(word) for word in arguments.split() if word.isdigit()}
    if importlib.import_module("triton").__version__.startswith("3.3.0"):
        architectures.discard(120)  # It gets the torch kernels.
    compiled = {(report["architecture"], report["kernel"]) for report in reports}
    assert Counter(architecture for architecture, _ in compiled) == dict.fromkeys(architectures, 19)
    for report in reports:
        architecture = report["architecture"]
        if report["kernel"] == "sum_rows" and int(report["constants"]["WIDTH"]) in (64, 256):
            assert report["wide_loads"], report
        # A block may have 64 KB on sm_75, and at least 99 KB on any later card.
        assert report["shared"] <= (64 if architecture == 75 else 99) * 1024, report
        assert report["spilled"] <= 1024, report  # Half precision on sm_75 would spill 4 to 11 KB.
        assert not report["atomics"], report
        if report["kernel"] in ("multiply", "outer") and report["types"][0] != "*fp64":
            assert report["tensor_cores"] == (architecture >= 80), report
            assert report["wide_loads"] or report["constants"]["IN"] == "500", report
            assert report["spilled"] == 0 or architecture != 90, report


@needs_triton
def test_programs_go_with_their_layout_and_with_their_topology():
    from pyg_hetero_ext.kernels import triton_kernels
    from pyg_hetero_ext.kernels.triton_kernels.program import Program

    def programs():
        return sum(type(found) is Program for found in gc.get_objects())

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, edges = torch.ones(2, 1, device=device), torch.tensor([[0, 1], [1, 0]], device=device)
    topology = Topology(*kernels.torch_kernels.sort_edges(edges, [0, 2], None))
    gc.collect()
    before = programs()
    for _ in range(3):
        layout = Layout([Job(SRC_NODES, 0, DST_NODES, 0, (), (1, 1, 1), relation=0)], [1])
        with mock.patch("pyg_hetero_ext.kernels.triton_kernels.launch.Kernel.__call__"):
            triton_kernels.linear_forward(layout, topology, [x], [2], x.dtype, Scales(), None)
    gc.collect()
    assert programs() == before + 1
    del topology
    assert programs() == before


def test_importing_the_layers_loads_neither_triton_nor_matplotlib():
    script = (
        "import sys, torch_geometric; before = set(sys.modules); import pyg_hetero_ext.nn;"
        "print([m for m in set(sys.modules) - before if 'triton' in m or 'matplotlib' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
