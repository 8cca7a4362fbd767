"""The choice of back end, on simulated devices and tool chains."""

import contextlib
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import kernels, nn
from tests.conftest import keep_comparisons_boolean
from tests.helpers import assert_same_model, typed_edges

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CACHES = (kernels._cpu_backend, kernels._backend, kernels._warn_once)


@pytest.fixture(autouse=True)
def _fresh_choice(monkeypatch):
    monkeypatch.delenv(kernels.SETTING, raising=False)
    for cache in CACHES:
        cache.cache_clear()
    yield
    for cache in CACHES:
        cache.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    """Simulates GPUs of these capabilities, with a working tool chain."""
    triton = pytest.importorskip("triton")
    from pyg_hetero_ext.kernels import triton_kernels

    def simulate(*capabilities, version="3.6.0"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: capabilities[d.index])
        monkeypatch.setattr(triton, "__version__", version)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setenv("CC", "cc")
        if not torch.cuda.is_available():  # The trial then runs in the interpreter.
            monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        else:
            monkeypatch.setattr(triton_kernels.launch, "try_out", lambda _: None)

    return simulate


def served(*devices):
    """Each device's kit, and the warnings of asking twice."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kits = [kernels.backend(device) for device in devices]
        assert kits == [kernels.backend(device) for device in devices]
    return kits, [str(warning.message) for warning in caught]


def assert_falls_back(device, cause):
    kit, reason = kernels.choose(device)
    assert kit is kernels.torch_kernels and cause in reason and reason.endswith(".")
    kits, (message,) = served(device)
    assert kits == [kit] and reason in message


@pytest.mark.parametrize(
    ("capability", "version", "half"),
    [
        ((7, 0), "3.3.0", False),
        ((7, 5), "3.6.0", False),
        ((8, 0), "3.3.0", True),
        ((10, 0), "3.3.0+git96316ce5", True),
        ((12, 0), "3.3.1", True),
        ((12, 0), "3.10.0", True),
    ],
)
def test_triton_serves(machine, capability, version, half):
    machine(capability, version=version)
    kit, reason = kernels.choose(GPU)
    assert kit.NAME == "triton" and kit.SUPPORTS_HALF is half
    assert version in reason and "sm_{}{}".format(*capability) in reason
    assert served(GPU) == ([kit], [])


@pytest.mark.parametrize(
    ("capability", "version", "cause"),
    [
        ((6, 1), "3.6.0", "sm_61"),
        ((8, 0), "3.2.0", "Triton 3.3.0 or later"),
        ((12, 0), "3.3.0", "Triton 3.3.1 or later"),
        ((12, 0), "3.3.0+git96316ce5", "Triton 3.3.1 or later"),
    ],
)
def test_triton_cannot_compile_for_the_gpu(machine, capability, version, cause):
    machine(capability, version=version)
    assert_falls_back(GPU, cause)


def test_gpus_of_one_machine_differ(machine):
    machine((8, 6), (7, 5), (12, 0), (12, 0), version="3.3.0")
    kits, messages = served(*[torch.device("cuda", at) for at in range(4)])
    assert [kit.NAME for kit in kits] == ["triton", "triton", "torch", "torch"]
    assert [kit.SUPPORTS_HALF for kit in kits] == [True, False, False, False]
    assert len(messages) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs in Triton's interpreter")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_below_sm_80_kernels_get_float32_for_half_precision(machine, monkeypatch, half):
    machine((7, 5))
    kit, dtypes = kernels.choose(GPU).kit, set()
    launch = kit.launch.Kernel.__call__

    def spy(kernel, programs, tensors, *rest):
        dtypes.update(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        launch(kernel, programs, tensors, *rest)

    monkeypatch.setattr(kernels, "backend", lambda _: kit)
    monkeypatch.setattr(kit.launch.Kernel, "__call__", spy)
    keep_comparisons_boolean(monkeypatch)
    x, (edges, types) = torch.randn(17, 6), typed_edges()
    assert_same_model(nn.RGCNConv(6, 4, 5), pyg.RGCNConv(6, 4, 5), x, edges, types, dtype=half)
    assert_same_model(nn.GATConv(6, 4, 2), pyg.GATConv(6, 4, 2), x, edges, dtype=half)
    assert dtypes == {torch.float32}


def test_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.3.0")
    assert_falls_back(GPU, "ROCm")


def test_triton_is_not_installed(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_falls_back(GPU, "not installed")


@pytest.mark.skipif(sys.platform != "linux", reason="Triton for Windows brings its own")
def test_no_c_compiler(machine, monkeypatch, tmp_path):
    machine((8, 0))
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_falls_back(GPU, "C compiler")


def test_triton_fails_its_trial(machine, monkeypatch):
    def fail(_):
        raise subprocess.CalledProcessError(1, "gcc")  # As without Python's headers.

    machine((8, 0))
    monkeypatch.setattr("pyg_hetero_ext.kernels.triton_kernels.launch.try_out", fail)
    assert_falls_back(GPU, "Command 'gcc' returned non-zero")


def test_devices_that_have_no_faster_kernels_get_no_warning():
    assert served(CPU, torch.device("mps")) == (
        [kernels.choose(CPU).kit, kernels.torch_kernels],
        [],
    )
    assert "Numba" in kernels.choose(CPU).reason
    assert "mps" in kernels.choose(torch.device("mps")).reason


def test_the_setting_picks_the_torch_kernels(monkeypatch):
    monkeypatch.setenv(kernels.SETTING, "torch")
    assert served(CPU, GPU) == ([kernels.torch_kernels] * 2, [])
    assert kernels.SETTING in kernels.choose(CPU).reason


def test_the_setting_insists_on_a_fast_back_end(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.3.0")
    monkeypatch.setenv(kernels.SETTING, "triton")
    assert kernels.backend(CPU).NAME == "numba"
    with pytest.raises(RuntimeError, match=r"PYG_HETERO_BACKEND=triton .*ROCm"):
        kernels.backend(GPU)


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv(kernels.SETTING, "cuda")
    with pytest.raises(ValueError, match=r"PYG_HETERO_BACKEND must be one of .*got 'cuda'"):
        kernels.backend(CPU)


WITHOUT_NUMBA = """
import torch
from pyg_hetero_ext import nn
from tests.helpers import typed_edges
from tests.ops import test_relational

for _ in range(2):
    conv, x = nn.RGCNConv(8, 8, 5), torch.randn(17, 8)
    test_relational.check(conv, "mean", x, typed_edges(), True, torch.float32, "cpu")
"""


def test_layers_run_where_numba_cannot_be_imported(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 2.2 or less.')")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", ".")])
    command, settings = [sys.executable, "-c", WITHOUT_NUMBA], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Numba needs NumPy 2.2 or less") == 1
