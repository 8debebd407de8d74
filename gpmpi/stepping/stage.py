"""One implicit stage: the spatial problem at one time, solved from a close start. All is collective."""

import math

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.parallel.collective import total
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.elimination import Elimination, NewtonFailure, eliminate
from gpmpi.solver.newton import Method, finite

_MOST_ITERATIONS = 12
_FAILURE = "Gauss-Newton did not converge"


class Stages:
    """``tolerance`` is relative to ``size``, which the caller keeps at the solution's size in amplitudes.

    With a given number of ``steps``, ``remaining`` is each unknown's RMS distance from the last stage's solution.
    """

    def __init__(
        self, level: Collocation, method: Method, steps: int | None, tolerance: float
    ) -> None:
        self.level, self.method, self._steps, self._tolerance = level, method, steps, tolerance
        self._sizes = level.sizes(level.spacing, method.amplitudes)
        self._linear = all(group.rule.linear for group in level.groups)
        self._reduced: Elimination | None = None
        self.size, self.newton_steps = 0.0, 0
        self.remaining = np.zeros(len(method.amplitudes))

    def bind(self, time: float, rate: float, pasts: Floats) -> None:
        self.level.bind(time, self.level.model.stage_inputs(rate, pasts))

    def _step(self, z: Floats) -> Floats:
        linears = self.level.linearise(z)
        if not finite(self.level, linears):
            raise NewtonFailure(_FAILURE)
        self._reduced = eliminate(
            self.level, linears, self._sizes, self._reduced.free if self._reduced else None
        )
        return self.method.step(z, linears, self._reduced, 0.1 * self._tolerance * self.size)

    def _after_given_steps(self, z: Floats, steps: int) -> Floats:
        for _ in range(steps):
            z = z + self._step(z)
        self.newton_steps += steps
        if not self._linear:
            self.remaining = self.level.norms(self._step(z))
        if not np.isfinite(self.level.norms(z) + self.remaining).all():
            raise NewtonFailure(_FAILURE)
        return z

    def solve(self, z: Floats, time: float, rate: float, pasts: Floats) -> Floats:
        """Return the stage's z. A step that is too long for plain Gauss-Newton raises NewtonFailure."""
        level, previous = self.level, math.inf
        self.bind(time, rate, pasts)
        if self._steps:
            return self._after_given_steps(z, self._steps)
        for iteration in range(1, _MOST_ITERATIONS + 1):
            delta = self._step(z)
            z, self.newton_steps = z + delta, self.newton_steps + 1
            both = (
                np.stack([level.layout.values(delta), level.layout.values(z)])
                / self.method.amplitudes
            )
            with np.errstate(over="ignore"):
                change, size = np.sqrt(
                    total(level.comm, np.square(both).sum(axis=(1, 2))) / level.cloud.count
                )
            if not math.isfinite(size):
                break
            # A linear stage is solved to six digits of its change, and Gauss-Newton contracts ever faster.
            left = change * (
                1e-6 if self._linear else min(1.0, change / previous) if iteration > 1 else 1.0
            )
            if left <= self._tolerance * (self.size or size):
                return z
            if (
                iteration > 2 and change > 0.7 * previous and change < 1e-7 * size
            ):  # Rounding allows no more.
                return z
            previous = change
        raise NewtonFailure(_FAILURE)
