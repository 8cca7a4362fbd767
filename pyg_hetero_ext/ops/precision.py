"""The dtypes in which operators take their operands."""

import torch
from torch import Tensor

from pyg_hetero_ext.checks import product_dtype


def for_product(tensor: Tensor) -> Tensor:
    """``tensor`` as autocast would hand it to a matmul."""
    dtype = product_dtype(tensor)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Coefficients, logits and running sums never go below float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32
