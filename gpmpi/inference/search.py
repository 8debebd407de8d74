"""The most probable constants and fields by a surrogate: Levenberg and Marquardt's method.

The priors' keys are fitted anew at each step. All is collective.
"""

import math
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, starts
from gpmpi.errors import ConvergenceError, InputError
from gpmpi.inference.beliefs import Beliefs
from gpmpi.inference.diagnostics import widening
from gpmpi.inference.regression import Design, Posterior
from gpmpi.inference.sensors import Sensors
from gpmpi.inference.slopes import NUDGE, Differences
from gpmpi.inference.sought import Sought
from gpmpi.parallel.collective import Comm, together
from gpmpi.progress import Progress
from gpmpi.solver.plan import Plan
from gpmpi.timing import phase

_SLACK = 0.1  # Of a table's misfit: its least noise, so that the readings are let in by degrees.
_SETTLED = 0.01  # A squared step in posterior deviations, for each thing that the data determine.
_SMOOTH_MODES = 3  # Along each axis. A field is sized by the one that the readings answer most.
_NATURAL = 2.0  # The size of a field that stands in a function such as exp.
_FREER = 10.0  # Times its size: a step of something that the readings may be linear in.
_BENT = 0.02  # Of the readings' changes: what the slopes may miss in all, until they are renewed.
_QUIET = 10.0  # Times its noise: the least that counts as a table's spread.
_MOST_REFUSALS = 6  # Of shorter and shorter steps.
_REVERSED = 0.5  # The cosine between two steps, negated, from which one undoes the other.
_PATIENCE = 10  # Steps, in which what remains or the misfit
_CLEARLY = (0.6, 0.95)  # should fall to these shares.
_MOST_DAMPINGS = 30
_ASTRAY = 0.2  # Of the readings' spread.
_MOST_DECADES = 4
_ALL_BUT_ZERO = 0.1  # Of its guess. From there a coefficient may try to change its sign.


class _Trial(NamedTuple):
    vector: Floats
    readings: Floats
    gain: float  # Of the objective, as a share of what was foreseen.


class Search:
    """It moves the ``sought`` vector. The surrogate's readings are raised by a ``defect``.

    After ``weigh`` it has the ``posterior`` of the next change, under ``beliefs`` with these
    ``keys``. Its rows are divided by the ``deviations``.
    """

    def __init__(self, comm: Comm, sought: Sought, plan: Plan, progress: Progress) -> None:
        self._comm = comm
        self._sought = sought
        self._plan = plan
        self._progress = progress
        observations = sought.model.observations
        ends = starts(np.array([len(each.values) for each in observations])).tolist()
        self.tables = list(map(slice, ends, ends[1:]))
        self._observed = np.concatenate([each.values for each in observations])
        self._noise = np.concatenate([each.noise for each in observations])
        self.deviations = self._noise
        self.differences = Differences(comm, sought)
        self.keys = np.empty(0)
        self.steps = 0
        self._design = Design(np.empty((0, 0)), self.tables)
        self._bent = math.inf  # What the slopes have missed since they were taken.
        self._radius = 1.0
        self._last_step = np.empty(0)

    def use(self, sensors: Sensors) -> None:
        """Change to the sensors of another surrogate."""
        self.sensors = sensors
        self.readings = self._read()
        self.defect = np.zeros(len(self.readings))
        self._history: list[tuple[float, float]] = []  # What remained, and the misfit.
        self._bent = math.inf
        self._radius = max(self._radius, 1.0)

    def correct(self, accurate: Floats, errors: Floats) -> None:
        """Take the present readings to be these ``accurate`` ones, to within their ``errors``."""
        self.defect = accurate - self.readings
        self._history.clear()
        before, self.deviations = self.deviations, np.hypot(self._noise, errors)
        if math.isfinite(self._bent):
            slopes = self._design.slopes * (before / self.deviations)[:, None]
            self._design = Design(slopes, self.tables)

    @property
    def misses(self) -> Floats:
        """What was observed, less what is fitted."""
        return self._observed - self.readings - self.defect

    def share_of_the_spread(self, changes: Floats) -> float:
        """Return the RMS of changes of the readings, in the table where it is largest."""
        spreads = (
            math.hypot(self._observed[r].std(), _QUIET * self._noise[r].min()) for r in self.tables
        )
        sizes = (math.sqrt(np.mean(changes[rows] ** 2)) for rows in self.tables)
        return max(size / spread for size, spread in zip(sizes, spreads, strict=True))

    def _read(self) -> Floats:
        with phase("surrogate"), together(self._comm):
            readings = self.sensors.readings()
            if not np.isfinite(readings).all():
                raise ConvergenceError("What is observed is not finite. Give closer guesses.")
        return readings

    def renew_slopes(self, closely: bool = False) -> None:
        """Take them at the present vector, or only those of the constants more ``closely``."""
        count = len(self._sought.constants)
        with phase("slopes"):
            constants = self.differences.of_the_constants(self.sensors, self.readings, closely)
            if closely:
                fields = [self._design.slopes[:, count:] * self.deviations[:, None]]
            else:
                fields = self.differences.of_the_fields(self.sensors)
                self._bent = 0.0
        slopes = np.hstack([constants, *fields]) / self.deviations[:, None]
        if not np.isfinite(slopes).all():
            raise ConvergenceError("The slopes of the fit are not finite. Give closer guesses.")
        self._design = Design(slopes, self.tables)

    def _reach(self, columns: slice) -> float:
        """Return the change that moves the readings by their spread, in the likeliest column.

        The tables that it moves at all count by their rows.
        """
        logarithms, counts = [], []
        for rows in self.tables:
            spread = self._observed[rows].var() + np.mean(self.misses[rows] ** 2)
            moved = self._design.slopes[rows, columns] * self.deviations[rows, None]
            if response := np.square(moved).mean(axis=0).max():
                logarithms.append(math.log((spread + self._noise[rows].min() ** 2) / response) / 2)
                counts.append(len(moved))
        return math.exp(np.average(logarithms, weights=counts)) if counts else math.inf

    def _size_of_a_constant(self, number: int, name: str) -> float:
        sought = self._sought
        guess = sought.model.problem.parameters[name].guess
        size = max(abs(guess), self.differences.nudges[name] / NUDGE)
        reach = self._reach(slice(number, number + 1))
        is_sized = guess and not sought.is_additive(name)
        return size if is_sized or math.isinf(reach) else max(size, reach)

    def _size_of_a_field(self, name: str) -> float:
        sought = self._sought
        first = sought.block(name).start
        smooth = min(_SMOOTH_MODES**sought.model.dimension, sought.modes)
        reach = self._reach(slice(first, first + smooth))
        own = math.sqrt(np.mean(sought.values(name, sought.probes) ** 2))
        if sought.is_nonlinear(name):
            return min(reach, max(own, _NATURAL))
        if sought.is_additive(name) or name not in sought.model.guess:
            return reach if math.isfinite(reach) else own or 1.0
        return min(reach, own or 1.0)

    def weigh(self) -> None:
        """Fit the keys to the problem as it is linearised, and find the posterior with them."""
        sought = self._sought
        if self._bent > _BENT:
            self.renew_slopes()
        self.sizes = {name: self._size_of_a_field(name) for name in sought.fields}
        for number, name in enumerate(sought.constants):
            self.sizes[name] = self._size_of_a_constant(number, name)
        residuals = self.misses / self.deviations
        misfits = np.sqrt([np.mean(residuals[rows] ** 2) for rows in self.tables])
        least_noise = np.maximum(_SLACK * misfits, np.finfo(float).tiny)
        self.beliefs = Beliefs(sought, self._plan, self.sizes, least_noise)
        offsets = self.beliefs.offsets(sought.vector)
        self.posterior_for = partial(Posterior, self._design, residuals, offsets)
        with phase("likelihood"):
            keys = self.keys if self.keys.size else self.beliefs.centre
            self.keys, self.posterior = self.beliefs.fitted(keys, self.posterior_for)

    @property
    def remaining(self) -> float:
        """The squared length of the next step, for each thing that the readings determine."""
        return self.posterior.distance / max(1.0, float(self.posterior.informed.sum()))

    @property
    def is_settled(self) -> bool:
        return self.remaining < _SETTLED

    def unsettled(self) -> ConvergenceError:
        """Return the error for a search that cannot go on."""
        return ConvergenceError(
            f"The fit stopped improving at step {self.steps}, while its next step was still "
            f"{self.remaining**0.5:.2g} posterior deviations. The data may leave too much open, "
            "or be far from linear in what is sought. Seek less, or give closer guesses or a prior."
        )

    @property
    def is_astray(self) -> bool:
        """Whether it misses the readings by much of their spread, and by more than their noise."""
        pairs = zip(self._sought.model.observations, self.tables, strict=True)
        has_a_pattern = any(widening(observed, self.misses[rows]) > 1 for observed, rows in pairs)
        return has_a_pattern and self.share_of_the_spread(self.misses) > _ASTRAY

    def scan(self) -> bool:
        """Move each coefficient by decades, while that fits better. Tell whether any has moved."""
        sought = self._sought
        start = sought.vector
        best = (self.share_of_the_spread(self.misses), start, self.readings)
        for number, factor in product(self._coefficients(), (0.1, 10.0)):
            vector = best[1]
            for _ in range(_MOST_DECADES):
                sought.vector = vector = vector * factor ** (np.arange(len(vector)) == number)
                try:
                    readings = self._read()
                except (ConvergenceError, InputError):
                    break
                missed = self.share_of_the_spread(self._observed - readings)
                if not missed < best[0] / _CLEARLY[1]:
                    break
                if missed < _CLEARLY[1] * best[0]:
                    best = (missed, vector, readings)
        _, sought.vector, self.readings = best
        return best[1] is not start

    def _coefficients(self) -> list[int]:
        """Return the numbers of the constants that move by factors, and so keep their signs."""
        sought = self._sought
        parameters = sought.model.problem.parameters.items()
        return [
            number
            for number, (name, keys) in enumerate(parameters)
            if keys.guess and sought.constants[name].value and not sought.is_additive(name)
        ]

    def _step_sizes(self) -> Floats:
        """Return the change of each entry that counts as a step of 1."""
        sought = self._sought
        sizes = np.empty(sought.size)
        for number, name in enumerate(sought.constants):
            sizes[number] = self.sizes[name] * (_FREER if sought.is_additive(name) else 1.0)
        sizes[self._coefficients()] = np.abs(sought.vector[self._coefficients()])
        for name, field in sought.fields.items():
            size = self.sizes[name] * (_FREER if sought.is_additive(name) else 1.0)
            sizes[sought.block(name)] = size / np.sqrt(field.cosines.mean_squares[: sought.modes])
        return sizes

    def _within_the_radius(self, sizes: Floats) -> Posterior:
        """Return the posterior, damped until its change is no longer than the radius."""
        posterior = self.posterior
        damping = 0.0
        for _ in range(_MOST_DAMPINGS):
            length = float(np.linalg.norm(posterior.change / sizes))
            if length <= self._radius:
                break
            # At least Newton's step on 1/length, as in Moré and Sorensen (1983).
            slope = float(posterior.spread_of(posterior.change / sizes**2)) / length**2
            damping = max(damping + (1.1 * length / self._radius - 1) / slope, 2 * damping)
            posterior = self.posterior_for(posterior.belief, damping / sizes**2)
        return posterior

    def _tried(self, damped: Posterior, by_factors: bool) -> _Trial:
        sought = self._sought
        start = sought.vector
        vector = start + damped.change
        if by_factors:
            own = self._coefficients()
            vector[own] = start[own] * np.exp(damped.change[own] / start[own])
        objective = self.posterior.objective
        before = objective(self.misses / self.deviations, self.beliefs.offsets(start))
        foreseen = before - objective(damped.residuals, damped.offsets)
        sought.vector = vector
        try:
            readings = self._read()
        except (ConvergenceError, InputError):
            return _Trial(vector, self.readings, -math.inf)
        finally:
            sought.vector = start
        misses = self._observed - readings - self.defect
        after = objective(misses / self.deviations, self.beliefs.offsets(vector))
        return _Trial(vector, readings, (before - after) / foreseen if foreseen > 0 else -math.inf)

    def _changes_a_sign(self) -> bool:
        own = self._coefficients()
        parameters = self._sought.model.problem.parameters.values()
        guesses = np.array([keys.guess for keys in parameters])[own]
        values = self._sought.vector[own]
        is_crossing = self.posterior.change[own] / values < -1
        return bool((is_crossing & (np.abs(values) < _ALL_BUT_ZERO * np.abs(guesses))).any())

    def _bend_of(self, trial: _Trial) -> float:
        """Return the share by which a step may have changed the slopes."""
        sought = self._sought
        change = trial.vector - sought.vector
        moved = trial.readings - self.readings
        foreseen = self._design.slopes @ change
        missed = np.linalg.norm(moved / self.deviations - foreseen) / (
            np.linalg.norm(foreseen) or 1.0
        )
        if all(map(sought.is_additive, self.sizes)):
            return float(missed)
        # A coefficient's slopes change with the solution, even where the readings are linear.
        length = np.linalg.norm(change / self._step_sizes())
        return float(max(missed, length, self.share_of_the_spread(moved)))

    def _record(self, change: Floats) -> None:
        """Shorten the steps once they go back and forth, as new keys can make them do."""
        step = change / self._step_sizes()
        length = float(np.linalg.norm(step))
        last = self._last_step if step.shape == self._last_step.shape else step
        if step @ last < -_REVERSED * length * np.linalg.norm(last):
            self._radius = min(self._radius, length / 2)
        self._last_step = step
        self._history.append((self.remaining, float(np.linalg.norm(self.misses / self._noise))))

    @property
    def is_creeping(self) -> bool:
        """Whether many steps have neither brought its end nearer nor fitted the readings better."""
        if len(self._history) <= _PATIENCE:
            return False
        earlier = np.min(self._history[:-_PATIENCE], axis=0)
        return bool((np.min(self._history[-_PATIENCE:], axis=0) > _CLEARLY * earlier).all())

    def _accept(self, trial: _Trial) -> None:
        self._bent += self._bend_of(trial)
        self._record(trial.vector - self._sought.vector)
        self._sought.vector = trial.vector
        self.readings = trial.readings
        self.sensors.surrogate.keep()
        self.steps += 1
        misfits = (math.sqrt(np.mean(self.misses[rows] ** 2)) for rows in self.tables)
        listed = ", ".join(f"{misfit:.4g}" for misfit in misfits)
        self._progress.say(f"  step {self.steps}: the readings are missed by {listed}")

    def step(self) -> bool:
        """Take one, or renew slopes that may be to blame. Tell whether there is any way on."""
        if self._changes_a_sign() and (trial := self._tried(self.posterior, False)).gain > 0:
            self._accept(trial)
            return True
        sizes = self._step_sizes()
        radius = self._radius
        for _ in range(_MOST_REFUSALS):
            with phase("likelihood"):
                damped = self._within_the_radius(sizes)
            length = float(np.linalg.norm(damped.change / sizes))
            trial = self._tried(damped, by_factors=True)
            if trial.gain < 0.25 and self._bent:
                self._bent = math.inf
                if trial.gain <= 0:
                    return True
            elif trial.gain < 0.25:
                self._radius = length / 3
            elif trial.gain > 0.75:
                self._radius = max(self._radius, 2 * length)
            if trial.gain > 0:
                self._accept(trial)
                return True
        self._radius = radius
        return False
