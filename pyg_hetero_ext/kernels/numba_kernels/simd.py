"""Pointers and vectors for Numba code.

Numba's own loops keep running sums in memory. A ``Vector`` stays in registers, which is what makes
a sum of rows or a small matmul fast. LLVM maps it to the instructions of the processor at hand.
A ``Span`` says how many of a vector's lanes lie inside a row; the others are never touched.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)

TARGET = cpu_target.target_context.codegen().magic_tuple()
_TRIPLE, _, _FEATURES = TARGET
_HAS_AVX512 = "+avx512f" in _FEATURES
REGISTER_BYTES = 64 if _HAS_AVX512 else 32 if "+avx" in _FEATURES else 16
# The registers of the widest strip: six such vectors and their operands must not spill.
_WIDEST = 4 if _HAS_AVX512 or not _TRIPLE.startswith("x86") else 2
_INT32 = ir.IntType(32)

OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper: Any = njit(forceinline=True, **OPTIONS)
# For a large function with several callers, which inlining would compile once for each.
routine: Any = njit(**OPTIONS)


class Pointer(types.CPointer):
    """Can be indexed, and moved by adding a number of elements."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


class Span(types.Type):
    def __init__(self, vector: Vector) -> None:
        self.vector = vector
        super().__init__(f"Span({vector})")


def _represent(kind: type, llvm_type: Callable[[Any, Any], ir.Type]) -> None:
    register_model(kind)(lambda dmm, t: models.PrimitiveModel(dmm, t, llvm_type(dmm, t)))


register_model(Pointer)(models.PointerModel)
_represent(Vector, lambda dmm, t: ir.VectorType(dmm.lookup(t.dtype).get_value_type(), t.lanes))
_represent(Span, lambda *_: ir.IntType(64))


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, lanes)(None))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


def call_llvm(builder: Any, name: str, result: ir.Type, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments, **options)


def suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _operator(symbol: Any, on_floats: str | None, on_integers: str | None = None) -> None:
    """``symbol`` on a vector and a vector or a number, in either order."""

    @type_callable(symbol)
    def result_type(_: Any) -> Any:
        return lambda a, b: next((t for t in (a, b) if isinstance(t, Vector)), None)

    @lower_builtin(symbol, Vector, Vector)
    @lower_builtin(symbol, Vector, types.Number)
    @lower_builtin(symbol, types.Number, Vector)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.return_type
        a, b = (_as_vector(context, builder, *pair, vector) for pair in zip(values, signature.args))
        if isinstance(vector.dtype, types.Integer):
            return getattr(builder, str(on_integers))(a, b)
        # Products fuse with sums only: a logit minus the largest one must be exactly zero.
        flags = ("contract",) if on_floats in ("fadd", "fmul") else ()
        return getattr(builder, str(on_floats))(a, b, flags=flags)


_operator(operator.add, "fadd", "add")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul", "mul")
_operator(operator.truediv, "fdiv")
_operator(operator.xor, None, "xor")
_operator(operator.or_, None, "or_")


@type_callable(operator.add)
def _moved_type(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, Pointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _move(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    steps = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.gep(values[0], [steps])


@intrinsic
def given(_: Any, pointer: Any) -> Any:
    """Whether ``pointer`` stands for a tensor with elements, and not for ``None``."""
    return types.boolean(pointer), lambda _, b, __, values: cgutils.is_not_null(b, values[0])


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    def lower(_: Any, builder: Any, __: Any, values: Any) -> None:
        address = builder.bitcast(values[0], cgutils.voidptr_t)
        call_llvm(builder, "prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))

    return types.none(pointer), lower


def _lanes(pointer: Pointer) -> int:
    return REGISTER_BYTES * 8 // pointer.dtype.bitwidth


@intrinsic
def lanes(_: Any, of: Any) -> Any:
    """The lanes of a span's vectors, or of one register of a pointer's elements."""
    count = of.vector.lanes if isinstance(of, Span) else _lanes(of)
    return types.int64(of), lambda *_: ir.IntType(64)(count)


def _span_of(registers: float) -> Any:
    @intrinsic
    def make(_: Any, pointer: Any, count: Any) -> Any:
        kind = Span(Vector(pointer.dtype, int(registers * _lanes(pointer))))
        return kind(pointer, types.int64), lambda _, __, ___, values: values[1]

    return make


# span(pointer, count): the first count lanes of one register, or all of them.
_half_span, span, _double_span, _widest_span = map(_span_of, (0.5, 1, 2, _WIDEST))


def over_strips(step: Any) -> Any:
    """``run(like, width, arguments)`` calls ``step(span, first column, *arguments)`` per strip."""

    @helper
    def run(like: Any, width: int, arguments: Any) -> None:
        first, unit = 0, lanes(like)
        while width - first > (_WIDEST - 1) * unit:
            step(_widest_span(like, width - first), first, *arguments)
            first += _WIDEST * unit
        if _WIDEST > 2 and width - first > unit:
            step(_double_span(like, width - first), first, *arguments)
            first += 2 * unit
        if width - first > unit // 2:
            step(span(like, width - first), first, *arguments)
        elif first < width:
            step(_half_span(like, width - first), first, *arguments)

    return run


def _access(builder: Any, count: Any, size: int, whole: Any, masked: Any) -> None:
    """A full vector takes the plain instruction, which processors forward and prefetch better."""
    is_whole = builder.icmp_signed(">=", count, count.type(size))
    used = builder.trunc(builder.select(is_whole, count.type(size), count), _INT32)
    numbers = ir.VectorType(_INT32, size)([_INT32(lane) for lane in range(size)])
    mask = builder.icmp_signed("<", numbers, splat(builder, used, size))
    with builder.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            masked(mask)


@intrinsic
def load(_: Any, pointer: Any, span: Any) -> Any:
    """The lanes outside ``span`` are zero."""
    vector = Vector(pointer.dtype, span.vector.lanes)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = context.get_value_type(vector)
        address = builder.bitcast(values[0], kind.as_pointer())
        result, name = cgutils.alloca_once(builder, kind), f"masked.load.{suffix(kind)}.p0"
        _access(
            builder,
            values[1],
            vector.lanes,
            lambda: builder.store(builder.load(address, align=1), result),
            lambda mask: builder.store(
                call_llvm(builder, name, kind, address, _INT32(1), mask, kind(None)), result
            ),
        )
        return builder.load(result)

    return vector(pointer, span), lower


@intrinsic
def store(_: Any, pointer: Any, vector: Any, span: Any) -> Any:
    def lower(_: Any, builder: Any, __: Any, values: Any) -> None:
        value = values[1]
        address = builder.bitcast(values[0], value.type.as_pointer())
        name = f"masked.store.{suffix(value.type)}.p0"
        _access(
            builder,
            values[2],
            vector.lanes,
            lambda: builder.store(value, address, align=1),
            lambda mask: call_llvm(builder, name, ir.VoidType(), value, address, _INT32(1), mask),
        )

    return types.none(pointer, vector, span), lower


@helper
def write(out: Any, vector: Any, span: Any, add: bool) -> None:
    store(out, vector + load(out, span) if add else vector, span)


@intrinsic
def one(_: Any, pointer: Any) -> Any:
    """The number one, in the type of the pointer's elements."""
    return pointer.dtype(pointer), lambda context, *_: context.get_constant(pointer.dtype, 1)


@intrinsic
def full(_: Any, value: Any, span: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[0], value, span.vector)

    return span.vector(value, span), lower


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """``then if a < b else otherwise``, lane by lane; ``a`` and ``otherwise`` are vectors."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        compare = builder.fcmp_ordered if isinstance(a.dtype, types.Float) else builder.icmp_signed
        less = compare("<", values[0], _as_vector(context, builder, values[1], b, a))
        chosen = _as_vector(context, builder, values[2], then, otherwise)
        return builder.select(less, chosen, values[3])

    return otherwise(a, b, then, otherwise), lower


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        kind = values[0].type
        name, start = f"vector.reduce.fadd.{suffix(kind)}", kind.element(-0.0)
        return call_llvm(builder, name, kind.element, start, values[0], fastmath=("reassoc",))

    return vector.dtype(vector), lower


@intrinsic
def nonzero_lanes(_: Any, vector: Any) -> Any:
    """A bit for each lane of a vector of integers."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        flags = builder.icmp_signed("!=", values[0], values[0].type(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector), lower


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)
