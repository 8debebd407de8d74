"""Interval arithmetic: bounds on an expression that hold wherever its symbols lie within theirs.

The bounds are not rounded outward, so equal ends give the expression's value. A condition lies in [0, 1].
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr

from gpmpi.language.formula import FUNCTIONS, constant


class Interval(NamedTuple):
    """The ends are numbers or arrays that broadcast. NaN stands for no real value at all."""

    low: Any
    high: Any

    @property
    def magnitude(self) -> "Interval":
        return Interval(
            np.maximum(np.maximum(self.low, -self.high), 0.0), np.maximum(-self.low, self.high)
        )


def hull(*values: Any) -> Interval:
    return Interval(reduce(np.fmin, values), reduce(np.fmax, values))


def _widened(bounds: Interval, where: Any, reach: float) -> Interval:
    return Interval(np.where(where, -reach, bounds.low), np.where(where, reach, bounds.high))


def _sum(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high)


def _product(a: Interval, b: Interval) -> Interval:
    if np.ndim(a.low) == 0 and a.low == a.high:
        return hull(a.low * b.low, a.low * b.high)
    return hull(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)


def _clipped(x: Interval, least: float, most: float) -> Interval:
    """Leave out the part of x that is outside a function's domain, unless that is all of it."""
    return Interval(
        np.maximum(x.low, np.minimum(least, x.high)), np.minimum(x.high, np.maximum(most, x.low))
    )


def _monotone(name: str, x: Interval) -> Interval:
    if name in _DOMAINS:
        x = _clipped(x, *_DOMAINS[name])
    return hull(FUNCTIONS[name](x.low), FUNCTIONS[name](x.high))


def _power(base: Interval, exponent: Interval) -> Interval:
    if np.ndim(exponent.low) or exponent.low % 1:
        base = _clipped(base, 0.0, np.inf)
        return hull(*(b**e for b in base for e in exponent))
    if exponent.low % 2 == 0:
        base = base.magnitude
    ends = hull(base.low**exponent.low, base.high**exponent.low)
    if exponent.low > 0 or exponent.low % 2 == 0:
        return ends
    return _widened(ends, (base.low < 0) & (base.high >= 0), np.inf)


def _holds(x: Interval, phase: float, period: float) -> Any:
    """Tell whether x passes phase plus a whole number of periods."""
    return np.floor((x.high - phase) / period) > np.floor((x.low - phase) / period)


def _wave(name: str, crest: float, x: Interval) -> Interval:
    ends = hull(FUNCTIONS[name](x.low), FUNCTIONS[name](x.high))
    return Interval(
        np.where(_holds(x, crest + np.pi, 2 * np.pi), -1.0, ends.low),
        np.where(_holds(x, crest, 2 * np.pi), 1.0, ends.high),
    )


def _angle(y: Interval, x: Interval) -> Interval:
    corners = hull(*(np.atan2(b, a) for b in y for a in x))
    return _widened(corners, (x.low < 0) & (y.low < 0) & (y.high >= 0), np.pi)


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    either = Interval(np.fmin(a.low, b.low), np.fmax(a.high, b.high))
    ends = (
        np.where(condition.low == 1, first, np.where(condition.high == 0, second, both))
        for first, second, both in zip(a, b, either, strict=True)
    )
    return Interval(*ends)


_DOMAINS = {
    "log": (0.0, np.inf),
    "acosh": (1.0, np.inf),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1.0, 1.0)),
}
_OPERATIONS: dict[str, Callable[..., Interval]] = {
    **{name: partial(_monotone, name) for name in FUNCTIONS},
    "sin": partial(_wave, "sin", np.pi / 2),
    "cos": partial(_wave, "cos", 0.0),
    "tan": lambda x: _widened(_monotone("tan", x), _holds(x, np.pi / 2, np.pi), np.inf),
    "cosh": lambda x: _monotone("cosh", x.magnitude),
    "atan2": _angle,
    "Add": lambda *terms: reduce(_sum, terms),
    "Mul": lambda *factors: reduce(_product, factors),
    "Pow": _power,
    "Positive": lambda g: Interval(np.heaviside(g.low, 0.0), np.heaviside(g.high, 0.0)),
    "Negation": lambda condition: Interval(1 - condition.high, 1 - condition.low),
    "Both": lambda *conditions: reduce(_product, conditions),
    "Where": _where,
}


def enclose(order: list[Expr], symbols: dict[Expr, Interval]) -> dict[Expr, Interval]:
    """Return bounds on each node of ``order``, which lists arguments before what reads them."""
    bounds = dict(symbols)
    with np.errstate(all="ignore"):
        for node in order:
            if node.args:
                operation = _OPERATIONS.get(
                    type(node).__name__, lambda *_: Interval(np.nan, np.nan)
                )
                bounds[node] = operation(*(bounds[argument] for argument in node.args))
            elif not node.is_Symbol:
                bounds[node] = Interval(constant(node), constant(node))
    return bounds
