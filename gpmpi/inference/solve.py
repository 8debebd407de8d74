"""An inverse problem from start to error bars, and error bars for a forward solution. All is collective."""

from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import Field, predict
from gpmpi.inference.estimate import fitted_kernels, make_posterior, most_probable
from gpmpi.inference.misfit import Misfit
from gpmpi.inference.posterior import Posterior
from gpmpi.parallel.collective import rms
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.levels import Solved
from gpmpi.solver.plan import Plan, kernel_keys
from gpmpi.solver.start import starts

_FITTED_ON = 700  # Points.
_SAMPLES = 100
_UNEXPLAINED = 3.0  # RMS misfit, in standard deviations.


class Inferred(NamedTuple):
    fields: list[Field]
    steps: int
    nonzeros: int
    spread: Floats  # The RMS posterior deviation of each unknown.
    summary: dict[str, Any]


def _sampled(
    level: Collocation, posterior: Posterior, fields: list[Field], plan: Plan, scale: float = 1.0
) -> tuple[list[Field], Floats]:
    """Return the fields with posterior samples, and the constants' samples."""
    count, layout = plan.settings.samples or _SAMPLES, level.layout
    draws = [scale * posterior.draw(seed) for seed in range(count)]
    tables = (np.stack([layout.table(draw, k) for draw in draws], axis=2) for k in range(len(fields)))
    sampled = [
        replace(field, samples=table, neighbours=plan.reach) for field, table in zip(fields, tables, strict=True)
    ]
    return sampled, np.array([draw[layout.size :] for draw in draws]).T


def with_error_bars(solved: Solved, plan: Plan, progress: Progress) -> list[Field]:
    """Add samples to a forward solution, scaling its prior to the amplitude that the likelihood prefers."""
    level, z, kernels = solved.level, solved.iterate.z, [field.kernel for field in solved.fields]
    with progress.phase("samples"), closing(make_posterior(level, kernels, plan, progress)) as posterior:
        fit = posterior.fit(z, level.linearise(z), solved.iterate.reduced, Misfit(level, kernels, plan.reach).rows(z))
        scale = float(np.sqrt(fit.objective / level.comm.allreduce(int((~solved.iterate.reduced.free).sum()))))
        given = any(level.model.problem.kernel.for_unknown(name).amplitude for name in level.model.unknowns)
        fields = _sampled(level, posterior, solved.fields, plan, 1.0 if given else scale)[0]
    if given or scale == 0:
        return fields
    kernels = [replace(kernel, amplitude=kernel.amplitude * scale) for kernel in kernels]
    weights = [None if field.weights is None else field.weights / scale**2 for field in fields]
    return [replace(field, kernel=k, weights=w) for field, k, w in zip(fields, kernels, weights, strict=True)]


def _first_kernels(level: Collocation, plan: Plan, z: Floats) -> list[Kernel]:
    """Size an unknown by direct observations of it, else by its start, else as 1."""
    model, kernels = level.model, []
    for name, kernel, start in zip(model.unknowns, plan.kernels, level.layout.values(z).T, strict=True):
        seen = [float(np.sqrt(np.mean(o.values**2))) for o in model.observations if o.jets == [model.value(name)]]
        size = model.problem.kernel.for_unknown(name).amplitude or max([*seen, rms(level.comm, start)]) or 1.0
        kernels.append(replace(kernel, amplitude=size))
    return kernels


def _constants(level: Collocation, z: Floats, precision: Floats) -> dict[str, Any]:
    names, scale = list(level.model.problem.parameters), np.sqrt(np.maximum(np.diag(precision), 1e-300))
    strengths, directions = np.linalg.eigh(precision / scale / scale[:, None])
    if len(names) and strengths[0] < 1e-8:
        loose = ", ".join(name for name, part in zip(names, directions[:, 0], strict=True) if abs(part) > 0.1)
        raise ConvergenceError(
            f"The data cannot determine {loose}: it is not identifiable, since other values fit as well. "
            "Give a prior_std, fix one in [define], or observe something else."
        )
    covariance = (directions / strengths) @ directions.T
    spread = np.sqrt(np.diag(covariance))
    found = zip(names, z[level.layout.size :].tolist(), (spread / scale).tolist(), strict=True)
    correlation = (covariance / spread / spread[:, None]).tolist()
    return {
        "parameters": {name: {"value": value, "std": std} for name, value, std in found},
        "correlation": correlation,
    }


def _misfits(level: Collocation, misfit: Misfit, z: Floats, progress: Progress) -> list[float]:
    """Return each table's RMS misfit over its stated noise, and refuse a fit that is far off."""
    ratios = []
    for observed, rows in zip(level.model.observations, misfit.by_set(z), strict=True):
        ratios.append(rms(level.comm, rows.residual * rows.deviation) / float(np.sqrt(np.mean(observed.noise**2))))
        progress.say(f"The misfit to {observed.file} is {ratios[-1]:.2g} times its stated noise")
        if ratios[-1] > _UNEXPLAINED:
            raise ConvergenceError(
                f"The model cannot explain {observed.file}: the best fit misses by {ratios[-1]:.3g} times the stated "
                "noise, so its error bars would mean nothing. Check the model and the noise, or add points."
            )
        if ratios[-1] > 1 + 4 / np.sqrt(2 * len(observed.values)):
            progress.note(f"{observed.file} is fitted worse than its noise allows, so the error bars are too narrow")
    return ratios


def infer(level: Collocation, plan: Plan, progress: Progress) -> Inferred:
    coarse = level.coarsened(_FITTED_ON) if level.cloud.count > 1.3 * _FITTED_ON else level
    z = next(starts(coarse))[1]
    kernels = _first_kernels(coarse, plan, z)
    for turn in range(3):
        progress.say(f"Fitting on {coarse.cloud.count:,} points")
        with closing(make_posterior(coarse, kernels, plan, progress)) as posterior:
            z = most_probable(coarse, posterior, Misfit(coarse, kernels, plan.reach), z, turn == 0, 3e-3, progress)[0]
            fields = posterior.fields(z)
        with progress.phase("likelihood"):
            before, kernels = kernels, fitted_kernels(coarse, kernels, plan, z) if turn < 2 else kernels
        if kernels == before:
            break
    progress.say(f"Kernel: {kernel_keys(level.model, kernels)}\nSolving on {level.cloud.count:,} points")
    if coarse is not level:
        tables = predict(coarse.cloud, fields, list(level.layout.functionals), level.cloud.coordinates)
        z = level.layout.vector(tables, z[coarse.layout.size :])
    misfit = Misfit(level, kernels, plan.reach)
    with closing(make_posterior(level, kernels, plan, progress)) as posterior:
        z, steps, fit = most_probable(level, posterior, misfit, z, False, plan.settings.tolerance or 1e-4, progress)
        summary = {"misfit": _misfits(level, misfit, z, progress), **_constants(level, z, fit.precision)}
        with progress.phase("samples"):
            fields, constants = _sampled(level, posterior, posterior.fields(z), plan)
    spread = np.array([rms(level.comm, field.samples[:, 0]) for field in fields if field.samples is not None])
    return Inferred(fields, steps, posterior.nonzeros, spread, summary | {"parameter_samples": constants.tolist()})
