"""The steps of a reduced fit: Levenberg and Marquardt's method, in a trust region. Collective."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.inference.reduced.regression import Posterior
from gpmpi.inference.reduced.search import Search
from gpmpi.timing import phase

_FREER = 10.0  # Times its size: a step of something that the readings may be linear in.
_POOR_GAIN = 0.25  # Of what was foreseen. The usual bounds, at which the radius shrinks
_GOOD_GAIN = 0.75  # and grows.
_MOST_REFUSALS = 6  # Of shorter and shorter steps.
_MOST_DAMPINGS = 30
_OVERSHOT = 1.1  # Times the damping that would just reach the radius.
_ALL_BUT_ZERO = 0.1  # Of its guess. From there a coefficient may try to change its sign.
_REVERSED = 0.5  # The cosine between two steps, negated, from which one undoes the other.
_PATIENCE = 10  # Steps, in which what remains
_NEARER = 0.6  # should fall to this share,
_BETTER = 0.95  # or else the misfit to this one.
_MOST_DECADES = 4


class _Trial(NamedTuple):
    vector: Floats
    readings: Floats
    gain: float  # Of the objective, as a share of what was foreseen.


class Descent:
    """Moves a ``search`` on one surrogate. The constants that are coefficients move by factors."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._sought = search.sought
        self._radius = 1.0
        self._last_step = np.zeros(search.sought.size)
        self._history: list[tuple[float, float]] = []  # What remained, and the misfit.

    def _step_sizes(self) -> Floats:
        """Return the change of each entry that counts as a step of 1."""
        sought = self._sought
        by_name = {
            name: size * (_FREER if sought.is_additive(name) else 1.0)
            for name, size in self._search.sizes.items()
        }
        fields = [
            by_name[name] / np.sqrt(field.cosines.mean_squares[: sought.modes])
            for name, field in sought.fields.items()
        ]
        sizes = np.concatenate([[by_name[name] for name in sought.constants], *fields])
        sizes[sought.coefficients] = np.abs(sought.vector[sought.coefficients])
        return sizes

    def _within_the_radius(self, sizes: Floats) -> Posterior:
        """Return the posterior, damped until its change is no longer than the radius."""
        posterior = self._search.posterior
        damping = 0.0
        for _ in range(_MOST_DAMPINGS):
            length = float(np.linalg.norm(posterior.change / sizes))
            if length <= self._radius:
                break
            # At least Newton's step on 1/length, which is nearly linear in the damping.
            slope = float(posterior.spread_of(posterior.change / sizes**2)) / length**2
            damping += max((_OVERSHOT * length / self._radius - 1) / slope, damping)
            posterior = self._search.posterior_for(posterior.belief, damping / sizes**2)
        return posterior

    def _tried(self, damped: Posterior, by_factors: bool) -> _Trial:
        search = self._search
        start = self._sought.vector
        vector = start + damped.change
        if by_factors:
            own = self._sought.coefficients
            vector[own] = start[own] * np.exp(damped.change[own] / start[own])

        def objective(readings: Floats, at: Floats) -> float:
            residuals = search.misses_of(readings) / search.deviations
            return damped.objective(residuals, search.beliefs.offsets(at))

        before = objective(search.readings, start)
        foreseen = before - damped.objective(damped.residuals, damped.offsets)
        readings = search.readings_at(vector)
        if readings is None or not foreseen > 0:
            return _Trial(vector, search.readings, -math.inf)
        return _Trial(vector, readings, (before - objective(readings, vector)) / foreseen)

    def _would_change_a_sign(self) -> bool:
        sought = self._sought
        own = sought.coefficients
        guesses = np.array([keys.guess for keys in sought.model.problem.parameters.values()])[own]
        values = sought.vector[own]
        is_crossing = self._search.posterior.change[own] / values < -1
        return bool((is_crossing & (np.abs(values) < _ALL_BUT_ZERO * np.abs(guesses))).any())

    def _bend_of(self, trial: _Trial, length: float) -> float:
        """Return the share by which a step may have changed the slopes."""
        search = self._search
        moved = trial.readings - search.readings
        foreseen = search.slopes @ (trial.vector - self._sought.vector)
        missed, size = np.linalg.norm([moved - foreseen, foreseen] / search.deviations, axis=1)
        bend = float(missed / (size or 1.0))
        if all(map(self._sought.is_additive, search.sizes)):
            return bend
        # A coefficient's slopes change with the solution, even where the readings are linear.
        return max(bend, length, search.targets.share_of_the_spread(moved))

    def _accept(self, trial: _Trial) -> None:
        search = self._search
        step = (trial.vector - self._sought.vector) / self._step_sizes()
        length = float(np.linalg.norm(step))
        # New keys can make the steps go back and forth, though each of them gains.
        if step @ self._last_step < -_REVERSED * length * np.linalg.norm(self._last_step):
            self._radius = min(self._radius, length / 2)
        self._last_step = step
        misfit = float(np.linalg.norm(search.misses / search.targets.noise))
        self._history.append((search.remaining, misfit))
        search.move_to(trial.vector, trial.readings, self._bend_of(trial, length))

    def step(self) -> bool:
        """Take one, or give up slopes that may be to blame. Tell whether there is any way on."""
        search = self._search
        if self._would_change_a_sign() and (trial := self._tried(search.posterior, False)).gain > 0:
            self._accept(trial)
            return True
        sizes = self._step_sizes()
        for _ in range(_MOST_REFUSALS):
            with phase("likelihood"):
                damped = self._within_the_radius(sizes)
            length = float(np.linalg.norm(damped.change / sizes))
            trial = self._tried(damped, by_factors=True)
            if trial.gain > _GOOD_GAIN:
                self._radius = max(self._radius, 2 * length)
            elif trial.gain < _POOR_GAIN and search.bent:
                search.bent = math.inf
            elif trial.gain < _POOR_GAIN:
                self._radius = length / 3
            if trial.gain > 0:
                self._accept(trial)
            if trial.gain > 0 or search.bent == math.inf:
                return True
        return False

    @property
    def is_creeping(self) -> bool:
        """Whether many steps have neither brought the end nearer nor fitted the readings better."""
        if len(self._history) <= _PATIENCE:
            return False
        earlier = np.min(self._history[:-_PATIENCE], axis=0)
        lately = np.min(self._history[-_PATIENCE:], axis=0)
        return bool((lately > earlier * (_NEARER, _BETTER)).all())


def best_decades(search: Search) -> Floats | None:
    """Return the vector with each coefficient moved by the decades that fit best, if any do."""
    sought = search.sought
    best = None
    least = search.targets.share_of_the_spread(search.misses)
    for number, factor in product(sought.coefficients, (0.1, 10.0)):
        vector = sought.vector if best is None else best
        for _ in range(_MOST_DECADES):
            vector = vector * factor ** (np.arange(len(vector)) == number)
            readings = search.readings_at(vector)
            if readings is None:
                break
            missed = search.targets.share_of_the_spread(search.misses_of(readings))
            if missed > least / _BETTER:
                break
            if missed < _BETTER * least:
                best, least = vector, missed
    return best
