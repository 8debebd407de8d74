"""The rows of a table over space, each with the volume that it stands for. Not collective."""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats

_AROUND = 4  # Rows, whose distance measures the volume about a scattered one.


@dataclass(frozen=True)
class GridRows:
    lines: list[Floats]
    values: Floats

    @property
    def count(self) -> int:
        return self.values.size

    def part(self, rows: slice) -> tuple[Floats, Floats, Floats]:
        indices = np.unravel_index(np.arange(rows.start, rows.stop), self.values.shape)
        places = np.column_stack([line[k] for line, k in zip(self.lines, indices, strict=True)])
        volumes = np.prod(
            [np.gradient(line)[k] for line, k in zip(self.lines, indices, strict=True)], axis=0
        )
        return places, self.values[indices], volumes


@dataclass(frozen=True)
class ScatteredRows:
    places: Floats
    values: Floats

    @property
    def count(self) -> int:
        return len(self.values)

    def part(self, rows: slice) -> tuple[Floats, Floats, Floats]:
        from scipy.spatial import KDTree

        scaled = self.places / np.ptp(self.places, axis=0)
        reach = KDTree(scaled).query(scaled[rows], [min(_AROUND + 1, self.count)])[0][:, 0]
        return self.places[rows], self.values[rows], reach ** scaled.shape[1]
