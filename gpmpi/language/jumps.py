"""Finding jumps in what is differentiated. Branch-by-branch differentiation would drop them silently."""

from collections.abc import Callable

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Jet, Positive, nodes, symbols_in

_SEGMENTS = 100_000
_BISECTED = 400


def place(scope: Scope, point: Floats) -> str:
    return ", ".join(
        f"{symbol} = {x:.4g}" for symbol, x in zip(scope.coordinates, point, strict=False)
    )


def _find_jump(scope: Scope, operand: Expr, axis: int, low: Floats, high: Floats) -> Floats:
    """Return points at which ``operand`` jumps along ``axis``.

    Random segments along the axis are bisected wherever a comparison changes. Unknowns take random
    values, which vary along the segment if a comparison reads them.
    """
    random, dimension = np.random.default_rng(0), len(low)
    switches = [node for node in nodes([operand]) if isinstance(node, Positive)]
    free: list[Symbol] = sorted(
        (
            symbol
            for symbol in symbols_in([operand]) - set(scope.coordinates)
            if not ((jet := Jet.of(symbol)) and jet.field in scope.sources)
        ),
        key=str,
    )
    compared = symbols_in(switches)
    ends = np.empty((2, _SEGMENTS, dimension + len(free)))
    ends[:, :, :dimension] = random.uniform(low, high, (_SEGMENTS, dimension))
    ends[1, :, axis] = random.uniform(low[axis], high[axis], _SEGMENTS)
    for k, symbol in enumerate(free, dimension):
        if symbol in compared:
            ends[:, :, k] = random.normal(size=(2, _SEGMENTS)) * 10 ** random.uniform(
                -6, 6, _SEGMENTS
            )
        else:
            ends[:, :, k] = random.uniform(0.5, 1.5, _SEGMENTS)

    def at(formula: Formula, states: Floats) -> Floats:
        given = dict(zip(free, states[:, dimension:].T, strict=True))
        return scope.evaluate(formula, states[:, :dimension], given)[:, 0]

    found, value = [], Formula([operand])
    for switch in (Formula([node]) for node in switches):
        a, b = ends[
            :, np.flatnonzero(np.abs(at(switch, ends[0]) - at(switch, ends[1])) == 1)[:_BISECTED]
        ]
        changes = []
        for _ in range(2):
            for _ in range(22):
                middle = (a + b) / 2
                same = (at(switch, middle) == at(switch, a))[:, None]
                a, b = np.where(same, middle, a), np.where(same, b, middle)
            changes.append(np.abs(at(value, a) - at(value, b)))
        jumps = (changes[1] > 0.5 * changes[0]) & (changes[1] > 1e-9 * np.abs(at(value, a)))
        found.append(a[jumps, :dimension])
    return np.concatenate(found)


def refuse_jumps(
    scope: Scope, low: Floats, high: Floats, inside: Callable[[Floats], Flags]
) -> None:
    """Raise if something that ``scope`` has differentiated jumps inside the domain."""
    pending, scope.differentiated = scope.differentiated, []
    for operand, axis, origin in dict.fromkeys(pending):
        with np.errstate(all="ignore"):
            points = _find_jump(scope, operand, axis, low, high)
        points = points[inside(points)]
        if len(points):
            raise InputError(
                f"In {origin}: something that is differentiated along {scope.coordinates[axis]} is "
                f"discontinuous near {place(scope, points[0])}, and collocation cannot represent the derivative "
                "of a jump. Smooth it over a few point spacings, for example with tanh."
            )
