"""Numerical kernels without autograd. This is the one place that picks a back end.

Both back ends export the same names:

- ``spmm(matrix, x, weight)``: a sparse matrix times a dense one;
- ``sddmm(matrix, a, b)``: ``a[row] . b[col]`` for each entry;
- ``segment_products(segments, left, weight, right, wanted)``: per-relation matmuls;
- ``attention_forward`` and ``attention_backward``;
- ``NAME``, ``SUPPORTS_HALF`` and ``TILE_ENTRIES``, the sparse entries worth taking at once.
"""

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType

import torch

from pyg_hetero_ext.kernels import torch_kernels


def backend(device: torch.device) -> ModuleType:
    """The kernels that serve tensors on ``device``."""
    kind = device.type
    return cpu_backend() if kind == "cpu" else _cuda_backend() if kind == "cuda" else torch_kernels


@functools.cache
def cpu_backend() -> ModuleType:
    return importlib.import_module("pyg_hetero_ext.kernels.numba_kernels")


@functools.cache
def _cuda_backend() -> ModuleType:
    if importlib.util.find_spec("triton") is None:
        warnings.warn(
            "Triton is not installed, so pyg_hetero_ext runs its slower torch kernels on CUDA.",
            stacklevel=2,
        )
        return torch_kernels
    return importlib.import_module("pyg_hetero_ext.kernels.triton_kernels")
