"""The most probable unknowns given the data. All is collective."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.inference.misfit import Misfit
from gpmpi.inference.posterior import DensePosterior, Fit, Posterior, SparsePosterior
from gpmpi.parallel.collective import anywhere, total
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation, Linearisation
from gpmpi.solver.elimination import Elimination, eliminate
from gpmpi.solver.newton import finite, variation
from gpmpi.solver.plan import Plan

_NOISE = 2e-3  # Steps below this that stop shrinking are rounding, and small beside the error bars.
_MEMORY = 6  # Iterates.


def make_posterior(
    level: Collocation, kernels: list[Kernel], plan: Plan, progress: Progress
) -> Posterior:
    return (
        DensePosterior(level, kernels, progress)
        if plan.dense
        else SparsePosterior(level, kernels, plan, progress)
    )


@contextmanager
def linearised(
    level: Collocation, kernels: list[Kernel], plan: Plan, z: Floats
) -> Iterator[tuple[Posterior, list[Linearisation], Elimination]]:
    """Yield a quiet posterior, and the equations linearised about z for it."""
    linears = level.linearise(z)
    with closing(make_posterior(level, kernels, plan, Progress(rank=-1))) as posterior:
        yield (
            posterior,
            linears,
            eliminate(level, linears, level.sizes(level.spacing, posterior.amplitudes)),
        )


def _mixed(level: Collocation, history: list[tuple[Floats, Floats]], scales: Floats) -> Floats:
    """Return Anderson's step from the last few iterates and their steps. With noisy data plain steps overshoot."""
    delta, (iterates, steps) = (
        history[-1][1],
        (np.diff(each, axis=0) for each in zip(*history, strict=True)),
    )
    seen = np.array([(level.layout.values(step) / scales).ravel() for step in (*steps, delta)])
    gram = total(level.comm, seen @ seen.T)
    shares = (
        np.linalg.pinv(gram[:-1, :-1], 1e-8, hermitian=True) @ gram[:-1, -1]
        if len(steps)
        else np.empty(0)
    )
    return delta - shares @ (iterates + steps)


def most_probable(
    level: Collocation,
    posterior: Posterior,
    misfit: Misfit,
    z: Floats,
    progress: Progress,
    tolerance: float,
    enough: Floats | float = 0.0,
    cold: bool = False,
) -> tuple[Floats, int, Fit]:
    """Return z, the Gauss-Newton steps taken, and the last fit.

    It stops at a step below ``tolerance`` times each unknown's size, or below its RMS change ``enough``.
    From a ``cold`` start the data are let in by degrees, after one step that all but ignores them.
    """
    sizes, size = level.sizes(level.spacing, posterior.amplitudes), level.layout.size
    slacks, free, history = (
        [1e3, 0.3, 0.1, 0.1, 0.03, 0.01] * cold,
        None,
        list[tuple[Floats, Floats]](),
    )
    linears, changes = level.linearise(z), list[float]()
    for step in range(1, 4 * level.model.problem.solver.max_steps + 1):
        slack = slacks[step - 1] if step <= len(slacks) else 0.0
        rows = misfit.rows(z, slack)
        if not finite(level, linears) or anywhere(level.comm, not np.isfinite(rows.residual).all()):
            break
        reduced = eliminate(level, linears, sizes, free)
        fit, free = posterior.fit(z, linears, reduced, rows, frozen=slack > 1), reduced.free
        moves = level.norms(fit.delta)
        scales = np.maximum(
            variation(level, level.layout.values(z + fit.delta)), 1e-2 * posterior.amplitudes
        )
        changes.append(change := float(np.max(moves / scales)))
        noisy = change < _NOISE and len(changes) > 4 and change > 0.7 * min(changes[:-4])
        # The constants' precision means nothing until the equations hold, which they do not at the start.
        if (
            not slack
            and (step > 1 or not level.layout.constants)
            and (noisy or (moves < np.maximum(tolerance * scales, enough)).all())
        ):
            return z + fit.delta, step, fit
        history = [] if slack or change > 0.3 else [*history[-_MEMORY:], (z, fit.delta)]
        delta, length = _mixed(level, history, scales) if history else fit.delta, 1.0
        if (
            slack <= 1
        ):  # No constant may more than halve or double, nor a field move by more than its amplitude.
            strides = level.norms(delta) / posterior.amplitudes
            shrinking = -delta[size:] / np.where(z[size:] == 0, np.inf, z[size:])
            length /= max(1.0, *strides, *(2 * shrinking[: len(shrinking) * (step < 8)]))
        while not finite(level, linears := level.linearise(z + length * delta)) and length > 1e-6:
            length /= 2
        z = z + length * delta
        progress.say(
            f"  step {step}: change {change:.1e}"
            + (f", damped to {length:.2g}" if length < 1 else "")
        )
    raise ConvergenceError(
        f"Gauss-Newton did not converge on the inverse problem in {step} steps. The model may not explain the data: "
        "check it and the stated noise, or give closer guesses."
    )
