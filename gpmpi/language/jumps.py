"""Finding jumps in what is differentiated. Branch-by-branch differentiation would drop them silently."""

from collections.abc import Callable

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Jet, Positive, jets_in, nodes, symbols_in

_SEGMENTS = 100_000
_BISECTED = 400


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
            ends[:, :, k] = random.normal(size=(2, _SEGMENTS)) * 10 ** random.uniform(-6, 6, _SEGMENTS)
        else:
            ends[:, :, k] = random.uniform(0.5, 1.5, _SEGMENTS)

    def at(formula: Formula, states: Floats) -> Floats:
        given = dict(zip(free, states[:, dimension:].T, strict=True))
        return scope.evaluate(formula, states[:, :dimension], given)[:, 0]

    found, value = [], Formula([operand])
    for switch in (Formula([node]) for node in switches):
        a, b = ends[:, np.flatnonzero(np.abs(at(switch, ends[0]) - at(switch, ends[1])) == 1)[:_BISECTED]]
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


def refuse_jumps(scope: Scope, low: Floats, high: Floats, inside: Callable[[Floats], Flags]) -> None:
    """Raise if something that ``scope`` has differentiated jumps inside the domain."""
    pending, scope.differentiated = scope.differentiated, []
    for operand, axis, origin in dict.fromkeys(pending):
        with np.errstate(all="ignore"):
            points = _find_jump(scope, operand, axis, low, high)
        for point in points[inside(points)][:1]:
            place = ", ".join(f"{symbol} = {x:.4g}" for symbol, x in zip(scope.coordinates, point, strict=False))
            raise InputError(
                f"In {origin}: something that is differentiated along {scope.coordinates[axis]} is "
                f"discontinuous near {place}, and collocation cannot represent the derivative of a jump. "
                "Smooth it over a few point spacings, for example with tanh."
            )


def refuse_steep_coefficients(scope: Scope, a: Floats, steps: Floats, inside: Callable[[Floats], Flags]) -> None:
    """Raise if a differentiated coefficient jumps, in effect, within ``steps`` of the points ``a``.

    The points see only its slope. If that misses most of its change between them, the change would be lost.
    """
    for flux, axis, origin in dict.fromkeys(scope.fluxes):
        fixed = {*scope.coordinates[: a.shape[1]], *(jet.symbol for jet in jets_in([flux], scope.sources))}
        if axis >= a.shape[1] or not symbols_in([flux]) & fixed:
            continue
        held = sorted(symbols_in([flux]) - fixed, key=str)
        given = dict(zip(held, np.random.default_rng(0).uniform(0.5, 1.5, len(held)).tolist(), strict=True))
        formula = Formula([flux, scope.explicit_slope(flux, axis)])
        b = a + steps * (np.arange(a.shape[1]) == axis)
        start, end = (ends[inside(b)] for ends in (a, b))
        (low, low_slope), (high, high_slope) = (scope.evaluate(formula, ends, given).T for ends in (start, end))
        with np.errstate(all="ignore"):
            change, seen = np.abs(high - low), (end - start)[:, axis] * np.maximum(abs(low_slope), abs(high_slope))
            typical = np.nanmedian(np.abs(low)) if len(low) else 0.0
            lost = (change > 3 * seen) & (change > 0.05 * np.maximum(np.maximum(abs(low), abs(high)), typical))
        for point in start[lost][:1]:
            place = ", ".join(f"{symbol} = {x:.4g}" for symbol, x in zip(scope.coordinates, point, strict=False))
            raise InputError(
                f"In {origin}: a coefficient that is differentiated along {scope.coordinates[axis]} jumps near "
                f"{place}, faster than the points can follow. Smooth it, or add points there with points.density."
            )
