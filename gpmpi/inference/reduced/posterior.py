"""The end of a reduced fit: samples that allow for the keys and the discretisation. Collective."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.inference import diagnostics
from gpmpi.inference.diagnostics import TableFit
from gpmpi.inference.reduced.draws import Draws, Samples
from gpmpi.inference.reduced.identifiability import refuse_unseen_constants
from gpmpi.inference.reduced.search import Search
from gpmpi.inference.reduced.sought import Sought
from gpmpi.parallel.collective import together
from gpmpi.progress import Progress
from gpmpi.results.solution import Solution
from gpmpi.timing import phase

_OTHER_KEYS = (8, 64)  # The fewest and the most, in pairs on either side of the best,
_AFFORDABLE = 2e10  # while their count times the cube of the unknowns is below this.
_UNSETTLED = 4.0  # What remains of a search that has failed: two deviations, squared.
_OF_THE_ERRORS = 1  # A seed.
_COARSE = 0.5  # Of a deviation: a shift by the discretisation error that is worth a note.


def _weights(deviances: Floats) -> Floats:
    """Return importance weights, truncated so that no few rule."""
    weights = np.exp((deviances.min() - deviances) / 2)
    weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))
    return weights / weights.sum()


def _mixture(search: Search, widenings: Floats) -> tuple[Floats, Floats, Floats]:
    """Return samples of the change over the likely keys, and what goes with them.

    That is the constants' mean square, and each field's variance in the modes that are not in use.
    Each table's noise is multiplied by its entry of ``widenings``.
    """
    sought = search.sought
    beliefs = search.beliefs
    count = sought.model.samples
    pairs = int(np.clip(_AFFORDABLE / sought.size**3, *_OTHER_KEYS)) // 2
    random = np.random.default_rng(0)
    normals = random.normal(size=(pairs, len(search.keys)))
    normals /= np.sqrt(np.square(normals).mean(axis=0))
    noise = random.normal(size=(sought.size, count))
    constants = np.eye(sought.size, len(sought.constants))
    deviances, draws, squares, tails = [], [], [], []
    for keys, penalty in beliefs.others(
        search.keys, search.posterior, np.vstack([normals, -normals])
    ):
        posterior = search.posterior_for(beliefs(keys))
        deviances.append(posterior.deviance + penalty)
        if (widenings > 1).any():
            belief = posterior.belief
            posterior = search.posterior_for(replace(belief, noise=widenings * belief.noise))
        draws.append(posterior.drawn(noise))
        change = posterior.change @ constants
        squares.append(posterior.spread_of(constants) + np.outer(change, change))
        tails.append(
            [
                (beliefs.spectrum(name, keys) * field.cosines.mean_squares)[sought.modes :].sum()
                for name, field in sought.fields.items()
            ]
        )
    weights = _weights(np.array(deviances))
    chosen = np.searchsorted(weights.cumsum(), random.permutation(np.arange(count) + 0.5) / count)
    samples = np.array(draws)[chosen, :, np.arange(count)].T
    return samples, np.tensordot(weights, squares, 1), weights @ np.array(tails)


def _tables(search: Search) -> list[TableFit]:
    posterior = search.posterior
    leverages = posterior.leverages()
    return [
        TableFit(
            misses=posterior.residuals[rows] * search.deviations[rows],
            deviations=factor * search.deviations[rows],
            factor=factor,
            rows=slice(None),
            leverages=leverages[rows],
        )
        for rows, factor in zip(search.targets.tables, posterior.belief.noise.tolist(), strict=True)
    ]


def _samples(
    search: Search, errors: Floats, widenings: Floats, progress: Progress
) -> tuple[Samples, Floats]:
    """Return samples, and the constants' covariance. Both allow for the readings' ``errors``."""
    sought = search.sought
    model = sought.model
    changes, covariance, tails = _mixture(search, widenings)
    shifts = np.column_stack([search.posterior.response(e / search.deviations) for e in errors.T])
    amounts = np.random.default_rng(_OF_THE_ERRORS).normal(size=(shifts.shape[1], model.samples))
    of_constants = shifts[: len(covariance)]
    by_the_points = of_constants @ of_constants.T
    if (by_the_points.diagonal() > _COARSE**2 * covariance.diagonal()).any():
        progress.note(
            "the discretisation error widens the error bars; a lower points.tolerance would "
            "narrow them"
        )
    lengthscales = {
        name: np.array(search.beliefs.kernel(name, search.keys).lengthscale)
        for name in model.sought
        if not model.problem.kernel.for_unknown(name).given("amplitude")
    }
    by_field = dict(zip(sought.fields, tails, strict=True))
    samples = Samples(changes + shifts @ amounts, by_field, lengthscales, -amounts)
    return samples, covariance + by_the_points


def _narrowing(search: Search, name: str, draws: Draws) -> float:
    mean_squares = search.sought.fields[name].cosines.mean_squares
    return (
        math.sqrt(search.beliefs.spectrum(name, search.keys) @ mean_squares) / draws.spreads[name]
    )


@dataclass(frozen=True)
class Fitted:
    """The ``forward`` solution with the best data, its ``draws``, and more for the ``summary``.

    Each sought field has its fitted one of the ``kernels``.
    """

    sought: Sought
    forward: Solution
    draws: Draws
    kernels: dict[str, Kernel]
    summary: dict[str, Any]

    @classmethod
    def of(cls, search: Search, forward: Solution, errors: Floats, progress: Progress) -> "Fitted":
        """Each column of ``errors`` is a way in which the forward solution may miss the readings.

        Raises ConvergenceError if the fit has failed, or the data cannot determine a constant.
        """
        sought = search.sought
        model = sought.model
        if sought.constants:
            search.renew_slopes(closely=True)
            search.weigh()
        fits = _tables(search)
        summary = diagnostics.of_the_tables(model.observations, fits, progress)
        refuse_unseen_constants(search)
        if search.remaining > _UNSETTLED:
            raise search.unsettled()

        with phase("samples"), together(forward.comm):
            widenings = search.targets.widenings(np.concatenate([fit.misses for fit in fits]))
            samples, covariance = _samples(search, errors, widenings, progress)
            estimate = np.array(list(forward.summary["error_estimate"].values()))
            draws = Draws(sought, search.sensors.surrogate, search.differences.nudges)
            draws.take(samples, estimate)

        own = slice(len(sought.constants))
        summary |= diagnostics.of_the_constants(
            list(sought.constants), sought.vector[own], covariance, samples.changes[own]
        )
        narrowing = {name: _narrowing(search, name, draws) for name in model.sought}
        summary |= diagnostics.of_the_fields(narrowing, progress)
        summary["newton_steps"] = search.steps
        kernels = {name: search.beliefs.kernel(name, search.keys) for name in model.sought}
        return cls(sought, forward, draws, kernels, summary)
