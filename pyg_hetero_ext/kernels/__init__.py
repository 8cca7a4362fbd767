"""Numerical kernels without autograd. This is the one place that picks a back end.

Numba serves the CPU, Triton serves CUDA, and plain torch the rest. All export the same names:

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
import importlib.util
import warnings
from types import ModuleType

import torch

from pyg_hetero_ext.kernels import torch_kernels


def backend(device: torch.device) -> ModuleType:
    """The kernels that serve tensors on ``device``."""
    kind = device.type
    return _cpu_backend() if kind == "cpu" else _cuda_backend() if kind == "cuda" else torch_kernels


def may_use_half(device: torch.device) -> bool:
    """Whether the back end could have ``SUPPORTS_HALF``; traced code can ask this."""
    return device.type == "cuda"


@functools.cache
def _cpu_backend() -> ModuleType:
    if importlib.import_module("numba").config.DISABLE_JIT:
        return torch_kernels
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
