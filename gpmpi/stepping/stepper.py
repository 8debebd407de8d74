"""One Runge-Kutta step of a given length, on one level. All is collective."""

import math
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.solver.failures import NewtonFailure
from gpmpi.solver.globalisers import line_search
from gpmpi.solver.newton import gauss_newton
from gpmpi.solver.plan import Plan
from gpmpi.solver.stopping import Converged
from gpmpi.stepping.filter import STRENGTH, Filter
from gpmpi.stepping.moment import Clock, Moment
from gpmpi.stepping.rates import transport_rates
from gpmpi.stepping.schemes import SCHEMES, Scheme
from gpmpi.stepping.sizes import determined
from gpmpi.stepping.stage import NEAR_RATE, Stages
from gpmpi.stepping.timetable import Leg

SAME_LENGTH = 1e-7  # Steps that differ by this share differ by rounding in the time.
_NUDGE = 1e-6  # Of a step: the length of those that find the slopes at a start.
_TINIER = 1e-4  # Times that, if even those reach beyond the finest points.
_AT_A_START = 1e-12  # Of the scales: what those may leave, which the slopes magnify.
_AT_A_FRONT = 10.0  # Times what a stage may leave, since the points are far less accurate there.
_RATES_LAST = 0.02  # Of the run,
_RATES_AT_LEAST = 16  # or so many steps, since the rates of transport cost two linearisations.
_PREDICTED_FROM = 3  # States. A stage's own error is of the third order in the step.
_APART = 0.15  # Of the step: the least time between two of them.


class Attempt(NamedTuple):
    """The end of a ``step``, unfiltered and with the old clock.

    It has the local ``error`` of its values, and each unknown's RMS of that among the ``errors``.
    """

    moment: Moment
    step: float
    error: Floats
    errors: Floats


@lru_cache(maxsize=8)
def _predictors(scheme: str, last: float) -> Floats:
    """Return each stage's weights on the stages of the step before, and then on its own step's.

    That step was ``last`` times as long, or 0 if there was none.
    """
    shares = SCHEMES[scheme].shares
    times = np.append((shares - 1) * last, shares)
    weights = np.zeros((len(shares), len(times)))
    for stage, share in enumerate(shares):
        nodes: list[int] = []
        known = range(len(shares) + stage - 1, -1, -1)
        for k in sorted(known, key=lambda k: abs(times[k] - share)):
            if len(nodes) < _PREDICTED_FROM and (np.abs(times[nodes] - times[k]) > _APART).all():
                nodes.append(k)
        powers = np.vander(times[nodes] - share, increasing=True)
        weights[stage, nodes] = np.linalg.inv(powers)[0]
    return weights


class Stepper:
    """Steps on one level, with one method that keeps its factor from step to step."""

    def __init__(self, stages: Stages, kernels: list[Kernel], plan: Plan) -> None:
        level = stages.level
        model = level.model
        assert model.evolution is not None and model.problem.time is not None
        self.level = level
        self.kernels = kernels
        self.method = stages.method
        self._keys = model.problem.time
        self._levels = model.evolution.levels
        self.scheme = SCHEMES[self._keys.scheme]
        self._has_stepped = False
        self.stages = stages
        self._filter = Filter(level, plan)
        self._unchecked = np.where(determined(model), 1.0, np.inf)

        unknowns, orders = np.array(self._levels).T
        self._index = np.ascontiguousarray(level.layout.value_index[:, unknowns])
        support = level.layout.support[:, unknowns]
        self._support = None if support.all() else support
        self._velocities = np.flatnonzero(orders).tolist()
        self._orders = orders
        self._owners = np.eye(len(kernels))[unknowns]
        self._highest = {unknown: column for column, (unknown, _) in enumerate(self._levels)}
        self._rates_due = Clock(0.0, 0.0)

        # The stages of the step before and of this one, each with its entries and its constants.
        width = level.layout.size + len(model.constants)
        self._stages_seen = np.zeros((2 * len(SCHEMES["opening"].table), width))
        self._tried: State | None = None  # The end of the last attempt.
        self._tried_from: State | None = None

    def aim_at(self, tolerance: float, scales: Floats) -> None:
        """Solve each stage to this share of the unknowns' scales."""
        tolerance *= _AT_A_FRONT if self.level.blur else 1.0
        self.stages.aim_at(tolerance, scales * self._unchecked)

    def values_and_slopes(self, state: State, rate: float, pasts: Floats) -> tuple[Floats, Floats]:
        """Return the columns of the evolution at the end of a stage. Not collective."""
        values = state.entries.take(self._index)
        if self._support is not None:
            values *= self._support
        for column in self._velocities:
            values[:, column] = rate * (values[:, column - 1] - pasts[:, column - 1])
        return values, rate * (values - pasts)

    def _nudged(self, moment: Moment, leg: Leg, tiny: float, is_far: bool) -> Moment:
        clock, state, values = moment[:3]
        rule = Converged(self.level.cloud.count, worthwhile=_NUDGE)
        time = clock.time
        for _ in range(2):
            time += tiny
            stage = (leg.clamp(time), 1 / tiny, values)
            if is_far:
                state = gauss_newton(self.stages.system(*stage), state, line_search, rule).state
            else:
                state = self.stages.solve(state, *stage)
            values, slopes = self.values_and_slopes(state, 1 / tiny, values)
        self._rates_due = clock = clock._replace(time=time, last=0.0)
        return Moment(clock, state, values, slopes, slopes, np.zeros_like(state.values))

    def start(self, moment: Moment, leg: Leg, scales: Floats) -> Moment:
        """Find the slopes by two tiny backward Euler steps. The first makes the conditions hold."""
        clock = moment.clock
        if self.stages.has_pressures:  # The next step needs none.
            return moment._replace(clock=clock._replace(last=0.0))
        # For second time derivatives, rounding grows with the square of 1/step.
        share = math.sqrt(_NUDGE) if self._velocities else _NUDGE
        tiny = share * min(clock.step, leg.until - clock.time)
        self.aim_at(_AT_A_START, scales)
        for length in (tiny, _TINIER * tiny):
            with suppress(NewtonFailure):
                return self._nudged(moment, leg, length, is_far=False)
        # An unknown with no initial value may start far off, and need a line search.
        return self._nudged(moment, leg, tiny, is_far=True)

    def _local_error(self, scheme: Scheme, moment: Moment, step: float, slopes: Floats) -> Floats:
        last = moment.clock.last
        if len(scheme.error):
            error = (step * scheme.error) @ slopes
        elif last:
            bend = (slopes[1] - slopes[0]) / step - (slopes[0] - moment.earlier.ravel()) / last
            error = step**3 / 6 * bend / (step + last)
        else:
            error = step * (slopes[1] - slopes[0]) / 12
        return error.reshape(moment.values.shape) * self.stages.residuals.reads_the_past

    def _weights_for(self, name: str, moment: Moment, step: float) -> Floats:
        """Make ready to predict the stages of a step from this moment, by the scheme so named."""
        count = len(SCHEMES[name].table)
        seen = self._stages_seen
        if moment.state is self._tried:
            seen[:count] = seen[count : 2 * count]
            self._tried_from = moment.state
        self._tried = None
        seen[count] = np.append(moment.state.entries, moment.state.constants)
        last = moment.clock.last / step if moment.state is self._tried_from else 0.0
        return _predictors(name, round(last, 4))

    def opens(self, moment: Moment) -> bool:
        """Tell whether the next step must do without slopes, as a tiny step gives no pressure."""
        return self.stages.has_pressures and not moment.clock.last

    def _projected(self, moment: Moment, leg: Leg, rate: float) -> Moment:
        """Return a moment from other points or another step, as this step's stages would have it.

        Their error in space differs, which would pass for an error in time. Each round is a stage
        that would lead to the same values if there were none.
        """
        clock, state, values = moment[:3]
        # On new points the first takes an impulse of any pressure, which a second lets go of.
        for _ in range(1 if self._has_stepped or not self.stages.has_pressures else 2):
            pasts = values - moment.slopes / rate
            state = self.stages.solve(state, leg.clamp(clock.time), rate, pasts)
            values, slopes = self.values_and_slopes(state, rate, pasts)
        return moment._replace(state=state, values=values, slopes=slopes)

    def attempt(self, moment: Moment, step: float, leg: Leg) -> Attempt:
        """Take a step within the leg. Raises NewtonFailure if it is too long for its stages."""
        opens = self.opens(moment)
        name = "opening" if opens else self._keys.scheme
        scheme = SCHEMES[name]
        table = step * scheme.table
        rate = 1 / table[1, 1]
        count = len(table)
        weights = self._weights_for(name, moment, step)
        last = moment.clock.last
        if last and not (self._has_stepped and abs(step / last - 1) <= NEAR_RATE):
            moment = self._projected(moment, leg, rate)
        seen = self._stages_seen
        size = self.level.layout.size
        slopes = np.empty((count, moment.values.size))
        slopes[0] = moment.slopes.ravel()
        state = moment.state
        for i in range(1, count):
            pasts = moment.values + (table[i, :i] @ slopes[:i]).reshape(moment.values.shape)
            time = leg.clamp(moment.clock.time + step * scheme.shares[i])
            guess = weights[i, : count + i] @ seen[: count + i]
            predicted = State(state.layout, guess[:size], guess[size:])
            try:
                state = self.stages.solve(predicted, time, rate, pasts)
            except NewtonFailure:  # At a steep front the prediction may overshoot.
                state = self.stages.solve(state, time, rate, pasts)
            seen[count + i, :size] = state.entries
            seen[count + i, size:] = state.constants
            values, slope = self.values_and_slopes(state, rate, pasts)
            slopes[i] = slope.ravel()
        self._tried = None if opens else state
        end = Moment(moment.clock, state, values, slope, moment.slopes, moment.rates)
        error = self._local_error(scheme, moment, step, slopes)
        if self.stages.has_pressures:
            # What breaks a constraint is no error in time, and a stage takes it out. That is the
            # filter of Shampine and Baca (1984).
            moved = self.stages.moved_by(state, error)
            error = self.values_and_slopes(moved, rate, pasts + error)[0] - values
        squares = np.square(error * step**self._orders) @ self._owners
        errors = self.level.rms(np.sqrt(squares))
        if not np.isfinite(errors).all():
            raise NewtonFailure("the solution is not finite")
        return Attempt(end, step, error, errors)

    def _filtered(self, moment: Moment, leg: Leg) -> Moment:
        clock = moment.clock
        if clock.time >= self._rates_due.time and clock.steps >= self._rates_due.steps:
            time = leg.clamp(clock.time)
            rates = transport_rates(self.level, self.method.amplitudes, moment, time)
            moment = moment._replace(rates=rates)
            later = clock.time + _RATES_LAST * self._keys.end
            self._rates_due = Clock(later, 0.0, steps=clock.steps + _RATES_AT_LEAST)
        for unknown, column in self._highest.items():
            columns = [moment.values[:, column], moment.slopes[:, column]]
            self._filter(unknown, columns, moment.rates, STRENGTH * clock.last)
            if column in self._velocities:
                moment.slopes[:, column - 1] = moment.values[:, column]
        return moment

    def accepted(self, attempt: Attempt, leg: Leg, following: float) -> Moment:
        """Return the moment after an attempt, whose arrays it takes over."""
        self._has_stepped = True
        clock = attempt.moment.clock
        time = clock.time + attempt.step
        if abs(leg.until - time) <= 2 * SAME_LENGTH * attempt.step:
            time = leg.until
        clock = Clock(time, following, attempt.step, clock.steps + 1)
        return self._filtered(attempt.moment._replace(clock=clock), leg)

    def close(self) -> None:
        self.method.close()
        self._filter.close()
