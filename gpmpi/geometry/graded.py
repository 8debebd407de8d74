"""Points that follow a spacing, however steeply it is graded. All is collective.

Candidates come from cells that are halved to about the spacing, so their cost goes by the number of
points alone. They are then thinned, as those of ``sampling.py`` are.
"""

from functools import cached_property, partial

import numpy as np

from gpmpi.arrays import Floats, Ints, scramble, starts
from gpmpi.geometry.boundary import Boundary
from gpmpi.geometry.candidates import CORNER, INTERIOR, PATH, SURFACE, clear_of_walls
from gpmpi.geometry.cells import Cells, Leaves, Verdict, scattered, subdivided
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sampling import thin
from gpmpi.geometry.shapes import Path, Rim
from gpmpi.parallel.collective import Comm, share, together
from gpmpi.spatial.cloud import Metric
from gpmpi.spatial.spacing import Spacing

_WIDEST_CELL = 2.5  # Spacings. The spacing changes by about a third across such a cell.
_EXCESS = 5  # Candidates for each point wanted, so that thinning leaves no bare patch.
# In spacings, by kind of candidate: how near to one that it yields to it may lie. The last, for
# interior ones, is by dimension, and leaves one point to each spacing cubed.
_CLEARANCE = {1: (0.4, 0.55, 0.78, 0.72), 2: (0.4, 0.55, 0.78, 0.75), 3: (0.4, 0.55, 0.78, 0.79)}
_WALL_MARGIN = 0.45  # Spacings that interior points keep from the boundary.
_BOUNDARY_GAIN = 0.55  # As in sampling.py.
_FLOOR_STEP = 1.1  # Between the least spacings that are tried.
_FIRST_STEPS = 8  # Along a path, before it is measured more finely where the spacing is small.
_LONGEST_STEP = 1.0  # Spacings, along which the spacing is close to linear.
_MOST_PIECES = 8  # That a step is cut into at once.
_FEWEST_ON_A_LOOP = 6
# Spacings: the farthest from a point that its sides are tested for their parts.
_PROBE_REACH = 0.05


class _Measured:
    """The paths of all surfaces, with the number of spacings along each. Every rank has them."""

    def __init__(self, paths: list[Path], spacing: Spacing, unit: Floats) -> None:
        self._paths = paths
        path = np.repeat(np.arange(len(paths)), _FIRST_STEPS + 1)
        t = np.tile(np.linspace(0, 1, _FIRST_STEPS + 1), len(paths))
        points = self._at(path, t, len(unit))
        wanted = spacing(points)
        while True:
            lengths = np.linalg.norm(np.diff(points, axis=0) / unit, axis=1) * (np.diff(path) == 0)
            in_finest = lengths / np.minimum(wanted[1:], wanted[:-1])
            pieces = np.clip(np.ceil(in_finest / _LONGEST_STEP), 1, _MOST_PIECES).astype(np.int64)
            if (pieces == 1).all():
                break
            step = np.repeat(np.arange(len(pieces)), pieces - 1)
            shares = (1 + np.arange(len(step)) - starts(pieces - 1)[step]) / pieces[step]
            new_t = t[step] + shares * (t[step + 1] - t[step])
            new_points = self._at(path[step], new_t, len(unit))
            wanted = np.insert(wanted, step + 1, spacing(new_points))
            points = np.insert(points, step + 1, new_points, axis=0)
            t = np.insert(t, step + 1, new_t)
            path = np.insert(path, step + 1, path[step])
        self._t = t
        self._bounds = np.searchsorted(path, np.arange(len(paths) + 1))
        self.marks = np.append(0, np.cumsum(2 * lengths / (wanted[1:] + wanted[:-1])))

    def _at(self, path: Ints, t: Floats, dimension: int) -> Floats:
        points = np.empty((len(t), dimension))
        for k, first, count in zip(*np.unique(path, True, return_counts=True), strict=True):
            rows = slice(first, first + count)
            points[rows] = self._paths[k].at(t[rows]).samples.coordinates
        return points

    def rim(self, comm: Comm, k: int, factor: float) -> Rim:
        """Return this rank's share of the points on path k, ``factor`` spacings apart."""
        path = self._paths[k]
        rows = slice(*self._bounds[k : k + 2])
        marks = self.marks[rows]
        steps = max(round(np.ptp(marks) / factor), _FEWEST_ON_A_LOOP if path.closed else 1)
        numbers = np.arange(0 if path.closed else 1, steps)  # The ends of an open one are corners.
        numbers = numbers[share(comm, len(numbers))]
        wanted = marks[0] + numbers / steps * np.ptp(marks)
        return path.at(np.interp(wanted, marks, self._t[rows])).numbered(numbers)


class Graded:
    """A survey of a region under a ``spacing``, whose lengths are in the ``metric``."""

    def __init__(self, comm: Comm, boundary: Boundary, metric: Metric, spacing: Spacing) -> None:
        self._comm = comm
        self._boundary = boundary
        self._region = region = boundary.region
        self._metric = metric
        self.spacing = spacing
        self._dimension = len(region.names)
        by_surface = [solid.paths() for solid in boundary.solids]
        self._surface_of = [k for k, paths in enumerate(by_surface) for _ in paths]
        self._paths = _Measured([p for paths in by_surface for p in paths], spacing, metric.unit)
        self._inner = self._leaves(Cells.of_box(region.low, region.high), prunes=True)
        self._outer = self._leaves(boundary.cells, prunes=False) if self._dimension == 3 else None

    def _judge(self, cells: Cells, prunes: bool) -> Verdict:
        region = self._region
        centres = cells.centres
        spacing = self.spacing(centres)
        if prunes:
            radius = np.linalg.norm(cells.corners[:, 0] - centres, axis=1)
            may_meet = region.inside(centres, np.outer(radius, np.ones(self._dimension)), True)
            for solid in self._boundary.solids:
                may_meet |= solid.reaches(centres, radius)
            spacing[~may_meet] = np.inf
        return Verdict(cells.sides(self._metric.unit) > _WIDEST_CELL * spacing[:, None], spacing)

    def _leaves(self, cells: Cells, prunes: bool) -> Leaves:
        judge = partial(self._judge, prunes=prunes)
        return subdivided(self._comm, self._metric, cells.shared(self._comm), judge)

    def _points_in(self, leaves: Leaves) -> Floats:
        return leaves.cells.measures(self._metric.unit) / leaves.spacing**leaves.cells.dimension

    @cached_property
    def _counts(self) -> tuple[float, float]:
        """The points that the volume and the boundary would get."""
        inside = self._region.contains(self._inner.cells.centres)
        volume = self._comm.allreduce(float(self._points_in(self._inner) @ inside))
        if self._outer is None:
            return volume, float(self._paths.marks[-1])
        return volume, self._comm.allreduce(float(self._points_in(self._outer).sum()))

    def count(self, factor: float = 1.0) -> float:
        """Return about how many points there are if the spacing is multiplied by a ``factor``."""
        volume, surface = self._counts
        return (volume / factor + _BOUNDARY_GAIN * surface) / factor ** (self._dimension - 1)

    def finest_for(self, most: float) -> float:
        """Return the least spacing that would leave about ``most`` points, or 0 if any does."""
        inner = self._inner
        points = self._points_in(inner) * self._region.contains(inner.cells.centres)
        allowed = most * self._counts[0] / self.count()
        finest = self.spacing.finest
        if self.count() <= most:
            return 0.0
        while finest < self.spacing.widest:
            finest *= _FLOOR_STEP
            thinning = np.minimum(inner.spacing / finest, 1.0) ** self._dimension
            if self._comm.allreduce(float(points @ thinning)) <= allowed:
                break
        return finest

    def _on_rims(self, factor: float) -> list[tuple[int, Samples]]:
        comm = self._comm
        rims = []
        for k, solid in enumerate(self._boundary.solids):
            corners = solid.corners()
            numbers = np.arange(len(corners.probes))
            rims.append((CORNER, k, corners.subset(numbers[share(comm, len(numbers))])))
        rims += [
            (PATH, k, self._paths.rim(comm, j, factor)) for j, k in enumerate(self._surface_of)
        ]
        places = np.concatenate([rim.samples.coordinates for _, _, rim in rims])
        cuts = np.cumsum([len(rim.probes) for _, _, rim in rims])[:-1]
        reaches = np.split(_PROBE_REACH * self.spacing(places), cuts)
        pieces = []
        with together(comm):
            for number, ((kind, k, rim), reach) in enumerate(zip(rims, reaches, strict=True)):
                nudges = rim.probes - rim.samples.coordinates[:, None]
                lengths = np.linalg.norm(nudges / self._metric.unit, axis=2, keepdims=True)
                rim.probes[:] -= nudges * (
                    1 - reach[:, None, None] / lengths.clip(reach[:, None, None])
                )
                samples = self._boundary.on(k, rim)
                pieces.append((kind, samples._replace(identity=scramble(samples.identity, number))))
        return pieces

    def _scattered(self, leaves: Leaves, factor: float, seed: int) -> tuple[Floats, Ints, Ints]:
        counts = _EXCESS * self._points_in(leaves) / factor**leaves.cells.dimension
        return scattered(leaves.cells, counts, seed)

    def samples(self, factor: float, seed: int) -> Samples:
        """Return this rank's share of the points, with the spacing multiplied by a ``factor``."""
        region = self._region
        pieces = self._on_rims(factor)
        if self._outer is not None:
            points, cell, identity = self._scattered(self._outer, factor, seed)
            with together(self._comm):
                samples = self._boundary.samples(points, self._outer.cells.tags[cell])
            pieces.append((SURFACE, samples._replace(identity=scramble(identity, SURFACE))))
        pieces = [(kind, samples.subset(samples.parts[:, 0] >= 0)) for kind, samples in pieces]

        points, cell, identity = self._scattered(self._inner, factor, seed)
        margins = np.outer(_WALL_MARGIN * factor * self._inner.spacing[cell], self._metric.unit)
        pieces.append((INTERIOR, clear_of_walls(region, points, identity, margins)))

        samples = Samples.joined([piece for _, piece in pieces])
        kinds = np.concatenate([np.full(len(piece.identity), kind) for kind, piece in pieces])
        clearance = np.array(_CLEARANCE[self._dimension])[kinds]
        radius = clearance * factor * self.spacing(samples.coordinates)
        return thin(self._comm, region, samples, kinds, radius)
