"""More than enough points on a shape's boundary and inside it, for thinning to even out.

Each follows from its number alone, so that a rank makes only its share. Nothing here communicates.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from gpmpi.arrays import Floats, Ints, starts, uniform
from gpmpi.errors import InputError
from gpmpi.geometry.carving import EMPTY
from gpmpi.geometry.lattice import JITTER
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sequences import kronecker
from gpmpi.geometry.shapes import Path, Rim, Shape
from gpmpi.inputs.problem import Points
from gpmpi.parallel.collective import Comm, share

type Density = Callable[[Floats], Floats]

CORNER, PATH, SURFACE, INTERIOR = range(4)
_PROBES = 1 << 17
_CHUNK = 1 << 19
_SURFACE_EXCESS = 6


def _numbers(comm: Comm, count: int) -> Iterator[Ints]:
    mine = share(comm, count)
    for start in range(mine.start, max(mine.stop, mine.start + 1), _CHUNK):
        yield np.arange(start, min(start + _CHUNK, mine.stop))


def _part(rim: Rim, keep: np.ndarray) -> Rim:
    return Rim(rim.samples.subset(keep), rim.probes[keep])


class Candidates:
    """Lengths are in the region's units, and at density 1 the points are ``spacing`` apart.

    ``volume`` and ``area`` are weighted so that they give the counts inside and on the boundary.
    """

    def __init__(self, region: Region, points: Points, density: Density | None) -> None:
        self._region, self._points, self._density = region, points, density
        self._dimension = d = len(region.names)
        self.shapes = [shape for shape, _ in region.surfaces]
        self._extent = (region.high - region.low) / region.unit
        # Interior points come tile by tile, so that a dense spot does not slow the rest.
        side = min(
            (self._extent.prod() / max(1, min(1024, points.count // 100))) ** (1 / d),
            self._extent.min(),
        )
        self._tiles = np.round(self._extent / side).astype(np.int64)
        self._probes = (
            kronecker(np.arange(_PROBES), d)
            if d > 1
            else (np.arange(_PROBES)[:, None] + 0.5) / _PROBES
        )
        at = region.low + self._probes * (region.high - region.low)
        within = region.inside(at, np.zeros(d), True)
        if within.sum() < 30:
            raise InputError(EMPTY)
        self._weights = np.zeros(_PROBES)
        self._weights[within] = self.density(at[within])
        self.volume = float(self._weights.mean() * self._extent.prod())
        self._paths = [
            [(path, *self._measure(path)) for path in shape.paths()] for shape in self.shapes
        ]
        self._surfaces = [self._survey(shape) for shape in self.shapes if d == 3]
        lengths = sum(marks[-1] for paths in self._paths for _, _, marks in paths)
        self.area = [2.0, lengths, sum(area for area, _ in self._surfaces)][d - 1]

    def density(self, coordinates: Floats) -> Floats:
        return np.ones(len(coordinates)) if self._density is None else self._density(coordinates)

    def _on_boundary(self, rim: Rim) -> Floats:
        """Return the density, or 0 on what is no part of the domain's boundary."""
        region, coordinates = self._region, rim.samples.coordinates
        live = region.contains(coordinates) if region.holes else np.ones(len(coordinates), bool)
        density = np.zeros(len(coordinates))
        density[live] = self.density(coordinates[live])
        return density

    def _measure(self, path: Path) -> tuple[Floats, Floats]:
        """Return a table of t, and of the number of unit spacings up to it."""
        t = np.linspace(0, 1, 33)
        for _ in range(2):
            rim = path.at(t)
            steps = np.linalg.norm(
                np.diff(rim.samples.coordinates, axis=0) / self._region.unit, axis=1
            )
            table, t = (
                t,
                np.linspace(0, 1, 17 + int(4096 * min(steps.sum() / self._extent.max(), 50))),
            )
        weight = self._on_boundary(rim) ** (1 / self._dimension)
        return table, np.append(0, np.cumsum(steps * (weight[1:] + weight[:-1]) / 2))

    def _survey(self, shape: Shape) -> tuple[float, float]:
        """Return the weighted area of a surface, and the largest weight."""
        weight = self._on_boundary(
            shape.surface(self._probes[: _PROBES // 8], self._region.unit)
        ) ** (2 / 3)
        return shape.area(self._region.unit) * weight.mean(), weight.max()

    def boundary(self, comm: Comm, k: int, spacing: float) -> Iterator[tuple[int, Rim]]:
        """Yield the candidates on shape k, with their kind; each piece numbers its own."""
        shape, unit, seed = self.shapes[k], self._region.unit, self._points.seed
        corners = shape.corners()
        yield (
            CORNER,
            _part(corners, np.arange(len(corners.probes))[share(comm, len(corners.probes))]),
        )
        for path, t, marks in self._paths[k]:
            steps = max(round(marks[-1] / spacing), 6 if path.closed else 1)
            for numbers in _numbers(comm, steps - (not path.closed)):
                rim = path.at(
                    np.interp((numbers + (not path.closed)) / steps * marks[-1], marks, t)
                )
                yield PATH, rim._replace(samples=rim.samples._replace(identity=numbers))
        for _, densest in self._surfaces[k : k + 1]:
            count = max(60, math.ceil(_SURFACE_EXCESS * densest * shape.area(unit) / spacing**2))
            pieces = []
            for numbers in _numbers(comm, count):
                rim = shape.surface(
                    np.column_stack([(numbers + 0.5) / count, kronecker(numbers, 2, seed)]), unit
                )
                keep = uniform(numbers, seed) * densest < self._on_boundary(rim) ** (2 / 3)
                pieces.append(
                    _part(rim._replace(samples=rim.samples._replace(identity=numbers)), keep)
                )
            yield (
                SURFACE,
                Rim(
                    Samples.joined([p.samples for p in pieces]),
                    np.concatenate([p.probes for p in pieces]),
                ),
            )

    def _fractions(self, comm: Comm, spacing: float) -> Iterator[tuple[Ints, Floats, Floats]]:
        """Yield numbers, places in the bounding box, and the least density at which each point is wanted."""
        d, seed, layout = self._dimension, self._points.seed, self._points.layout
        if d == 1 and layout != "random":
            marks = np.append(0, np.cumsum(self._weights))
            steps = max(2, round(self.volume / spacing))
            for numbers in _numbers(comm, steps):
                fractions = np.interp(
                    numbers / steps * marks[-1], marks, np.linspace(0, 1, len(marks))
                )
                yield numbers, fractions[:, None], np.zeros(len(numbers))
            return
        lattice = self._density is None and layout != "random"
        cells = (
            np.maximum(1, np.round(self._extent / spacing)).astype(np.int64)
            if lattice
            else self._tiles
        )
        each, offsets = spacing**d / (self._extent / cells).prod(), np.zeros(1, np.int64)
        if not lattice:
            from scipy.ndimage import maximum_filter

            densest = np.zeros(cells)
            np.maximum.at(densest, tuple((self._probes * cells).astype(np.int64).T), self._weights)
            offsets = starts(
                np.ceil(1.1 * maximum_filter(densest, 3).ravel() / each).astype(np.int64)
            )
        for numbers in _numbers(comm, math.prod(cells.tolist()) if lattice else int(offsets[-1])):
            chance = np.column_stack([uniform(numbers, d * seed + axis) for axis in range(d)])
            cell = numbers if lattice else np.searchsorted(offsets, numbers, side="right") - 1
            turn = np.zeros_like(numbers) if lattice else numbers - offsets[cell]
            if lattice:
                within = JITTER * (2 * chance - 1) * (layout == "even")
            else:
                within = chance if layout == "random" else kronecker(turn, d, seed)
            yield (
                numbers,
                (np.column_stack(np.unravel_index(cell, cells)) + within) / cells % 1.0,
                turn * each,
            )

    def interior(self, comm: Comm, spacing: float) -> Samples:
        region, pieces = self._region, []
        for numbers, fractions, least in self._fractions(comm, spacing):
            points = region.low + fractions * (region.high - region.low)
            keep = np.flatnonzero(region.inside(points, np.zeros(self._dimension), True))
            density = self.density(points[keep])
            keep, density = keep[density > least[keep]], density[density > least[keep]]
            margin = 0.3 * spacing * density[:, None] ** (-1 / self._dimension) * region.unit
            keep = keep[region.inside(points[keep], margin, False)]
            pieces.append(Samples.inside(points[keep], numbers[keep]))
        return Samples.joined(pieces)
