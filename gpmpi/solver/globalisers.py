"""How much of a Gauss-Newton step to take, far from the solution. All is collective."""

import math
from collections.abc import Callable

import numpy as np

from gpmpi.gp.layout import State
from gpmpi.parallel.collective import rms, total
from gpmpi.solver.method import Linearisation, Step
from gpmpi.solver.newton import Discretisation, Stride

SMALL_STEP = 1e-3  # Relative to the solution. Rounding may hide what such a step gains.
_LEAST_DAMPING = 2.0**-20
_SUFFICIENT_DECREASE = 0.1  # Of what the linearisation promises (Armijo's rule).

type Merit = Callable[[Linearisation], float]


def halved(
    system: Discretisation,
    about: Linearisation,
    change: State,
    merit: Merit = lambda _: 0.0,
    bar: float = 0.0,
) -> tuple[Linearisation, float]:
    """Halve a change until the equations are finite, and the ``merit`` is well below the ``bar``.

    Return the linearisation there and the share that was taken, which is 0 if none would do.
    """
    damping = 1.0
    while damping >= _LEAST_DAMPING:
        trial = system.linearise(about.state + change * damping)
        promised = (1 - _SUFFICIENT_DECREASE * damping) * bar
        if trial.is_finite(system.level.comm) and merit(trial) <= promised:
            return trial, damping
        damping /= 2
    return about, 0.0


def whole_steps(
    system: Discretisation, about: Linearisation, step: Step, stride: Stride
) -> tuple[Linearisation, float]:
    """Take each step whole, unless the equations are not finite at its end."""
    return halved(system, about, step.change)


def _residual_norm(system: Discretisation, about: Linearisation, step: Step) -> Merit:
    """Return a norm of F that counts each equation by the smooth change that would meet it."""
    level = system.level
    sizes = level.smooth_sizes(system.method.amplitudes)
    weights = []
    for index, tangent, used in zip(
        level.indices, about.tangents, step.elimination.used, strict=True
    ):
        reach = tangent.reach(sizes[index])
        # Not point by point, or those where the equation degenerates would count for everything.
        typical = total(level.comm, reach.sum(axis=0)) / max(1, level.comm.allreduce(len(reach)))
        weights.append(used / np.maximum(reach + typical, np.finfo(float).tiny))

    def merit(trial: Linearisation) -> float:
        pairs = zip(weights, trial.tangents, strict=True)
        with np.errstate(all="ignore"):
            inside, *edges = [(weight * tangent.residual).ravel() for weight, tangent in pairs]
        edge = np.concatenate([np.empty(0), *edges])
        return math.hypot(rms(level.comm, inside), rms(level.comm, edge))

    return merit


def line_search(
    system: Discretisation, about: Linearisation, step: Step, stride: Stride
) -> tuple[Linearisation, float]:
    """Halve each step until it lowers the residual."""
    if stride.size < SMALL_STEP or system.level.is_linear:
        return whole_steps(system, about, step, stride)
    merit = _residual_norm(system, about, step)
    negligible = 0.1 * SMALL_STEP * stride.scale  # The start may meet the equations already.
    return halved(system, about, step.change, merit, max(merit(about), negligible))
