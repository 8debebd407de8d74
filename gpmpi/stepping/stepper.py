"""Advancing the state by one step, of a given length or of one that meets a tolerance. All is collective."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.inputs.problem import Time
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

DEFAULT_TOLERANCE = 1e-6
_SHORTEST = 1e-11  # Of the time reached.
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
    drift: list[float] = field(default_factory=list)  # The local errors so far, added up for each unknown.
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
    def __init__(self, level: Collocation, kernels: list[Kernel], plan: Plan, keys: Time, progress: Progress) -> None:
        assert level.model.evolution is not None
        self.level, self.kernels, self._keys = level, kernels, keys
        self._levels, self._scheme = level.model.evolution.levels, SCHEMES[keys.scheme]
        self._tolerance = keys.tolerance or DEFAULT_TOLERANCE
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

    def _size(self, z: Floats) -> float:
        evolving = sorted({k for k, _ in self._levels})
        return float(
            np.linalg.norm((variation(self.level, self.level.layout.values(z)) / self.method.amplitudes)[evolving])
        )

    def _foreseen(self, z: Floats, values: Floats) -> float:
        """Return a size for a solution that starts from nothing, from single long steps."""
        size = 0.0
        for time in self._keys.end * np.array([0.13, 0.41, 1.0]):
            with suppress(NewtonFailure):
                size = max(size, 0.1 * self._size(self.stages.solve(z, time, 1 / time, values)))
        return size

    def start(self, clock: Clock, z: Floats, values: Floats) -> State:
        """Find the slopes by two tiny backward Euler steps, of which the first makes the conditions hold."""
        if not self._size(z):
            clock = replace(clock, size=max(clock.size, self._foreseen(z, values)))
        second_order = any(j for _, j in self._levels)  # Rounding grows with the square of 1/step there.
        time, tiny = clock.time, clock.step * (math.sqrt(_NUDGE) if second_order else _NUDGE)
        for _ in range(2):
            time += tiny
            self.stages.bind(time, 1 / tiny, values)
            z = gauss_newton(self.level, self.method, z, Stopping(worthwhile=1e-6), Progress(rank=-1)).z
            values, slopes = self._unfold(z, 1 / tiny, values)
        clock = replace(clock, time=time, last=0.0, size=max(clock.size, self._size(z)))
        return State(clock, z, values, slopes, slopes, transport_rates(self.stages, z, time, values, 1 / clock.step))

    def _attempt(self, state: State, step: float) -> tuple[State, Floats]:
        """Return the next state, unfiltered and with the old clock, and each unknown's RMS local error."""
        table, clock, layout = self._scheme.table, state.clock, self.level.layout
        rate, slopes, z = 1 / (table[1, 1] * step), [state.slopes], state.z
        self.stages.size, times = clock.size, clock.time + step * table.sum(axis=1)
        for i in range(1, len(table)):
            pasts = state.values + step * np.tensordot(table[i, :i], slopes, axes=1)
            start = z if i == 1 else state.z + (z - state.z) * (table[i].sum() / table[i - 1].sum())
            z = self.stages.solve(start, times[i], rate, pasts)
            values, slope = self._unfold(z, rate, pasts)
            slopes.append(slope)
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
        errors = np.sqrt(total(self.level.comm, squares) / self.level.cloud.count)
        return State(clock, z, values, slopes[-1], state.slopes, state.rates), errors

    def _filtered(self, state: State) -> State:
        clock, values, slopes = state.clock, state.values, state.slopes
        if clock.steps % _RATES_LAST == 0:
            state = replace(state, rates=transport_rates(self.stages, state.z, clock.time, values, 1 / clock.last))
        for k, column in {k: column for column, (k, _) in enumerate(self._levels)}.items():
            self._filters[k]([values[:, column], slopes[:, column]], STRENGTH * clock.last * state.rates[:, k])
            if self._levels[column][1]:
                slopes[:, column - 1] = values[:, column]
        return state

    def advance(self, state: State, until: float) -> State:
        """Take one step, and no further than ``until``."""
        clock, fixed = state.clock, self._keys.step
        wanted = (math.floor(clock.time / fixed + 1e-6) + 1) * fixed - clock.time if fixed else clock.step
        while True:
            if fixed and abs(wanted / fixed - 1) < 1e-7:
                wanted = fixed  # To the bit, so that a linear problem keeps its matrix.
            step = wanted if wanted < (until - clock.time) * (1 + 1e-7) else until - clock.time
            try:
                new, errors = self._attempt(state, step)
            except NewtonFailure:
                if fixed:
                    raise ConvergenceError("Gauss-Newton did not converge in the next step") from None
                wanted = step / 4
            else:
                size = max(clock.size, self._size(new.z))
                allowed = self._tolerance * size + 1e-300
                excess = float(np.linalg.norm(errors / self.method.amplitudes)) / allowed
                growth = min(max(0.85 * max(excess, 1e-9) ** (-1 / self._scheme.error_order), 0.1), 4.0)
                # The first step away from nothing has no size to compare with.
                if fixed or excess <= 1 or (step <= 1e-7 * self._keys.end and clock.size == 0):
                    break
                wanted = step * growth
            if wanted < _SHORTEST * max(clock.time, 1e-3 * self._keys.end):
                raise ConvergenceError(f"the step fell to {wanted:.1e}")
        following = fixed or (wanted if 1 <= growth < 1.4 or (step < wanted and growth >= 1) else step * growth)
        time = until if abs(clock.time + step - until) <= 2e-7 * step else clock.time + step
        drift = (errors + (clock.drift or 0.0)).tolist()
        clock = replace(clock, time=time, step=following, last=step, steps=clock.steps + 1, size=size, drift=drift)
        return self._filtered(replace(new, clock=clock))

    def close(self) -> None:
        self.method.close()
        for each in self._filters:
            each.close()
