"""A shape bounded by segments or triangles: a polygon, a box, or the boundary of a mesh."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.polyhedra import (
    Polyhedron,
    Ridges,
    components,
    spans,
    unit_normals,
)
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.shapes import NUDGE, Envelopes, Path, Rim, Skin, Solid, Walls
from gpmpi.geometry.slivers import Slivers
from gpmpi.geometry.windows import clipped, padded

SMOOTH = 0.87  # Facets whose normals agree better than this, about 30 degrees, meet in no corner.
# The sine of an angle between sides below which their normals do not tell where the edge runs.
_FLAT = 0.01
# In windows. A shape's own tolerances, which go by its size, are too coarse beyond this.
_OVERSIZED = 10


def _chains(segments: Ints, stops: set[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the vertices and segments of each run between stops, then of each loop without any."""
    touching = defaultdict(list)
    for k, ends in enumerate(segments.tolist()):
        for vertex in ends:
            touching[vertex].append(k)
    left = set(range(len(segments)))
    for start in sorted(touching, key=lambda vertex: (vertex not in stops, vertex)):
        for k in touching[start]:
            vertices = [start]
            used = []
            while k in left:
                left.remove(k)
                used.append(k)
                # The other one of a pair is their sum less this one.
                end = int(segments[k].sum()) - vertices[-1]
                vertices.append(end)
                if end not in stops:
                    k = sum(touching[end]) - k
            if used:
                yield vertices, used


def _unmoved(points: Floats, facets: Ints) -> Floats:
    return points


class Faceted(Solid):
    """The solid that ``body`` bounds, whose labels are places in ``parts``.

    A ridge is sharp if the boundary bends, changes part or branches there. Sharp ridges are the
    corners in 2-D, and join into the paths in 3-D.
    """

    def __init__(
        self, body: Polyhedron, parts: list[str], precision: float = 0.0, flaw: str | None = None
    ) -> None:
        self.body = body
        self.parts = parts
        self.precision = precision
        self.flaw = flaw
        self.low, self.high = body.bounds
        self._vertices = body.vertices
        self._cells = body.cells
        self._slivers = Slivers(body)
        self._normals = self._slivers.normals
        self._labels = self._slivers.labels
        self._corners = body.corners

        # A facet that a Boolean operation made lies in its source's plane only up to rounding.
        # Rays need its own.
        planes = unit_normals(self._corners)
        credible = (planes * self._normals).sum(axis=1, keepdims=True) > SMOOTH
        planes = np.where(credible, planes, self._normals)
        self._facets = Facets(self._corners, planes)
        self._reversed_facets = Facets(self._corners, -planes)

        ridges = Ridges(self._cells)
        sides = ridges.in_order() if flaw else ridges.opposed()
        ridge = ridges.of_side[sides[:, 0]]
        self._sides = sides
        self._ridges = ridges.ends[ridge]
        self._pairs = np.sort(sides // len(self.low), axis=1)
        first, second = self._normals[self._pairs.T]
        bent = ((first * second).sum(axis=1) < SMOOTH) & first.any(axis=1) & second.any(axis=1)
        relabelled = self._labels[self._pairs[:, 0]] != self._labels[self._pairs[:, 1]]
        self._is_branch = ridges.counts[ridge] > 2
        self._sharp = bent | relabelled | self._is_branch

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        result = self._facets.encloses(points)
        if margin.any():
            unsure = np.flatnonzero(result != outward)
            margins = np.broadcast_to(margin, points.shape)
            touching = self._facets.touches(points[unsure], margins[unsure])
            result[unsure[touching]] = outward
        return result

    def walls(self) -> Walls | None:
        return self._facets

    def reaches(self, points: Floats, radius: Floats) -> Flags:
        return self._facets.reach(points, radius)

    def hole_walls(self) -> Walls:
        return self._reversed_facets

    def surrounds(self, bodies: Envelopes) -> Flags:
        enclosed = self._facets.encloses(bodies.centres)
        return enclosed & ~self._facets.reach(bodies.centres, bodies.radii)

    def polyhedron(self, window: Floats, covering: bool) -> Polyhedron:
        return self.body

    def trimmed(self, window: Floats) -> Solid:
        oversized = (self.high - self.low).max() > _OVERSIZED * np.ptp(window, axis=0).max()
        if not oversized or self.flaw:
            return self
        body = clipped(self.body, padded(window, 1.0))
        return Faceted(body, self.parts, self.precision) if len(body.cells) else self

    def skin(self) -> Skin:
        radii = np.zeros(len(self._corners))
        return Skin(self._corners, self.body.normals, radii, _unmoved, self._on_facets)

    def on_each_facet(self) -> Rim:
        """Return a point in the middle of each facet."""
        return self._on_facets(self._corners.mean(axis=1), np.arange(len(self._corners)))

    def _on_facets(self, coordinates: Floats, facets: Ints) -> Rim:
        return self._placed(coordinates, facets[:, None])

    def _placed(self, coordinates: Floats, facets: Ints) -> Rim:
        """Like ``_rim``, with each sliver replaced by its stand-in."""
        return self._rim(coordinates, self._slivers.replaced(coordinates, facets))

    def _rim(self, coordinates: Floats, facets: Ints) -> Rim:
        """For points on the given facets, shape (points, sides), padded with -1."""
        samples = Samples.inside(coordinates, np.arange(len(coordinates)))
        probes = np.zeros_like(samples.normals)
        sides = slice(facets.shape[1])
        samples.parts[:, sides] = np.where(facets >= 0, self._labels[facets], -1)
        samples.normals[:, sides] = self._normals[facets] * (facets >= 0)[..., None]
        way = self._corners[facets].mean(axis=2) - coordinates[:, None]
        probes[:, sides] = coordinates[:, None] + self._nudges(way, samples.normals[:, sides])
        return Rim(samples, probes)

    def _nudges(self, way: Floats, normals: Floats) -> Floats:
        """Return a short step into each side, given the ``way`` to its facet's middle.

        It leads squarely away from the other sides, since the middle of a needle lies almost on its
        long edge. All have shape (points, sides, d).
        """
        extent = self.high - self.low
        nudges = np.zeros_like(way)
        for shift in range(1, way.shape[1]):
            others = np.roll(normals, shift, axis=1)
            across = others - normals * (others * normals).sum(axis=2, keepdims=True)
            across *= np.linalg.norm(across, axis=2, keepdims=True) > _FLAT
            across *= np.sign((across * way).sum(axis=2, keepdims=True))
            length = np.linalg.norm(across / extent, axis=2, keepdims=True)
            nudges += NUDGE * across / np.where(length > 0, length, 1.0)
        length = np.linalg.norm(way / extent, axis=2, keepdims=True)
        towards_middle = way * NUDGE / np.maximum(length, NUDGE)
        return np.where(nudges.any(axis=2, keepdims=True), nudges, towards_middle)

    def _stops(self) -> Ints:
        """Return the vertices at which paths end."""
        edges = self._ridges[self._sharp]
        if edges.shape[1] == 1:
            return edges[:, 0]
        way = self._vertices[edges[:, 1]] - self._vertices[edges[:, 0]]
        way /= np.linalg.norm(way, axis=1, keepdims=True)
        bend = np.zeros_like(self._vertices)
        np.add.at(bend, edges, np.stack([way, -way], axis=1))
        degree = np.bincount(edges.ravel(), minlength=len(bend))
        # Where two edges turn by an angle a, their unit vectors add to a square of 2 - 2 cos a.
        kinked = np.square(bend).sum(axis=1) > 2 - 2 * SMOOTH
        return np.flatnonzero((degree > 0) & ((degree != 2) | kinked))

    def corners(self) -> Rim:
        stops = self._stops()
        if self._cells.shape[1] == 2:
            return self._placed(self._vertices[stops], self._pairs[self._sharp])
        patch = components(self._pairs[~self._sharp], len(self._cells))
        return self._placed(self._vertices[stops], self._facets_around(stops, patch))

    def _facets_around(self, vertices: Ints, patch: Ints) -> Ints:
        """Return a facet from each smooth patch at some rising vertices, up to d, and then -1."""
        facet, corner = np.nonzero(np.isin(self._cells, vertices))
        vertex = np.searchsorted(vertices, self._cells[facet, corner])
        meetings, first = np.unique(vertex * len(patch) + patch[facet], return_index=True)
        vertex = meetings // len(patch)
        side = np.arange(len(vertex)) - np.searchsorted(vertex, vertex)
        facets = np.full((len(vertices), self._cells.shape[1]), -1)
        fits = side < facets.shape[1]
        facets[vertex[fits], side[fits]] = facet[first[fits]]
        return facets

    def _along(self, vertices: Floats, facets: Ints, t: Floats) -> Rim:
        """Return points at fractions t of a chain, whose segment k lies on ``facets[k]``."""
        steps = np.diff(vertices, axis=0)
        lengths = np.linalg.norm(steps / (self.high - self.low), axis=1)
        marks = np.append(0, np.cumsum(lengths))
        distance = t * marks[-1]
        k = np.clip(np.searchsorted(marks, distance) - 1, 0, len(facets) - 1)
        fraction = (distance - marks[k]) / np.diff(marks)[k]
        return self._placed(vertices[k] + fraction[:, None] * steps[k], facets[k])

    def paths(self) -> list[Path]:
        stops = set(self._stops().tolist())
        if self._cells.shape[1] == 2:
            segments = self._cells
            facets = np.arange(len(segments))[:, None]
        else:
            segments = self._ridges[self._sharp]
            facets = self._pairs[self._sharp]
        paths = []
        for vertices, used in _chains(segments, stops):
            along = partial(self._along, self._vertices[vertices], facets[used])
            paths.append(Path(along, closed=vertices[0] not in stops))
        return paths

    def _cumulative_areas(self, unit: Floats) -> Floats:
        return np.cumsum(np.linalg.norm(spans(self._corners / unit), axis=1))

    def area(self, unit: Floats) -> float:
        return float(self._cumulative_areas(unit)[-1])

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        areas = self._cumulative_areas(unit)
        facets = np.searchsorted(areas, fractions[:, 0] * areas[-1])
        # The other two fractions fill a square, whose far half is folded onto the triangle.
        square = fractions[:, 1:]
        weights = np.where(square.sum(axis=1, keepdims=True) > 1, 1 - square, square)
        corners = self._corners[facets]
        edges = corners[:, 1:] - corners[:, :1]
        coordinates = corners[:, 0] + (weights[..., None] * edges).sum(axis=1)
        return self._on_facets(coordinates, facets)
