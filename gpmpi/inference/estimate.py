"""The most probable unknowns given the data, and the kernels that make the data most probable. All is collective."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.inference.misfit import Misfit
from gpmpi.inference.posterior import DensePosterior, Fit, Posterior, SparsePosterior
from gpmpi.parallel.collective import anywhere, rms, total
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.elimination import eliminate
from gpmpi.solver.newton import finite, variation
from gpmpi.solver.plan import Plan

_NOISE = 2e-3  # Steps below this that stop shrinking are rounding, and small beside the error bars.
_MEMORY = 6  # Iterates.


def make_posterior(level: Collocation, kernels: list[Kernel], plan: Plan, progress: Progress) -> Posterior:
    return DensePosterior(level, kernels, progress) if plan.dense else SparsePosterior(level, kernels, plan, progress)


def _mixed(level: Collocation, history: list[tuple[Floats, Floats]], scales: Floats) -> Floats:
    """Return Anderson's step from the last few iterates and their steps. With noisy data plain steps overshoot."""
    delta, (iterates, steps) = history[-1][1], (np.diff(each, axis=0) for each in zip(*history, strict=True))
    seen = np.array([(level.layout.values(step) / scales).ravel() for step in (*steps, delta)])
    gram = total(level.comm, seen @ seen.T)
    shares = np.linalg.pinv(gram[:-1, :-1], 1e-8, hermitian=True) @ gram[:-1, -1] if len(steps) else np.empty(0)
    return delta - shares @ (iterates + steps)


def most_probable(
    level: Collocation,
    posterior: Posterior,
    misfit: Misfit,
    z: Floats,
    cold: bool,
    tolerance: float,
    progress: Progress,
) -> tuple[Floats, int, Fit]:
    """Return z, the Gauss-Newton steps taken, and the last fit.

    From a ``cold`` start the data are let in by degrees, after one step that all but ignores them.
    """
    sizes, size = level.sizes(level.spacing, posterior.amplitudes), level.layout.size
    slacks, free, history = [1e3, 0.3, 0.1, 0.1, 0.03, 0.01] * cold, None, list[tuple[Floats, Floats]]()
    linears, changes = level.linearise(z), list[float]()
    for step in range(1, 4 * level.model.problem.solver.max_steps + 1):
        slack = slacks[step - 1] if step <= len(slacks) else 0.0
        rows = misfit.rows(z, slack)
        if not finite(level, linears) or anywhere(level.comm, not np.isfinite(rows.residual).all()):
            break
        reduced = eliminate(level, linears, sizes, free)
        fit, free = posterior.fit(z, linears, reduced, rows, frozen=slack > 1), reduced.free
        moves = level.layout.values(fit.delta)
        scales = np.maximum(variation(level, level.layout.values(z + fit.delta)), 1e-2 * posterior.amplitudes)
        change = max(rms(level.comm, column) / scale for column, scale in zip(moves.T, scales, strict=True))
        changes.append(change)
        noisy = change < _NOISE and len(changes) > 4 and change > 0.7 * min(changes[:-4])
        if not slack and (change < tolerance or noisy):
            return z + fit.delta, step, fit
        history = [] if slack or change > 0.3 else [*history[-_MEMORY:], (z, fit.delta)]
        delta, length = _mixed(level, history, scales) if history else fit.delta, 1.0
        moves = level.layout.values(delta)
        if slack <= 1:  # No constant may more than halve or double, nor a field move by more than its amplitude.
            strides = [rms(level.comm, column) / a for column, a in zip(moves.T, posterior.amplitudes, strict=True)]
            shrinking = -delta[size:] / np.where(z[size:] == 0, np.inf, z[size:])
            length /= max(1.0, *strides, *(2 * shrinking[: len(shrinking) * (step < 8)]))
        while not finite(level, linears := level.linearise(z + length * delta)) and length > 1e-6:
            length /= 2
        z = z + length * delta
        progress.say(f"  step {step}: change {change:.1e}" + (f", damped to {length:.2g}" if length < 1 else ""))
    raise ConvergenceError(
        f"Gauss-Newton did not converge on the inverse problem in {step} steps. The model may not explain the data: "
        "check it and the stated noise, or give closer guesses."
    )


def fitted_kernels(level: Collocation, kernels: list[Kernel], plan: Plan, z: Floats) -> list[Kernel]:
    """Minimise -2 log p(data), linearised about z, over the amplitudes and lengthscales that the user left out."""
    model, quiet = level.model, Progress(rank=-1)
    keys = [model.problem.kernel.for_unknown(name) for name in model.unknowns]
    free = [
        (k, name) for k, own in enumerate(keys) for name in ("amplitude", "lengthscale") if getattr(own, name) is None
    ]
    if not free:
        return kernels
    linears = level.linearise(z)
    reduced = eliminate(level, linears, level.sizes(level.spacing, np.array([kernel.amplitude for kernel in kernels])))

    def scaled(logs: Floats) -> list[Kernel]:
        result = list(kernels)
        for (k, name), factor in zip(free, np.exp(logs).tolist(), strict=True):
            # Amplitudes trade off against a power of the lengthscale, so search along that valley.
            result[k] = replace(
                result[k],
                amplitude=result[k].amplitude
                * factor ** (1 if name == "amplitude" else 2 * (keys[k].amplitude is None)),
            )
            if name == "lengthscale":
                result[k] = replace(result[k], lengthscale=tuple(factor * length for length in result[k].lengthscale))
        return result

    def deviance(logs: Floats) -> float:
        try:
            rows = Misfit(level, scaled(logs), plan.reach).rows(z)
            with closing(make_posterior(level, scaled(logs), plan, quiet)) as posterior:
                fit = posterior.fit(z, linears, reduced, rows)
                value = (
                    fit.objective + posterior.volume() + 2 * level.comm.allreduce(float(np.log(rows.deviation).sum()))
                )
        except ConvergenceError:
            return math.inf
        return float(value + np.log(np.maximum(np.diag(fit.precision), 1e-300)).sum())

    side, spacing = level.cloud.metric.side, level.cloud.count ** (-1 / model.dimension)
    lengths = [max(kernel.lengthscale) / side for kernel in kernels]
    bounds = [(-8, 8) if name == "amplitude" else np.log(np.array([2 * spacing, 4]) / lengths[k]) for k, name in free]
    start, options = (
        np.clip(0.0, *np.array(bounds, float).T),
        {"maxfev": 12 * len(free), "initial_tr_radius": 0.6, "final_tr_radius": 0.04},
    )
    offset = deviance(start)
    best = minimize(
        lambda logs: np.arcsinh((min(deviance(logs), 1e300) - offset) / 1000),
        start,
        method="COBYQA",
        bounds=bounds,
        options=options,
    )
    return scaled(best.x)
