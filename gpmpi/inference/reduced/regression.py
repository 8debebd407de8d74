"""Bayesian linear regression: a fit's problem, to first order. Not collective.

With readings r = G Δ + noise, and independent priors of variance S on what is sought, the change Δ
has the precision Q = Gᵀ G + 1/S. Each row is divided by its standard deviation.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack, solve_triangular

from gpmpi.arrays import Floats

_ROUNDING = 1e-13  # Of the diagonal of Q, which is added so that it can always be factored.


@dataclass(frozen=True)
class Design:
    """The ``slopes`` G of the readings, whose rows are those of some ``tables``."""

    slopes: Floats
    tables: list[slice]

    @cached_property
    def grams(self) -> list[Floats]:
        return [self.slopes[rows].T @ self.slopes[rows] for rows in self.tables]

    def by_row(self, by_table: Floats) -> Floats:
        return by_table.repeat([rows.stop - rows.start for rows in self.tables])


@dataclass(frozen=True)
class Belief:
    """The ``variances`` of the priors, and the factors on each table's ``noise``."""

    variances: Floats
    noise: Floats


class Posterior:
    """That of the change from a vector which has these ``residuals``.

    It lies at these ``offsets`` from the priors' centres. A ``damping`` is added to the precision,
    and pulls toward no change.
    """

    def __init__(
        self,
        design: Design,
        residuals: Floats,
        offsets: Floats,
        belief: Belief,
        damping: Floats | float = 0.0,
    ) -> None:
        self.design = design
        self.belief = belief
        self._residuals = residuals
        self._offsets = offsets
        self._noise = design.by_row(belief.noise)
        precision = np.diag(1 / belief.variances + damping)
        for gram, noise in zip(design.grams, belief.noise, strict=True):
            precision += gram / noise**2
        self._scale = np.sqrt(precision.diagonal())
        precision /= self._scale
        precision /= self._scale[:, None]
        np.fill_diagonal(precision, 1 + _ROUNDING)
        self._root = cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
        self._pull = design.slopes.T @ (residuals / self._noise**2) - offsets / belief.variances
        self.change = self._solved(self._pull)

    def _solved(self, pull: Floats) -> Floats:
        return cho_solve((self._root, True), pull / self._scale, check_finite=False) / self._scale

    def objective(self, residuals: Floats, offsets: Floats) -> float:
        """Return -2 log of the density where there are these residuals, up to a constant."""
        with np.errstate(over="ignore"):  # A trial step may have blown up.
            misfit = np.square(residuals / self._noise).sum()
        return float(misfit + np.square(offsets) @ (1 / self.belief.variances))

    @cached_property
    def residuals(self) -> Floats:
        """Those that the change leaves."""
        return self._residuals - self.design.slopes @ self.change

    @property
    def offsets(self) -> Floats:
        """Those that the change leads to."""
        return self._offsets + self.change

    @property
    def distance(self) -> float:
        """The squared length of the change, in posterior deviations."""
        return float(self._pull @ self.change)

    @cached_property
    def deviance(self) -> float:
        """-2 log p(readings), up to a constant."""
        logarithms = (self._noise, self._root.diagonal(), self._scale)
        volume = 2 * sum(np.log(each).sum() for each in logarithms)
        volume += np.log(self.belief.variances).sum()
        return self.objective(self.residuals, self.offsets) + float(volume)

    @cached_property
    def covariance(self) -> Floats:
        lower, _ = lapack.dpotri(self._root, lower=True)
        whole = lower + lower.T
        whole[np.diag_indices_from(whole)] /= 2
        return whole / self._scale / self._scale[:, None]

    @property
    def informed(self) -> Floats:
        """The share of each prior variance that the readings took away."""
        return 1 - self.covariance.diagonal() / self.belief.variances

    def response(self, readings: Floats) -> Floats:
        """Return how the change would differ, if the readings were higher by so much."""
        return self._solved(self.design.slopes.T @ (readings / self._noise**2))

    def spread_of(self, weights: Floats) -> Floats:
        """Return the covariance of weighted sums of the change, given a column for each."""
        scaled = (weights.T / self._scale).T
        whitened = solve_triangular(self._root, scaled, lower=True, check_finite=False)
        return whitened.T @ whitened

    def drawn(self, normals: Floats) -> Floats:
        """Return a draw of the change for each column of independent standard ``normals``."""
        spread = solve_triangular(self._root, normals, trans="T", lower=True, check_finite=False)
        return self.change[:, None] + spread / self._scale[:, None]

    def leverages(self) -> Floats:
        """Return how far each reading pulls its own fit: the diagonal of the hat matrix."""
        rows = (self.design.slopes / self._scale).T
        whitened = solve_triangular(self._root, rows, lower=True, check_finite=False)
        return np.einsum("kr,kr->r", whitened, whitened) / self._noise**2
