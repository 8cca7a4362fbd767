"""Checks on arguments that read no tensor data, so they are cheap and compile away."""

from typing import Any

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def label(name: Any) -> str:
    """An argument's name; ``("x_dict", "paper")`` reads ``x_dict['paper']``."""
    return name if isinstance(name, str) else f"{name[0]}[{name[1]!r}]"


def check_tensor(name: Any, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{label(name)} must be a tensor, got {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"{label(name)} is on device {value.device}, expected {device}")


def check_index(name: Any, value: Any, device: torch.device | None = None) -> None:
    check_tensor(name, value, device)
    if value.dtype not in INDEX_DTYPES:
        raise TypeError(f"{label(name)} must have an integer dtype, got {value.dtype}")


def check_shape(name: Any, value: Tensor, *shape: int | str) -> None:
    """A string in ``shape`` names an axis of any size."""
    actual = value.shape
    fits = len(actual) == len(shape)
    for size, expected in zip(actual, shape, strict=False):
        fits = fits and (isinstance(expected, str) or size == expected)
    if not fits:
        wanted = ", ".join(str(size) for size in shape)
        raise ValueError(f"{label(name)} must have shape [{wanted}], got {list(actual)}")


def check_float(name: Any, value: Any, like: Tensor) -> None:
    """``value`` can be multiplied with ``like``: same device and, without autocast, same dtype."""
    check_tensor(name, value, like.device)
    if not value.is_floating_point():
        raise TypeError(f"{label(name)} must have a floating-point dtype, got {value.dtype}")
    if value.dtype != like.dtype and product_dtype(value) != product_dtype(like):
        raise TypeError(f"{label(name)} has dtype {value.dtype}, but the weights are {like.dtype}")


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matmul reads ``tensor``, given the autocast state."""
    kind = tensor.device.type
    if torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def check_positive(name: str, value: Any, lazy: bool = False) -> None:
    if not hasattr(value, "__index__") or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value <= 0 and not (lazy and value >= -1):
        raise ValueError(f"{name} must be positive{' or -1' if lazy else ''}, got {value}")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
