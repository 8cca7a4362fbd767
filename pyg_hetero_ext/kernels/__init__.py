"""Numerical kernels without autograd. This is the one place that picks a back end.

Numba serves the CPU and Triton serves CUDA, where they can, and plain torch serves the rest. All
export the same names:

- ``sort_edges``, which makes the fields of a ``Topology``;
- ``linear_forward`` and ``linear_backward``, which run the jobs of ``jobs.py``;
- ``attention_forward`` and ``attention_backward``, for rows of up to ``longest_softmax`` edges;
- ``basis_products``: the slots of nodes without features, from a mix of bases;
- ``spmm(matrix, x, weight)``, a sparse matrix times a dense one, and ``sddmm(matrix, a, b)``;
- ``head_sums`` and ``head_dots``, the same two with a weight for each edge and head;
- ``additive_scores`` and ``additive_gradients``, for GATv2;
- ``matmul``; ``add_rows(total, ids, rows)``, which is ``index_add_`` for checked ids; and
  ``add_picked(total, rows, ids)``, which adds ``rows[ids]``;
- ``NAME``, ``POLICY`` and ``SUPPORTS_HALF``.

The torch kernels document the arguments.
"""

import functools
import importlib
import os
import shutil
import sys
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from pyg_hetero_ext.kernels import torch_kernels

SETTING = "PYG_HETERO_BACKEND"
_SETTINGS = ("auto", "numba", "triton", "torch")
_FAST = {"cpu": "numba", "cuda": "triton"}


class Choice(NamedTuple):
    """The kernels for a device, and a sentence that says why."""

    kit: ModuleType
    reason: str


def backend(device: torch.device) -> ModuleType:
    """The kernels that serve tensors on ``device``. They are chosen once for each device."""
    return _cpu_backend() if device.type == "cpu" else _backend(device)


def may_use_half(device: torch.device) -> bool:
    """Whether the back end could have ``SUPPORTS_HALF``; traced code can ask this."""
    return device.type == "cuda"


def choose(device: torch.device) -> Choice:
    """The fastest kernels that the device, the tool chain and ``PYG_HETERO_BACKEND`` allow."""
    setting, fast = _setting(), _FAST.get(device.type)
    if setting == "torch":
        return Choice(torch_kernels, f"{SETTING} asks for the torch kernels.")
    if fast is None:
        return Choice(torch_kernels, f"Only the torch kernels run on {device.type}.")
    try:
        choice = _for_cpu() if fast == "numba" else _for_gpu(device)
    except Exception as error:  # A broken tool chain can raise anything.
        detail = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
        choice = Choice(torch_kernels, f"{fast.capitalize()} does not work here ({detail}).")
    if setting == fast and choice.kit is torch_kernels:
        raise RuntimeError(f"{SETTING}={setting} cannot be obeyed on {device}. {choice.reason}")
    return choice


def _setting() -> str:
    setting = os.environ.get(SETTING) or "auto"
    if setting not in _SETTINGS:
        raise ValueError(f"{SETTING} must be one of {_SETTINGS}, got {setting!r}")
    return setting


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _for_cpu() -> Choice:
    numba = importlib.import_module("numba")
    if numba.config.DISABLE_JIT:
        return Choice(torch_kernels, "NUMBA_DISABLE_JIT turns Numba off.")
    return Choice(_load("numba_kernels"), f"Numba {numba.__version__} compiles for this CPU.")


def _for_gpu(device: torch.device) -> Choice:
    if torch.version.hip is not None:
        return Choice(torch_kernels, "The Triton kernels are written for NVIDIA GPUs, not ROCm.")
    major, minor = torch.cuda.get_device_capability(device)
    gpu = f"sm_{major}{minor}"
    if major < 7:
        return Choice(torch_kernels, f"Triton needs sm_70 or later, and this GPU is {gpu}.")
    try:
        version = importlib.import_module("triton").__version__
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        return Choice(torch_kernels, "Triton is not installed.")
    release = torch.torch_version.TorchVersion(version.partition("+")[0])
    # Triton 3.3.0 fails only at a matmul for such a GPU, which the trial below would not show.
    needed = "3.3.1" if major > 10 else "3.3.0"
    if release < needed:
        return Choice(torch_kernels, f"An {gpu} GPU needs Triton {needed} or later, not {version}.")
    # Triton's cache may hold the trial's launcher, and still lack those of other kernels.
    compilers = (os.environ.get("CC"), shutil.which("gcc"), shutil.which("clang"))
    if sys.platform == "linux" and not any(compilers):
        return Choice(torch_kernels, "Triton needs a C compiler: install gcc or clang, or set CC.")
    _load("triton_kernels.launch").try_out(device)
    reason = f"Triton {version} compiles for this {gpu} GPU"
    if major < 8:
        reason += ", which computes half precision in float32."
        return Choice(_load("triton_kernels.without_half"), reason)
    return Choice(_load("triton_kernels"), f"{reason}.")


@functools.cache
def _cpu_backend() -> ModuleType:
    return _backend(torch.device("cpu"))


@functools.cache
def _backend(device: torch.device) -> ModuleType:
    kit, reason = choose(device)
    if kit is torch_kernels and device.type in _FAST and _setting() != "torch":
        _warn_once(device.type, reason)
    return kit


@functools.cache
def _warn_once(kind: str, reason: str) -> None:
    warnings.warn(
        f"pyg_hetero_ext runs its slower torch kernels on {kind}. {reason} "
        f"{SETTING}=torch chooses them without this warning.",
        stacklevel=2,
    )
