"""Damped Gauss-Newton for  minimise zᵀ Θ⁻¹ z  subject to  F(z) = 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.gp.prediction import Field
from gpmpi.parallel.collective import anywhere, mean, rms, total
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation, Linearisation
from gpmpi.solver.elimination import BadStart, Elimination, NewtonFailure, eliminate

_SMALL_STEP = 1e-3  # Relative to the solution; such steps are taken whole.
_ROUNDING_STEP = 1e-5  # Steps below this that stop shrinking are rounding noise.
_LEAST_DAMPING = 2.0**-20
_REMEDY = "The problem may have no solution; if it has one, give a closer [guess] or more points."

type Merit = Callable[[list[Linearisation]], float]


class Method(Protocol):
    """A way to minimise the norm under linear constraints: dense or sparse. All is collective."""

    amplitudes: Floats
    nonzeros: int

    def step(
        self, z: Floats, linears: list[Linearisation], reduced: Elimination, accuracy: float
    ) -> Floats:
        """Return the δ that minimises the norm of z + δ, to an RMS ``accuracy`` in amplitudes."""

    def fields(self, z: Floats) -> list[Field]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Stopping:
    """Stop after exactly ``steps``; or when a step is below ``tolerance``, relative to the solution.

    With no tolerance given, stop when further steps could not be seen beside the discretisation error,
    of which ``worthwhile`` × the distance travelled is a lower estimate.
    """

    tolerance: float | None = None
    max_steps: int = 50
    steps: int | None = None
    worthwhile: float = 0.0
    loosest: float = 1e-9

    def target(self, travelled: float) -> float:
        return self.tolerance or min(max(self.worthwhile * travelled, 1e-12), self.loosest)


@dataclass(frozen=True)
class Iterate:
    """``remaining`` estimates each unknown's RMS distance to where the iteration would end.

    After a given number of steps that is a guess, unless the last ones were small and shrinking, and so ``settling``.
    """

    z: Floats
    steps: int
    remaining: Floats
    reduced: Elimination
    settling: bool = True


def variation(level: Collocation, values: Floats) -> Floats:
    """Return the size of each column of ``values``, for which an offset counts little. Collective."""
    comm = level.comm
    return np.array([rms(comm, column - (1 - 1e-3) * mean(comm, column)) for column in values.T])


def finite(level: Collocation, linears: list[Linearisation]) -> bool:
    return not anywhere(
        level.comm, not all(np.isfinite(array).all() for linear in linears for array in linear)
    )


def _merit(
    level: Collocation, linears: list[Linearisation], used: list[Flags], smooth: Floats
) -> Merit:
    """Return a norm of F that counts each equation by the smooth change of the unknowns that would meet it."""
    weights = []
    for index, linear, imposed in zip(level.indices, linears, used, strict=True):
        reach = linear.reach(smooth[index])
        # Not point by point, or those where the equation degenerates would count for everything.
        typical = total(level.comm, reach.sum(axis=0)) / max(1, level.comm.allreduce(len(reach)))
        weights.append(imposed / np.maximum(reach + typical, np.finfo(float).tiny))

    def merit(trial: list[Linearisation]) -> float:
        with np.errstate(all="ignore"):
            inside, *edge = [
                (weight * linear.residual).ravel()
                for weight, linear in zip(weights, trial, strict=True)
            ]
        return math.hypot(
            rms(level.comm, inside), rms(level.comm, np.concatenate([np.empty(0), *edge]))
        )

    return merit


def _damped(
    level: Collocation, z: Floats, delta: Floats, merit: Merit | None = None, bar: float = 0.0
) -> tuple[float, list[Linearisation]]:
    """Halve the step until the equations are finite and the merit, if any, is below the bar by enough."""
    damping = 1.0
    while damping >= _LEAST_DAMPING:
        trial = level.linearise(z + damping * delta)
        if finite(level, trial) and (merit is None or merit(trial) <= (1 - damping / 10) * bar):
            return damping, trial
        damping /= 2
    return 0.0, []


def gauss_newton(
    level: Collocation, method: Method, z: Floats, stopping: Stopping, progress: Progress
) -> Iterate:
    """Iterate from z, halving a step until it lowers the residual. Collective."""
    amplitudes, start = method.amplitudes, z
    local, smooth = (
        level.sizes(level.spacing, amplitudes),
        level.sizes(level.cloud.metric.side / math.pi, amplitudes),
    )
    linears = level.linearise(z)
    if not finite(level, linears):
        raise BadStart(
            "Gauss-Newton cannot converge: the equations or their derivatives are not finite where it starts. "
            "Give a [guess] at which they are."
        )
    free, previous, crawling, target = None, math.inf, 0, stopping.target(0.0)
    scale = float(np.linalg.norm(variation(level, level.layout.values(z)) / amplitudes))
    for step in range(1, (stopping.steps or stopping.max_steps) + 1):
        with progress.phase("linearise"):
            reduced = eliminate(level, linears, local, free)
        delta, free = method.step(z, linears, reduced, target * scale), reduced.free
        with progress.phase("linearise"):
            change = level.norms(delta)
            scale = max(
                scale / 1e3,
                float(
                    np.linalg.norm(variation(level, level.layout.values(z + delta)) / amplitudes)
                ),
            )
            size = float(np.linalg.norm(change / amplitudes)) / scale if scale else 0.0
            if not math.isfinite(size):
                raise NewtonFailure(f"Gauss-Newton diverged at step {step}. {_REMEDY}")
            if (
                stopping.steps
                or size < _SMALL_STEP
                or all(group.rule.linear for group in level.groups)
            ):
                damping, linears = _damped(level, z, delta)
            else:
                merit = _merit(level, linears, reduced.used, smooth)
                bar = max(merit(linears), 0.1 * _SMALL_STEP * scale)
                damping, linears = _damped(level, z, delta, merit, bar)
        z = z + damping * delta
        progress.say(
            f"  step {step}: change {size:.1e}"
            + (f", damped to {damping:.2g}" if damping < 1 else "")
        )
        crawling = crawling + 1 if damping < 0.01 else 0
        if damping == 0 or crawling == 6:
            raise NewtonFailure(
                f"Gauss-Newton stalled after {step} steps on {level.cloud.count:,} points, with the next step "
                f"still {size:.1e} times the solution. {_REMEDY}"
            )
        rate = size / previous if previous else 0.0
        target = stopping.target(
            float(np.linalg.norm(level.norms(z - start) / amplitudes)) / (scale or 1)
        )
        if step == stopping.steps:
            shrinking = math.isfinite(previous) and rate < 0.5
            settling = size < (_SMALL_STEP if shrinking else _ROUNDING_STEP)
            return Iterate(
                z, step, change * (rate / (1 - rate) if shrinking else 1.0), reduced, settling
            )
        noisy = size < _ROUNDING_STEP and rate > 0.7
        if (
            not stopping.steps
            and damping == 1
            and (size <= target or (noisy and not stopping.tolerance))
        ):
            return Iterate(
                z,
                step,
                change * (1.0 if noisy or size < 1e-8 or step == 1 else min(1.0, 10 * rate)),
                reduced,
            )
        previous = size if damping == 1 else math.inf
    if size < _ROUNDING_STEP:
        raise NewtonFailure(
            f"Gauss-Newton did not converge to {target:.1e} in {step} steps: the last changed the solution by "
            f"{size:.1e}. Raise solver.tolerance, which rounding may put out of reach, or solver.max_steps."
        )
    raise NewtonFailure(
        f"Gauss-Newton did not converge in {step} steps on {level.cloud.count:,} points: the last was {size:.1e} "
        f"times the solution. {_REMEDY} If the steps were shrinking, raise solver.max_steps."
    )
