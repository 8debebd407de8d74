"""Interval arithmetic: bounds on an expression that hold wherever its symbols lie within theirs.

The bounds are not rounded outward, so equal ends give the expression's value. A condition lies in
[0, 1].
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr

from gpmpi.language.formula import FUNCTIONS, constant, exp1


class Interval(NamedTuple):
    """The ends are numbers or arrays that broadcast. NaN stands for no real value at all."""

    low: Any
    high: Any

    @property
    def magnitude(self) -> "Interval":
        """The bounds on the absolute value."""
        least = np.maximum(np.maximum(self.low, -self.high), 0.0)
        return Interval(least, np.maximum(-self.low, self.high))


def hull(*values: Any) -> Interval:
    """Return the smallest interval that holds the values, entry by entry, passing over NaN."""
    return Interval(reduce(np.fmin, values), reduce(np.fmax, values))


def _widened(bounds: Interval, where: Any, reach: float) -> Interval:
    """Return the bounds, with [-reach, reach] at the places ``where``."""
    return Interval(np.where(where, -reach, bounds.low), np.where(where, reach, bounds.high))


def _sum(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high)


def _product(a: Interval, b: Interval) -> Interval:
    if np.ndim(a.low) == 0 and a.low == a.high:
        return hull(a.low * b.low, a.low * b.high)
    return hull(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)


def _clipped(x: Interval, least: float, most: float) -> Interval:
    """Leave out the part of x that is outside a function's domain, unless that is all of it."""
    low = np.maximum(x.low, np.minimum(least, x.high))
    high = np.minimum(x.high, np.maximum(most, x.low))
    return Interval(low, high)


def _monotone(name: str, x: Interval) -> Interval:
    if name in _DOMAINS:
        x = _clipped(x, *_DOMAINS[name])
    return hull(FUNCTIONS[name](x.low), FUNCTIONS[name](x.high))


def _power(base: Interval, exponent: Interval) -> Interval:
    is_whole = np.ndim(exponent.low) == 0 and exponent.low % 1 == 0
    if not is_whole:
        base = _clipped(base, 0.0, np.inf)
        return hull(*(b**e for b in base for e in exponent))
    is_even = exponent.low % 2 == 0
    if is_even:
        base = base.magnitude
    ends = hull(base.low**exponent.low, base.high**exponent.low)
    if exponent.low > 0 or is_even:
        return ends
    holds_pole = (base.low < 0) & (base.high >= 0)
    return _widened(ends, holds_pole, np.inf)


def _holds(x: Interval, phase: float, period: float) -> Any:
    """Tell whether x passes phase plus a whole number of periods."""
    return np.floor((x.high - phase) / period) > np.floor((x.low - phase) / period)


def _wave(name: str, crest: float, x: Interval) -> Interval:
    """Bound the sine or the cosine, which is 1 at ``crest``."""
    ends = hull(FUNCTIONS[name](x.low), FUNCTIONS[name](x.high))
    low = np.where(_holds(x, crest + np.pi, 2 * np.pi), -1.0, ends.low)
    high = np.where(_holds(x, crest, 2 * np.pi), 1.0, ends.high)
    return Interval(low, high)


def _tangent(x: Interval) -> Interval:
    holds_pole = _holds(x, np.pi / 2, np.pi)
    return _widened(_monotone("tan", x), holds_pole, np.inf)


def _angle(y: Interval, x: Interval) -> Interval:
    corners = hull(*(np.atan2(b, a) for b in y for a in x))
    crosses_cut = (x.low < 0) & (y.low < 0) & (y.high >= 0)
    return _widened(corners, crosses_cut, np.pi)


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    always = condition.low == 1
    never = condition.high == 0
    low = np.where(always, a.low, np.where(never, b.low, np.fmin(a.low, b.low)))
    high = np.where(always, a.high, np.where(never, b.high, np.fmax(a.high, b.high)))
    return Interval(low, high)


def _not_real(*_: Interval) -> Interval:
    return Interval(np.nan, np.nan)


_DOMAINS = {
    "log": (0.0, np.inf),
    "acosh": (1.0, np.inf),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1.0, 1.0)),
}
_OPERATIONS: dict[str, Callable[..., Interval]] = {
    **{name: partial(_monotone, name) for name in FUNCTIONS},
    "sin": partial(_wave, "sin", np.pi / 2),
    "cos": partial(_wave, "cos", 0.0),
    "tan": _tangent,
    "cosh": lambda x: _monotone("cosh", x.magnitude),
    "atan2": _angle,
    "Add": lambda *terms: reduce(_sum, terms),
    "Mul": lambda *factors: reduce(_product, factors),
    "Pow": _power,
    "exp1": lambda x: hull(exp1(x.low), exp1(x.high)),
    "peak": partial(_monotone, "exp"),
    "Positive": lambda g: Interval(np.heaviside(g.low, 0.0), np.heaviside(g.high, 0.0)),
    "Negation": lambda condition: Interval(1 - condition.high, 1 - condition.low),
    "Both": lambda *conditions: reduce(_product, conditions),
    "Where": _where,
}


def enclose(order: list[Expr], symbols: dict[Expr, Interval]) -> dict[Expr, Interval]:
    """Return bounds on each node of ``order``, given those on all the ``symbols`` in it.

    ``order`` lists arguments before what reads them, as ``nodes`` does.
    """
    bounds = dict(symbols)
    with np.errstate(all="ignore"):
        for node in order:
            if node.args:
                operation = _OPERATIONS.get(type(node).__name__, _not_real)
                bounds[node] = operation(*(bounds[argument] for argument in node.args))
            elif not node.is_Symbol:
                bounds[node] = Interval(constant(node), constant(node))
    return bounds
