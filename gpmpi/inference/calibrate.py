"""The amplitudes and lengthscales that make the observations most probable. All is collective."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import Field
from gpmpi.inference.estimate import linearised, make_posterior, most_probable
from gpmpi.inference.kernel_fit import fit_kernels
from gpmpi.inference.misfit import Misfit, prior_rows
from gpmpi.inference.posterior import Posterior
from gpmpi.model.model import Model
from gpmpi.parallel.collective import largest, rms
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.plan import FITTED_ON, Plan
from gpmpi.solver.start import starts

_DRAWS = 6
_FIXED = (
    0.1  # Of its amplitude: the most that the equations may leave free of an unknown that they fix.
)
_MOST_OBSERVED = 1500  # Of each table. So few points could not follow more.

type Scorer = Callable[[Collocation, list[Kernel], Plan, Floats], Evidence]


@dataclass(frozen=True)
class Estimate:
    """The most probable z on one level. ``spread`` is each unknown's RMS posterior deviation, roughly."""

    level: Collocation
    z: Floats
    fields: list[Field]
    spread: Floats

    @classmethod
    def of(cls, level: Collocation, posterior: Posterior, z: Floats) -> "Estimate":
        squares = [level.norms(posterior.draw(seed)) ** 2 for seed in range(_DRAWS)]
        return cls(level, z, posterior.fields(z), np.sqrt(np.mean(squares, axis=0)))

    @property
    def kernels(self) -> list[Kernel]:
        return [field.kernel for field in self.fields]

    def on(self, level: Collocation) -> Floats:
        if level is self.level:
            return self.z
        return level.predicted(self.level.cloud, self.fields, self.z[self.level.layout.size :])


def fitted_on(model: Model) -> int:
    """Return how many of the points the kernels are fitted on."""
    return (
        FITTED_ON
        if model.dimension > 1
        else min(60 + 2 * sum(len(each.values) for each in model.observations), 400)
    )


def of_equations(level: Collocation, kernels: list[Kernel], plan: Plan, z: Floats) -> Evidence:
    """Return the evidence of the equations alone, with the parameters as they are in z."""
    with linearised(level, kernels, plan, z) as (posterior, linears, reduced):
        return posterior.evidence(
            z, linears, reduced, prior_rows(level, z), frozen=bool(level.model.problem.parameters)
        )


def of_observations(level: Collocation, kernels: list[Kernel], plan: Plan, z: Floats) -> Evidence:
    """Return the evidence of the observations, given the equations.

    Counted as data, the equations would be many readings of zero, which favour ever narrower priors: those bias
    the fit, and give error bars that are far too small.
    """
    rows = Misfit(level, kernels, plan.reach, _MOST_OBSERVED).rows(z)
    with linearised(level, kernels, plan, z) as (posterior, linears, reduced):
        both = posterior.evidence(z, linears, reduced, rows)
        prior = posterior.evidence(z, linears, reduced, prior_rows(level, z))
    return Evidence(
        both.norm - prior.norm,
        both.log_determinant - prior.log_determinant,
        both.count - prior.count,
    )


def choose_scorer(level: Collocation, plan: Plan, z: Floats) -> Scorer:
    """Where the equations fix the unknowns, given the parameters, only they may choose the kernels.

    The observations would choose kernels so rough that the solution could follow them between the points, and a
    wrong model would then seem to fit.
    """
    if level.model.seeks_fields:
        return of_observations
    with linearised(level, _first_kernels(level, plan, z), plan, z) as (
        posterior,
        linears,
        reduced,
    ):
        posterior.evidence(z, linears, reduced, prior_rows(level, z), frozen=True)
        draws = [
            level.layout.values(posterior.draw(seed)) / posterior.amplitudes
            for seed in range(_DRAWS)
        ]
    return of_equations if largest(level.comm, np.abs(draws)) < _FIXED else of_observations


def _first_kernels(level: Collocation, plan: Plan, z: Floats) -> list[Kernel]:
    """Size an unknown by direct observations of it, else by its start, else as 1."""
    model, kernels = level.model, []
    for name, keys, kernel, start in zip(
        model.unknowns, plan.keys, plan.kernels, level.layout.values(z).T, strict=True
    ):
        seen = [
            float(np.sqrt(np.mean(o.values**2)))
            for o in model.observations
            if o.jets == (model.value(name),)
        ]
        kernels.append(
            replace(
                kernel,
                amplitude=keys.given("amplitude") or max([*seen, rms(level.comm, start)]) or 1.0,
            )
        )
    return kernels


def _fitted(
    level: Collocation, kernels: list[Kernel], plan: Plan, z: Floats, scorer: Scorer, stride: float
) -> list[Kernel]:
    return fit_kernels(
        kernels,
        plan.keys,
        lambda candidate: scorer(level, candidate, plan, z),
        side=level.cloud.metric.side,
        pitch=level.cloud.count ** (-1 / level.model.dimension),
        stride=stride,
        widen=scorer is not of_observations,
    )


def calibrated(level: Collocation, plan: Plan, progress: Progress) -> Estimate:
    """Solve, and fit the kernels to the problem linearised there, in turns until the solution settles."""
    z = next(starts(level))[1]
    kernels, scorer = _first_kernels(level, plan, z), None
    for turn in range(3):
        progress.say(f"Fitting on {level.cloud.count:,} points")
        with closing(make_posterior(level, kernels, plan, progress)) as posterior:
            misfit = Misfit(level, kernels, plan.reach, _MOST_OBSERVED)
            before, z = (
                z,
                most_probable(level, posterior, misfit, z, progress, 3e-3, cold=turn == 0)[0],
            )
            estimate = Estimate.of(level, posterior, z)
        if turn == 2 or (turn and (level.norms(z - before) < 0.05 * level.norms(z)).all()):
            break
        with progress.phase("likelihood"):
            scorer = scorer or choose_scorer(level, plan, z)
            kernels = _fitted(level, kernels, plan, z, scorer, 0.3 if turn else 0.6)
        if kernels == estimate.kernels:
            break
    return estimate
