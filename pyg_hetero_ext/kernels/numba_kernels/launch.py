"""A kernel as Python calls it: tensors are checked, and go to the compiled code as pointers."""

import inspect
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from pyg_hetero_ext.kernels.numba_kernels.compiler import c_function
from pyg_hetero_ext.kernels.numba_kernels.simd import Pointer
from pyg_hetero_ext.kernels.numba_kernels.threads import MAX_ARGUMENTS, Launch, run

# In a kernel, pointers; its caller passes contiguous tensors, or None. Floats share one dtype.
Floats = Annotated[Any, "floats"]
Ints = Annotated[Any, "int32"]
Doubles = Annotated[Any, "float64"]
Longs = Any  # Not an argument: kernels get tables of int64 by their address.
Real = Annotated[Any, "the bits of a float"]


def _pointer(dtype: torch.dtype) -> Pointer:
    return Pointer(getattr(types, str(dtype).removeprefix("torch.")))


@intrinsic
def real(_: Any, bits: Any) -> Any:
    """The float that a caller passed for an argument annotated ``Real``."""
    return types.float64(bits), lambda _, builder, __, values: builder.bitcast(
        values[0], ir.DoubleType()
    )


@intrinsic
def at_address(_: Any, address: Any, like: Any) -> Any:
    """A pointer to elements of the type of ``like``, which is a number or a pointer."""
    kind = like if isinstance(like, Pointer) else Pointer(like)
    return kind(types.int64, like), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(kind)
    )


def check_shape(x: Tensor, *shape: int) -> None:
    """Kernels read raw memory, so even a size that the layers have checked is checked again."""
    if x.shape != shape:
        raise ValueError(f"Expected a tensor of shape {list(shape)}, got {list(x.shape)}")


class _Binary(NamedTuple):
    function: Any
    address: int
    dtypes: list[torch.dtype]
    layout: struct.Struct


class Kernel:
    """``function(task, worker, tensors..., numbers...)``, compiled on first use for each dtype.

    ``worker`` is below the call's ``threads``, and no two running tasks share it.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.kinds = [p.annotation for p in inspect.signature(function).parameters.values()]
        self.compiled: dict[torch.dtype, _Binary] = {}

    def _specialise(self, dtype: torch.dtype) -> _Binary:
        pointers = {Floats: dtype, Ints: torch.int32, Doubles: torch.float64}
        dtypes = [pointers.get(kind) for kind in self.kinds]
        signature = [types.int64 if d is None else _pointer(d) for d in dtypes]
        function = c_function(self.function, *signature)
        words = "".join("d" if kind is Real else "q" for kind in self.kinds[2:])
        layout = struct.Struct(f"4q{words}{8 * (MAX_ARGUMENTS - len(words))}x")
        binary = _Binary(function, function.address, [d for d in dtypes if d], layout)
        return self.compiled.setdefault(dtype, binary)

    def __call__(
        self,
        tasks: int,
        dtype: torch.dtype,
        tensors: tuple[Tensor | None, ...],
        *numbers: float,
        threads: int = 0,
    ) -> None:
        _, address, dtypes, layout = self.compiled.get(dtype) or self._specialise(dtype)
        pointers = []
        for tensor, expected in zip(tensors, dtypes):
            if tensor is None:
                pointers.append(0)
            elif tensor.dtype is expected and tensor.is_cpu and tensor.is_contiguous():
                pointers.append(tensor.data_ptr())
            else:
                raise TypeError(
                    f"Expected a contiguous {expected} tensor on the CPU, got one of "
                    f"{tensor.dtype} on {tensor.device} with the strides {tensor.stride()}"
                )
        launch = Launch()
        layout.pack_into(launch, 0, 0, 0, tasks, address, *pointers, *numbers)
        run(launch, 1 if tasks < 2 else threads or torch.get_num_threads())
