"""Launching kernels with little work on the host, which is what bounds small graphs."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# These may be rows of a topology, whose alignment changes with the number of edges.
_UNALIGNED = ("ptr", "col", "edge")
_dtype, _misalignment = operator.attrgetter("dtype"), (15).__and__


class Config(NamedTuple):
    """A kernel's compile-time arguments, in order, and its launch options."""

    constants: tuple[Any, ...]
    num_warps: int = 4
    num_stages: int = 1
    fuse_multiply_add: bool = True


class Kernel:
    """A Triton kernel that takes pointers, then scalars, then compile-time constants.

    Scalars, annotated ``tl.int32``, are not specialised on, so a graph of another size never causes
    a recompilation.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {n: p.annotation for n, p in inspect.signature(function).parameters.items()}
        self.jitted = triton.jit(
            function,
            do_not_specialize=[name for name, kind in kinds.items() if kind is tl.int32],
            do_not_specialize_on_alignment=[name for name in kinds if name in _UNALIGNED],
        )
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, programs: int, tensors: tuple[Tensor, ...], scalars: tuple[int, ...], config: Config
    ) -> None:
        if programs == 0:
            return
        addresses = [*map(Tensor.data_ptr, tensors)]
        device = tensors[0].get_device()
        key = (config, device, *map(_dtype, tensors), *map(_misalignment, addresses))
        binary = self.compiled.get(key)
        if binary is not None:
            stream = torch._C._cuda_getCurrentRawStream(device)
            head = (stream, binary.function, binary.packed_metadata, None, None, None)
            binary.run(programs, 1, 1, *head, *addresses, *scalars, *config.constants)
            return
        # Triton's own dispatch compiles, and returns the binary; its interpreter returns None.
        self.compiled[key] = self.jitted[(programs,)](
            *tensors,
            *scalars,
            *config.constants,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            enable_fp_fusion=config.fuse_multiply_add,
        )


@triton.jit
def _do_nothing(number: tl.int32) -> None:
    pass


def try_out(device: torch.device) -> None:
    """Raises unless Triton can compile, load and launch a kernel on this GPU."""
    with torch.cuda.device(device):
        _do_nothing[(1,)](0)


@triton.jit
def count_below(
    table: tl.tensor, low: tl.tensor, high: tl.tensor, bound: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """The first place from ``low`` to ``high`` where the sorted table reaches ``bound``."""
    widest = tl.max(high - low)
    while widest > 0:
        middle = low + (high - low) // 2
        searching = low < high
        below = searching & (tl.load(table + middle.to(tl.int64) * STRIDE, searching, 0) < bound)
        low, high = tl.where(below, middle + 1, low), tl.where(below, high, middle)
        widest //= 2
    return low


@functools.cache
def unused(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands in for an optional array that the kernel will not read."""
    return torch.empty(0, dtype=dtype, device=device)


def power_of_two(size: int, low: int, high: int) -> int:
    """The least power of two that holds ``size``, kept between ``low`` and ``high``."""
    return min(max(1 << max(size - 1, 0).bit_length(), low), high)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
