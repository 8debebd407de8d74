"""A solid with curved faces, in 2 or 3 dimensions. Not collective.

A polyhedron says where the faces are, and where they meet. Points on it are then moved onto the
true surfaces, which also give the normals.
"""

from functools import cached_property

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.booleans import moved
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.facets import TINY, Facets
from gpmpi.geometry.polyhedra import Polyhedron, components, unit_normals
from gpmpi.geometry.quadratic import barycentric, bulged, middles
from gpmpi.geometry.shapes import Face, Rim, Skin, Solid, Walls

_NEWTON_STEPS = 8  # From an error of 1e-3, and slowly where surfaces meet at a small angle.
_SETTLED = 1e-4  # Of the tolerance: a point this near to its surfaces is on them up to rounding.
_TANGENT = 1e-4  # Surfaces that meet at a smaller angle count as one.
_CHORDS = 64  # To a full turn, in a 2-D skin. They are within 0.1 % of the radius.
_CLEAR = 10.0  # Sags. Another polyhedron for the same surface is nearer than that.
_SAG_ALLOWANCE = 2.0  # The middle of a facet is not always where it is farthest from its surface.


class Curved(Faceted):
    """The solid that ``body`` stands for, whose labels are places in ``faces``.

    Surfaces that come within the ``tolerance`` of each other meet. ``inside`` goes by the
    polyhedron alone.
    """

    def __init__(
        self, body: Polyhedron, faces: list[Face], parts: list[str], tolerance: float
    ) -> None:
        super().__init__(body, parts)
        self._faces = faces
        self._tolerance = tolerance
        used = [faces[label].surface for label in np.unique(body.labels)]
        self._surfaces = list(dict.fromkeys(each for each in used if each is not None))
        numbers = {None: -1} | {surface: k for k, surface in enumerate(self._surfaces)}
        table = [(f.part, numbers.get(f.surface, -1), f.piece, f.is_named) for f in faces]
        # For each facet. One that is flat has the surface -1.
        self._part, self._surface, self._piece, is_named = np.array(table)[self._labels].T
        self._signs = np.ones(len(self._labels))
        first, second = self._pairs.T
        is_joined = (self._surface[first] == self._surface[second]) & (self._surface[first] >= 0)
        is_joined &= (self._piece[first] == self._piece[second]) & ~self._is_branch
        is_alike = (self._part[first] == self._part[second]) | ~is_named[self._pairs].any(axis=1)
        self._sharp &= ~(is_joined & is_alike)
        self.sag = 0.0  # The most that a facet's middle is from its surface.
        self._patch = components(self._pairs[~self._sharp], len(self._labels))
        if self._surfaces:
            self._fit()

    def _fit(self) -> None:
        """Turn the surfaces' normals outward, and widen the bounds by their sag."""
        facets = np.arange(len(self._labels))[:, None]
        heights, normals = (each[:, 0] for each in self._heights(self._corners.mean(1), facets))
        agreement = (normals * self._normals).sum(axis=1) * self.body.sizes
        self._signs = np.where(np.bincount(self._patch, agreement) < 0, -1.0, 1.0)[self._patch]
        shifts = -_SAG_ALLOWANCE * heights[:, None] * normals
        reached = np.concatenate([self._corners, self._corners + shifts[:, None]])
        self.low = reached.min(axis=(0, 1))
        self.high = reached.max(axis=(0, 1))
        self.sag = float(np.abs(heights).max())

    @property
    def faces(self) -> list[Face]:
        return self._faces

    @property
    def is_curved(self) -> bool:
        return bool(self._surfaces)

    def walls(self) -> Walls | None:
        return self._beyond_the_surfaces(1.0)

    def reaches(self, points: Floats, radius: Floats) -> Flags:
        return super().reaches(points, radius + _SAG_ALLOWANCE * self.sag)

    def hole_walls(self) -> Walls:
        return self._beyond_the_surfaces(-1.0)

    def _beyond_the_surfaces(self, side: float) -> Facets:
        """Return facets that enclose all points on the surfaces, for one side of them."""
        if not self._surfaces:
            return self._facets if side > 0 else self._reversed_facets
        facets = np.arange(len(self._cells))[:, None]
        heights = self._heights(self._corners.mean(axis=1), facets)[0][:, 0]
        lifts = np.zeros(len(self._vertices))
        np.maximum.at(lifts, self._cells, -_SAG_ALLOWANCE * side * heights[:, None])
        distances = lifts[self._cells] * (self._surface[:, None] >= 0)
        corners = moved(self._vertices, self._cells, side * self._normals, distances)[self._cells]
        return Facets(corners, side * unit_normals(corners))

    def trimmed(self, window: Floats) -> Solid:
        return self

    def _heights(self, points: Floats, facets: Ints) -> tuple[Floats, Floats]:
        """Return a point's height above the true surface of each of its facets, and the normal."""
        normals = self._normals[facets]
        heights = ((points[:, None] - self._corners[facets, 0]) * normals).sum(axis=2)
        present = facets >= 0
        numbers = np.where(present, self._surface[facets], -1)
        for number in np.unique(numbers[numbers >= 0]).tolist():
            point, side = np.nonzero(numbers == number)
            facet = facets[point, side]
            above, upward = self._surfaces[number].heights(points[point], self._piece[facet])
            heights[point, side] = above * self._signs[facet]
            normals[point, side] = upward * self._signs[facet, None]
        return heights * present, normals * present[..., None]

    def _is_curved(self, facets: Ints) -> Flags:
        return ((self._surface[facets] >= 0) & (facets >= 0)).any(axis=1)

    def _projected(self, points: Floats, facets: Ints) -> Floats:
        """Move points to where the true surfaces of their facets meet, by Newton's method."""
        points = points.copy()
        rows = np.flatnonzero(self._is_curved(facets))
        for _ in range(_NEWTON_STEPS):
            if len(rows) == 0:
                break
            heights, normals = self._heights(points[rows], facets[rows])
            if facets.shape[1] == 1:
                points[rows] -= heights * normals[:, 0]
            else:
                points[rows] -= (np.linalg.pinv(normals, _TANGENT) @ heights[..., None])[..., 0]
            rows = rows[(np.abs(heights) > _SETTLED * self._tolerance).any(axis=1)]
        return points

    def _rim(self, coordinates: Floats, facets: Ints) -> Rim:
        samples, probes = super()._rim(coordinates.copy(), facets)
        sides = slice(facets.shape[1])
        samples.parts[:, sides] = np.where(facets >= 0, self._part[facets], -1)
        rows = np.flatnonzero(self._is_curved(facets))
        facets = facets[rows]
        points = self._projected(coordinates[rows], facets)
        heights, normals = self._heights(points, facets)
        shifts = points - coordinates[rows]
        for side in range(facets.shape[1] if facets.shape[1] > 1 else 0):
            probes[rows, side] = self._projected(probes[rows, side] + shifts, facets[:, [side]])
        if facets.shape[1] == 1:
            probes[rows, 0] = points
        # Polyhedra can meet where the surfaces that they stand for do not.
        met = (np.abs(heights) <= self._tolerance).all(axis=1)
        samples.parts[rows[~met]] = -1
        samples.coordinates[rows[met]] = points[met]
        samples.normals[rows, sides] = normals
        return Rim(samples, probes)

    @cached_property
    def true_vertices(self) -> Floats:
        """The vertices, moved to where the surfaces around them meet."""
        vertices = np.arange(len(self._vertices))
        return self._projected(self._vertices, self._facets_around(vertices, self._patch))

    @cached_property
    def true_middles(self) -> Floats:
        """The middle of each facet, moved onto its surface."""
        return self._projected(self._corners.mean(axis=1), np.arange(len(self._cells))[:, None])

    def holds_clearly(self, points: Floats) -> Flags:
        """Tell which points are within it, and farther from its facets than any surface is."""
        margin = np.full(points.shape[1], _CLEAR * max(self.sag, self._tolerance))
        return Faceted.inside(self, points, margin, outward=False)

    def _chords(self) -> tuple[Floats, Ints]:
        """Return a 2-D boundary with its arcs as a few chords, and a facet that each replaces."""
        vertex = self._ridges[:, 0]
        turns = np.arctan2(self._normals[:, 1], self._normals[:, 0]) / (2 * np.pi)
        sectors = np.round(turns * _CHORDS) % _CHORDS
        first, second = self._pairs.T
        idle = ~self._sharp & (self._surface[first] >= 0) & (sectors[first] == sectors[second])
        idle &= self._labels[first] == self._labels[second]
        chord = components(self._pairs[idle], len(sectors))
        corners = np.empty((chord.max() + 1, 2, 2))
        for end, ends in enumerate(self._cells.T):
            stays = ~np.isin(ends, vertex[idle])
            corners[chord[stays], end] = self.true_vertices[ends[stays]]
        return corners, np.unique(chord, return_index=True)[1]

    def _bulges(self, corners: Floats) -> Floats:
        """Return how far the middle of each triangle's sides is from the true edge or surface."""
        straight = middles(corners).reshape(-1, 3)
        facets = np.full((len(straight), 2), -1)
        facets[:, 0] = np.arange(len(straight)) // 3
        for own, other in (self._sides[self._sharp].T, self._sides[self._sharp, ::-1].T):
            facets[own, 1] = other // 3
        return (self._projected(straight, facets) - straight).reshape(corners.shape)

    def _radii(self, corners: Floats, facets: Ints) -> Floats:
        """Return about the least radius of curvature on each of these facets."""
        around = np.repeat(facets, corners.shape[1])[:, None]
        normals = self._heights(corners.reshape(len(around), -1), around)[1].reshape(corners.shape)
        lengths, turns = (
            np.linalg.norm(each - np.roll(each, 1, axis=1), axis=2) for each in (corners, normals)
        )
        return np.where(turns > _TANGENT, lengths / turns.clip(TINY), np.inf).min(axis=1)

    def skin(self) -> Skin:
        if not self._surfaces:
            return super().skin()
        if len(self.low) == 2:
            corners, facets = self._chords()
            bulges = np.zeros((len(facets), 1, 2))
        else:
            corners = self.true_vertices[self._cells]
            facets = np.arange(len(corners))
            bulges = self._bulges(corners)
        is_stretched = bulges.any(axis=(1, 2))

        def stretched(points: Floats, which: Ints) -> Floats:
            rows = np.flatnonzero(is_stretched[which])
            points = points.copy()
            shares = barycentric(corners[which[rows]], points[rows])
            points[rows] += bulged(bulges[which[rows]], shares)
            return points

        def cast(points: Floats, which: Ints) -> Floats:
            return self._projected(stretched(points, which), facets[which, None])

        def rim(points: Floats, which: Ints) -> Rim:
            return self._on_facets(stretched(points, which), facets[which])

        is_moved = is_stretched | (self._surface[facets] >= 0)
        radii = np.where(is_moved, self._radii(corners, facets), 0.0)
        normals = np.where(is_moved[:, None], unit_normals(corners), self.body.normals[facets])
        return Skin(corners, normals, radii, cast, rim)
