"""Kernels that make the observations most probable, fitted on a few points. All is collective."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.layout import State
from gpmpi.inference.joint.estimate import most_probable
from gpmpi.inference.joint.kernel_fit import KernelFit
from gpmpi.inference.joint.misfit import before_observing
from gpmpi.inference.joint.priors import Priors, with_trends, without_trends
from gpmpi.model.model import Model
from gpmpi.parallel.collective import largest, mean
from gpmpi.progress import Progress
from gpmpi.solver.level import Level
from gpmpi.solver.method import Method
from gpmpi.solver.newton import Outcome
from gpmpi.solver.plan import FITTED_ON, Plan
from gpmpi.solver.solved import Solved
from gpmpi.solver.start import usual_start
from gpmpi.timing import phase, timed

_DRAWS = 6  # Enough for a deviation that is averaged over all the points.
_FIXED = 0.1  # Of its amplitude: the most that the equations leave free of an unknown they fix.
_MOST_OBSERVED = 1500  # Of each table. So few points could not follow more.
_FEWEST_IN_1D = 60  # Points, and then two for each observation,
_MOST_IN_1D = 400  # until the likelihood nears being singular in float64.
_STRIDES = (0.6, 0.3)  # The first steps of each fit, in the logarithms of the keys.
_TOLERANCE = 3e-3  # Of Gauss-Newton, whose solution is only linearised about.
_SETTLED = 0.05  # Of the solution. A fit that moves it less needs no other.

# It gives the evidence for some priors, with the equations linearised about a state.
type Scorer = Callable[[Level, Plan, State, Priors], Evidence]


def spread_with(level: Level, method: Method) -> Floats:
    """Return, roughly, each unknown's RMS deviation in the posterior of the last step."""
    norms = np.array([level.norms(method.draw(seed)) for seed in range(_DRAWS)])
    return np.sqrt(np.square(norms).mean(axis=0))


@dataclass(frozen=True)
class Estimate(Solved):
    """The most probable state under some ``priors``, and each unknown's ``spread`` about it."""

    priors: Priors
    spread: Floats

    @classmethod
    def of(cls, level: Level, method: Method, outcome: Outcome, priors: Priors) -> "Estimate":
        fields = method.fields(outcome.state)
        return cls(level, outcome, fields, method.nonzeros, priors, spread_with(level, method))


def fitted_on(model: Model) -> int:
    """Return how many of the points the kernels are fitted on."""
    if model.dimension > 1:
        return FITTED_ON
    observations = sum(len(each.values) for each in model.observations)
    return min(_FEWEST_IN_1D + 2 * observations, _MOST_IN_1D)


def of_equations(level: Level, plan: Plan, state: State, priors: Priors) -> Evidence:
    """Return the evidence of the equations alone, with the parameters as they are in the state."""
    held = bool(level.model.problem.parameters)
    with closing(priors.method(level, plan)) as method:
        return method.evidence(before_observing(level, state, held))


def of_observations(level: Level, plan: Plan, state: State, priors: Priors) -> Evidence:
    """Return the evidence of the observations, given the equations.

    Counted as data, the equations would be many readings of zero, which favour ever narrower
    priors. Those bias the fit, and give error bars that are far too small.
    """
    unobserved = before_observing(level, state)
    observed = priors.misfit(level, plan, _MOST_OBSERVED).amendment()(unobserved)
    with closing(priors.method(level, plan)) as method:
        both = method.evidence(observed)
        prior = method.evidence(unobserved)
    return Evidence(
        norm=both.norm - prior.norm,
        log_determinant=both.log_determinant - prior.log_determinant,
        count=both.count - prior.count,
    )


def choose_scorer(level: Level, plan: Plan, state: State) -> Scorer:
    """Where the equations fix the unknowns, given the parameters, only they choose the kernels.

    The observations would choose kernels so rough that the solution could follow them between the
    points, and a wrong model would then seem to fit.
    """
    if level.model.seeks_fields:
        return of_observations
    with closing(without_trends(level, plan, state).method(level, plan)) as method:
        method.evidence(before_observing(level, state, held=True))
        draws = [method.draw(seed).values / method.amplitudes for seed in range(_DRAWS)]
    return of_equations if largest(level.comm, np.abs(draws)) < _FIXED else of_observations


def _estimate(
    level: Level, priors: Priors, plan: Plan, start: State, progress: Progress, cold: bool = False
) -> Estimate:
    progress.say(f"Fitting on {level.cloud.count:,} points")
    misfit = priors.misfit(level, plan, _MOST_OBSERVED)
    with closing(priors.method(level, plan, progress)) as method:
        outcome = most_probable(level, method, misfit, start, progress, _TOLERANCE, cold=cold)
        return Estimate.of(level, method, outcome, priors)


def _fit_about(estimate: Estimate, priors: Priors, plan: Plan) -> KernelFit:
    """Priors with no trend only interpolate."""
    level = estimate.level
    scorer = of_equations if priors.trend is None else of_observations
    return KernelFit(level, priors, plan.keys, partial(scorer, level, plan, estimate.state))


def _noise_from_the_misfit(estimate: Estimate, plan: Plan) -> Floats:
    """Return each table's factor, where only the constants can follow the readings."""
    level = estimate.level
    observations = level.model.observations
    count = sum(len(each.values) for each in observations)
    spare = max(1 - len(estimate.state.constants) / count, 1 / count)
    tables = estimate.priors.misfit(level, plan, _MOST_OBSERVED).by_table(estimate.state)
    misfits = np.sqrt([mean(level.comm, rows.residual**2) / spare for rows in tables])
    return estimate.priors.noise * np.where([each.is_learnt for each in observations], misfits, 1.0)


def calibrated(level: Level, plan: Plan, progress: Progress) -> Estimate:
    """Solve, and fit the priors to the problem linearised there, in turns until it settles."""
    start = usual_start(level, plan.guess)
    trended, centred = with_trends(level, plan, start)
    if level.model.seeks_fields:
        priors = trended
        estimate = _estimate(level, priors, plan, centred, progress, cold=True)
    else:
        priors = without_trends(level, plan, start)
        estimate = _estimate(level, priors, plan, start, progress, cold=True)
        with phase("likelihood"), timed():
            if choose_scorer(level, plan, estimate.state) is of_observations:
                priors = trended
    for stride in _STRIDES:
        last = estimate
        with phase("likelihood"), timed():
            priors = _fit_about(last, priors, plan).best(stride)
        if priors.trend is None:
            priors = replace(priors, noise=_noise_from_the_misfit(last, plan))
        estimate = _estimate(level, priors, plan, last.state, progress)
        moved = level.norms(estimate.state - last.state)
        has_same_noise = np.allclose(priors.noise, last.priors.noise, rtol=_SETTLED)
        if has_same_noise and (moved < _SETTLED * level.norms(estimate.state)).all():
            break
    return estimate


def likely_priors(fitted: Estimate, plan: Plan) -> list[Priors]:
    """Return a few others that the readings allow, or none if the priors only interpolate."""
    if fitted.priors.trend is None:
        return []
    with timed():
        return _fit_about(fitted, fitted.priors, plan).others()
