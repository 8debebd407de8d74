"""A sought field as a series of cosines, in which a stationary prior is diagonal. Not collective.

They are the Laplacian's modes on a box round the domain, as in Solin and Särkkä (Statistics and
Computing 30, 2020). Each coefficient's variance is the kernel's spectral density at its frequency.
"""

import math
from functools import cache

import numpy as np
from sympy import Expr

from gpmpi.arrays import Floats
from gpmpi.geometry.region import Region
from gpmpi.language.formula import Formula
from gpmpi.model.model import Model
from gpmpi.model.sought import Trial

# Of the domain, on each side. The modes are flat at the box, and a field need not be at its edge.
_MARGIN = 0.2
_LISTED = 20_000  # Modes, which hold all but a trace of any prior's variance.
_CHUNK = 20_000  # Points at a time.
_SAME_FREQUENCY = 9  # Digits, so that rounding does not order the modes.


class Cosines:
    """Products of one wave along each axis, by rising frequency. The first is the constant.

    A periodic axis has sines too. ``frequencies`` has a row for each mode.
    """

    def __init__(self, region: Region) -> None:
        extents = region.high - region.low
        margins = np.where(region.periodic, 0.0, _MARGIN * extents)
        self._origin = region.low - margins
        lengths = extents + 2 * margins
        self.excess = float(np.prod(lengths / extents))  # The box's volume, over the domain's box.
        sides = lengths / region.unit
        counts = self._counts(sides)
        self._waves = [
            self._along(*each) for each in zip(counts, lengths, region.periodic, strict=True)
        ]
        numbers = np.indices(counts).reshape(len(counts), -1).T
        frequencies = np.column_stack(
            [own[column] for (own, _), column in zip(self._waves, numbers.T, strict=True)]
        )
        sizes = np.linalg.norm(frequencies * region.unit * sides.max(), axis=1)
        order = np.argsort(sizes.round(_SAME_FREQUENCY), kind="stable")
        self._numbers = numbers[order]
        self.frequencies = frequencies[order]
        self.mean_squares = 0.5 ** np.count_nonzero(self._numbers, axis=1)

    @staticmethod
    def _counts(sides: Floats) -> list[int]:
        """Return how many waves each axis has, so that the shortest are alike."""
        density = 1 / sides.max()
        while np.prod(np.ceil(density * sides)) < _LISTED:
            density *= 1.1
        return np.ceil(density * sides).astype(int).tolist()

    @staticmethod
    def _along(count: int, length: float, is_periodic: bool) -> tuple[Floats, Floats]:
        """Return the frequencies and the phases of one axis."""
        numbers = np.arange(count, dtype=np.float64)
        if not is_periodic:
            return math.pi * numbers / length, np.zeros(count)
        return 2 * math.pi * ((numbers + 1) // 2) / length, -math.pi / 2 * (numbers % 2)

    def _tables(self, places: Floats, orders: tuple[int, ...], modes: slice) -> list[Floats]:
        """Return, for each axis, the derivatives of its waves that these modes use."""
        counts = self._numbers[modes].max(axis=0, initial=0) + 1
        tables = []
        for axis, (frequencies, phases) in enumerate(self._waves):
            own = frequencies[: counts[axis]]
            shifts = phases[: counts[axis]] + orders[axis] * math.pi / 2
            offsets = places[:, axis] - self._origin[axis]
            tables.append(own ** orders[axis] * np.cos(offsets[:, None] * own + shifts))
        return tables

    def modes(self, places: Floats, orders: tuple[int, ...], modes: slice) -> Floats:
        """Return a derivative of some modes: shape (places, modes)."""
        tables = self._tables(places, orders, modes)
        numbers = self._numbers[modes].T
        product = tables[0].take(numbers[0], axis=1)
        for table, column in zip(tables[1:], numbers[1:], strict=True):
            product *= table.take(column, axis=1)
        return product

    def summed(self, places: Floats, orders: tuple[int, ...], coefficients: Floats) -> Floats:
        """Return a derivative of one series, summing over one axis at a time."""
        numbers = self._numbers[: len(coefficients)]
        tensor = np.zeros(numbers.max(axis=0) + 1)
        tensor[tuple(numbers.T)] = coefficients
        sums = []
        for chunk in np.array_split(places, len(places) // _CHUNK + 1):
            first, *others = self._tables(chunk, orders, slice(len(coefficients)))
            partial = np.tensordot(first, tensor, 1)
            for table in others:
                partial = np.einsum("pk...,pk->p...", partial, table)
            sums.append(partial)
        return np.concatenate(sums)

    def spectrum(self, lengthscale: Floats, nu: float) -> Floats:
        """Return each mode's variance under a Matérn kernel whose mean variance is 1."""
        squares = np.square(self.frequencies) @ np.square(lengthscale)
        power = nu + len(lengthscale) / 2
        density = np.exp(-power * np.log1p(squares / (2 * nu)))
        return density / density.sum() / self.mean_squares


class TrialField(Trial):
    """A field of a model's space: its ``centre``, and a series with these ``coefficients``."""

    def __init__(self, model: Model, cosines: Cosines, centre: Expr) -> None:
        self.axes = list(range(model.dimension))
        self.cosines = cosines
        self.coefficients = np.zeros(1)
        self._model = model
        self._centre = cache(lambda orders: Formula([model.scope.derivatives(centre, orders)]))

    def centre(self, places: Floats, orders: tuple[int, ...] = ()) -> Floats:
        """Return the centre, or its derivative of some orders."""
        model = self._model
        return model.scope.evaluate(self._centre(orders), model.at_time(places, 0.0))[:, 0]

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        places = coordinates[:, : self._model.dimension]
        return self.centre(places, orders) + self.cosines.summed(places, orders, self.coefficients)
