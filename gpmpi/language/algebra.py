"""Arithmetic on scalars, vectors and matrices of SymPy expressions.

Numbers are kept as float64 and folded here. Left to SymPy's exact arithmetic, 9^9^9^9 would never
return. A value of the wrong shape raises InputError, worded to follow "In the equation: ".
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from sympy import Add, Expr, Float, Integer, Mul, S

from gpmpi.errors import InputError
from gpmpi.language.formula import FUNCTIONS
from gpmpi.language.symbols import Condition, Positive, Where, exp

type Value = Any  # An Expr, or a tuple of Values of one shape.

_LARGEST_DETERMINANT = 6  # Expansion by minors gives n! terms.
_LARGEST_EXACT_INTEGER = 2**53  # Beyond this every float64 is whole, whatever was meant.


def number(value: float) -> Expr:
    """Return a finite constant. Only 0, 1 and -1 are exact, so that SymPy simplifies with them."""
    if not math.isfinite(value):
        cause = "is infinite, or too large (the limit is 1e308)"
        if math.isnan(value):
            cause = "is not a number"
        raise InputError(f"a constant in it {cause}. Every value must be a finite real number.")
    return Integer(int(value)) if value in (0, 1, -1) else Float(float(value), precision=53)


def _checked(expression: Expr) -> Expr:
    """Return it with its leading constant as a float64."""
    constant, rest = expression.as_coeff_Mul()
    if expression in (S.ComplexInfinity, S.NaN):
        return number(math.nan)
    return expression if constant is S.One else number(float(constant)) * rest


def shape(value: Value) -> tuple[int, ...]:
    """Return () for a scalar, (n,) for a vector and (rows, columns) for a matrix."""
    return (len(value), *shape(value[0])) if isinstance(value, tuple) else ()


def describe(value: Value) -> str:
    """Return what kind of value it is, such as "a vector of 2", for a message."""
    if isinstance(value, Condition):
        return "a condition"
    sizes = shape(value)
    templates = ["a scalar", "a vector of {}", "a {} by {} matrix"]
    return templates[len(sizes)].format(*sizes)


def entries(value: Value) -> list[Expr]:
    """Return the scalars in a value, row by row."""
    if not isinstance(value, tuple):
        return [value]
    return [entry for item in value for entry in entries(item)]


def scalar(value: Value) -> Expr:
    """Return the value, which must be a scalar."""
    if isinstance(value, Condition):
        hint = "Use it in where(condition, a, b)."
    elif isinstance(value, tuple):
        hint = "Use dot(), or one component."
    else:
        return value
    raise InputError(f"{describe(value)} stands where a scalar is needed. {hint}")


def condition(value: Value) -> Expr:
    """Return the value, which must be a condition."""
    if not isinstance(value, Condition):
        raise InputError(f"{describe(value)} stands where a condition is needed, such as x < 0.5.")
    return value


def each(function: Callable[..., Expr], *values: Value) -> Value:
    """Apply a function of scalars entry by entry. A zero stands for zeros of any shape."""
    shaped = [value for value in values if value is not S.Zero]
    if len({shape(value) for value in shaped}) > 1:
        kinds = " and ".join(dict.fromkeys(map(describe, shaped)))
        raise InputError(f"it combines {kinds}. Give them the same shape.")
    if not shaped or not isinstance(shaped[0], tuple):
        return function(*map(scalar, values))
    rows = [(value,) * len(shaped[0]) if value is S.Zero else value for value in values]
    return tuple(each(function, *items) for items in zip(*rows, strict=True))


def numeric(value: Value) -> Value:
    """Return the value, which must be a scalar, a vector or a matrix."""
    return each(lambda entry: entry, value)


def vector(*items: Value) -> Value:
    """Return a vector of scalars, or a matrix of rows."""
    result = tuple(map(numeric, items))
    if len({shape(item) for item in result}) > 1 or len(shape(result)) > 2:
        raise InputError("[...] must hold scalars, or rows of equal length.")
    return result


def add(*terms: Value) -> Value:
    """Return the sum of values of one shape."""
    return each(lambda *items: _checked(Add(*items)), *terms)


def multiply(*factors: Value) -> Value:
    """Return the product of scalars and at most one vector or matrix."""
    arrays = [factor for factor in factors if isinstance(factor, tuple)]
    if len(arrays) > 1:
        raise InputError("* cannot multiply two vectors or matrices. Use dot().")
    scalars = [scalar(factor) for factor in factors if not isinstance(factor, tuple)]
    return each(lambda entry: _checked(Mul(*scalars, entry)), arrays[0] if arrays else S.One)


def power(base: Value, exponent: Value) -> Expr:
    """Return base^exponent of two scalars. A whole exponent is made exact."""
    base = _checked(scalar(base))
    exponent = scalar(exponent)
    if base.is_Number and exponent.is_Number:
        with np.errstate(all="ignore"):
            return number(np.float64(base) ** np.float64(exponent))
    is_whole = exponent.is_Number and float(exponent).is_integer()
    if is_whole and abs(exponent) < _LARGEST_EXACT_INTEGER:
        exponent = Integer(int(exponent))
    return _checked(base**exponent)


def elementary(name: str, *arguments: Value) -> Expr:
    """Apply the function of this name in ``FUNCTIONS`` to scalars."""
    scalars = [scalar(argument) for argument in arguments]
    if all(argument.is_Number for argument in scalars):
        with np.errstate(all="ignore"):
            return number(FUNCTIONS[name](*map(np.float64, scalars)))
    function = exp if name == "exp" else getattr(sympy, name)
    return function(*(_checked(argument) for argument in scalars))


def where(test: Value, a: Value, b: Value) -> Value:
    """Return a where the condition holds and b elsewhere, entry by entry."""
    return each(lambda first, second: Where(condition(test), first, second), a, b)


def larger(a: Value, b: Value) -> Expr:
    """Return the larger of two scalars."""
    return Where(Positive(scalar(a) - scalar(b)), a, b)


def transpose(matrix: Value) -> Value:
    """Return a matrix's columns as rows."""
    if len(shape(matrix)) != 2:
        raise InputError(f"{describe(matrix)} stands where a matrix is needed.")
    return tuple(zip(*matrix, strict=True))


def dot(a: Value, b: Value) -> Value:
    """Contract the last index of a with the first of b."""
    if not shape(a) or shape(a)[-1:] != shape(b)[:1]:
        raise InputError(
            f"dot() cannot multiply {describe(a)} by {describe(b)}. Their inner sizes must match."
        )
    if len(shape(a)) == 2:
        return tuple(dot(row, b) for row in a)
    return add(*(multiply(x, y) for x, y in zip(a, b, strict=True)))


def _square(matrix: Value) -> Value:
    if shape(transpose(matrix)) != shape(matrix):
        raise InputError(f"{describe(matrix)} stands where a square matrix is needed.")
    return matrix


def trace(matrix: Value) -> Expr:
    """Return the sum of a square matrix's diagonal."""
    return add(*(row[k] for k, row in enumerate(_square(matrix))))


def determinant(matrix: Value) -> Expr:
    """Return the determinant of a small square matrix, expanded along its first row."""
    if len(_square(matrix)) > _LARGEST_DETERMINANT:
        raise InputError(
            f"det() is limited to {_LARGEST_DETERMINANT} rows, and this matrix has {len(matrix)}."
        )
    if len(matrix) == 1:
        return matrix[0][0]
    terms = []
    for k, entry in enumerate(matrix[0]):
        minor = tuple(row[:k] + row[k + 1 :] for row in matrix[1:])
        terms.append((-1) ** k * entry * determinant(minor))
    return Add(*terms)
