"""Compiling kernels, and running their tasks on torch's own threads.

Numba's thread pool would fight torch's for the cores, since idle OpenMP threads spin. A kernel is
a C function of a task, a worker and its arguments. Workers draw tasks from a counter, and a task
writes only its own results, so the schedule never changes them.
"""

import ctypes
import functools
import inspect
import struct
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from pyg_hetero_ext.kernels.numba_kernels.simd import TARGET, Pointer

# In a kernel, pointers; its caller passes contiguous tensors, or None. Floats share one dtype.
Floats = Annotated[Any, "floats"]
Ints = Annotated[Any, "int32"]
Doubles = Annotated[Any, "float64"]
Real = Annotated[Any, "the bits of a float"]

_MAX_ARGUMENTS = 36
_Job = ctypes.c_int64 * (4 + _MAX_ARGUMENTS)
_TASK_WORK = 2**14  # Vector operations, a few microseconds' worth: less is not worth a thread.
_TASKS_PER_THREAD = 8


def _pointer(dtype: torch.dtype) -> Pointer:
    return Pointer(getattr(types, str(dtype).removeprefix("torch.")))


def _compile(function: Any, *arguments: Any) -> Any:
    # Numba's disk cache watches only a function's own file, and processes that store two variants
    # under one name can mix them up. So each variant of each version gets a name of its own.
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    variant = zlib.crc32(sources + repr((arguments, TARGET)).encode())
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{variant:x}"
    compiler = functools.partial(numba.cfunc, types.void(*arguments), error_model="numpy")
    try:
        return compiler(cache=True)(named)
    except (RuntimeError, OSError):  # No folder for the cache can be written.
        return compiler()(named)


@intrinsic
def _draw(_: Any, counter: Any) -> Any:
    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), lower


@intrinsic
def _call(_: Any, address: Any, task: Any, worker: Any, arguments: Any) -> Any:
    """C passes pointers as it does integers, and a function ignores surplus arguments."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> None:
        word = ir.IntType(64)
        words = [builder.load(builder.gep(values[3], [word(at)])) for at in range(_MAX_ARGUMENTS)]
        signature = ir.FunctionType(ir.VoidType(), [word] * (2 + _MAX_ARGUMENTS))
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), [*values[1:3], *words])

    return types.none(address, task, worker, arguments), lower


@intrinsic
def real(_: Any, bits: Any) -> Any:
    """The float that a caller passed for an argument annotated ``Real``."""
    return types.float64(bits), lambda _, builder, __, values: builder.bitcast(
        values[0], ir.DoubleType()
    )


def _work(job: Any) -> None:
    """``job`` holds the next task, the next worker, the tasks, the kernel and its arguments."""
    worker, task = _draw(job + 1), _draw(job)
    while task < job[2]:
        _call(job[3], task, worker, job + 4)
        task = _draw(job)


@functools.cache
def _worker() -> Any:
    return _compile(_work, Pointer(types.int64))


@functools.cache
def _openmp() -> Any:
    """The entry point of the OpenMP library that torch has loaded, if it has this one."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel.restype = None
    return parallel


@functools.cache
def _serial() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_worker().address)


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def check_shape(x: Tensor, *shape: int) -> None:
    """Kernels read raw memory, so even a size that the layers have checked is checked again."""
    if x.shape != shape:
        raise ValueError(f"Expected a tensor of shape {list(shape)}, got {list(x.shape)}")


def count_tasks(work: int) -> int:
    """How many tasks to make of this many vector operations."""
    if work < 2 * _TASK_WORK:
        return 1
    return min(work // _TASK_WORK, _TASKS_PER_THREAD * torch.get_num_threads())


def count_threads(work: int) -> int:
    """One or all: an OpenMP team of another size would have to be built anew."""
    return 1 if work < 2 * _TASK_WORK else torch.get_num_threads()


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
        function = _compile(self.function, *signature)
        words = "".join("d" if kind is Real else "q" for kind in self.kinds[2:])
        layout = struct.Struct(f"4q{words}{8 * (_MAX_ARGUMENTS - len(words))}x")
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
        job = _Job()
        layout.pack_into(job, 0, 0, 0, tasks, address, *pointers, *numbers)
        threads = 1 if tasks < 2 else threads or torch.get_num_threads()
        if threads == 1:
            _serial()(job)
        elif parallel := _openmp():
            parallel(_worker().address, job, threads, 0)
        else:
            list(_pool(threads).map(_serial(), [job] * threads))
