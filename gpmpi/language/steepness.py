"""How much of a differentiated coefficient's change falls between points, which see only slopes."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from sympy import Expr

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula, Values
from gpmpi.language.jumps import ORDINARY_VALUES, place
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import jets_in, symbols_in

_MOST_LOST = 0.05  # Of a coefficient. The flux through it would be wrong by about as much.
_ROUNDING = 1e-9  # Of a coefficient.
# Of its change in a step: if the trapezoidal rule misses less, the step resolves it.
_SUSPECT = 1e-3
# A change of so many times what the steeper end's slope gives lies mostly between the ends.
_UNSEEN = 3
_ROUGH = 3e-3  # Of its change in a window: the taper itself may miss up to so much of a smooth one.
_WINDOW = 4  # Steps to either side.
_SUBSTEPS = 8  # Values in each step, to see what lies between the points.

# A flux and its slope at points; NaN outside the domain.
type _Sampler = Callable[[Floats], tuple[Floats, Floats]]


def _lost_in_one_step(sample: _Sampler, a: Floats, step: Floats) -> tuple[Floats, Flags]:
    """Return the share that the slopes at a and a + step miss, where that is most of the change.

    Also tell where they miss some of it.
    """
    start, start_slope = sample(a)
    end, end_slope = sample(a + step)
    length = step.sum(axis=1)
    size = np.maximum(np.maximum(abs(start), abs(end)), np.nanmedian(abs(start)))
    change = np.abs(end - start)
    seen = length * np.maximum(abs(start_slope), abs(end_slope))
    lost = np.where(change > _UNSEEN * seen, change / size, 0.0)
    miss = np.abs(end - start - length * (start_slope + end_slope) / 2)
    suspect = miss > _SUSPECT * (change + seen) + _ROUNDING * size
    return lost, suspect


def _lost_in_a_window(sample: _Sampler, a: Floats, step: Floats) -> Floats:
    """Return the share by which the slopes at whole steps around a miss the change in the values.

    Under a smooth taper w the sum of w f' over whole steps is -∫ w' f, to high order, if the steps
    resolve f.
    """
    offsets = np.arange(-_WINDOW * _SUBSTEPS, _WINDOW * _SUBSTEPS + 1) / _SUBSTEPS
    angle = np.pi / 2 * offsets / _WINDOW
    taper = np.cos(angle) ** 4
    taper_slope = -2 * np.pi / _WINDOW * np.cos(angle) ** 3 * np.sin(angle)
    line = a[:, None] + offsets[:, None] * step[:, None]
    values, slopes = sample(line.reshape(-1, a.shape[1]))
    values = values.reshape(line.shape[:2])
    slopes = slopes.reshape(line.shape[:2])
    seen = step.sum(axis=1) * (slopes[:, ::_SUBSTEPS] @ taper[::_SUBSTEPS])
    actual = -(values @ taper_slope) / _SUBSTEPS
    miss = np.abs(seen - actual)
    rough = miss > _ROUGH * np.abs(np.diff(values)).sum(axis=1)
    return np.where(rough, miss / (np.abs(values) @ taper) * taper.sum(), 0.0)


def _sample(
    scope: Scope, formula: Formula, given: Values, inside: Callable[[Floats], Flags], points: Floats
) -> tuple[Floats, Floats]:
    found = np.full((len(points), 2), np.nan)
    within = inside(points)
    found[within] = scope.evaluate(formula, points[within], given)
    return found[:, 0], found[:, 1]


def lost_share(
    scope: Scope,
    fluxes: Iterable[tuple[Expr, int, str]],
    a: Floats,
    steps: Floats,
    inside: Callable[[Floats], Flags],
) -> float:
    """Return the largest share of a coefficient that is lost within ``steps`` of the points ``a``.

    The ``fluxes`` are as in ``Scope``. The arrays have shape (n, d), and ``inside`` tells which
    points are in the domain. Raises InputError if the share is so large that the coefficient in
    effect jumps. Not collective.
    """
    dimension = a.shape[1]
    most = 0.0
    for flux, axis, origin in dict.fromkeys(fluxes):
        symbols = symbols_in([flux])
        sources = [jet.symbol for jet in jets_in([flux], scope.sources)]
        known = {*scope.coordinates[:dimension], *sources}
        if not len(a) or not steps[:, axis].any() or symbols.isdisjoint(known):
            continue
        held = sorted(symbols - known, key=str)
        values = np.random.default_rng(0).uniform(*ORDINARY_VALUES, len(held))
        given = dict(zip(held, values.tolist(), strict=True))
        formula = Formula([flux, scope.explicit_slope(flux, axis)])
        sample = partial(_sample, scope, formula, given, inside)
        step = steps * np.eye(dimension)[axis]
        with np.errstate(all="ignore"):
            lost, suspect = _lost_in_one_step(sample, a, step)
            in_a_window = _lost_in_a_window(sample, a[suspect], step[suspect])
            lost[suspect] = np.fmax(lost[suspect], in_a_window)
        if (lost > _MOST_LOST).any():
            raise InputError(
                f"In {origin}: a coefficient that is differentiated along "
                f"{scope.coordinates[axis]} jumps near {place(scope, a[np.nanargmax(lost)])}, "
                "faster than the points can follow. "
                "Smooth it, or add points there with points.density."
            )
        most = np.max(lost, where=suspect & np.isfinite(lost), initial=most)
    return float(most)
