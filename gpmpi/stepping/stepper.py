"""Advancing by one step, of a given length or of one that meets a tolerance. All is collective."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.progress import Progress
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.failures import NewtonFailure
from gpmpi.solver.forward import make_method
from gpmpi.solver.globalisers import line_search
from gpmpi.solver.level import Level
from gpmpi.solver.newton import Discretisation, gauss_newton
from gpmpi.solver.plan import Plan
from gpmpi.solver.stopping import Converged
from gpmpi.stepping.filter import STRENGTH, Filter, transport_rates
from gpmpi.stepping.moment import Clock, Moment
from gpmpi.stepping.schemes import SCHEMES
from gpmpi.stepping.stage import Effort, Stages
from gpmpi.stepping.timetable import Leg, Timetable

DEFAULT_TOLERANCE = 1e-6
_OUTPACED_TOLERANCE = 1e-5  # For a fixed step, where the data are too fast for it.
_STAGE_SHARE = 1e-3  # Of the tolerance, for each stage. Slopes magnify what a stage leaves.
_FIXED_STAGE_TOLERANCE = 1e-9  # A fixed step may be far more accurate than any default.

_CAUTION = 0.85  # Of the step that would just meet the tolerance.
_MOST_SHRINKING = 0.1
_MOST_GROWTH = 4.0
_WORTH_GROWING = 1.4  # A new length costs a new preconditioner.
_AFTER_A_FAILURE = 0.25
_SHORTEST = 1e-11  # Of the time reached. A step that must be shorter has collapsed,
_WITHIN_A_PULSE = 1e-4  # unless it is longer than this share of the data's briefest change.
_EARLY = 1e-3  # Of the run: the least that counts as the time reached.
_FEWEST_ULPS = 16  # Of the time, in a step.
_SAME_LENGTH = 1e-7  # Steps that differ by this share differ by rounding in the time.

_SUDDEN = 1.1  # Growth of the size in one step, beyond which it is no guide to its future.
_LOOK_AHEAD = 10  # Legs of the timetable, which is enough to cross a pulse.
_LONG_STEPS = (0.13, 0.41, 1.0)  # Of the run: where they end, out of step with round periods.
_TRUSTED = 0.1  # Of the size that long backward Euler steps foresee.
_NUDGE = 1e-6  # Of a step: the length of those that find the slopes at a start.
_RATES_LAST = 16  # Steps, since the rates of transport cost two linearisations.


class _Attempt(NamedTuple):
    """The end of a ``step``, unfiltered and with the old clock, and each unknown's local error."""

    moment: Moment
    step: float
    errors: Floats
    size: float  # The solution's there, in amplitudes.


class Stepper:
    """Steps on one level, with one method that keeps its factor from step to step."""

    def __init__(
        self,
        level: Level,
        kernels: list[Kernel],
        plan: Plan,
        timetable: Timetable,
        progress: Progress,
        effort: Effort,
    ) -> None:
        keys = level.model.problem.time
        assert level.model.evolution is not None and keys is not None
        self.level = level
        self.kernels = kernels
        self.evolving = level.model.evolution.evolving
        self.method = make_method(level, kernels, plan, progress)
        self._keys = keys
        self._timetable = timetable
        self._levels = level.model.evolution.levels
        self._scheme = SCHEMES[keys.scheme]
        if keys.step:
            self._tolerance = _OUTPACED_TOLERANCE
            stage_tolerance = _FIXED_STAGE_TOLERANCE
        else:
            self._tolerance = keys.tolerance or DEFAULT_TOLERANCE
            stage_tolerance = _STAGE_SHARE * self._tolerance
        stage_tolerance = plan.settings.tolerance or stage_tolerance
        conservation = Conservation.of(level.model, plan)
        system = Discretisation(level, self.method)
        balance = conservation.foreseen(system, plan) if conservation else None
        self._stages = Stages(
            level, self.method, plan.settings.steps, stage_tolerance, effort, balance
        )
        self._filter = Filter(level, plan)

    def _values_and_slopes(self, state: State, rate: float, pasts: Floats) -> tuple[Floats, Floats]:
        values = np.empty_like(pasts)
        slopes = np.empty_like(pasts)
        for column, (unknown, order) in enumerate(self._levels):
            values[:, column] = slopes[:, column - 1] if order else state.values[:, unknown]
            slopes[:, column] = rate * (values[:, column] - pasts[:, column])
        return values, slopes

    def in_amplitudes(self, sizes: Floats) -> float:
        """Return one size for all the unknowns that evolve, given each unknown's."""
        return float(np.linalg.norm((sizes / self.method.amplitudes)[self.evolving]))

    def _size(self, state: State) -> float:
        return self.in_amplitudes(self.level.variation(state))

    def _foreseen(self, clock: Clock, state: State, values: Floats) -> float:
        """Return a size for a solution that grows from next to nothing, by backward Euler steps.

        Beside its own size so far, the foot of a pulse would be followed as closely as its peak.
        """
        time = clock.time
        goals = [self._keys.end * share for share in _LONG_STEPS]
        size = 0.0
        for _ in range(_LOOK_AHEAD):
            goal = next((goal for goal in goals if goal > time), None)
            if goal is None:
                break
            until = self._timetable.leg(time, goal).until
            if until == goal and clock.size:  # Over a long step an instability gives any size.
                break
            rate = 1 / (until - time)
            try:
                state = self._stages.solve(state, (time + until) / 2, rate, values).state
            except NewtonFailure:
                break
            values, _ = self._values_and_slopes(state, rate, values)
            size = max(size, self._size(state))
            time = until
        return _TRUSTED * size

    def sized(self, clock: Clock, state: State, values: Floats) -> Clock:
        """Return the clock with this solution's size or, if it has had none, a foreseen one."""
        size = max(clock.size, self._size(state))
        return replace(clock, size=size or self._foreseen(clock, state, values))

    def start(self, clock: Clock, state: State, values: Floats, goal: float) -> Moment:
        """Find the slopes by two tiny backward Euler steps. The first makes the conditions hold."""
        leg = self._timetable.leg(clock.time, goal)
        # For second time derivatives, rounding grows with the square of 1/step.
        second_order = any(order for _, order in self._levels)
        share = math.sqrt(_NUDGE) if second_order else _NUDGE
        tiny = share * min(clock.step, leg.until - clock.time)
        rule = Converged(self.level.cloud.count, worthwhile=_NUDGE)
        time = clock.time
        for _ in range(2):
            time += tiny
            system = self._stages.system(leg.clamp(time), 1 / tiny, values)
            state = gauss_newton(system, state, line_search, rule).state
            values, slopes = self._values_and_slopes(state, 1 / tiny, values)
        rates = transport_rates(self._stages, state, leg.clamp(time), values, 1 / clock.step)
        return Moment(replace(clock, time=time, last=0.0), state, values, slopes, slopes, rates)

    def _local_errors(self, moment: Moment, step: float, slopes: list[Floats]) -> Floats:
        last = moment.clock.last
        if len(self._scheme.error):
            error = step * np.tensordot(self._scheme.error, slopes, axes=1)
        elif last:
            bend = (slopes[1] - slopes[0]) / step - (slopes[0] - moment.earlier) / last
            error = step**3 / 6 * bend / (step + last)
        else:
            error = step * (slopes[1] - slopes[0]) / 12
        squares = np.zeros((len(error), len(self.kernels)))
        for column, (unknown, order) in enumerate(self._levels):
            squares[:, unknown] += np.square(error[:, column] * step**order)
        return self.level.rms(np.sqrt(squares))

    def _attempt(self, moment: Moment, wanted: float, leg: Leg) -> _Attempt:
        """Take the ``wanted`` step, or what is left of the leg. Raises NewtonFailure."""
        clock = moment.clock
        room = leg.until - clock.time
        step = wanted if wanted < room * (1 + _SAME_LENGTH) else room
        table = self._scheme.table
        shares = table.sum(axis=1)
        rate = 1 / (table[1, 1] * step)
        state = moment.state
        slopes = [moment.slopes]
        unsolved = np.zeros(len(self.kernels))
        for i in range(1, len(table)):
            pasts = moment.values + step * np.tensordot(table[i, :i], slopes, axes=1)
            if i > 1:
                state = moment.state + (state - moment.state) * (shares[i] / shares[i - 1])
            time = leg.clamp(clock.time + step * shares[i])
            state, left = self._stages.solve(state, time, rate, pasts, clock.size)
            values, slope = self._values_and_slopes(state, rate, pasts)
            slopes.append(slope)
            unsolved += abs(table[-1, i]) / table[i, i] * left
        end = Moment(clock, state, values, slopes[-1], moment.slopes, moment.rates)
        errors = self._local_errors(moment, step, slopes) + unsolved
        return _Attempt(end, step, errors, self._size(state))

    def _filtered(self, moment: Moment, leg: Leg) -> Moment:
        clock = moment.clock
        rates = moment.rates
        if clock.steps % _RATES_LAST == 0:
            time = leg.clamp(clock.time)
            rates = transport_rates(self._stages, moment.state, time, moment.values, 1 / clock.last)
        values = moment.values.copy()
        slopes = moment.slopes.copy()
        highest = {unknown: column for column, (unknown, _) in enumerate(self._levels)}
        for unknown, column in highest.items():
            damping = STRENGTH * clock.last * rates[:, unknown]
            self._filter(unknown, [values[:, column], slopes[:, column]], damping)
            if self._levels[column][1]:
                slopes[:, column - 1] = values[:, column]
        return replace(moment, values=values, slopes=slopes, rates=rates)

    def _accepted(self, attempt: _Attempt, leg: Leg, following: float) -> Moment:
        clock = attempt.moment.clock
        time = clock.time + attempt.step
        if abs(leg.until - clock.time - attempt.step) <= 2 * _SAME_LENGTH * attempt.step:
            time = leg.until
        clock = replace(
            clock,
            time=time,
            step=following,
            last=attempt.step,
            steps=clock.steps + 1,
            size=max(clock.size, attempt.size),
            drift=(attempt.errors + (clock.drift or 0.0)).tolist(),
        )
        return self._filtered(replace(attempt.moment, clock=clock), leg)

    def _refuse_collapse(self, time: float, step: float) -> None:
        reached = max(time, _EARLY * self._keys.end)
        shortest = min(_SHORTEST * reached, _WITHIN_A_PULSE * self._timetable.briefest)
        if step < max(shortest, _FEWEST_ULPS * math.ulp(time)):
            raise ConvergenceError(f"the step fell to {step:.1e}")

    def _adapted_step(self, moment: Moment, leg: Leg) -> Moment:
        clock = moment.clock
        wanted = clock.step
        looked_ahead = False
        while True:
            room = leg.until - clock.time
            try:
                attempt = self._attempt(replace(moment, clock=clock), wanted, leg)
            except NewtonFailure:
                wanted = _AFTER_A_FAILURE * min(wanted, room)
                self._refuse_collapse(clock.time, wanted)
                continue
            if not looked_ahead and attempt.size > _SUDDEN * clock.size:
                looked_ahead = True
                foreseen = self._foreseen(clock, moment.state, moment.values)
                clock = replace(clock, size=max(clock.size, foreseen))
                attempt = attempt._replace(moment=replace(attempt.moment, clock=clock))
            allowed = self._tolerance * max(clock.size, attempt.size) + sys.float_info.min
            excess = float(np.linalg.norm(attempt.errors / self.method.amplitudes)) / allowed
            growth = _CAUTION * (excess or sys.float_info.min) ** (-1 / self._scheme.error_order)
            growth = min(max(growth, _MOST_SHRINKING), _MOST_GROWTH)
            # The first step away from nothing has no size to compare with.
            if excess <= 1 or (clock.size == 0 and attempt.step <= _SAME_LENGTH * room):
                break
            wanted = attempt.step * growth
            self._refuse_collapse(clock.time, wanted)
        was_cut_short = attempt.step < wanted
        keeps = growth >= 1 and (growth < _WORTH_GROWING or was_cut_short)
        return self._accepted(attempt, leg, wanted if keeps else attempt.step * growth)

    def _fixed_step(self, moment: Moment, goal: float, length: float) -> Moment:
        time = moment.clock.time
        margin = 10 * _SAME_LENGTH
        mark = (math.floor(time / length + margin) + 1) * length
        if self._timetable.outpaces(time, length):
            end = mark if mark < goal - margin * length else goal
            return self._adapted_step(moment, self._timetable.leg(time, end))
        leg = self._timetable.leg(time, goal)
        # A whole step is the same to the bit, so that a linear problem keeps its matrix.
        is_whole = abs((mark - time) / length - 1) < _SAME_LENGTH
        try:
            attempt = self._attempt(moment, length if is_whole else mark - time, leg)
        except NewtonFailure:
            raise ConvergenceError("Gauss-Newton did not converge in the next step") from None
        return self._accepted(attempt, leg, length)

    def advance(self, moment: Moment, goal: float) -> Moment:
        """Take one step, no further than ``goal`` and over no change in the data.

        Raises ConvergenceError if no step can be taken.
        """
        if self._timetable.switches_at(moment.clock.time):
            clock = self.sized(moment.clock, moment.state, moment.values)
            moment = self.start(clock, moment.state, moment.values, goal)
        if self._keys.step:
            return self._fixed_step(moment, goal, self._keys.step)
        return self._adapted_step(moment, self._timetable.leg(moment.clock.time, goal))

    def close(self) -> None:
        self.method.close()
        self._filter.close()
