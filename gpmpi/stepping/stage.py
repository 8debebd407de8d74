"""One implicit stage: a forward solve at one time, from a close start. All is collective."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.layout import State
from gpmpi.solver.balance import Balance
from gpmpi.solver.failures import NewtonFailure
from gpmpi.solver.globalisers import whole_steps
from gpmpi.solver.level import Level
from gpmpi.solver.method import Method
from gpmpi.solver.newton import Discretisation, Outcome, Stride, gauss_newton
from gpmpi.solver.stopping import NO_LONGER_SHRINKING, FixedSteps

_MOST_ITERATIONS = 12  # A shorter time step is cheaper than more.
_MOST_ITERATIONS_DRIFTING = 40  # On an old factor they converge only linearly, and cost little.
_LINEAR_SOLVE = 1e-6  # Of its change: what one solve leaves of a linear stage.
_ROUNDING_STEP = 1e-7  # Of the solution. Steps below this that stop shrinking are rounding.
_REPORTED_SOLVES = 1000


@dataclass
class Effort:
    """The Gauss-Newton steps of a run, and the iterations of its latest Krylov solves."""

    newton_steps: int = 0
    krylov_iterations: deque[int] = field(default_factory=lambda: deque(maxlen=_REPORTED_SOLVES))

    def add(self, outcome: Outcome) -> None:
        self.newton_steps += len(outcome.strides)
        self.krylov_iterations += outcome.krylov_iterations


@dataclass(frozen=True)
class _WithinTolerance:
    """Stop once what is left is below ``tolerance`` times ``size``, or else the solution's own."""

    tolerance: float
    size: float
    amplitudes: Floats
    is_linear: bool

    def accuracy(self, strides: Sequence[Stride], scale: float) -> float:
        return 0.1 * self.tolerance * self.size

    def remaining(self, strides: Sequence[Stride]) -> Floats | None:
        last = strides[-1]
        change = np.linalg.norm(last.change / self.amplitudes)
        own_size = np.linalg.norm(last.norms / self.amplitudes)
        is_exact = self.is_linear and not last.drift
        share_left = _LINEAR_SOLVE if is_exact else min(1.0, last.rate)
        stagnant = last.number > 2 and NO_LONGER_SHRINKING < last.rate < math.inf
        # After two exact steps, what still moves is free in the equations.
        if share_left * change <= self.tolerance * (self.size or own_size) or (
            is_exact and last.number > 1
        ):
            return share_left * last.change
        if stagnant and change < _ROUNDING_STEP * own_size:
            return last.change
        is_slowed = any(stride.drift for stride in strides) and last.size < strides[0].size
        if last.number >= (_MOST_ITERATIONS_DRIFTING if is_slowed else _MOST_ITERATIONS):
            raise NewtonFailure("Gauss-Newton did not converge")
        return None


class Stage(NamedTuple):
    """``unsolved`` is each unknown's RMS distance from the solution, if the steps were fixed."""

    state: State
    unsolved: Floats


@dataclass(frozen=True)
class Stages:
    """Solves each stage by exactly so many ``steps``, or else to a relative ``tolerance``."""

    level: Level
    method: Method
    steps: int | None
    tolerance: float
    effort: Effort = field(default_factory=Effort)
    balance: Balance | None = None

    def system(self, time: float, rate: float, pasts: Floats) -> Discretisation:
        """Return the equations in which each slope is ``rate`` times the distance from its past."""
        return Discretisation(self.level.at_stage(time, rate, pasts), self.method)

    def solve(
        self, start: State, time: float, rate: float, pasts: Floats, size: float = 0.0
    ) -> Stage:
        """Solve a stage, for a solution whose ``size`` in amplitudes may be known.

        Raises NewtonFailure if the time step is too long for plain Gauss-Newton.
        """
        system = self.system(time, rate, pasts)
        if self.balance is not None:
            self.balance.begin_stage(time, rate, pasts)
            system = replace(system, amended=self.balance)
        amplitudes = self.method.amplitudes
        within = _WithinTolerance(self.tolerance, size, amplitudes, self.level.is_linear)
        rule = FixedSteps(self.steps) if self.steps else within
        outcome = gauss_newton(system, start, whole_steps, rule)
        self.effort.add(outcome)
        if not self.steps or (self.level.is_linear and not outcome.step.drift):
            return Stage(outcome.state, np.zeros(len(amplitudes)))
        further = gauss_newton(system, outcome.state, whole_steps, FixedSteps(1))
        return Stage(outcome.state, further.strides[0].change)
