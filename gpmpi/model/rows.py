"""The rows of a table over space, each with the volume that it stands for. Not collective."""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats

_AROUND = 4  # The distance to this many rows measures the volume about a scattered one.


@dataclass(frozen=True)
class GridRows:
    """``values`` on a grid, with an axis for each of the rising ``lines``."""

    lines: list[Floats]
    values: Floats

    @property
    def count(self) -> int:
        return self.values.size

    def part(self, rows: slice) -> tuple[Floats, Floats, Floats]:
        """Return the places, values and volumes of some rows, counted in C order."""
        indices = np.unravel_index(np.arange(rows.start, rows.stop), self.values.shape)
        by_axis = list(zip(self.lines, indices, strict=True))
        places = np.column_stack([line[index] for line, index in by_axis])
        widths = [np.gradient(line)[index] for line, index in by_axis]
        return places, self.values[indices], np.prod(widths, axis=0)


@dataclass(frozen=True)
class ScatteredRows:
    """``values`` at ``places``, shape (rows, axes)."""

    places: Floats
    values: Floats

    @property
    def count(self) -> int:
        return len(self.values)

    def part(self, rows: slice) -> tuple[Floats, Floats, Floats]:
        """Return the places and values of some rows, and their volumes up to a common factor."""
        from scipy.spatial import KDTree

        scaled = self.places / np.ptp(self.places, axis=0)
        rank = min(_AROUND + 1, self.count)  # The nearest is the row itself.
        distances, _ = KDTree(scaled).query(scaled[rows], [rank])
        return self.places[rows], self.values[rows], distances[:, 0] ** scaled.shape[1]
