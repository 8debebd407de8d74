"""A fit of all the unknowns at once, with the readings as rows beside the prior. Collective.

It serves where the equations and conditions do not determine the solution, or are not known to.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats, uniform
from gpmpi.errors import ConvergenceError, InputError
from gpmpi.gp.layout import State
from gpmpi.inference import diagnostics
from gpmpi.inference.diagnostics import TableFit
from gpmpi.inference.error_bars import spread_of, with_samples
from gpmpi.inference.joint.calibrate import (
    Estimate,
    calibrated,
    fitted_on,
    likely_priors,
    spread_with,
)
from gpmpi.inference.joint.constants import refuse_unseen
from gpmpi.inference.joint.estimate import most_probable
from gpmpi.inference.joint.misfit import Misfit, before_observing
from gpmpi.inference.joint.priors import Priors
from gpmpi.parallel.collective import total
from gpmpi.progress import Progress
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.grading import level_counts
from gpmpi.solver.level import Level
from gpmpi.solver.method import Method
from gpmpi.solver.newton import Amendment, Discretisation
from gpmpi.solver.plan import Plan, kernel_keys
from gpmpi.solver.report import Findings
from gpmpi.timing import phase

_TOLERANCE = 1e-4  # Of a Gauss-Newton step, relative to the solution.
_SETTLED = 0.2  # A step below this, in posterior deviations, is also the last.
_HARDLY_MORE = 1.3  # With at most so many times the usual points, the fit uses them all.
_HIGHEST_FLOOR = 1e-5  # Of the posterior deviation.
_HIDDEN = 0.01  # Of that too: what the floors may add to it.
_MOST_LEFT_OUT = 150  # Readings of a table. Each costs a solve.
_MOST_FOR_MORE = 12_000  # Points, on which that and factors for other kernels are affordable.
_OF_THE_CHANGE = 0.3  # From a quarter of the points: the error left, if it is of second order.
_COARSE = 0.5  # Of the posterior deviation: a discretisation error that is worth a note.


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


def _tables(level: Level, method: Method, misfit: Misfit, estimate: Estimate) -> list[TableFit]:
    """Leave out a sample of each table's readings, by the response to a load on each."""
    comm = level.comm
    observations = level.model.observations
    readings = misfit.amendment()(before_observing(level, estimate.state)).readings
    assert readings is not None
    first = len(estimate.state.constants)
    fits = []
    for observed, factor in zip(observations, estimate.priors.noise.tolist(), strict=True):
        count = len(observed.values)
        rows = np.argsort(uniform(np.arange(count), 1))[:_MOST_LEFT_OUT]
        leverages = np.zeros(len(rows))
        for k, identity in enumerate(first + rows):
            loads = 1.0 * (readings.identity == identity)
            leverages[k] = -loads @ misfit.changes(readings, method.response(loads))
        is_own = (first <= readings.identity) & (readings.identity < first + count)
        table = np.zeros((2, count))
        deviations = readings.deviation[is_own]
        table[:, readings.identity[is_own] - first] = (
            -readings.residual[is_own] * deviations,
            deviations,
        )
        misses, deviations = total(comm, table)
        fits.append(TableFit(misses, deviations, factor, rows, total(comm, leverages)))
        first += count
    return fits


def _draws_with(
    priors: Priors, best: Estimate, plan: Plan, balance: Amendment, seeds: range
) -> list[State]:
    """Return draws less the ``best`` state, from the posterior that other priors give about it."""
    level = best.level
    observed = priors.misfit(level, plan).amendment()
    with closing(priors.method(level, plan)) as method:
        shift = method.step(balance(observed(before_observing(level, best.state)))).change
        return [shift + method.draw(seed) for seed in seeds]


def _narrowing(fitted: Estimate, plan: Plan, spread: Floats) -> dict[str, float]:
    """Return each sought field's deviation given the equations alone, over its ``spread``."""
    level = fitted.level
    model = level.model
    if not model.sought:
        return {}
    with closing(fitted.priors.method(level, plan)) as method:
        method.step(before_observing(level, fitted.state))
        factors = dict(
            zip(model.unknowns, (spread_with(level, method) / spread).tolist(), strict=True)
        )
    return {name: factors[name] for name in model.sought}


class JointFit:
    """Fits the priors on a few of the points, and then solves on ever more until all are in.

    Call it for the findings. It raises ConvergenceError if the model cannot explain the data, or
    they cannot determine it.
    """

    def __init__(self, level: Level, plan: Plan, progress: Progress) -> None:
        keys = level.model.problem.points
        if keys.tolerance or keys.max:
            raise InputError(
                "points.tolerance and points.max need equations and conditions that determine the "
                "solution, and the sparse method. Give points.count."
            )
        self._level = level
        self._plan = plan
        self._progress = progress
        self._conservation = Conservation.of(level.model, plan)
        self._fits: list[TableFit] = []

    def _solved(self, level: Level, method: Method, plan: Plan, last: Estimate) -> Estimate:
        progress = self._progress
        progress.say(f"Solving on {level.cloud.count:,} points")
        misfit = last.priors.misfit(level, plan)
        tolerance = plan.settings.tolerance or _TOLERANCE
        enough = 0.0 if plan.settings.tolerance else _SETTLED * last.spread
        start = last.on(level)
        system = Discretisation(level, method)
        balance = self._conservation.needed(system, plan, start) if self._conservation else None
        self._balance: Amendment = balance or system.amended
        outcome = most_probable(
            level, method, misfit, start, progress, tolerance, enough, balance=balance
        )
        estimate = Estimate.of(level, method, outcome, last.priors)
        if level.cloud.count <= _MOST_FOR_MORE or not self._fits:
            with phase("cross-validation"):
                self._fits = _tables(level, method, misfit, estimate)
        return estimate

    def _draws(self, fitted: Estimate, best: Estimate, method: Method, plan: Plan) -> list[State]:
        """Draw in equal parts with other priors that the data allow, if that is affordable."""
        count = best.level.model.samples
        if best.level.cloud.count <= _MOST_FOR_MORE:
            with phase("likelihood"):
                others = likely_priors(fitted, self._plan)
            with suppress(ConvergenceError):
                parts = [
                    _draws_with(priors, best, plan, self._balance, range(k, count, len(others)))
                    for k, priors in enumerate(others)
                ]
                if others:  # In turns, so that the first few are of all.
                    return [parts[k % len(parts)][k // len(parts)] for k in range(count)]
        return [method.draw(seed) for seed in range(count)]

    def _findings(self, fitted: Estimate, best: Estimate, method: Method, plan: Plan) -> Findings:
        level = self._level
        model = level.model
        names = list(model.problem.parameters)
        summary = diagnostics.of_the_tables(model.observations, self._fits, self._progress)
        covariance = diagnostics.covariance_from(names, best.outcome.step.precision)
        refuse_unseen(best, plan, np.sqrt(covariance.diagonal()))
        with phase("samples"):
            draws = self._draws(fitted, best, method, plan)

        error = (best.state - self._coarser.on(level)) * _OF_THE_CHANGE
        amounts = np.random.default_rng(0).normal(size=len(draws)).tolist()
        pairs = zip(model.observations, self._fits, strict=True)
        wider = max(diagnostics.widening(observed, fit.misses) for observed, fit in pairs)
        draws = [draw * wider + error * amount for draw, amount in zip(draws, amounts, strict=True)]
        fields = with_samples(level, best.fields, draws, plan)
        spread = spread_of(level, fields)
        errors = level.norms(error)
        if (errors > _COARSE * spread).any():
            self._progress.note(
                "the discretisation error widens the error bars; a higher points.count would "
                "narrow them"
            )
        samples = np.array([draw.constants for draw in draws]).T
        covariance = wider**2 * covariance + np.outer(error.constants, error.constants)
        if model.seeks_fields:  # Other kernels then move the constants, as only the draws show.
            covariance = samples @ samples.T / len(draws)
        summary |= diagnostics.of_the_constants(names, best.state.constants, covariance, samples)
        summary |= diagnostics.of_the_fields(_narrowing(fitted, self._plan, spread), self._progress)
        summary["discretisation_error"] = dict(zip(model.unknowns, errors.tolist(), strict=True))
        return Findings.of(replace(best, fields=fields), spread, **summary)

    @contextmanager
    def _solving(self, points: int, last: Estimate) -> Iterator[tuple[Estimate, Method, Plan]]:
        """Yield the estimate on so many points, while its method is still open."""
        level = self._level.coarsened(points)
        plan = replace(self._plan, floors=_floors(level, last.spread))
        with closing(last.priors.method(level, plan, self._progress)) as method:
            yield self._solved(level, method, plan, last), method, plan

    def __call__(self) -> Findings:
        level = self._level
        count = level.cloud.count
        first = fitted_on(level.model)
        few = level.coarsened(first) if count > _HARDLY_MORE * first else level
        last = self._coarser = fitted = calibrated(few, self._plan, self._progress)
        self._progress.say(f"Kernel: {kernel_keys(level.model, fitted.kernels)}")
        if few is level:  # The error shows only against fewer points.
            with suppress(ConvergenceError), self._solving(count // 2, fitted) as (estimate, *_):
                self._coarser = estimate
        for points in level_counts(count, level.model.dimension, 2 * first)[:-1]:
            with self._solving(points, last) as (last, *_):
                self._coarser = last
        with self._solving(count, last) as solved:
            return self._findings(fitted, *solved)
