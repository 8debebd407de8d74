"""Evaluation of SymPy expressions on NumPy arrays, one array operation per distinct subexpression."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.language.symbols import nodes

type Values = Mapping[Symbol, Floats | float]

_CHUNK_NUMBERS = 1 << 22  # Held at once among all intermediate results.


def _erf(x: Floats) -> Floats:
    from scipy.special import erf

    return erf(x)


def _power(base: Floats, exponent: Floats) -> Floats:
    if np.ndim(exponent) == 0 and exponent in (3, 4):
        return np.square(base) * (base if exponent == 3 else np.square(base))
    return base**exponent


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "exp", "log")
    },
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "erf": _erf,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Pow": _power,
    # A condition is 1 or 0, or NaN if what it compares is.
    "Positive": lambda g: np.heaviside(g, 0.0),
    "Negation": lambda condition: 1 - condition,
    "Both": lambda *conditions: reduce(operator.mul, conditions),
    "Where": lambda condition, a, b: np.where(
        condition == 1, a, np.where(condition == 0, b, np.nan)
    ),
}


def constant(node: Expr) -> np.float64:
    return np.float64(node) if node.is_extended_real else np.float64(np.nan)


class Formula:
    """Several expressions, evaluated together. What is not a real number comes out as NaN or infinity."""

    def __init__(self, expressions: Iterable[Expr]) -> None:
        roots = list(expressions)
        order = list(nodes(roots))
        slot = {node: k for k, node in enumerate(order)}
        self.symbols: dict[Symbol, int] = {node: slot[node] for node in order if node.is_Symbol}
        self._start = [None if node.args or node.is_Symbol else constant(node) for node in order]
        self._steps = [
            (
                slot[node],
                _OPERATIONS.get(type(node).__name__, lambda *_: math.nan),
                [slot[a] for a in node.args],
            )
            for node in order
            if node.args
        ]
        self._results = [slot[root] for root in roots]

    def __call__(self, values: Values, count: int) -> Floats:
        """Return an array of shape (count, expressions), given an array or a number for each symbol."""
        result = np.empty((count, len(self._results)))
        chunk = max(256, min(16384, _CHUNK_NUMBERS // (len(self._steps) + 1)))
        with np.errstate(all="ignore"):
            for start in range(0, count, chunk):
                slots: list[Any] = self._start.copy()
                for symbol, k in self.symbols.items():
                    value = values[symbol]
                    slots[k] = (
                        value[start : start + chunk]
                        if isinstance(value, np.ndarray)
                        else np.float64(value)
                    )
                for k, operation, arguments in self._steps:
                    slots[k] = operation(*[slots[a] for a in arguments])
                for column, k in enumerate(self._results):
                    result[start : start + chunk, column] = slots[k]
        return result


def separate(
    expressions: list[Expr], variables: set[Symbol]
) -> tuple[list[Expr], dict[Symbol, Expr]]:
    """Name the largest parts that do not depend on ``variables``, so that they are evaluated once."""
    names: dict[Expr, Symbol] = {}
    rewritten: dict[Expr, Expr] = {symbol: symbol for symbol in variables}

    def short(node: Expr) -> Expr:
        if node in rewritten or node.is_Number:
            return rewritten.get(node, node)
        return names.setdefault(node, Symbol(f"data:{len(names)}"))

    for node in nodes(expressions):
        moving = [argument for argument in node.args if argument in rewritten]
        if moving and (node.is_Add or node.is_Mul):
            fixed = node.func(*(argument for argument in node.args if argument not in rewritten))
            rewritten[node] = node.func(short(fixed), *map(short, moving))
        elif moving:
            rewritten[node] = node.func(*map(short, node.args))
    return [short(expression) for expression in expressions], {
        name: node for node, name in names.items()
    }
