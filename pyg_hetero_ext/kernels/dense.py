"""Dense products and buffers, which are plain torch on every back end."""

import math

import numpy as np
import torch
from torch import Tensor

from pyg_hetero_ext.tracing import worthwhile

_HUGE_PAGES_FROM = 2**23
_OWN_PRODUCT_FROM = 2**22  # Multiplications; fewer do not repay the longer way to the kernel.
_HAS_AVX = "AVX" in torch.backends.cpu.get_cpu_capability()
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def empty(like: Tensor, *shape: int) -> Tensor:
    size = like.itemsize * math.prod(shape)
    if size < _HUGE_PAGES_FROM or not like.is_cpu:
        return like.new_empty(shape)
    # NumPy asks for huge pages, which makes first touching the memory far cheaper.
    storage = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
    return like.new_empty(0).set_(storage).resize_(shape)


def beats_blas(rows: int, weight: Tensor) -> bool:
    """Whether to leave ``torch.mm``, whose MKL runs at half the rate on AMD's processors."""
    suitable = _HAS_AVX and weight.is_cpu and weight.dtype == torch.float32
    # A narrow product costs as much as one that fills a vector.
    cells = max(weight.size(0), 16) * max(weight.size(1), 16)
    return suitable and worthwhile(rows * cells >= _OWN_PRODUCT_FROM)


def matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    if beats_blas(a.size(0), b) and _HAS_ONEDNN and torch.backends.mkldnn.enabled:
        out.copy_(torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], ""))
    else:
        torch.mm(a, b, out=out)
