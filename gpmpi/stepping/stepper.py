"""Advancing the state by one step, of a given length or of one that meets a tolerance. All is collective."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.parallel.collective import total
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.elimination import NewtonFailure
from gpmpi.solver.levels import make_method
from gpmpi.solver.newton import Stopping, gauss_newton, variation
from gpmpi.solver.plan import Plan
from gpmpi.stepping.filter import STRENGTH, Filter, transport_rates
from gpmpi.stepping.schemes import SCHEMES
from gpmpi.stepping.stage import Stages
from gpmpi.stepping.timetable import Leg, Timetable

DEFAULT_TOLERANCE = 1e-6
_OUTPACED_TOLERANCE = 1e-5  # For a fixed step, where the data are too fast for it.
_SHORTEST = 1e-11  # Of the time reached: a step that must be shorter has collapsed,
_WITHIN_A_PULSE = 1e-4  # unless it is longer than this share of the data's briefest change.
_SUDDEN = 1.1  # Growth of the solution's size in one step, beyond which that size is no guide to its future.
_LOOK_AHEAD = 10  # Legs of the timetable, which is enough to cross a pulse.
_LONG_STEPS = (0.13, 0.41, 1.0)  # Of the run: where they end, out of step with round periods.
_TRUSTED = 0.1  # Of the size that long backward Euler steps foresee.
_NUDGE = 1e-6  # Of a step.
_RATES_LAST = 16  # Steps.


@dataclass(frozen=True)
class Clock:
    """The numbers that, with the arrays, let a run go on as if it had never stopped."""

    time: float
    step: float  # The next.
    last: float = 0.0
    steps: int = 0
    size: float = 0.0  # The largest that the solution has been, in amplitudes.
    drift: list[float] = field(
        default_factory=list
    )  # The local errors so far, added up for each unknown.
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class State:
    """``values`` has a column for each level of the evolution; ``earlier`` holds its ``slopes`` one step back."""

    clock: Clock
    z: Floats
    values: Floats
    slopes: Floats
    earlier: Floats
    rates: Floats  # Of transport, by unknown.


class Stepper:
    def __init__(
        self,
        level: Collocation,
        kernels: list[Kernel],
        plan: Plan,
        timetable: Timetable,
        progress: Progress,
    ) -> None:
        keys = level.model.problem.time
        assert level.model.evolution is not None and keys is not None
        self.level, self.kernels, self._keys = level, kernels, keys
        self.evolving = level.model.evolution.evolving
        self._timetable = timetable
        self._shortest_needed = _WITHIN_A_PULSE * timetable.briefest
        self._levels, self._scheme = level.model.evolution.levels, SCHEMES[keys.scheme]
        self._tolerance = keys.tolerance or (
            _OUTPACED_TOLERANCE if keys.step else DEFAULT_TOLERANCE
        )
        self.method = make_method(level, kernels, plan, progress)
        accuracy = plan.settings.tolerance or (1e-9 if keys.step else 1e-3 * self._tolerance)
        self.stages = Stages(level, self.method, plan.settings.steps, accuracy)
        self._filters = [Filter(level, kernel, plan.pattern) for kernel in kernels]

    def _unfold(self, z: Floats, rate: float, pasts: Floats) -> tuple[Floats, Floats]:
        """Return a stage's values and slopes."""
        values, slopes = np.empty_like(pasts), np.empty_like(pasts)
        for column, (k, j) in enumerate(self._levels):
            values[:, column] = slopes[:, column - 1] if j else z[self.level.layout.index[k][:, 0]]
            slopes[:, column] = rate * (values[:, column] - pasts[:, column])
        return values, slopes

    def in_amplitudes(self, sizes: Floats) -> float:
        """Return one size for all the unknowns that evolve, given each unknown's."""
        return float(np.linalg.norm((sizes / self.method.amplitudes)[self.evolving]))

    def _size(self, z: Floats) -> float:
        return self.in_amplitudes(variation(self.level, self.level.layout.values(z)))

    def _foreseen(self, clock: Clock, z: Floats, values: Floats) -> float:
        """Return a size for a solution that is growing from next to nothing, from a few backward Euler steps.

        Beside its own size so far, the foot of a pulse would be followed as closely as its peak.
        """
        time = clock.time
        goals = [self._keys.end * share for share in _LONG_STEPS]
        size = 0.0
        self.stages.size = 0.0
        for _ in range(_LOOK_AHEAD):
            goal = next((goal for goal in goals if goal > time), None)
            if goal is None:
                break
            until = self._timetable.leg(time, goal).until
            if (
                until == goal and clock.size
            ):  # Over a long step, an instability could give any size at all.
                break
            rate = 1 / (until - time)
            try:
                z = self.stages.solve(z, (time + until) / 2, rate, values)
            except NewtonFailure:
                break
            values = self._unfold(z, rate, values)[0]
            size = max(size, self._size(z))
            time = until
        return _TRUSTED * size

    def sized(self, clock: Clock, z: Floats, values: Floats) -> Clock:
        """Return the clock with the size of this solution or, if it has had none so far, with one that is foreseen."""
        return replace(
            clock, size=max(clock.size, self._size(z)) or self._foreseen(clock, z, values)
        )

    def start(self, clock: Clock, z: Floats, values: Floats, goal: float) -> State:
        """Find the slopes by two tiny backward Euler steps, of which the first makes the conditions hold."""
        leg = self._timetable.leg(clock.time, goal)
        second_order = any(
            j for _, j in self._levels
        )  # Rounding grows with the square of 1/step there.
        tiny = min(clock.step, leg.until - clock.time) * (
            math.sqrt(_NUDGE) if second_order else _NUDGE
        )
        time = clock.time
        for _ in range(2):
            time += tiny
            self.stages.bind(leg.clamp(time), 1 / tiny, values)
            z = gauss_newton(
                self.level, self.method, z, Stopping(worthwhile=1e-6), Progress(rank=-1)
            ).z
            values, slopes = self._unfold(z, 1 / tiny, values)
        clock = replace(clock, time=time, last=0.0)
        rates = transport_rates(self.stages, z, leg.clamp(time), values, 1 / clock.step)
        return State(clock, z, values, slopes, slopes, rates)

    def _attempt(self, state: State, step: float, leg: Leg) -> tuple[State, Floats]:
        """Return the next state, unfiltered and with the old clock, and each unknown's RMS local error."""
        table, clock, layout = self._scheme.table, state.clock, self.level.layout
        rate, slopes, z = 1 / (table[1, 1] * step), [state.slopes], state.z
        self.stages.size, times = clock.size, clock.time + step * table.sum(axis=1)
        unsolved = np.zeros(len(layout.index))
        for i in range(1, len(table)):
            pasts = state.values + step * np.tensordot(table[i, :i], slopes, axes=1)
            start = z if i == 1 else state.z + (z - state.z) * (table[i].sum() / table[i - 1].sum())
            z = self.stages.solve(start, leg.clamp(times[i]), rate, pasts)
            values, slope = self._unfold(z, rate, pasts)
            slopes.append(slope)
            unsolved += abs(table[-1, i]) / table[i, i] * self.stages.remaining
        if len(self._scheme.error):
            error = step * np.tensordot(self._scheme.error, slopes, axes=1)
        elif clock.last:
            bend = (slopes[1] - slopes[0]) / step - (slopes[0] - state.earlier) / clock.last
            error = step**3 / 6 * bend / (step + clock.last)
        else:
            error = step * (slopes[1] - slopes[0]) / 12
        squares = np.zeros(len(layout.index))
        for column, (k, j) in enumerate(self._levels):
            squares[k] += np.square(error[:, column] * step**j).sum()
        errors = np.sqrt(total(self.level.comm, squares) / self.level.cloud.count) + unsolved
        return State(clock, z, values, slopes[-1], state.slopes, state.rates), errors

    def _filtered(self, state: State, leg: Leg) -> State:
        clock, values, slopes = state.clock, state.values, state.slopes
        if clock.steps % _RATES_LAST == 0:
            rates = transport_rates(
                self.stages, state.z, leg.clamp(clock.time), values, 1 / clock.last
            )
            state = replace(state, rates=rates)
        for k, column in {k: column for column, (k, _) in enumerate(self._levels)}.items():
            self._filters[k](
                [values[:, column], slopes[:, column]], STRENGTH * clock.last * state.rates[:, k]
            )
            if self._levels[column][1]:
                slopes[:, column - 1] = values[:, column]
        return state

    def _collapsed(self, time: float, step: float) -> bool:
        shortest = min(_SHORTEST * max(time, 1e-3 * self._keys.end), self._shortest_needed)
        return step < max(shortest, 16 * math.ulp(time))

    def _room(self, time: float, goal: float) -> tuple[Leg, float | None]:
        """Return where the next step must end at the latest, and its length if that is not to be adapted."""
        fixed = self._keys.step
        if not fixed:
            return self._timetable.leg(time, goal), None
        mark = (math.floor(time / fixed + 1e-6) + 1) * fixed
        if self._timetable.outpaces(time, fixed):
            return self._timetable.leg(time, mark if mark < goal - 1e-6 * fixed else goal), None
        # A whole step is the same to the bit, so that a linear problem keeps its matrix.
        whole = abs((mark - time) / fixed - 1) < 1e-7
        return self._timetable.leg(time, goal), fixed if whole else mark - time

    def advance(self, state: State, goal: float) -> State:
        """Take one step, no further than ``goal`` and over no change in the data."""
        if self._timetable.switches_at(state.clock.time):
            state = self.start(
                self.sized(state.clock, state.z, state.values), state.z, state.values, goal
            )
        clock = state.clock
        leg, fixed = self._room(clock.time, goal)
        room = leg.until - clock.time
        wanted = fixed or clock.step
        looked_ahead = bool(fixed)
        while True:
            step = wanted if wanted < room * (1 + 1e-7) else room
            try:
                new, errors = self._attempt(state, step, leg)
            except NewtonFailure:
                if fixed:
                    raise ConvergenceError(
                        "Gauss-Newton did not converge in the next step"
                    ) from None
                wanted = step / 4
            else:
                reached = self._size(new.z)
                if not looked_ahead and reached > _SUDDEN * clock.size:
                    looked_ahead = True
                    clock = replace(
                        clock, size=max(clock.size, self._foreseen(clock, state.z, state.values))
                    )
                    state = replace(state, clock=clock)
                size = max(clock.size, reached)
                allowed = self._tolerance * size + 1e-300
                excess = float(np.linalg.norm(errors / self.method.amplitudes)) / allowed
                growth = min(
                    max(0.85 * max(excess, 1e-9) ** (-1 / self._scheme.error_order), 0.1), 4.0
                )
                # The first step away from nothing has no size to compare with.
                if fixed or excess <= 1 or (step <= 1e-7 * room and clock.size == 0):
                    break
                wanted = step * growth
            if self._collapsed(clock.time, wanted):
                raise ConvergenceError(f"the step fell to {wanted:.1e}")
        keep = 1 <= growth < 1.4 or (step < wanted and growth >= 1)
        following = (fixed and self._keys.step) or (wanted if keep else step * growth)
        time = leg.until if abs(room - step) <= 2e-7 * step else clock.time + step
        drift = (errors + (clock.drift or 0.0)).tolist()
        clock = replace(
            clock,
            time=time,
            step=following,
            last=step,
            steps=clock.steps + 1,
            size=size,
            drift=drift,
        )
        return self._filtered(replace(new, clock=clock), leg)

    def close(self) -> None:
        self.method.close()
        for each in self._filters:
            each.close()
