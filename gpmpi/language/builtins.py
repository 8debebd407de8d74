"""The functions and operators whose meaning is the same in every problem."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from sympy import Expr, S, Symbol

from gpmpi.language import algebra
from gpmpi.language.algebra import Value, add, each, multiply, number, power, scalar
from gpmpi.language.formula import FUNCTIONS
from gpmpi.language.symbols import (
    FIRST,
    SECOND,
    Negation,
    Positive,
    Side,
    Where,
)

_MOST_COMPARED = 8  # By max() and min(), where each further argument repeats all before it.


class Builtin(NamedTuple):
    """A function or an operator, with its least and most arguments."""

    function: Callable[..., Value]
    least: int
    most: float


def _negated(value: Value) -> Value:
    return multiply(S.NegativeOne, value)


def absolute(value: Value) -> Expr:
    return Where(Positive(scalar(value)), value, -value)


def _sign(value: Value) -> Expr:
    is_positive = Positive(scalar(value))
    return Where(is_positive, S.One, Where(Positive(-value), S.NegativeOne, S.Zero))


def _greater(a: Value, b: Value) -> Expr:
    return Positive(scalar(a) - scalar(b))


def _largest(*items: Value) -> Expr:
    return reduce(algebra.larger, items)


def _smallest(*items: Value) -> Expr:
    return -reduce(algebra.larger, (-scalar(item) for item in items))


def _side(value: Value, region: str) -> Value:
    return each(lambda entry: Side(entry, Symbol(region)), value)


def _jump(value: Value) -> Value:
    return add(_side(value, SECOND), _negated(_side(value, FIRST)))


_UNARY: dict[str, Callable[..., Value]] = {
    **{name: partial(algebra.elementary, name) for name in FUNCTIONS},
    "arcsin": partial(algebra.elementary, "asin"),
    "arccos": partial(algebra.elementary, "acos"),
    "arctan": partial(algebra.elementary, "atan"),
    "ln": partial(algebra.elementary, "log"),
    "log10": lambda a: multiply(algebra.elementary("log", a), number(1 / math.log(10))),
    "erfc": lambda a: 1 - algebra.elementary("erf", a),
    "sqrt": lambda a: power(a, number(0.5)),
    "abs": absolute,
    "sign": _sign,
    "det": algebra.determinant,
    "trace": algebra.trace,
    "transpose": algebra.transpose,
    "jump": _jump,
    "-": _negated,
    "/": lambda a: power(a, S.NegativeOne),
}
_BINARY: dict[str, Callable[..., Value]] = {
    "atan2": partial(algebra.elementary, "atan2"),
    "dot": algebra.dot,
    "side": _side,
    "^": power,
    "=": lambda a, b: add(a, _negated(b)),
    "<": lambda a, b: _greater(b, a),
    ">": _greater,
    "<=": lambda a, b: Negation(_greater(a, b)),
    ">=": lambda a, b: Negation(_greater(b, a)),
}
BUILTINS = {
    **{name: Builtin(function, 1, 1) for name, function in _UNARY.items()},
    **{name: Builtin(function, 2, 2) for name, function in _BINARY.items()},
    "where": Builtin(algebra.where, 3, 3),
    "max": Builtin(_largest, 2, _MOST_COMPARED),
    "min": Builtin(_smallest, 2, _MOST_COMPARED),
    "vector": Builtin(algebra.vector, 1, math.inf),
    "+": Builtin(add, 1, math.inf),
    "*": Builtin(multiply, 1, math.inf),
}
