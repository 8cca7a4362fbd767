"""Running a kernel's tasks on torch's own threads.

Numba's thread pool would fight torch's for the cores, since idle OpenMP threads spin. Workers draw
tasks from a counter, and a task writes only its own results, so the schedule never changes them.
"""

import ctypes
import functools
from typing import Any

import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from pyg_hetero_ext.kernels.numba_kernels.compiler import c_function
from pyg_hetero_ext.kernels.numba_kernels.pool import share
from pyg_hetero_ext.kernels.numba_kernels.simd import Pointer
from pyg_hetero_ext.policy import NUMBA as POLICY

MAX_ARGUMENTS = 36
Launch = ctypes.c_int64 * (4 + MAX_ARGUMENTS)
_TASKS_PER_THREAD = 8


@intrinsic
def _draw(_: Any, counter: Any) -> Any:
    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), lower


@intrinsic
def _call(_: Any, address: Any, task: Any, worker: Any, arguments: Any) -> Any:
    """C passes pointers as it does integers, and a function ignores surplus arguments.

    Every argument must be 64 bits wide and no float: Apple's arm64 packs narrower ones on the
    stack, and floats travel in registers of their own.
    """

    def lower(_: Any, builder: Any, __: Any, values: Any) -> None:
        word = ir.IntType(64)
        words = [builder.load(builder.gep(values[3], [word(at)])) for at in range(MAX_ARGUMENTS)]
        signature = ir.FunctionType(ir.VoidType(), [word] * (2 + MAX_ARGUMENTS))
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), [*values[1:3], *words])

    return types.none(address, task, worker, arguments), lower


def _work(launch: Any) -> None:
    """``launch`` holds the next task, the next worker, the tasks, the kernel and its arguments."""
    worker, task = _draw(launch + 1), _draw(launch)
    while task < launch[2]:
        _call(launch[3], task, worker, launch + 4)
        task = _draw(launch)


@functools.cache
def _worker() -> Any:
    return c_function(_work, Pointer(types.int64))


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


def count_tasks(work: int) -> int:
    """How many tasks to make of this many vector operations."""
    if work < 2 * POLICY.task_work:
        return 1
    return min(work // POLICY.task_work, _TASKS_PER_THREAD * torch.get_num_threads())


def count_threads(work: int) -> int:
    """One or all: an OpenMP team of another size would have to be built anew."""
    return 1 if work < 2 * POLICY.task_work else torch.get_num_threads()


def run(launch: Any, threads: int) -> None:
    if threads == 1:
        _serial()(launch)
    elif parallel := _openmp():
        parallel(_worker().address, launch, threads, 0)
    else:
        share(_serial(), launch, threads - 1)
