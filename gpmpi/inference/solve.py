"""An inverse problem from start to error bars, and error bars for a forward one. Collective."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.inference.calibrate import Estimate, calibrated, fitted_on
from gpmpi.inference.constants import constants_of, refuse_unseen
from gpmpi.inference.estimate import most_probable
from gpmpi.inference.misfit import Misfit, before_observing
from gpmpi.parallel.collective import rms
from gpmpi.progress import Progress
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.forward import make_method
from gpmpi.solver.grading import level_counts
from gpmpi.solver.level import Level
from gpmpi.solver.method import Method
from gpmpi.solver.newton import Discretisation
from gpmpi.solver.plan import Plan, kernel_keys
from gpmpi.solver.report import Findings
from gpmpi.solver.solved import Solved
from gpmpi.timing import phase

_TOLERANCE = 1e-4  # Of a Gauss-Newton step, relative to the solution.
_SETTLED = 0.2  # A step below this, in posterior deviations, is also the last.
_HARDLY_MORE = 1.3  # With at most so many times the usual points, the fit uses them all.
_UNEXPLAINED = 3.0  # RMS misfit, in standard deviations of the noise.
_SUSPECT = 4.0  # An excess of that misfit over 1, in its own standard errors.
_HIGHEST_FLOOR = 1e-5  # Of the posterior deviation.
_HIDDEN = 0.01  # Of that too: what the floors may add to it.


def _sampled(
    level: Level, method: Method, fields: list[Field], plan: Plan
) -> tuple[list[Field], Floats]:
    """Return the fields with posterior samples, and the constants' samples."""
    layout = level.layout
    with phase("samples"):
        draws = [method.draw(seed) for seed in range(level.model.samples)]
    sampled = []
    for k, field in enumerate(fields):
        kept = [layout.functionals[k].index(functional) for functional in field.functionals]
        samples = np.stack([layout.table(draw.entries, k)[:, kept] for draw in draws], axis=2)
        samples[np.isnan(field.values)] = np.nan
        sampled.append(replace(field, samples=samples, neighbours=plan.reach))
    return sampled, np.array([draw.constants for draw in draws]).T


def _spread(level: Level, fields: list[Field]) -> Floats:
    """Return each field's RMS posterior deviation at the points."""
    samples = [field.samples[:, 0] for field in fields if field.samples is not None]
    return np.array([rms(level.comm, each[np.isfinite(each)]) for each in samples])


def _amplified(field: Field, scale: float) -> Field:
    assert field.samples is not None
    kernel = replace(field.kernel, amplitude=field.kernel.amplitude * scale)
    weights = None if field.weights is None else field.weights / scale**2
    return replace(field, kernel=kernel, weights=weights, samples=field.samples * scale)


def with_error_bars(
    solved: Solved, estimate: Floats, plan: Plan, progress: Progress
) -> list[Field]:
    """Add samples to a forward solution, with the amplitude that the likelihood prefers.

    That is too small where the equations have no source, or the solution is rough in one place. So
    the bars are never narrower, on average, than the error ``estimate`` from refinement.
    """
    level = solved.level
    linearisation = before_observing(level, solved.state)
    with closing(make_method(level, solved.kernels, plan, progress)) as method:
        step = method.step(linearisation)
        objective = method.objective(linearisation, step)
        fields, _ = _sampled(level, method, solved.fields, plan)
    spread = _spread(level, fields)
    equations = level.comm.allreduce(int(step.elimination.fixed.sum()))
    needed = estimate[spread > 0] / spread[spread > 0]
    scale = float(needed.max(initial=np.sqrt(objective / equations)))
    table = level.model.problem.kernel
    given = any(table.for_unknown(name).given("amplitude") for name in level.model.unknowns)
    return fields if given or scale == 0 else [_amplified(field, scale) for field in fields]


def _misfits(level: Level, misfit: Misfit, state: State, progress: Progress) -> list[float]:
    """Return each table's RMS misfit over its stated noise, and refuse a fit that is far off."""
    ratios = []
    for observed, rows in zip(level.model.observations, misfit.by_table(state), strict=True):
        noise = float(np.sqrt(np.mean(observed.noise**2)))
        ratio = rms(level.comm, rows.residual * rows.deviation) / noise
        progress.say(f"The misfit to {observed.file} is {ratio:.2g} times its stated noise")
        if ratio > _UNEXPLAINED:
            raise ConvergenceError(
                f"The model cannot explain {observed.file}: the best fit misses by {ratio:.3g} "
                "times the stated noise, so its error bars would mean nothing. Check the model and "
                "the noise, or add points."
            )
        if ratio > 1 + _SUSPECT / np.sqrt(2 * len(observed.values)):
            progress.note(
                f"{observed.file} is fitted worse than its noise allows, so the error bars are too "
                "narrow"
            )
        ratios.append(ratio)
    return ratios


def _floors(level: Level, spread: Floats) -> Floats:
    """Return how much freedom to leave each point's value, given those before it.

    A smooth prior pins each fine point so much harder than the data pin the whole field that H
    would be singular in float64. The freedom must be too little to show in ``spread``: an equation
    of order m multiplies it by h^-m, and the points average it by h^(d/2).
    """
    model = level.model
    spacing = level.cloud.count ** (-1 / model.dimension)
    orders = np.array([model.order(model.equations, [name]) for name in model.unknowns])
    return spread * np.minimum(_HIGHEST_FLOOR, _HIDDEN * spacing ** (orders - model.dimension / 2))


def infer(level: Level, plan: Plan, progress: Progress) -> Findings:
    """Fit the kernels on a few of the points, and then solve on ever more until all are in.

    Raises ConvergenceError if the model cannot explain the data, or they cannot determine it.
    """
    count = level.cloud.count
    first = fitted_on(level.model)
    fitted = level.coarsened(first) if count > _HARDLY_MORE * first else level
    estimate = calibrated(fitted, plan, progress)
    kernels = estimate.kernels
    progress.say(f"Kernel: {kernel_keys(level.model, kernels)}")
    conservation = Conservation.of(level.model, plan)
    for points in level_counts(count, level.model.dimension, 2 * first):
        finer = level.coarsened(points)
        progress.say(f"Solving on {points:,} points")
        misfit = Misfit(finer, kernels, plan.reach)
        floored = replace(plan, floors=_floors(finer, estimate.spread))
        tolerance = plan.settings.tolerance or _TOLERANCE
        enough = 0.0 if plan.settings.tolerance else _SETTLED * estimate.spread
        start = estimate.on(finer)
        with closing(make_method(finer, kernels, floored, progress)) as method:
            system = Discretisation(finer, method)
            balance = conservation.needed(system, plan, start) if conservation else None
            outcome = most_probable(
                finer, method, misfit, start, progress, tolerance, enough, balance=balance
            )
            if points < count:
                estimate = Estimate.of(finer, method, outcome)
                continue
            solved = Solved(level, outcome, method.fields(outcome.state), method.nonzeros)
            summary: dict[str, Any] = {
                "misfit": _misfits(level, misfit, solved.state, progress)
            } | constants_of(solved)
            fields, constants = _sampled(level, method, solved.fields, plan)
    refuse_unseen(solved, floored, summary["parameters"])
    summary["parameter_samples"] = constants.tolist()
    return Findings.of(replace(solved, fields=fields), _spread(level, fields), **summary)
