"""Dense products and buffers, which are plain torch on every back end."""

import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_hetero_ext import policy

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and (
    "AVX" in torch.backends.cpu.get_cpu_capability()
)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Coefficients, logits and running sums never go below float32."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def order_free_dtype(device: torch.device) -> torch.dtype:
    """So wide that neither the order nor the number of a sum's terms reaches a float32 result."""
    return torch.float32 if device.type == "mps" else torch.float64


def tanh_(x: Tensor) -> Tensor:
    """``tanh(x)``, perhaps in place. On the CPU, sigmoid is up to ten times as fast."""
    if not x.is_cpu or x.dtype is not torch.float32:
        return x.tanh_()
    half = x.mul_(2).sigmoid_()
    return (half.sub(0.5) if half.requires_grad else half.sub_(0.5)).mul_(2)


def _ask_for_huge_pages(buffer: Tensor) -> None:
    """They make first touching the memory far cheaper. Only Linux has them, and it may refuse."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is not None:
        start, lead = buffer.data_ptr(), buffer.data_ptr() % mmap.PAGESIZE
        _libc().madvise(
            ctypes.c_void_p(start - lead), ctypes.c_size_t(lead + buffer.nbytes), advice
        )


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def empty(like: Tensor, *shape: int) -> Tensor:
    buffer = like.new_empty(shape)
    if like.is_cpu and buffer.nbytes >= policy.NUMBA.huge_pages_from:
        _ask_for_huge_pages(buffer)
    return buffer


def upload(numbers: Sequence[Any] | np.ndarray, device: torch.device) -> Tensor:
    """An int32 table on ``device``. From pinned memory, the copy does not wait for a GPU."""
    table = torch.from_numpy(np.array(numbers, dtype=np.int32))
    return (
        table.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else table.to(device)
    )


def add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return total.index_add_(0, ids, rows)


def add_picked(total: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    return total.add_(rows.index_select(0, ids))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    suitable = _HAS_ONEDNN and b.is_cpu and b.dtype is torch.float32
    if suitable and a.size(0) * b.numel() >= policy.NUMBA.onednn_from:
        return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")
    return torch.mm(a, b)
