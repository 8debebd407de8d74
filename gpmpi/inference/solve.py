"""An inverse problem from start to error bars, and error bars for a forward solution. All is collective."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.prediction import Field
from gpmpi.inference.calibrate import Estimate, calibrated, fitted_on
from gpmpi.inference.constants import constants_of, refuse_unseen
from gpmpi.inference.estimate import make_posterior, most_probable
from gpmpi.inference.misfit import Misfit, prior_rows
from gpmpi.inference.posterior import Posterior
from gpmpi.parallel.collective import rms
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.levels import Solved
from gpmpi.solver.plan import Plan, kernel_keys
from gpmpi.solver.report import Findings

_SETTLED = 0.2  # A Gauss-Newton step below this, in posterior deviations, is the last.
_UNEXPLAINED = 3.0  # RMS misfit, in standard deviations.


def _sampled(
    level: Collocation, posterior: Posterior, fields: list[Field], plan: Plan
) -> tuple[list[Field], Floats]:
    """Return the fields with posterior samples, and the constants' samples."""
    layout = level.layout
    draws = [posterior.draw(seed) for seed in range(level.model.samples)]
    tables = (
        np.stack([layout.table(draw, k) for draw in draws], axis=2) for k in range(len(fields))
    )
    sampled = [
        replace(field, samples=table, neighbours=plan.reach)
        for field, table in zip(fields, tables, strict=True)
    ]
    return sampled, np.array([draw[layout.size :] for draw in draws]).T


def _spread(level: Collocation, fields: list[Field]) -> Floats:
    """Return each field's RMS posterior deviation at the points."""
    return np.array(
        [rms(level.comm, field.samples[:, 0]) for field in fields if field.samples is not None]
    )


def _amplified(field: Field, scale: float) -> Field:
    assert field.samples is not None
    kernel = replace(field.kernel, amplitude=field.kernel.amplitude * scale)
    weights = None if field.weights is None else field.weights / scale**2
    return replace(field, kernel=kernel, weights=weights, samples=field.samples * scale)


def with_error_bars(
    solved: Solved, estimate: Floats, plan: Plan, progress: Progress
) -> list[Field]:
    """Add samples to a forward solution, scaling its prior to the amplitude that the likelihood prefers.

    That is too small where the equations have no source, or the solution is rough in one place. So the bars are
    never narrower, on average, than the error ``estimate`` from refinement.
    """
    level, z, kernels = solved.level, solved.iterate.z, [field.kernel for field in solved.fields]
    with (
        progress.phase("samples"),
        closing(make_posterior(level, kernels, plan, progress)) as posterior,
    ):
        fit = posterior.fit(z, level.linearise(z), solved.iterate.reduced, prior_rows(level, z))
        fields = _sampled(level, posterior, solved.fields, plan)[0]
    spread, fixed = (
        _spread(level, fields),
        level.comm.allreduce(int((~solved.iterate.reduced.free).sum())),
    )
    scale = float(
        max(np.sqrt(fit.objective / fixed), *(estimate[spread > 0] / spread[spread > 0]), 0.0)
    )
    if scale == 0 or any(
        level.model.problem.kernel.for_unknown(name).given("amplitude")
        for name in level.model.unknowns
    ):
        return fields
    return [_amplified(field, scale) for field in fields]


def _misfits(level: Collocation, misfit: Misfit, z: Floats, progress: Progress) -> list[float]:
    """Return each table's RMS misfit over its stated noise, and refuse a fit that is far off."""
    ratios = []
    for observed, rows in zip(level.model.observations, misfit.by_set(z), strict=True):
        ratios.append(
            rms(level.comm, rows.residual * rows.deviation)
            / float(np.sqrt(np.mean(observed.noise**2)))
        )
        progress.say(f"The misfit to {observed.file} is {ratios[-1]:.2g} times its stated noise")
        if ratios[-1] > _UNEXPLAINED:
            raise ConvergenceError(
                f"The model cannot explain {observed.file}: the best fit misses by {ratios[-1]:.3g} times the stated "
                "noise, so its error bars would mean nothing. Check the model and the noise, or add points."
            )
        if ratios[-1] > 1 + 4 / np.sqrt(2 * len(observed.values)):
            progress.note(
                f"{observed.file} is fitted worse than its noise allows, so the error bars are too narrow"
            )
    return ratios


def _floors(level: Collocation, spread: Floats) -> Floats:
    """Return how much freedom to leave each point's value, given those before it: too little to show in ``spread``.

    A smooth prior pins each fine point so much harder than the data pin the whole field that H would be singular
    in float64. An equation of order m multiplies this freedom by h^-m, and the points average it by h^(d/2).
    """
    model, spacing = level.model, level.cloud.count ** (-1 / level.model.dimension)
    orders = np.array([model.order(model.equations, [name]) for name in model.unknowns])
    return spread * np.minimum(1e-5, 0.01 * spacing ** (orders - model.dimension / 2))


def infer(level: Collocation, plan: Plan, progress: Progress) -> Findings:
    """Fit the kernels on a few of the points, and then solve on four times as many until all are in."""
    count, first = level.cloud.count, fitted_on(level.model)
    estimate = calibrated(level.coarsened(first) if count > 1.3 * first else level, plan, progress)
    kernels, tolerance = estimate.kernels, plan.settings.tolerance
    progress.say(f"Kernel: {kernel_keys(level.model, kernels)}")
    for k in reversed(range(max(1, round(math.log(count / first, 4))))):
        finer = level.coarsened(count // 4**k) if k else level
        progress.say(f"Solving on {finer.cloud.count:,} points")
        progress.krylov_iterations.clear()
        misfit, enough = (
            Misfit(finer, kernels, plan.reach),
            0.0 if tolerance else _SETTLED * estimate.spread,
        )
        floored = replace(plan, floors=_floors(finer, estimate.spread))
        with closing(make_posterior(finer, kernels, floored, progress)) as posterior:
            z, steps, fit = most_probable(
                finer, posterior, misfit, estimate.on(finer), progress, tolerance or 1e-4, enough
            )
            if k:
                estimate = Estimate.of(finer, posterior, z)
                continue
            summary = {
                "misfit": _misfits(level, misfit, z, progress),
                **constants_of(level, z, fit.precision),
            }
            with progress.phase("samples"):
                fields, constants = _sampled(level, posterior, posterior.fields(z), plan)
    refuse_unseen(level, kernels, floored, z, summary["parameters"])
    summary["parameter_samples"] = constants.tolist()
    return Findings(
        fields,
        _spread(level, fields),
        steps,
        progress.krylov_iterations,
        posterior.nonzeros,
        summary,
    )
