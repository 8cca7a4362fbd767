"""The exponential of a vector. LLVM's own would call the C library once for each lane."""

import math
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, overload

from pyg_hetero_ext.kernels.numba_kernels.simd import OPTIONS, call_llvm, if_less, splat, suffix


@intrinsic
def _power_of_two(_: Any, vector: Any) -> Any:
    """``2 ** vector``, for whole numbers that are valid exponents."""
    fraction_bits, bias = (23, 127) if vector.dtype == types.float32 else (52, 1023)

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        kind, integer = values[0].type, ir.IntType(vector.dtype.bitwidth)
        # This sum has no bits left for a fraction, so its last ones are the biased exponent.
        shift = splat(builder, kind.element(2.0**fraction_bits + bias), vector.lanes)
        bits = builder.bitcast(builder.fadd(values[0], shift), ir.VectorType(integer, vector.lanes))
        exponent = builder.shl(bits, splat(builder, integer(fraction_bits), vector.lanes))
        return builder.bitcast(exponent, kind)

    return vector(vector), lower


@intrinsic
def _rounded(_: Any, vector: Any) -> Any:
    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return call_llvm(builder, f"rint.{suffix(values[0].type)}", values[0].type, values[0])

    return vector(vector), lower


def exp(x: Any) -> Any:
    """``e ** x`` for a vector of numbers up to zero. Subnormal results become zero."""


@overload(exp, jit_options={"forceinline": True, **OPTIONS})
def _exp(x: Any) -> Any:
    degree, least = (7, -87.0) if x.dtype == types.float32 else (13, -708.0)
    series = tuple(1 / math.factorial(power) for power in range(degree, -1, -1))
    # ln 2 in two parts; multiples of the first are exact.
    coarse, fine = 0.693359375, -2.12194440054690583e-4

    def compute(x: Any) -> Any:
        doublings = _rounded(x * (1 / math.log(2)))
        rest = x + doublings * -coarse + doublings * -fine
        total = rest * series[0] + series[1]
        for power in range(2, degree + 1):
            total = total * rest + series[power]
        return if_less(x, least, 0, total * _power_of_two(doublings))

    return compute
