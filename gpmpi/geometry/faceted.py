"""A shape bounded by segments or triangles: a polygon, a box, or the boundary of a mesh."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.sparse import coo_array

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.shapes import NUDGE, Path, Rim

SMOOTH = 0.87  # Facets whose normals agree better than this, about 30 degrees, meet in no corner.


def _spans(corners: Floats) -> Floats:
    """Return a normal to each facet whose length is the facet's size."""
    edges = corners[:, 1:] - corners[:, :1]
    return edges[:, 0, ::-1] * [1, -1] if corners.shape[1] == 2 else np.cross(edges[:, 0], edges[:, 1]) / 2


def _welded(vertices: Floats, precision: float) -> tuple[Floats, Ints]:
    """Return the distinct vertices, counting as one those that only rounding separates, and each one's number."""
    distinct, number = np.unique(vertices + 0.0, axis=0, return_inverse=True)
    if precision == 0 or len(distinct) == 0:
        return distinct, number.ravel()
    from scipy.spatial import KDTree

    pairs = KDTree(distinct).query_pairs(precision * np.ptp(distinct, axis=0).max(), output_type="ndarray")
    group = _components(pairs, len(distinct))
    return distinct[np.unique(group, return_index=True)[1]], group[number.ravel()]


def _components(pairs: Ints, count: int) -> Ints:
    from scipy.sparse.csgraph import connected_components

    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), False)[1].astype(np.int64)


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
    """``cells`` lists each facet's vertices, in any orientation, and ``labels`` its place in ``parts``."""

    def __init__(
        self, name: str, vertices: Floats, cells: Ints, labels: Ints, parts: list[str], precision: float = 0.0
    ) -> None:
        if not np.isfinite(vertices).all():
            raise InputError(f"{name} has a coordinate that is not finite. Export it again.")
        self._vertices, number = _welded(vertices, precision)
        cells = number[cells]
        proper = (np.diff(np.sort(cells, axis=1), axis=1) > 0).all(axis=1)
        self._cells, self._labels, self.parts, self.precision = cells[proper], labels[proper], parts, precision
        self._corners = corners = self._vertices[self._cells]
        self._ridges, self._pairs = self._join(name)
        self.low, self.high = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
        sizes = np.linalg.norm(spans := _spans(corners), axis=1)
        self._normals = spans / np.maximum(sizes, 1e-300)[:, None]
        self._normals[np.abs(self._normals) < 1e-12] = 0.0
        step = 1e-7 * np.abs(self._normals) @ (self.high - self.low)
        inward = Facets(corners, self._normals).encloses(corners.mean(axis=1) + step[:, None] * self._normals)
        self._normals[inward] *= -1
        self._facets = {hole: Facets(corners, -self._normals if hole else self._normals) for hole in (False, True)}
        a, b = self._pairs.T
        bent = ((self._normals[a] * self._normals[b]).sum(axis=1) < SMOOTH) & (sizes[a] > 0) & (sizes[b] > 0)
        self._sharp = bent | (self._labels[a] != self._labels[b])

    def _join(self, name: str) -> tuple[Ints, Ints]:
        """Return the ridges (vertices in 2-D, edges in 3-D), and the two facets that meet in each."""
        dimension = self._cells.shape[1]
        sides = np.sort(self._cells[:, list(itertools.combinations(range(dimension), dimension - 1))], axis=2)
        ridges, which, counts = np.unique(
            sides.reshape(-1, dimension - 1), axis=0, return_inverse=True, return_counts=True
        )
        if len(ridges) == 0:
            raise InputError(f"{name} holds no surface. Check that it is whole, and in the format that its name says.")
        if len(bad := np.flatnonzero(counts != 2)):
            place = ", ".join(f"{x:.6g}" for x in self._vertices[ridges[bad[0]]].mean(axis=0))
            raise InputError(
                f"{name} is not a closed surface: it is open or branches in {len(bad)} places, such as ({place}). "
                "Make it watertight, with exactly two faces on each edge."
            )
        return ridges, np.argsort(which.ravel(), kind="stable").reshape(-1, 2) // dimension

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        result = self._facets[False].encloses(points)
        if margin.any():
            unsure = np.flatnonzero(result != outward)
            touching = self._facets[False].touches(points[unsure], np.broadcast_to(margin, points.shape)[unsure])
            result[unsure[touching]] = outward
        return result

    def near(self, points: Floats, radius: Floats, hole: bool) -> Flags:
        return self._facets[hole].near(points, radius)

    def blocks(self, a: Floats, b: Floats, hole: bool) -> Flags:
        return self._facets[hole].blocks(a, b)

    def _rim(self, coordinates: Floats, facets: Ints) -> Rim:
        """For points on the given facets, shape (points, sides), padded with -1."""
        samples = Samples.inside(coordinates, np.arange(len(coordinates)))
        probes, sides = np.zeros_like(samples.normals), slice(facets.shape[1])
        samples.parts[:, sides] = np.where(facets >= 0, self._labels[facets], -1)
        samples.normals[:, sides] = self._normals[facets] * (facets >= 0)[..., None]
        way = self._corners[facets].mean(axis=2) - coordinates[:, None]
        length = np.linalg.norm(way / (self.high - self.low), axis=2, keepdims=True)
        probes[:, sides] = coordinates[:, None] + way * NUDGE / np.maximum(length, NUDGE)
        return Rim(samples, probes)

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
        return np.flatnonzero((degree > 0) & ((degree != 2) | (np.square(bend).sum(axis=1) > 2 - 2 * SMOOTH)))

    def corners(self) -> Rim:
        stops, count = self._stops(), len(self._cells)
        if self._cells.shape[1] == 2:
            return self._rim(self._vertices[stops], self._pairs[self._sharp])
        patch = _components(self._pairs[~self._sharp], count)
        facet, corner = np.nonzero(np.isin(self._cells, stops))
        keys = np.column_stack([np.searchsorted(stops, self._cells[facet, corner]), patch[facet]])
        keys, first = np.unique(keys, axis=0, return_index=True)
        side = np.arange(len(keys)) - np.searchsorted(keys[:, 0], keys[:, 0])
        facets = np.full((len(stops), 3), -1)
        facets[keys[side < 3, 0], side[side < 3]] = facet[first[side < 3]]
        return self._rim(self._vertices[stops], facets)

    def _along(self, vertices: Floats, facets: Ints, t: Floats) -> Rim:
        marks = np.append(0, np.cumsum(np.linalg.norm(np.diff(vertices, axis=0) / (self.high - self.low), axis=1)))
        k = np.clip(np.searchsorted(marks, t * marks[-1]) - 1, 0, len(facets) - 1)
        fraction = (t * marks[-1] - marks[k]) / np.diff(marks)[k]
        return self._rim(vertices[k] + fraction[:, None] * (vertices[k + 1] - vertices[k]), facets[k])

    def paths(self) -> list[Path]:
        stops, flat = set(self._stops().tolist()), self._cells.shape[1] == 2
        segments = self._cells if flat else self._ridges[self._sharp]
        facets = np.arange(len(segments))[:, None] if flat else self._pairs[self._sharp]
        return [
            Path(partial(self._along, self._vertices[vertices], facets[used]), vertices[0] not in stops)
            for vertices, used in _chains(segments, stops)
        ]

    def _areas(self, unit: Floats) -> Floats:
        return np.cumsum(np.linalg.norm(_spans(self._corners / unit), axis=1))

    def area(self, unit: Floats) -> float:
        return float(self._areas(unit)[-1])

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        areas = self._areas(unit)
        facets = np.searchsorted(areas, fractions[:, 0] * areas[-1])
        weights = np.where(fractions[:, 1:].sum(axis=1, keepdims=True) > 1, 1 - fractions[:, 1:], fractions[:, 1:])
        corners = self._corners[facets]
        coordinates = corners[:, 0] + (weights[..., None] * (corners[:, 1:] - corners[:, :1])).sum(axis=1)
        return self._rim(coordinates, facets[:, None])


def polygon(name: str, vertices: Floats) -> Faceted:
    import shapely

    vertices = vertices[:-1] if (vertices[0] == vertices[-1]).all() else vertices
    reason = shapely.is_valid_reason(shapely.Polygon(vertices)) if len(vertices) > 2 else "Too few points"
    if reason != "Valid Geometry":
        raise InputError(f"{name} is not a simple polygon: {reason}. List its corners in order around it.")
    numbers = np.arange(len(vertices))
    cells = np.column_stack([numbers, np.roll(numbers, -1)])
    return Faceted(name, vertices, cells, numbers, [f"edge_{k + 1}" for k in numbers])


def box(low: Floats, high: Floats, parts: list[str]) -> Faceted:
    """Part 2a is the low end of axis a, and 2a + 1 the high end."""
    ends = np.array(list(itertools.product((0, 1), repeat=len(low))))
    faces = [np.flatnonzero(ends[:, axis] == end) for axis in range(len(low)) for end in (0, 1)]
    cells = np.array([face[k : k + len(low)] for face in faces for k in range(len(low) - 1)])
    return Faceted("The box", np.where(ends, high, low), cells, np.arange(len(cells)) // (len(low) - 1), parts)
