"""More than enough points on a shape's boundary and inside it, for thinning to even out.

Each follows from its number alone, so that a rank makes only its share. Nothing here communicates.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints, starts, uniform
from gpmpi.errors import InputError
from gpmpi.geometry.carving import EMPTY
from gpmpi.geometry.lattice import JITTER
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sequences import kronecker, random_fractions
from gpmpi.geometry.shapes import Path, Rim, Solid
from gpmpi.inputs.problem import Points
from gpmpi.parallel.collective import Comm, share

type Density = Callable[[Floats], Floats]

CORNER, PATH, SURFACE, INTERIOR = range(4)  # The kinds of candidate. Each yields to those before.

_PROBES = 1 << 17  # Points at which the volume and the density are surveyed.
_SURFACE_PROBES = _PROBES // 8  # Fewer serve a surface, which has one dimension less.
_FEWEST_HITS = 30  # Of the probes, about 1 in 4000. Fewer give no usable volume.
_CHUNK = 1 << 19  # Candidates made at once, which bounds the memory that rejected ones take.

# Interior points come tile by tile, so that a dense spot does not slow the rest. A tile must hold
# enough probes to find its largest density, and enough points to be evenly filled.
_MOST_TILES = 1024
_POINTS_PER_TILE = 100
_DENSITY_ALLOWANCE = 1.1  # The probes may just miss the peak of the density in a tile.
_WALL_MARGIN = 0.3  # In spacings: interior points keep so far from the boundary.

# A path is measured roughly, and then in a number of steps that goes by its length.
_ROUGH_MARKS = 33
_FEWEST_MARKS = 17
_MARKS_PER_EXTENT = 4096
_LONGEST_PATH = 50  # In extents of the region. A longer one gets no more marks, to bound the table.
_FEWEST_ON_A_LOOP = 6  # So that a hole smaller than the spacing still has a boundary.
_FEWEST_ON_A_SURFACE = 60  # Likewise in 3-D, before thinning.
_SURFACE_EXCESS = 6  # Candidates for each point wanted, so that thinning leaves no bare patch.


class _MeasuredPath(NamedTuple):
    """A path, with the number of unit spacings, ``marks``, up to each parameter in ``t``."""

    path: Path
    t: Floats
    marks: Floats


class _Survey(NamedTuple):
    """A surface's area, weighted by its points per area, and the largest weight."""

    area: float
    densest: float


class _Batch(NamedTuple):
    """Points in the bounding box, as fractions of it, each wanted above some ``least_density``."""

    numbers: Ints
    fractions: Floats
    least_density: Floats


def _numbers(comm: Comm, count: int) -> Iterator[Ints]:
    """Yield this rank's share of range(count) in chunks: at least one, which may be empty."""
    mine = share(comm, count)
    for start in range(mine.start, max(mine.stop, mine.start + 1), _CHUNK):
        yield np.arange(start, min(start + _CHUNK, mine.stop))


def _in_cells(cell: Ints, within: Floats, counts: Ints) -> Floats:
    """Return places in the unit cube, from the cells of a grid and fractions of a cell."""
    return (np.column_stack(np.unravel_index(cell, counts)) + within) / counts % 1.0


def clear_of_walls(region: Region, points: Floats, identity: Ints, margins: Floats) -> Samples:
    """Return the points that keep their margins, (n, d), from the boundary and the interfaces."""
    keep = np.flatnonzero(region.inside(points, margins, outward=False))
    zones = region.zones.plainly(points[keep])
    is_clear = (zones >= 0) & region.zones.are_clear(points[keep], zones, margins[keep])
    return Samples.inside(points[keep], identity[keep], zones).subset(is_clear)


class Candidates:
    """A survey of a region, from which candidates of any spacing are made.

    Lengths are in the region's units, and at density 1 the points are ``spacing`` apart.
    ``volume`` and ``area`` are weighted so that they give the counts inside and on the boundary.
    Raises InputError if the region is empty or nearly so.
    """

    def __init__(self, region: Region, points: Points, density: Density | None) -> None:
        dimension = len(region.names)
        self._region = region
        self._points = points
        self._density = density
        self._dimension = dimension
        self._solids = [solid for solid, _ in region.surfaces]
        self._extent = (region.high - region.low) / region.unit

        if dimension == 1:
            self._probes = (np.arange(_PROBES)[:, None] + 0.5) / _PROBES
        else:
            self._probes = kronecker(np.arange(_PROBES), dimension)
        places = region.low + self._probes * (region.high - region.low)
        within = region.inside(places, np.zeros(dimension), outward=True)
        if within.sum() < _FEWEST_HITS:
            raise InputError(EMPTY)
        self._weights = np.zeros(_PROBES)
        self._weights[within] = self.density(places[within])
        self.volume = float(self._weights.mean() * self._extent.prod())

        self._paths = [[self._measure(path) for path in solid.paths()] for solid in self._solids]
        self._surveys = []
        if dimension == 1:
            self.area = 2.0
        elif dimension == 2:
            self.area = sum(path.marks[-1] for paths in self._paths for path in paths)
        else:
            self._surveys = [self._survey(solid) for solid in self._solids]
            self.area = sum(survey.area for survey in self._surveys)

    def density(self, coordinates: Floats) -> Floats:
        """Return the relative number of points per volume, which is 1 if none was given."""
        return np.ones(len(coordinates)) if self._density is None else self._density(coordinates)

    def _on_boundary(self, rim: Rim) -> Floats:
        """Return the density, or 0 on what is no part of the domain's boundary."""
        region = self._region
        coordinates = rim.samples.coordinates
        live = region.contains(coordinates) if region.holes else np.ones(len(coordinates), bool)
        density = np.zeros(len(coordinates))
        density[live] = self.density(coordinates[live])
        return density

    def _per_area(self, rim: Rim) -> Floats:
        """Return the relative number of points per area of a surface in 3-D."""
        return self._on_boundary(rim) ** (2 / 3)

    def _steps(self, rim: Rim) -> Floats:
        """Return the distance from each point to the next."""
        return np.linalg.norm(np.diff(rim.samples.coordinates, axis=0) / self._region.unit, axis=1)

    def _measure(self, path: Path) -> _MeasuredPath:
        rough_length = self._steps(path.at(np.linspace(0, 1, _ROUGH_MARKS))).sum()
        extents = min(rough_length / self._extent.max(), _LONGEST_PATH)
        t = np.linspace(0, 1, _FEWEST_MARKS + int(_MARKS_PER_EXTENT * extents))
        rim = path.at(t)
        weight = self._on_boundary(rim) ** (1 / self._dimension)
        spacings = self._steps(rim) * (weight[1:] + weight[:-1]) / 2
        return _MeasuredPath(path, t, np.append(0, np.cumsum(spacings)))

    def _survey(self, solid: Solid) -> _Survey:
        unit = self._region.unit
        weight = self._per_area(solid.surface(self._probes[:_SURFACE_PROBES], unit))
        return _Survey(solid.area(unit) * weight.mean(), weight.max())

    def _on_path(self, comm: Comm, measured: _MeasuredPath, spacing: float) -> Iterator[Rim]:
        path, t, marks = measured
        steps = max(round(marks[-1] / spacing), _FEWEST_ON_A_LOOP if path.closed else 1)
        first = 0 if path.closed else 1  # The ends of an open path are corners.
        for numbers in _numbers(comm, steps - first):
            wanted = (numbers + first) / steps * marks[-1]
            yield path.at(np.interp(wanted, marks, t)).numbered(numbers)

    def _on_surface(self, comm: Comm, solid: Solid, densest: float, spacing: float) -> Rim:
        """Cover the surface for its largest density, and keep points by chance where it is less."""
        unit = self._region.unit
        seed = self._points.seed
        wanted = _SURFACE_EXCESS * densest * solid.area(unit) / spacing**2
        count = max(_FEWEST_ON_A_SURFACE, math.ceil(wanted))
        pieces = []
        for numbers in _numbers(comm, count):
            fractions = np.column_stack([(numbers + 0.5) / count, kronecker(numbers, 2, seed)])
            rim = solid.surface(fractions, unit).numbered(numbers)
            keep = uniform(numbers, seed) * densest < self._per_area(rim)
            pieces.append(rim.subset(keep))
        return Rim.joined(pieces)

    def boundary(self, comm: Comm, k: int, spacing: float) -> Iterator[tuple[int, Rim]]:
        """Yield this rank's candidates on the region's surface k, piece by piece with their kind.

        Each piece numbers its own points.
        """
        solid = self._solids[k]
        corners = solid.corners()
        count = len(corners.probes)
        yield CORNER, corners.subset(np.arange(count)[share(comm, count)])
        for path in self._paths[k]:
            for rim in self._on_path(comm, path, spacing):
                yield PATH, rim
        if self._dimension == 3:
            yield SURFACE, self._on_surface(comm, solid, self._surveys[k].densest, spacing)

    def _along_interval(self, comm: Comm, spacing: float) -> Iterator[_Batch]:
        """Yield points at equal steps of the integral of the density."""
        marks = np.append(0, np.cumsum(self._weights))
        places = np.linspace(0, 1, len(marks))
        steps = max(2, round(self.volume / spacing))
        for numbers in _numbers(comm, steps):
            fractions = np.interp(numbers / steps * marks[-1], marks, places)
            yield _Batch(numbers, fractions[:, None], np.zeros(len(numbers)))

    def _on_lattice(self, comm: Comm, spacing: float) -> Iterator[_Batch]:
        """Yield the nodes of a lattice, jittered if the layout is even."""
        cells = np.maximum(1, np.round(self._extent / spacing)).astype(np.int64)
        jitter = JITTER if self._points.layout in ("even", None) else 0.0
        for numbers in _numbers(comm, math.prod(cells.tolist())):
            chance = random_fractions(numbers, self._dimension, self._points.seed)
            fractions = _in_cells(numbers, jitter * (2 * chance - 1), cells)
            yield _Batch(numbers, fractions, np.zeros(len(numbers)))

    def _tiles(self) -> Ints:
        """Return the number of tiles along each axis."""
        count = max(1, min(_MOST_TILES, self._points.even // _POINTS_PER_TILE))
        side = min((self._extent.prod() / count) ** (1 / self._dimension), self._extent.min())
        return np.round(self._extent / side).astype(np.int64)

    def _in_tiles(self, comm: Comm, spacing: float) -> Iterator[_Batch]:
        """Yield a sequence in each tile, in which each point is for a little more density."""
        from scipy.ndimage import maximum_filter

        seed = self._points.seed
        tiles = self._tiles()
        density_per_point = spacing**self._dimension / (self._extent / tiles).prod()
        densest = np.zeros(tiles)
        np.maximum.at(densest, tuple((self._probes * tiles).astype(np.int64).T), self._weights)
        densest_nearby = maximum_filter(densest, 3).ravel()
        counts = np.ceil(_DENSITY_ALLOWANCE * densest_nearby / density_per_point)
        offsets = starts(counts.astype(np.int64))
        for numbers in _numbers(comm, int(offsets[-1])):
            tile = np.searchsorted(offsets, numbers, side="right") - 1
            turn = numbers - offsets[tile]
            if self._points.layout == "random":
                within = random_fractions(numbers, self._dimension, seed)
            else:
                within = kronecker(turn, self._dimension, seed)
            yield _Batch(numbers, _in_cells(tile, within, tiles), turn * density_per_point)

    def _batches(self, comm: Comm, spacing: float) -> Iterator[_Batch]:
        if self._points.layout != "random":
            if self._dimension == 1:
                return self._along_interval(comm, spacing)
            if self._density is None:
                return self._on_lattice(comm, spacing)
        return self._in_tiles(comm, spacing)

    def interior(self, comm: Comm, spacing: float) -> Samples:
        """Return this rank's candidates inside the region, clear of its boundary."""
        region = self._region
        pieces = []
        for numbers, fractions, least_density in self._batches(comm, spacing):
            points = region.low + fractions * (region.high - region.low)
            keep = np.flatnonzero(region.inside(points, np.zeros(self._dimension), outward=True))
            density = self.density(points[keep])
            wanted = density > least_density[keep]
            keep = keep[wanted]
            pitch = density[wanted, None] ** (-1 / self._dimension)
            margin = _WALL_MARGIN * spacing * pitch * region.unit
            pieces.append(clear_of_walls(region, points[keep], numbers[keep], margin))
        return Samples.joined(pieces)
