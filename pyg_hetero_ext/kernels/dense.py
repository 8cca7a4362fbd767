"""Dense products and buffers, which are plain torch on every back end."""

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGES_FROM = 2**23
_ONEDNN_FROM = 2**23  # Multiplications; fewer do not repay setting it up for a new shape.
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)


def empty(like: Tensor, *shape: int) -> Tensor:
    size = like.element_size() * torch.Size(shape).numel()
    if size < _HUGE_PAGES_FROM or not like.is_cpu:
        return like.new_empty(shape)
    # NumPy asks for huge pages, which makes first touching the memory far cheaper.
    storage = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
    return like.new_empty(0).set_(storage).resize_(shape)


def suits_onednn(rows: int, weight: Tensor) -> bool:
    """oneDNN multiplies float32 twice as fast as MKL does on AMD's processors."""
    large = rows * weight.size(-2) * weight.size(-1) >= _ONEDNN_FROM
    return large and _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    if not (suits_onednn(a.size(0), b) and torch.backends.mkldnn.enabled):
        return torch.mm(a, b, out=out)
    product = torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")
    return product if out is None else out.copy_(product)


def outer(a: Tensor, b: Tensor) -> Tensor:
    """``a.T @ b``. With a narrow ``b``, MKL is several times faster on the transposed product."""
    return (b.t() @ a).t().contiguous() if b.size(1) < 32 <= a.size(1) else a.t() @ b
