"""Finding jumps in what is differentiated, which differentiation by branches drops silently."""

from collections.abc import Callable

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Positive, jets_in, nodes, symbols_in

_SEGMENTS = 100_000  # Many, so that some end in a branch that holds on only a small region.
_BISECTED = 400  # Of those on which a comparison changes, since each costs many evaluations.
# In each of two rounds. A continuous function's change falls about 2^22-fold in the second, and the
# 44 in all stay within the digits of a double.
_BISECTIONS = 22
_PERSISTENT = 0.5  # A change of which so much outlasts the second round is a jump.
_ROUNDING = 1e-9  # Of the value: a smaller jump is rounding between the two branches.
_DECADES = 6  # To either side of 1: a compared unknown may meet its threshold at any size.
# Values for a symbol that is held: near 1, and clear of 0, which would hide what it multiplies.
ORDINARY_VALUES = (0.5, 1.5)


def place(scope: Scope, point: Floats) -> str:
    """Return a point as text for a message, such as "x = 0.5, y = 1"."""
    pairs = zip(scope.coordinates, point, strict=False)
    return ", ".join(f"{symbol} = {x:.4g}" for symbol, x in pairs)


def _random_segments(
    axis: int, low: Floats, high: Floats, free: list[Symbol], compared: set[Symbol]
) -> Floats:
    """Return both ends of segments along an axis, shape (2, segments, coordinates + free symbols).

    A free symbol varies along the segment only if it is ``compared``.
    """
    random = np.random.default_rng(0)
    dimension = len(low)
    ends = np.empty((2, _SEGMENTS, dimension + len(free)))
    ends[:, :, :dimension] = random.uniform(low, high, (_SEGMENTS, dimension))
    ends[1, :, axis] = random.uniform(low[axis], high[axis], _SEGMENTS)
    for k, symbol in enumerate(free, dimension):
        if symbol in compared:
            values = random.normal(size=(2, _SEGMENTS))
            sizes = 10 ** random.uniform(-_DECADES, _DECADES, _SEGMENTS)
            ends[:, :, k] = values * sizes
        else:
            ends[:, :, k] = random.uniform(*ORDINARY_VALUES, _SEGMENTS)
    return ends


def _find_jump(scope: Scope, operand: Expr, axis: int, low: Floats, high: Floats) -> Floats:
    """Return points at which ``operand`` jumps along ``axis``.

    Random segments along the axis are bisected wherever a comparison changes. Unknowns take random
    values, which vary along the segment if a comparison reads them.
    """
    dimension = len(low)
    switches = [node for node in nodes([operand]) if isinstance(node, Positive)]
    known = {*scope.coordinates, *(jet.symbol for jet in jets_in([operand], scope.sources))}
    free = sorted(symbols_in([operand]) - known, key=str)
    ends = _random_segments(axis, low, high, free, symbols_in(switches))

    def at(formula: Formula, states: Floats) -> Floats:
        given = dict(zip(free, states[:, dimension:].T, strict=True))
        return scope.evaluate(formula, states[:, :dimension], given)[:, 0]

    def narrowed(switch: Formula, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        for _ in range(_BISECTIONS):
            middle = (a + b) / 2
            same = (at(switch, middle) == at(switch, a))[:, None]
            a = np.where(same, middle, a)
            b = np.where(same, b, middle)
        return a, b

    value = Formula([operand])
    found = []
    for node in switches:
        switch = Formula([node])
        flips = np.abs(at(switch, ends[0]) - at(switch, ends[1])) == 1
        a, b = ends[:, np.flatnonzero(flips)[:_BISECTED]]
        a, b = narrowed(switch, a, b)
        first_change = np.abs(at(value, a) - at(value, b))
        a, b = narrowed(switch, a, b)
        change = np.abs(at(value, a) - at(value, b))
        jumps = (change > _PERSISTENT * first_change) & (change > _ROUNDING * np.abs(at(value, a)))
        found.append(a[jumps, :dimension])
    return np.concatenate(found)


def refuse_jumps(
    scope: Scope,
    low: Floats,
    high: Floats,
    inside: Callable[[Floats], Flags],
    forms: Callable[[list[Expr]], list[Expr]] = list,
) -> None:
    """Raise InputError if something that ``scope`` has differentiated jumps inside the domain.

    ``low`` and ``high`` bound the domain, and ``inside`` tells which points are in it. ``forms``
    gives those that an expression takes between the jumps that are allowed. This empties
    ``scope.differentiated``, so that each is checked once. Not collective.
    """
    pending = dict.fromkeys(
        (form, axis, origin)
        for operand, axis, origin in dict.fromkeys(scope.differentiated)
        for form in forms([operand])
        if any(isinstance(node, Positive) for node in nodes([form]))
    )
    pending |= dict.fromkeys(scope.unbroken)
    scope.differentiated = []
    scope.unbroken = []
    for operand, axis, origin in pending:
        with np.errstate(all="ignore"):
            points = _find_jump(scope, operand, axis, low, high)
        points = points[inside(points)]
        if len(points):
            raise InputError(
                f"In {origin}: something that is differentiated along {scope.coordinates[axis]} is "
                f"discontinuous near {place(scope, points[0])}, "
                "and that jump cannot be made an interface. For one, it must stay in place, in a "
                "shape of at most 3 dimensions and 100 zones, and stand within a flux, as in "
                "div(k*grad(u)). Otherwise smooth it over a few spacings, for example with tanh."
            )
