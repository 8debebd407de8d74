"""Evaluation of SymPy expressions on NumPy arrays, one operation per distinct subexpression."""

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
_SHORTEST_CHUNK = 256  # Points. With fewer, the time would go to calling NumPy.
_LONGEST_CHUNK = 16384  # Points, so that each intermediate result is small enough to stay in cache.


def _erf(x: Floats) -> Floats:
    from scipy.special import erf

    return erf(x)


def exp1(x: Floats) -> Floats:
    from scipy import special

    return special.exp1(x)


def _power(base: Floats, exponent: Floats) -> Floats:
    """Return base^exponent, by multiplying for the common cubes and fourth powers."""
    if np.ndim(exponent) == 0 and exponent in (3, 4):
        return np.square(base) * (base if exponent == 3 else np.square(base))
    return base**exponent


def _where(condition: Floats, a: Floats, b: Floats) -> Floats:
    return np.where(condition == 1, a, np.where(condition == 0, b, np.nan))


def _not_real(*_: Floats) -> float:
    """Stand for any function that the language does not have."""
    return math.nan


_CIRCULAR = ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")
_HYPERBOLIC = ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_CIRCULAR, "exp", "log", *_HYPERBOLIC)},
    "erf": _erf,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Pow": _power,
    "peak": np.exp,
    "exp1": exp1,
    # A condition is 1 or 0, or NaN if what it compares is.
    "Positive": lambda g: np.heaviside(g, 0.0),
    "Negation": lambda condition: 1 - condition,
    "Both": lambda *conditions: reduce(operator.mul, conditions),
    "Where": _where,
}


def constant(node: Expr) -> np.float64:
    """Return the value of a SymPy constant, or NaN if it is not real."""
    return np.float64(node) if node.is_extended_real else np.float64(np.nan)


def _rows_of(value: Floats | float, rows: slice) -> Floats | float:
    return value[rows] if isinstance(value, np.ndarray) else np.float64(value)


class Formula:
    """Several expressions, evaluated together. What is not real comes out as NaN or infinity.

    Each distinct subexpression has a numbered slot. ``symbols`` gives those of the symbols read.
    """

    def __init__(self, expressions: Iterable[Expr]) -> None:
        roots = list(expressions)
        order = list(nodes(roots))
        slot = {node: k for k, node in enumerate(order)}
        self.symbols: dict[Symbol, int] = {node: slot[node] for node in order if node.is_Symbol}
        self._start = [None if node.args or node.is_Symbol else constant(node) for node in order]
        self._steps = []
        for node in order:
            if node.args:
                operation = _OPERATIONS.get(type(node).__name__, _not_real)
                arguments = [slot[argument] for argument in node.args]
                self._steps.append((slot[node], operation, arguments))
        self._results = [slot[root] for root in roots]

    def columns(self, values: Values) -> list[Any]:
        """Return each expression as an array or a number. The caller silences NumPy's warnings."""
        slots: list[Any] = self._start.copy()
        for symbol, k in self.symbols.items():
            slots[k] = values[symbol]
        for k, operation, arguments in self._steps:
            slots[k] = operation(*[slots[argument] for argument in arguments])
        return [slots[k] for k in self._results]

    def __call__(self, values: Values, count: int) -> Floats:
        """Return shape (count, expressions), given ``count`` values or one for each symbol."""
        result = np.empty((count, len(self._results)))
        affordable = _CHUNK_NUMBERS // (len(self._steps) + 1)
        chunk = max(_SHORTEST_CHUNK, min(_LONGEST_CHUNK, affordable))
        with np.errstate(all="ignore"):
            for start in range(0, count, chunk):
                rows = slice(start, start + chunk)
                some = {symbol: _rows_of(values[symbol], rows) for symbol in self.symbols}
                for column, found in enumerate(self.columns(some)):
                    result[rows, column] = found
        return result


def separate(
    expressions: list[Expr], variables: set[Symbol]
) -> tuple[list[Expr], dict[Symbol, Expr]]:
    """Name the largest parts that do not depend on ``variables``, so that they are evaluated once.

    Return the expressions with a symbol in place of each such part, and what each stands for.
    """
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
    shortened = [short(expression) for expression in expressions]
    return shortened, {name: node for node, name in names.items()}
