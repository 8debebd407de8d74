"""Eight float64 numbers as one Numba value, and double-double arithmetic on such values.

Each lane belongs to a different small problem, so code written for one problem runs eight at once
at any matrix size. LLVM maps the vector to the registers that the processor has. A double-double
number is a pair (high, low) that stands for their exact sum and carries about 31 digits.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from gpmpi.arrays import Floats
from gpmpi.compiled import inline

WIDTH = 8
type Lanes = Any
type Wide = tuple[Lanes, Lanes]

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _LanesType()


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [index])


@intrinsic
def load(typer: Any, array: Any, index: Any) -> Any:
    """Return the ``index``-th run of eight numbers in a contiguous float64 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1]), align=8)

    return _LANES(array, types.intp), emit


@intrinsic
def store(typer: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the ``index``-th run of eight numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, args[0], args[1]), align=8)
        return context.get_dummy_value()

    return types.none(array, types.intp, _LANES), emit


@intrinsic
def spread(typer: Any, number: Any) -> Any:
    """Return ``number`` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _LANES(types.float64), emit


@intrinsic
def across(typer: Any, value: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), _VECTOR])
        add = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.fadd.v8f64")
        return builder.call(add, [ir.DoubleType()(-0.0), args[0]], fastmath=("reassoc",))

    return types.float64(_LANES), emit


def _llvm(name: str, builder: Any, *args: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(args))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v8f64"), args
    )


def _unary(body: Callable[..., Any]) -> Any:
    return intrinsic(
        lambda typer, a: (_LANES(_LANES), lambda _, builder, __, args: body(builder, *args))
    )


def _binary(body: Callable[..., Any]) -> Any:
    signature = _LANES(_LANES, _LANES)
    return intrinsic(
        lambda typer, a, b: (signature, lambda _, builder, __, args: body(builder, *args))
    )


def _ternary(body: Callable[..., Any]) -> Any:
    signature = _LANES(_LANES, _LANES, _LANES)
    return intrinsic(
        lambda typer, a, b, c: (signature, lambda _, builder, __, args: body(builder, *args))
    )


def _two_to(builder: Any, exponent: Any) -> Any:
    biased = builder.add(builder.fptosi(exponent, _INTEGERS), _INTEGERS([1023] * WIDTH))
    return builder.bitcast(builder.shl(biased, _INTEGERS([52] * WIDTH)), _VECTOR)


fma = _ternary(lambda builder, a, b, c: _llvm("fma", builder, a, b, c))
sqrt = _unary(lambda builder, a: _llvm("sqrt", builder, a))
rint = _unary(lambda builder, a: _llvm("rint", builder, a))
two_to = _unary(_two_to)  # For whole exponents from -1022 to 1023.
if_positive = _ternary(
    lambda builder, test, a, b: builder.select(builder.fcmp_ordered(">", test, _VECTOR(None)), a, b)
)
_negate = _unary(lambda builder, a: builder.fneg(a))


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _LANES else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
overload(operator.neg)(lambda a: (lambda a: _negate(a)) if a == _LANES else None)


def allocate(count: int) -> Floats:
    """Return zeros of shape (count, WIDTH) whose rows do not straddle cache lines."""
    raw = np.zeros((count + 1) * WIDTH)
    skip = -(raw.ctypes.data // 8) % WIDTH
    return raw[skip : skip + count * WIDTH].reshape(count, WIDTH)


@inline
def load_wide(array: Floats, index: int) -> Wide:
    return load(array, 2 * index), load(array, 2 * index + 1)


@inline
def store_wide(array: Floats, index: int, value: Wide) -> None:
    store(array, 2 * index, value[0])
    store(array, 2 * index + 1, value[1])


@inline
def exact_sum(a: Lanes, b: Lanes) -> Wide:
    """Return a + b and its rounding error (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@inline
def normalised(high: Lanes, low: Lanes) -> Wide:
    """Return high + low as a pair, given that high is the larger (Dekker)."""
    total = high + low
    return total, low - (total - high)


@inline
def product(a: Wide, b: Wide) -> Wide:
    high = a[0] * b[0]
    return high, fma(a[1], b[0], fma(a[0], b[1], fma(a[0], b[0], -high)))


@inline
def multiply_add(a: Wide, b: Wide, c: Wide) -> Wide:
    high, low = product(a, b)
    total, error = exact_sum(high, c[0])
    return normalised(total, error + (low + c[1]))


@inline
def inverse_root(a: Wide) -> Wide:
    """Return a^(-1/2) by one Newton step from float64, and zero where a is not positive."""
    zero, one = spread(0.0), spread(1.0)
    root = if_positive(a[0], one / sqrt(a[0]), zero)
    high, low = product(product(a, (root, zero)), (root, zero))
    return normalised(root, spread(0.5) * root * ((one - high) - low))
