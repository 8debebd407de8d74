"""Gauss-Newton for  minimise zᵀ Θ⁻¹ z + |readings|²  subject to  F(z) = 0. All is collective.

This one loop serves steady solves, the stages of a time step and inverse problems. They differ in
their discretisation, their globaliser and their stopping rule.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import Singular
from gpmpi.gp.layout import State
from gpmpi.progress import QUIET, Progress
from gpmpi.solver.failures import REMEDY, BadStart, NewtonFailure
from gpmpi.solver.level import Level
from gpmpi.solver.method import Linearisation, Method, Step
from gpmpi.timing import phase

_SLOW = 0.6  # A step that shrinks less than this is blamed on the factor's drift, if it has any.
_MOST_BLAMED = 2  # Each new factor moves the solution a little, so more of them could go round.

# It adds rows to a linearisation, or changes its equations.
type Amendment = Callable[[Linearisation], Linearisation]


@dataclass(frozen=True)
class Discretisation:
    """The equations on a ``level``, as ``amended``, and the ``method`` that solves them."""

    level: Level
    method: Method
    amended: Amendment = lambda linearisation: linearisation

    def linearise(self, state: State) -> Linearisation:
        with phase("linearise"):
            return self.amended(Linearisation(state, self.level.tangents(state)))


@dataclass(frozen=True)
class Stride:
    """The size of one step, for the stopping rule.

    The arrays hold an RMS for each unknown: of the step, and of the state that it leads to.
    ``scale`` is that state's variation in amplitudes. Beside it, ``size`` is the step's length and
    ``travelled`` the distance from the start. ``rate`` is the size over that of the step before,
    or infinite unless that was taken whole.
    """

    number: int
    change: Floats
    norms: Floats
    variation: Floats
    scale: float
    size: float
    travelled: float
    rate: float
    drift: float  # As the step's.
    damping: float = 1.0


class StoppingRule(Protocol):
    def accuracy(self, strides: Sequence[Stride], scale: float) -> float:
        """Return the RMS error that the linear solve after these steps may leave.

        It is in amplitudes, as is the ``scale`` of the state that they reached.
        """

    def remaining(self, strides: Sequence[Stride]) -> Floats | None:
        """Return each unknown's RMS distance from the limit if the last step ends the iteration.

        Otherwise return None, or raise NewtonFailure if there is no point in going on.
        """


class Globaliser(Protocol):
    def __call__(
        self, system: Discretisation, about: Linearisation, step: Step, stride: Stride
    ) -> tuple[Linearisation, float]:
        """Return the linearisation about the next state, and the share of the step that it took."""


@dataclass(frozen=True)
class Outcome:
    """``step`` led to the ``state``. Each unknown is ``remaining`` from the limit, in RMS."""

    state: State
    step: Step
    strides: list[Stride]
    remaining: Floats
    krylov_iterations: list[int]


def _measured(
    system: Discretisation, start: State, reached: State, step: Step, earlier: list[Stride]
) -> Stride:
    level = system.level
    arrays = [
        step.change.values,
        reached.values,
        level.centred(reached),
        reached.values - start.values,
    ]
    norms = level.rms(np.array(arrays))
    length, _, scale, travelled = np.linalg.norm(norms / system.method.amplitudes, axis=1).tolist()
    size = length / (scale or 1.0)
    comparable = bool(earlier) and earlier[-1].damping == 1 and earlier[-1].size > 0
    return Stride(
        number=len(earlier) + 1,
        change=norms[0],
        norms=norms[1],
        variation=norms[2],
        scale=scale,
        size=size,
        travelled=travelled / (scale or 1.0),
        rate=size / earlier[-1].size if comparable else math.inf,
        drift=step.drift,
    )


def gauss_newton(
    system: Discretisation,
    start: State,
    globaliser: Globaliser,
    rule: StoppingRule,
    progress: Progress = QUIET,
) -> Outcome:
    """Iterate from ``start`` until the rule is met. The last step is taken whole.

    Raises BadStart if the equations cannot be linearised there, and NewtonFailure if the iteration
    diverges, stalls or runs out of steps.
    """
    linearisation = system.linearise(start)
    if not linearisation.is_finite(system.level.comm):
        raise BadStart(
            "Gauss-Newton cannot converge: the equations or their derivatives are not finite where "
            "it starts. Give a [guess] at which they are."
        )
    strides: list[Stride] = []
    iterations: list[int] = []
    slow_steps = 0
    scale = float(np.linalg.norm(system.level.variation(start) / system.method.amplitudes))
    while True:
        try:
            step = system.method.step(linearisation, rule.accuracy(strides, scale))
        except Singular as error:
            raise NewtonFailure(str(error)) from None
        iterations += step.iterations
        reached = linearisation.state + step.change
        stride = _measured(system, start, reached, step, strides)
        if not math.isfinite(stride.size):
            raise NewtonFailure(f"Gauss-Newton diverged at step {stride.number}. {REMEDY}")
        strides.append(stride)
        scale = stride.scale
        report = f"  step {stride.number}: change {stride.size:.1e}"
        remaining = rule.remaining(strides)
        if remaining is not None:
            progress.say(report)
            return Outcome(reached, step, strides, remaining, iterations)

        linearisation, damping = globaliser(system, linearisation, step, stride)
        strides[-1] = replace(stride, damping=damping)
        progress.say(report if damping == 1 else f"{report}, damped to {damping:.2g}")
        if damping == 0 and not step.drift:
            raise stalled(system.level.cloud.count, stride)
        is_slow = step.drift > 0 and _SLOW < stride.rate < math.inf
        slow_steps += is_slow
        if damping < 1 or (is_slow and slow_steps <= _MOST_BLAMED):
            system.method.refresh()


def stalled(points: int, stride: Stride) -> NewtonFailure:
    """Return the error for an iteration that can take next to none of its steps."""
    return NewtonFailure(
        f"Gauss-Newton stalled after {stride.number} steps on {points:,} points, with the next "
        f"step still {stride.size:.1e} times the solution. {REMEDY}"
    )
