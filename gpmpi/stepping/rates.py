"""How fast the equations move and spread each unknown, from their slopes. All is collective."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.parallel.collective import total
from gpmpi.solver.level import Level
from gpmpi.stepping.moment import Moment

_PECLET = 30.0  # Below this cell Péclet number, diffusion damps the growing modes itself.


class _Term(NamedTuple):
    """A derivative of this ``order`` in the metric, of the ``other`` unknown.

    Its ``coefficient``, by point and equation, is in amplitudes and over that of the highest time
    derivative.
    """

    other: int
    order: int
    coefficient: Floats


def _terms(
    level: Level, amplitudes: Floats, moment: Moment, time: float, rate: float
) -> Iterator[tuple[int, Ints, list[_Term]]]:
    """Yield each unknown that evolves, some points, and the terms that drive it there."""
    assert level.model.evolution is not None
    orders = level.model.evolution.orders
    single = level.at_stage(time, rate, moment.values).tangents(moment.state)
    double = level.at_stage(time, 2 * rate, moment.values).tangents(moment.state)
    for group, once, twice in zip(level.groups, single, double, strict=True):
        jacobian = once.jacobian[:, group.rule.conditions :]
        # What grows with the rate is the coefficient of the highest time derivative.
        growth = np.abs(twice.jacobian[:, group.rule.conditions :] - jacobian)
        for v, (unknown, value, _, twin) in enumerate(group.rule.variables):
            if value.order or not orders[unknown]:
                continue
            mass = growth[..., v] / ((2 ** orders[unknown] - 1) * rate ** orders[unknown])
            mass = amplitudes[unknown] * np.where(mass > 0, mass, np.inf)
            terms = []
            for w, (other, functional, _, _) in enumerate(group.rule.variables):
                slope = np.nan_to_num(np.abs(jacobian[..., w]) * amplitudes[other] / mass)
                for powers, c in functional.terms if functional.order else ():
                    size = abs(c) / np.prod(level.cloud.metric.unit**powers)
                    terms.append(_Term(other, sum(powers), size * slope))
            yield unknown, group.points + twin, terms


def transport_rates(level: Level, amplitudes: Floats, moment: Moment, time: float) -> Floats:
    """Return, by point and unknown, how fast transport acts over a spacing, net of diffusion."""
    assert level.model.evolution is not None
    orders = level.model.evolution.orders
    rates = np.zeros((len(level.cloud), len(orders)))
    for unknown, points, terms in _terms(level, amplitudes, moment, time, 1 / moment.clock.last):
        net = np.zeros((len(points), 1))
        for other, order, coefficient in terms:
            diffuses = orders[unknown] == 1 and other == unknown and order % 2 == 0
            sign = -_PECLET if diffuses else orders[other] > 0
            net = net + sign * coefficient / level.spacing[points, None] ** order
        rates[points, unknown] = net.max(axis=1, initial=0.0) ** (1 / orders[unknown])
    return rates


def spreads(level: Level, amplitudes: Floats, moment: Moment, time: float, span: float) -> Floats:
    """Return how far, in the metric, the slowest unknown at each point diffuses over a ``span``.

    That is 0 for a wave, and infinite where nothing evolves by an equation.
    """
    assert level.model.evolution is not None
    orders = level.model.evolution.orders
    least = np.full(len(level.cloud), np.inf)
    for unknown, points, terms in _terms(level, amplitudes, moment, time, 1 / span):
        lengths = [
            (coefficient.max(axis=1, initial=0.0) * span) ** (1 / order)
            for _, order, coefficient in terms
            if order > 1 and orders[unknown] == 1
        ]
        is_driven = np.any([term.coefficient.any(axis=1) for term in terms], axis=0)
        own = np.max(lengths, axis=0) if lengths else 0.0
        least[points] = np.minimum(least[points], np.where(is_driven, own, np.inf))
    return least


def wave_ratios(level: Level, amplitudes: Floats, moment: Moment, span: float) -> Floats:
    """Return for each pair of unknowns that make a wave how much more the first is driven, or 0.

    Its amplitude times that would make them drive each other alike.
    """
    count = len(amplitudes)
    sums = np.zeros((count, count))
    for unknown, points, terms in _terms(level, amplitudes, moment, 0.0, 1 / span):
        for other, order, coefficient in terms:
            if other != unknown or order % 2 == 0:
                sums[unknown, other] += (coefficient / level.spacing[points, None] ** order).sum()
    drives = total(level.comm, sums)
    is_a_wave = drives * drives.T > np.outer(drives.diagonal(), drives.diagonal())
    return np.sqrt(np.divide(drives, drives.T, out=np.zeros_like(drives), where=is_a_wave))
