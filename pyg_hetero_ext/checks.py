"""Checks on arguments. Those that read a tensor's data do nothing while code is traced."""

from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.tracing import is_traced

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


def check_heads(out_channels: int, heads: int) -> None:
    """For layers whose ``out_channels`` is the width of all heads together."""
    check_positive("out_channels", out_channels)
    check_positive("heads", heads)
    if out_channels % heads:
        raise ValueError(
            f"heads={heads} does not divide out_channels={out_channels}, the width of all "
            f"heads together; {out_channels // heads * heads + heads} would do"
        )


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_edge_weight(name: Any, edge_weight: Any, num_edges: int, device: torch.device) -> None:
    check_tensor(name, edge_weight, device)
    check_shape(name, edge_weight, num_edges)


def check_ranges(checks: list[tuple[Any, str, Tensor, int]]) -> None:
    """Each (argument, kind of id, ids, bound) lies in ``[0, bound)``; waits for the device once."""
    if is_traced():
        return
    checks = [check for check in checks if check[2].numel()]
    if not checks:
        return
    ends = torch.stack([end for _, _, ids, _ in checks for end in torch.aminmax(ids)]).tolist()
    for (name, kind, _, bound), low, high in zip(checks, ends[::2], ends[1::2], strict=True):
        if low < 0 or high >= bound:
            raise IndexError(
                f"{label(name)} holds the {kind} {low if low < 0 else high}, "
                f"outside the range [0, {bound})"
            )


def check_pointer(name: Any, ptr: Tensor, count: int) -> None:
    """A compressed axis rises from 0 to the ``count`` entries."""
    if is_traced():
        return
    check_ranges([(name, "row length", ptr.diff(), count + 1)])
    first, last = ptr[[0, -1]].tolist()
    if first != 0 or last != count:
        raise ValueError(
            f"The pointer of {label(name)} must run from 0 to its {count} entries, "
            f"got {first} to {last}"
        )


def check_sparse(name: Any, matrix: Tensor) -> None:
    """torch trusts the indices of a sparse matrix, and crashes on wrong ones."""
    if is_traced():
        return
    matrix = matrix.detach()
    if matrix.layout == torch.sparse_coo:
        ids = zip(("row", "column"), matrix._indices(), matrix.shape)
        check_ranges([(name, kind, index, bound) for kind, index, bound in ids])
        return
    if matrix.layout == torch.sparse_csr:
        ptr, index, kind, axis = matrix.crow_indices(), matrix.col_indices(), "column", 1
    elif matrix.layout == torch.sparse_csc:
        ptr, index, kind, axis = matrix.ccol_indices(), matrix.row_indices(), "row", 0
    else:
        raise TypeError(f"{label(name)} has the unsupported layout {matrix.layout}")
    check_shape(f"the pointer of {label(name)}", ptr, matrix.size(1 - axis) + 1)
    check_shape(f"the values of {label(name)}", matrix.values(), index.numel())
    check_pointer(name, ptr, index.numel())
    check_ranges([(name, kind, index, matrix.size(axis))])
