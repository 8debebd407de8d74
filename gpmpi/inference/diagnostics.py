"""How well a fit explains the readings, and what they determined. Not collective."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy.spatial import KDTree

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import ConvergenceError
from gpmpi.model.observations import Observed
from gpmpi.progress import Progress

UNEXPLAINED = 3.0  # RMS misfit, in standard deviations of the stated noise.
_SUSPECT = 4.0  # An excess of that misfit over 1, in its own standard errors.
_FEWEST_FOR_A_PATTERN = 12  # Readings.
_PLAIN = 0.75  # A correlation of the misses that so few hardly show by chance.
_STRAY = 12.0  # Times the median miss, which is eight deviations of a normal noise.
_ALONE = 1e-9  # Less than 1: the leverage of a reading that no other says anything of.
_SINGULAR = 1e-8  # An eigenvalue of the constants' precision, scaled to a unit diagonal.
_INVOLVED = 0.1  # A constant's part in the eigenvector of such a one.
_HARDLY = 2.0  # The factor by which the data must narrow a field, to have said something of it.


class TableFit(NamedTuple):
    """For each reading: what the fit ``misses`` it by, and the standard ``deviation`` it is given.

    Some ``rows`` have ``leverages``. The stated or first noise was multiplied by a ``factor``.
    """

    misses: Floats
    deviations: Floats
    factor: float
    rows: Any
    leverages: Floats

    def cross_validation(self) -> dict[str, float]:
        """Leave each reading out in turn, which to first order needs no further solve."""
        kept = np.maximum(1 - self.leverages, _ALONE)
        misses = self.misses[self.rows] / kept
        is_covered = np.abs(misses) <= 2 * self.deviations[self.rows] / np.sqrt(kept)
        return {"rms": math.sqrt(np.mean(misses**2)), "covered": float(is_covered.mean())}


def _neighbours(observed: Observed) -> Ints:
    """Return each reading's nearest other, with every coordinate in units of its range."""
    coordinates = observed.coordinates
    scaled = coordinates / np.where(np.ptp(coordinates, axis=0) > 0, np.ptp(coordinates, axis=0), 1)
    first, second = KDTree(scaled).query(scaled, 2)[1].T
    return np.where(first == np.arange(len(first)), second, first)


def widening(observed: Observed, misses: Floats) -> float:
    """Return the factor on the noise that allows for a plain pattern in the misses, or 1.

    Readings whose neighbours' misses have the correlation ρ count as (1 - ρ)/(1 + ρ) as many.
    """
    count = len(misses)
    if count < _FEWEST_FOR_A_PATTERN or not misses.any():
        return 1.0
    scaled = misses / observed.noise
    correlation = float(scaled @ scaled[_neighbours(observed)] / (scaled @ scaled))
    if correlation < min(_SUSPECT / math.sqrt(count), _PLAIN):
        return 1.0
    correlation += (1 + 4 * correlation) / count  # Its bias after a fit.
    return math.sqrt((1 + correlation) / max(1 - correlation, 2 / count))


def _stray(observed: Observed, misses: Floats) -> str:
    """Return a remark on the reading that is missed far more than the rest, if there is one."""
    scaled = np.abs(misses - np.median(misses)) / observed.noise
    row = int(scaled.argmax())
    if len(misses) < _FEWEST_FOR_A_PATTERN or not scaled[row] > _STRAY * np.median(scaled) > 0:
        return ""
    place = ", ".join(f"{x:g}" for x in observed.coordinates[row])
    return (
        f"the reading {observed.values[row]:g} at ({place}) in {observed.title} is missed far more "
        "than the others; remove it if it is a fault or a fill value"
    )


def _misfit(observed: Observed, fit: TableFit, noise: float, progress: Progress) -> float:
    ratio = math.sqrt(np.mean(fit.misses**2)) / noise
    # The deviations also allow for the discretisation error.
    excess = fit.factor * math.sqrt(np.mean(fit.misses**2) / np.mean(fit.deviations**2))
    if remark := _stray(observed, fit.misses):
        progress.note(remark)
    if not observed.is_learnt:
        progress.say(f"The misfit to {observed.title} is {ratio:.2g} times its stated noise")
        if excess > UNEXPLAINED:
            raise ConvergenceError(
                f"The model cannot explain {observed.title}: the best fit misses by {ratio:.3g} "
                "times the stated noise, so its error bars would mean nothing. Check the model, "
                'the units, the guesses and the noise, which may be "learn".'
            )
        if excess > 1 + _SUSPECT / math.sqrt(2 * len(observed.values)):
            progress.note(
                f"{observed.title} is fitted worse than its noise allows, so the model or the "
                "noise may be wrong"
            )
    if (factor := widening(observed, fit.misses)) > 1:
        progress.note(
            f"the fit misses neighbouring readings of {observed.title} alike, so the model is "
            f"wrong or the noise is correlated. The bars allow for {factor:.2g} times the noise"
        )
    return ratio


def of_the_tables(
    observations: Sequence[Observed], fits: Sequence[TableFit], progress: Progress
) -> dict[str, Any]:
    """Return their part of the summary. Raises ConvergenceError if a fit is far off."""
    pairs = list(zip(observations, fits, strict=True))
    noise = [each.typical_noise * (fit.factor if each.is_learnt else 1.0) for each, fit in pairs]
    return {
        "noise": noise,
        "misfit": [_misfit(*pair, own, progress) for pair, own in zip(pairs, noise, strict=True)],
        "cross_validation": [fit.cross_validation() for fit in fits],
    }


def refuse_constants(names: Sequence[str]) -> NoReturn:
    raise ConvergenceError(
        f"The data cannot determine {', '.join(names)}: it is not identifiable, since other values "
        "fit as well. Give a prior_std, fix one in [define], or observe something else. If the "
        "readings are missed widely, check their units and the guesses first."
    )


def covariance_from(names: Sequence[str], precision: Floats) -> Floats:
    """Return that of some constants. Raises ConvergenceError if their precision is singular."""
    scale = np.sqrt(np.maximum(np.diag(precision), np.finfo(float).tiny))
    strengths, directions = np.linalg.eigh(precision / scale / scale[:, None])
    if names and strengths[0] < _SINGULAR:
        refuse_constants(
            [names[j] for j in np.flatnonzero(np.abs(directions[:, 0]) > _INVOLVED).tolist()]
        )
    return (directions / strengths) @ directions.T / scale / scale[:, None]


def of_the_constants(
    names: Sequence[str], values: Floats, covariance: Floats, samples: Floats
) -> dict[str, Any]:
    """Return their part of the summary. ``samples`` has a row for each, less its value."""
    spread = np.sqrt(np.diag(covariance))
    found = zip(names, values.tolist(), spread.tolist(), strict=True)
    return {
        "parameters": {name: {"value": value, "std": std} for name, value, std in found},
        "correlation": (covariance / spread / spread[:, None]).tolist(),
        "parameter_samples": samples.tolist(),
    }


def of_the_fields(narrowing: dict[str, float], progress: Progress) -> dict[str, Any]:
    """Return their part of the summary, given each prior deviation over the posterior one."""
    for name, factor in narrowing.items():
        if factor < _HARDLY:
            progress.note(
                f"the data say next to nothing of {name}, or of its mean, so its error bars are "
                "those of a wide prior. Observe it somewhere, or observe a flux"
            )
    return {"narrowing": narrowing}
