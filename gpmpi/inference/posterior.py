"""The end of a reduced fit: samples that allow for the keys and the discretisation. Collective."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.inference import diagnostics
from gpmpi.inference.diagnostics import TableFit
from gpmpi.inference.draws import Draws, Samples
from gpmpi.inference.identifiability import refuse_unseen_constants
from gpmpi.inference.search import Search
from gpmpi.inference.sought import Sought
from gpmpi.parallel.collective import Comm, together
from gpmpi.progress import Progress
from gpmpi.results.solution import Solution
from gpmpi.timing import phase

_OTHER_KEYS = (8, 64)  # The fewest and the most, in pairs on either side of the best,
_AFFORDABLE = 2e10  # while their count times the cube of the unknowns is below this.
_UNSETTLED = 4.0  # What remains of a search that has failed: two deviations, squared.
_COARSE = 0.5  # Of a deviation: a shift by the discretisation error that is worth a note.


def _weights(deviances: Floats) -> Floats:
    """Return importance weights, truncated as by Ionides (2008) so that no few rule."""
    weights = np.exp((deviances.min() - deviances) / 2)
    weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))
    return weights / weights.sum()


def _mixture(sought: Sought, search: Search, widenings: Floats) -> tuple[Floats, Floats, Floats]:
    """Return samples of the change over the likely keys, and what goes with them.

    That is the constants' mean square, and each field's variance in the modes that are not in use.
    Each table's noise is multiplied by its entry of ``widenings``.
    """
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
        for rows, factor in zip(search.tables, posterior.belief.noise.tolist(), strict=True)
    ]


@dataclass(frozen=True)
class Fitted:
    """The ``forward`` solution with the best data, its ``draws``, and more for the ``summary``.

    Each sought field has its fitted ``kernels`` and its RMS posterior deviation, the ``spreads``.
    """

    sought: Sought
    forward: Solution
    draws: Draws
    kernels: dict[str, Kernel]
    summary: dict[str, Any]

    @classmethod
    def of(
        cls,
        comm: Comm,
        sought: Sought,
        search: Search,
        forward: Solution,
        errors: Floats,
        progress: Progress,
    ) -> "Fitted":
        """Each column of ``errors`` is a way in which the forward solution may miss the readings.

        Raises ConvergenceError if the fit has failed, or the data cannot determine a constant.
        """
        model = sought.model
        if sought.constants:
            search.renew_slopes(closely=True)
            search.weigh()
        fits = _tables(search)
        summary = diagnostics.of_the_tables(model.observations, fits, progress)
        refuse_unseen_constants(sought, search)
        if search.remaining > _UNSETTLED:
            raise search.unsettled()

        kernels = {name: search.beliefs.kernel(name, search.keys) for name in model.sought}
        pairs = zip(model.observations, fits, strict=True)
        widenings = [diagnostics.widening(observed, fit.misses) for observed, fit in pairs]
        with phase("samples"), together(comm):
            changes, squares, tails = _mixture(sought, search, np.array(widenings))
            shifts = [search.posterior.response(each / search.deviations) for each in errors.T]
            shifted = np.array(shifts).T
            amounts = np.random.default_rng(1).normal(size=(len(shifts), model.samples))
            changes += shifted @ amounts
            estimate = np.array(list(forward.summary["error_estimate"].values()))
            lengths = {name: np.array(kernel.lengthscale) for name, kernel in kernels.items()}
            samples = Samples(
                changes, dict(zip(sought.fields, tails, strict=True)), lengths, -amounts
            )
            draws = Draws(sought, search.sensors.surrogate, search.differences.nudges)
            draws.take(samples, estimate)

        count = len(sought.constants)
        by_the_points = shifted[:count] @ shifted[:count].T
        if (by_the_points.diagonal() > _COARSE**2 * squares.diagonal()).any():
            progress.note(
                "the discretisation error widens the error bars; a lower points.tolerance would "
                "narrow them"
            )
        summary |= diagnostics.of_the_constants(
            list(sought.constants), sought.vector[:count], squares + by_the_points, changes[:count]
        )
        narrowing = {}
        for name in model.sought:
            prior = (
                search.beliefs.spectrum(name, search.keys)
                @ sought.fields[name].cosines.mean_squares
            )
            narrowing[name] = float(np.sqrt(prior) / draws.spreads[name])
        summary |= diagnostics.of_the_fields(narrowing, progress)
        summary["newton_steps"] = search.steps
        return cls(sought, forward, draws, kernels, summary)
