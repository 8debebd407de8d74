"""Kernels that make the observations most probable, fitted on a few points. All is collective."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.inference.estimate import most_probable
from gpmpi.inference.kernel_fit import fit_kernels
from gpmpi.inference.misfit import Misfit, before_observing
from gpmpi.model.model import Model
from gpmpi.parallel.collective import largest
from gpmpi.progress import QUIET, Progress
from gpmpi.solver.forward import make_method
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

# It gives the evidence for some kernels, with the equations linearised about a state.
type Scorer = Callable[[Level, Plan, State, list[Kernel]], Evidence]


@dataclass(frozen=True)
class Estimate(Solved):
    """The most probable state. ``spread`` is each unknown's RMS posterior deviation, roughly."""

    spread: Floats

    @classmethod
    def of(cls, level: Level, method: Method, outcome: Outcome) -> "Estimate":
        norms = np.array([level.norms(method.draw(seed)) for seed in range(_DRAWS)])
        spread = np.sqrt(np.square(norms).mean(axis=0))
        return cls(level, outcome, method.fields(outcome.state), method.nonzeros, spread)


def fitted_on(model: Model) -> int:
    """Return how many of the points the kernels are fitted on."""
    if model.dimension > 1:
        return FITTED_ON
    observations = sum(len(each.values) for each in model.observations)
    return min(_FEWEST_IN_1D + 2 * observations, _MOST_IN_1D)


def of_equations(level: Level, plan: Plan, state: State, kernels: list[Kernel]) -> Evidence:
    """Return the evidence of the equations alone, with the parameters as they are in the state."""
    held = bool(level.model.problem.parameters)
    with closing(make_method(level, kernels, plan, QUIET)) as method:
        return method.evidence(before_observing(level, state, held))


def of_observations(level: Level, plan: Plan, state: State, kernels: list[Kernel]) -> Evidence:
    """Return the evidence of the observations, given the equations.

    Counted as data, the equations would be many readings of zero, which favour ever narrower
    priors. Those bias the fit, and give error bars that are far too small.
    """
    unobserved = before_observing(level, state)
    observed = Misfit(level, kernels, plan.reach, _MOST_OBSERVED).amendment()(unobserved)
    with closing(make_method(level, kernels, plan, QUIET)) as method:
        both = method.evidence(observed)
        prior = method.evidence(unobserved)
    return Evidence(
        norm=both.norm - prior.norm,
        log_determinant=both.log_determinant - prior.log_determinant,
        count=both.count - prior.count,
    )


def _first_kernels(level: Level, plan: Plan, state: State) -> list[Kernel]:
    """Size an unknown by direct observations of it and by its start, or else as 1."""
    model = level.model
    kernels = []
    for k, size in enumerate(level.norms(state).tolist()):
        for observed in model.observations:
            if list(observed.jets) == [model.value(model.unknowns[k])]:
                size = max(size, float(np.sqrt(np.mean(observed.values**2))))
        amplitude = plan.keys[k].given("amplitude") or size or 1.0
        kernels.append(replace(plan.kernels[k], amplitude=amplitude))
    return kernels


def choose_scorer(level: Level, plan: Plan, state: State) -> Scorer:
    """Where the equations fix the unknowns, given the parameters, only they choose the kernels.

    The observations would choose kernels so rough that the solution could follow them between the
    points, and a wrong model would then seem to fit.
    """
    if level.model.seeks_fields:
        return of_observations
    with closing(make_method(level, _first_kernels(level, plan, state), plan, QUIET)) as method:
        method.evidence(before_observing(level, state, held=True))
        draws = [method.draw(seed).values / method.amplitudes for seed in range(_DRAWS)]
    return of_equations if largest(level.comm, np.abs(draws)) < _FIXED else of_observations


def _estimate(
    level: Level, kernels: list[Kernel], plan: Plan, last: Estimate | None, progress: Progress
) -> Estimate:
    progress.say(f"Fitting on {level.cloud.count:,} points")
    start = usual_start(level, plan.guess) if last is None else last.state
    misfit = Misfit(level, kernels, plan.reach, _MOST_OBSERVED)
    with closing(make_method(level, kernels, plan, progress)) as method:
        outcome = most_probable(level, method, misfit, start, progress, _TOLERANCE, cold=not last)
        return Estimate.of(level, method, outcome)


def calibrated(level: Level, plan: Plan, progress: Progress) -> Estimate:
    """Solve, and fit the kernels to the problem linearised there, in turns until it settles."""
    kernels = _first_kernels(level, plan, usual_start(level, plan.guess))
    estimate = _estimate(level, kernels, plan, None, progress)
    scorer = None
    for stride in _STRIDES:
        last = estimate
        with phase("likelihood"), timed():
            scorer = scorer or choose_scorer(level, plan, last.state)
            kernels = fit_kernels(
                last.kernels,
                plan.keys,
                partial(scorer, level, plan, last.state),
                side=level.cloud.metric.side,
                pitch=level.cloud.count ** (-1 / level.model.dimension),
                stride=stride,
                widen=scorer is not of_observations,
            )
        if kernels == last.kernels:
            break
        estimate = _estimate(level, kernels, plan, last, progress)
        moved = level.norms(estimate.state - last.state)
        if (moved < _SETTLED * level.norms(estimate.state)).all():
            break
    return estimate
