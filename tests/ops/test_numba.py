"""What the Numba back end promises besides right numbers on small inputs."""

import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_hetero_ext import policy
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.kernels import dense, numba_kernels, torch_kernels
from pyg_hetero_ext.kernels.csr import Csr
from pyg_hetero_ext.kernels.numba_kernels import pool, threads
from pyg_hetero_ext.nn import GATConv, HeteroConv, RGCNConv, SAGEConv
from pyg_hetero_ext.ops import segment_matmul
from tests.helpers import assert_close, leaves, random_edges, typed_edges, with_grads
from tests.ops import test_attention, test_relational

WIDTHS = st.sampled_from([1, 3, 4, 5, 8, 9, 16, 17, 31, 33, 48, 49, 64, 65, 100, 130])
DTYPES = st.sampled_from([torch.float32, torch.float64])


@pytest.fixture
def threaded(monkeypatch):
    """Three threads, and tasks so small that every kernel has several."""
    monkeypatch.setattr(policy.NUMBA, "task_work", 16)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@given(WIDTHS, WIDTHS, st.integers(0, 400), DTYPES, st.sampled_from([None, 3]), st.booleans())
def test_any_widths(threaded, width_in, width_out, edges, dtype, num_bases, featureless):
    conv = RGCNConv(40 if featureless else width_in, width_out, 5, num_bases)
    x = None if featureless else torch.randn(40, width_in)
    test_relational.check(conv, "mean", x, typed_edges(40, 40, edges), True, dtype, "cpu")


@given(st.sampled_from([1, 4, 8, 9, 16, 17, 35]), WIDTHS, DTYPES, st.booleans())
def test_any_heads(threaded, heads, channels, dtype, extras):
    edges, shape = random_edges(9, 7, 60), (heads, channels)
    test_attention.check(edges, (10, 8), shape, dtype, "cpu", 0.4 * extras, extras)


@given(st.integers(1, 40), WIDTHS, st.sampled_from([torch.half, torch.float, torch.double]))
def test_scan_finds_every_non_zero(threaded, rows, width, dtype):
    x = (torch.randn(rows, width) * (torch.rand(rows, width) < 0.2)).to(dtype)
    x[-1, -1] = torch.inf
    expected = x.to_sparse_csr()
    found = numba_kernels.compress(x, 1)
    assert found.ptr.tolist() == expected.crow_indices().tolist()
    assert found.col.tolist() == expected.col_indices().tolist()
    assert torch.equal(found.value, expected.values())
    assert numba_kernels.compress(x, 0) is None


@given(st.integers(1, 200), st.integers(1, 9), st.sampled_from([1, 7, 50, 10**5, 2**31 - 2]))
def test_edges_come_in_the_order_of_a_stable_sort(threaded, count, relations, nodes):
    pairs, edge_type = torch.randint(nodes, (2, count)), torch.randint(relations, (count,))

    def lists(backend):
        found = Topology(*backend.sort_edges(pairs, [0] * relations + [count], edge_type))
        matrices = [found.matrix(side) for side in (0, 1)]
        rows = [t.tolist() for matrix in matrices for t in (matrix.ptr, matrix.col, matrix.edge)]
        return rows, found.pairs().tolist(), found.starts, found.bounds

    assert lists(numba_kernels) == lists(torch_kernels)


def steps():
    x, edges = leaves(torch.randn(300, 20), torch.float32), typed_edges(300, 300, 5000)
    calls = [(RGCNConv(20, 20, 5), edges), (GATConv(20, 5, 4), edges[:1])]
    return lambda _=None: [
        t for conv, graph in calls for t in with_grads(conv(x, *graph), [x, *conv.parameters()])
    ]


@pytest.mark.parametrize("has_openmp", [True, False])
def test_bits_do_not_depend_on_the_schedule_or_on_openmp(threaded, monkeypatch, has_openmp):
    step = steps()
    first = step()
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=(3,)) as callers:
        others = list(callers.map(step, range(6)))
    for other in [*others, step()]:
        assert all(map(torch.equal, first, other))


def meet_two_helpers():
    pool.share(threading.Barrier(3).wait, 30, 2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_helpers_of_its_own():
    meet_two_helpers()
    child = multiprocessing.get_context("fork").Process(target=meet_two_helpers)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_an_interrupted_launch_waits_for_its_helpers():
    caller, begun, finished = threading.current_thread(), threading.Event(), []

    def work(_):
        if threading.current_thread() is caller:
            begun.wait(30)
            raise KeyboardInterrupt
        begun.set()
        time.sleep(0.05)
        finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        pool.share(work, None, 1)
    assert finished


def test_large_results_and_gradients_have_resizable_storage_of_their_own():
    x = torch.randn(2**15, 64, requires_grad=True)
    out = RGCNConv(64, 64, 2)(x, torch.tensor([[0], [1]]), torch.tensor([1]))
    out.sum().backward()
    kinds = [("a", name, "a") for name in "rs"]
    conv = HeteroConv({kind: SAGEConv(1024, 1024) for kind in kinds})
    edges = dict.fromkeys(kinds, torch.tensor([[0], [1]]))
    conv({"a": torch.randn(2, 1024)}, edges)["a"].sum().backward()
    for tensor in (out.detach(), x.grad, *(p.grad for p in conv.parameters() if p.dim() == 2)):
        before = tensor.clone()
        assert torch.equal(tensor.resize_(2, *before.shape)[0], before)
        assert tensor.untyped_storage().nbytes() == 2 * before.nbytes
        assert tensor.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux")
def test_a_large_buffer_asks_for_huge_pages():
    buffer = dense.empty(torch.ones(1), 2**24)
    pattern = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    areas = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
    for address in (buffer.data_ptr(), buffer[-1].data_ptr()):
        (flags,) = [f for start, end, f in areas if int(start, 16) <= address < int(end, 16)]
        assert "hg" in flags.split()


def test_long_rows_keep_their_digits():
    x, weight = torch.full((3, 30_000), 0.1), torch.full((1, 30_000, 2), 0.7)
    out = segment_matmul(x, torch.tensor([0, 3]), weight)
    assert_close(out, x.double() @ weight[0].double(), torch.float32)


def test_a_hub_of_equal_terms_keeps_its_digits_and_its_infinities():
    sources = torch.arange(100_000)
    edge_index, x = torch.stack([sources, sources * 0]), torch.full((100_000, 1), 0.1)
    gat = GATConv(1, 3, add_self_loops=False)
    assert_close(gat(x, edge_index)[0], gat.lin(x[0]), torch.float32)
    x[5] = torch.inf
    assert RGCNConv(1, 1, 1)(x, edge_index)[0].isinf()


def test_gradients_without_memory_of_their_own():
    conv, x, edges = (
        RGCNConv(3, 2, 5, root_weight=False, bias=False),
        torch.randn(17, 3),
        typed_edges(),
    )
    conv(x, *edges).sgn().sum().backward()
    assert not conv.weight.grad.any()
    rows = torch.tensor([1, 4])
    sparse = torch.nn.functional.embedding(rows, conv(x, *edges), sparse=True)
    assert_close(*[with_grads(out, conv.weight) for out in (sparse, conv(x, *edges)[rows])])


@pytest.mark.parametrize(
    ("ptr", "col", "message"),
    [([0, 1, 2], [0, 9], "column 9"), ([0, 5, 2], [0, 1], "row length -3")],
)
def test_a_malformed_sparse_matrix_is_refused(ptr, col, message):
    x = torch.sparse_csr_tensor(ptr, col, [1.0, 1.0], (2, 3), check_invariants=False)
    with pytest.raises(IndexError, match=f"x holds the {message}"):
        RGCNConv(3, 2, 1)(x, torch.tensor([[0], [1]]))


def test_a_selection_past_the_index_limit_is_refused():
    row = Csr(torch.tensor([0, 2**16], dtype=torch.int32), torch.zeros(2**16, dtype=torch.int32), 1)
    with pytest.raises(ValueError, match="needs 4,295,032,832 sparse entries"):
        row.select(torch.zeros(2**16 + 1, dtype=torch.int32))


def test_a_swapped_weight_is_refused():
    conv = RGCNConv(3, 2, 5)
    conv.weight = torch.nn.Parameter(conv.weight[:2].detach())
    with pytest.raises(ValueError, match="2 relations, not 5"):
        conv(torch.randn(17, 3), *typed_edges())


CHECK = """
import torch
from pyg_hetero_ext import kernels, nn
from tests.helpers import random_edges, typed_edges
from tests.ops import test_attention, test_relational

for width in (3, 8, 21, 70):
    conv, x = nn.RGCNConv(width, width, 5), torch.randn(17, width)
    test_relational.check(conv, "mean", x, typed_edges(), True, torch.float32, "cpu")
    test_attention.check(random_edges(7, 4, 40), (8, 5), (9, width), torch.float32, "cpu", 0.5)
print(kernels.backend(x.device).NAME)
"""


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, "numba"),
        ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}, "numba"),
        ({"NUMBA_DISABLE_JIT": "1"}, "torch"),
    ],
    ids=["baseline", "avx2", "no_jit"],
)
def test_other_processors(settings, name):
    if "NUMBA_CPU_FEATURES" in settings and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("needs AVX2")
    output = subprocess.check_output([sys.executable, "-c", CHECK], env=os.environ | settings)
    assert output.split()[-1].decode() == name


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    monkeypatch.setattr(numba_kernels.scan._scan, "compiled", {})
    assert numba_kernels.compress(torch.tensor([[0.0, 2.0]]), 1).col.tolist() == [1]
