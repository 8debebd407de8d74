"""A shape bounded by segments or triangles: a polygon, a box, or the boundary of a mesh."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.polyhedra import (
    Polyhedron,
    Ridges,
    components,
    is_proper,
    oriented,
    spans,
    unit_normals,
    welded,
)
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.shapes import NUDGE, Path, Rim
from gpmpi.geometry.slivers import Slivers

SMOOTH = 0.87  # Facets whose normals agree better than this, about 30 degrees, meet in no corner.
_FLAT = 0.01  # The sine of an angle between sides below which their normals do not tell where the edge runs.


def _chains(segments: Ints, stops: set[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the vertices and segments of each run between stops, then of each loop that has none."""
    touching, left = defaultdict(list), set(range(len(segments)))
    for k, ends in enumerate(segments.tolist()):
        for vertex in ends:
            touching[vertex].append(k)
    for start in sorted(touching, key=lambda vertex: (vertex not in stops, vertex)):
        for k in touching[start]:
            vertices, used = [start], []
            while k in left:
                left.remove(k)
                used.append(k)
                vertices.append(int(segments[k].sum()) - vertices[-1])
                k = k if vertices[-1] in stops else sum(touching[vertices[-1]]) - k
            if used:
                yield vertices, used


class Faceted:
    """The labels of ``body`` are places in ``parts``."""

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
        # A facet that a Boolean operation made lies in its source's plane only up to rounding. Rays need its own.
        planes = unit_normals(self._corners)
        planes = np.where(
            (planes * self._normals).sum(axis=1, keepdims=True) > SMOOTH, planes, self._normals
        )
        self._facets = {False: Facets(self._corners, planes), True: Facets(self._corners, -planes)}
        ridges = Ridges(self._cells)
        sides = ridges.in_order() if flaw else ridges.opposed()
        ridge = ridges.of_side[sides[:, 0]]
        self._ridges = ridges.ends[ridge]
        self._pairs = np.sort(sides // len(self.low), axis=1)
        first, second = self._normals[self._pairs.T]
        bent = ((first * second).sum(axis=1) < SMOOTH) & first.any(axis=1) & second.any(axis=1)
        relabelled = self._labels[self._pairs[:, 0]] != self._labels[self._pairs[:, 1]]
        self._sharp = bent | relabelled | (ridges.counts[ridge] > 2)

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        result = self._facets[False].encloses(points)
        if margin.any():
            unsure = np.flatnonzero(result != outward)
            touching = self._facets[False].touches(
                points[unsure], np.broadcast_to(margin, points.shape)[unsure]
            )
            result[unsure[touching]] = outward
        return result

    def near(self, points: Floats, radius: Floats, hole: bool) -> Flags:
        return self._facets[hole].near(points, radius)

    def blocks(self, a: Floats, b: Floats, hole: bool) -> Flags:
        return self._facets[hole].blocks(a, b)

    def _placed(self, coordinates: Floats, facets: Ints) -> Rim:
        return self._rim(coordinates, self._slivers.replaced(coordinates, facets))

    def _rim(self, coordinates: Floats, facets: Ints) -> Rim:
        """For points on the given facets, shape (points, sides), padded with -1."""
        samples = Samples.inside(coordinates, np.arange(len(coordinates)))
        probes, sides = np.zeros_like(samples.normals), slice(facets.shape[1])
        samples.parts[:, sides] = np.where(facets >= 0, self._labels[facets], -1)
        samples.normals[:, sides] = self._normals[facets] * (facets >= 0)[..., None]
        way = self._corners[facets].mean(axis=2) - coordinates[:, None]
        probes[:, sides] = coordinates[:, None] + self._nudges(way, samples.normals[:, sides])
        return Rim(samples, probes)

    def _nudges(self, way: Floats, normals: Floats) -> Floats:
        """Return a short step into each side, given the ``way`` to its facet's middle. Both are (points, sides, d).

        It leads squarely away from the other sides, since the middle of a needle lies almost on its long edge.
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
        return np.where(
            nudges.any(axis=2, keepdims=True), nudges, way * NUDGE / np.maximum(length, NUDGE)
        )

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
        return np.flatnonzero(
            (degree > 0) & ((degree != 2) | (np.square(bend).sum(axis=1) > 2 - 2 * SMOOTH))
        )

    def corners(self) -> Rim:
        stops, count = self._stops(), len(self._cells)
        if self._cells.shape[1] == 2:
            return self._placed(self._vertices[stops], self._pairs[self._sharp])
        patch = components(self._pairs[~self._sharp], count)
        facet, corner = np.nonzero(np.isin(self._cells, stops))
        keys = np.column_stack([np.searchsorted(stops, self._cells[facet, corner]), patch[facet]])
        keys, first = np.unique(keys, axis=0, return_index=True)
        side = np.arange(len(keys)) - np.searchsorted(keys[:, 0], keys[:, 0])
        facets = np.full((len(stops), 3), -1)
        facets[keys[side < 3, 0], side[side < 3]] = facet[first[side < 3]]
        return self._placed(self._vertices[stops], facets)

    def _along(self, vertices: Floats, facets: Ints, t: Floats) -> Rim:
        marks = np.append(
            0, np.cumsum(np.linalg.norm(np.diff(vertices, axis=0) / (self.high - self.low), axis=1))
        )
        k = np.clip(np.searchsorted(marks, t * marks[-1]) - 1, 0, len(facets) - 1)
        fraction = (t * marks[-1] - marks[k]) / np.diff(marks)[k]
        return self._placed(
            vertices[k] + fraction[:, None] * (vertices[k + 1] - vertices[k]), facets[k]
        )

    def paths(self) -> list[Path]:
        stops, flat = set(self._stops().tolist()), self._cells.shape[1] == 2
        segments = self._cells if flat else self._ridges[self._sharp]
        facets = np.arange(len(segments))[:, None] if flat else self._pairs[self._sharp]
        return [
            Path(
                partial(self._along, self._vertices[vertices], facets[used]),
                vertices[0] not in stops,
            )
            for vertices, used in _chains(segments, stops)
        ]

    def _areas(self, unit: Floats) -> Floats:
        return np.cumsum(np.linalg.norm(spans(self._corners / unit), axis=1))

    def area(self, unit: Floats) -> float:
        return float(self._areas(unit)[-1])

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        areas = self._areas(unit)
        facets = np.searchsorted(areas, fractions[:, 0] * areas[-1])
        weights = np.where(
            fractions[:, 1:].sum(axis=1, keepdims=True) > 1, 1 - fractions[:, 1:], fractions[:, 1:]
        )
        corners = self._corners[facets]
        coordinates = corners[:, 0] + (weights[..., None] * (corners[:, 1:] - corners[:, :1])).sum(
            axis=1
        )
        return self._placed(coordinates, facets[:, None])


def polygon(name: str, vertices: Floats) -> Faceted:
    import shapely

    vertices = vertices[:-1] if (vertices[0] == vertices[-1]).all() else vertices
    reason = (
        shapely.is_valid_reason(shapely.Polygon(vertices))
        if len(vertices) > 2
        else "Too few points"
    )
    if reason != "Valid Geometry":
        raise InputError(
            f"{name} is not a simple polygon: {reason}. List its corners in order around it."
        )
    edges = np.arange(len(vertices))
    distinct, numbers = welded(vertices, 0.0)
    cells = np.column_stack([numbers, np.roll(numbers, -1)])
    proper = is_proper(cells)
    return Faceted(
        oriented(distinct, cells[proper], edges[proper]), [f"edge_{k + 1}" for k in edges]
    )
