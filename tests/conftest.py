import gc
import importlib
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch_geometric
from hypothesis import HealthCheck, settings

from pyg_hetero_ext import kernels

HAS_CUDA = torch.cuda.is_available()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# With pyg-lib, PyG's RGCNConv departs from its documented formula.
torch_geometric.backend.use_segment_matmul = False
torch_geometric.typing.WITH_SOFTMAX = False  # pyg-lib's has no float64.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all of torch and thousands of tests.


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report what is still alive at exit.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if HAS_CUDA else ["cpu"])
def device(request):
    return torch.device(request.param)


def keep_comparisons_boolean(monkeypatch):
    """Triton's interpreter turns a scalar comparison into integers when it broadcasts it.

    Triton 3.9 then refuses the result as a mask.
    """
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def keep_dtype(builder, *arguments):
        result = splat(builder, *arguments)
        if any(
            getattr(getattr(given, "data", None), "dtype", None) == "bool" for given in arguments
        ):
            result.data = result.data.astype(bool)
        return result

    monkeypatch.setattr(InterpreterBuilder, "create_splat", keep_dtype)


@pytest.fixture(params=["cpu", "torch", *(["cuda", "torch_cuda"] if HAS_CUDA else ["interpreter"])])
def kernel_device(request, monkeypatch):
    """Each back end in turn, with fresh memory filled with NaN so that unwritten cells show."""
    if "torch" in request.param:
        monkeypatch.setattr(kernels, "backend", lambda _: kernels.torch_kernels)
    if request.param == "interpreter":
        pytest.importorskip("triton")
        triton_kernels = importlib.import_module("pyg_hetero_ext.kernels.triton_kernels")
        monkeypatch.setattr(kernels, "backend", lambda _: triton_kernels)
        keep_comparisons_boolean(monkeypatch)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deterministic.*")
        yield torch.device("cuda" if "cuda" in request.param else "cpu")
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    interpreted = request.node.callspec.params.get("kernel_device") == "interpreter"
    if interpreted and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter has no working bfloat16")
    return request.param


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """A writable copy of one data set from the folder that PYG_HETERO_DATA names."""

    def copy(name):
        if "PYG_HETERO_DATA" not in os.environ:
            pytest.skip("set PYG_HETERO_DATA to test on real data")
        root = tmp_path_factory.getbasetemp() / name
        if not root.exists():
            source = Path(os.environ["PYG_HETERO_DATA"], name)
            shutil.copytree(source, root, copy_function=shutil.copyfile)
            for folder in (root, *filter(Path.is_dir, root.rglob("*"))):
                folder.chmod(0o755)
        return str(root)

    return copy


# Between them, each threshold is met from both sides, whatever the size of the graph.
REGIMES = {
    "default": {},
    "large": {
        "longest_softmax": 3,
        "scan_from": 1,
        "scan_width": 1,
        "max_density": 1,
        "compare_apart_from": 1,
        "own_linear_from": 1,
        "tiny_rows": 0,
        "task_work": 16,
        "own_buffer_from": 1,
        "huge_pages_from": 1,
        "fuse_messages_from": 1,
        "piece_elements": 100,
    },
    "blas": {"largest_weight": 1, "onednn_from": 1, "max_density": 0},
    "torch": {"longest_sum": 4, "longest_softmax": 3},
}


@pytest.fixture(params=REGIMES)
def regime(request, monkeypatch):
    """The thresholds, the back end and the threads under which layers run on the CPU."""
    if request.param == "torch":
        monkeypatch.setattr(kernels, "backend", lambda _: kernels.torch_kernels)
    for name, value in REGIMES[request.param].items():
        monkeypatch.setattr(kernels.backend(torch.device("cpu")).POLICY, name, value)
    threads = torch.get_num_threads()
    torch.set_num_threads(2 if request.param == "large" else 1)
    yield request.param
    torch.set_num_threads(threads)
