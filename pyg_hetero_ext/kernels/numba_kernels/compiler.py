"""Compiling a function of pointers and integers, through Numba's disk cache."""

import functools
import zlib
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import types

from pyg_hetero_ext.kernels.numba_kernels.simd import TARGET


def c_function(function: Any, *arguments: Any) -> Any:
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
