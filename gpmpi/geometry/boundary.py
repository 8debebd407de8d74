"""A region's boundary as cells, and the parts that points on it belong to. Not collective."""

from collections.abc import Callable, Sequence

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, Ints, scramble, starts
from gpmpi.geometry.cells import Cells
from gpmpi.geometry.gauss import Pieces
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.shapes import Rim, Skin, Solid
from gpmpi.geometry.zones import INNER

type Selector = Callable[[Floats], Flags]

BEHIND = 3.0  # Roundings: how far within a surface a branch is tested, since it may change on it.
# Of an interval: beyond rounding, and within any piece that points could resolve.
_BEHIND_AN_END = 5e-6


def zones_across(region: Region, places: Floats, normals: Floats) -> Indices:
    """Return the zone that lies just beyond each place, perhaps across a period; or -1."""
    beyond = places + normals * region.zones.step.max()
    wrapped = region.low + (beyond - region.low) % (region.high - region.low)
    return region.zones.plainly(np.where(region.periodic, wrapped, beyond))


def _interfaces_at(region: Region, zone: int, probes: Floats, normals: Floats) -> Indices:
    """Return the part of the interface at each probe, or -1 unless the zone owns one there."""
    parts = np.full(len(region.zones) + 1, -1, np.int32)
    for part, (later, earlier) in enumerate(region.interfaces, region.first_interface):
        if later == zone:
            parts[earlier] = part
    return parts[zones_across(region, probes, normals)]


def joined_parts(region: Region) -> list[int]:
    return [region.parts.index(name) for name in region.joined]


def labelled(region: Region, rim: Rim, selectors: Sequence[Selector], surface: int = 0) -> Samples:
    """Give each side to the first part that selects it, and drop the sides that bound nothing.

    The rim is on one of the region's ``surface``s. If that is a hole, its normals are turned round.
    A point on an interface that another zone owns loses all its sides. The rim is changed in place.
    """
    samples = rim.samples
    hole_part = region.surfaces[surface][1] if surface else None
    if hole_part is not None:
        samples.parts[samples.parts >= 0] = hole_part
        samples.normals[:] *= -1
    point, side = np.nonzero(samples.parts >= 0)
    probes = rim.probes[point, side]
    normals = samples.normals[point, side]
    own = samples.parts[point, side]
    is_joined = np.isin(own, joined_parts(region))
    dead = np.zeros(len(own), bool)
    if region.holes:
        dead |= ~region.contains(samples.coordinates)[point]
    if region.holes and len(region.names) == 1:
        # Intervals are not carved, so an end that a hole just covers is found by looking behind it.
        behind = probes - _BEHIND_AN_END * (region.high - region.low) * normals
        dead |= ~region.inside(behind, np.zeros(1), outward=True)
    parts = own.copy()
    for part, selects in reversed(list(enumerate(selectors, region.first_selected))):
        parts = np.where(selects(probes), part, parts)
    parts[is_joined] = -1
    if len(region.zones) > 1:
        samples.zones[:] = surface
        inner = np.flatnonzero(is_joined | (own == INNER))
        parts[inner] = _interfaces_at(region, surface, probes[inner], normals[inner])
        dead |= np.isin(point, point[(own == INNER) & (parts < 0)])
    samples.parts[point, side] = np.where(dead, -1, parts)
    return samples.tidied()


def branch_codes(branches: Sequence[Selector], points: Floats) -> Ints:
    """Return a hash of which of the conditions hold at each point."""
    codes = np.zeros(len(points), np.int64)
    for branch in branches:
        codes = scramble(codes + branch(points))
    return codes


def simplex_cells(corners: Floats) -> Floats:
    """Return the corners of cells, given those of segments or triangles: shape (n, 2 or 3, d).

    A triangle's first axis runs along its shortest side, so that a needle is cut only across.
    """
    if corners.shape[1] < 3:
        return corners
    shortest = np.linalg.norm(np.roll(corners, -1, axis=1) - corners, axis=2).argmin(axis=1)
    order = (shortest[:, None] + np.array([0, 2, 1, 2])) % 3
    return np.take_along_axis(corners, order[..., None], axis=1)


def _box_faces(region: Region) -> Cells:
    """Return a cell for each face, tagged with its part."""
    (corners,) = Cells.of_box(region.low, region.high).corners
    faces = [
        corners[corners[:, axis] == end[axis]]
        for axis in range(len(region.names))
        for end in (region.low, region.high)
    ]
    return Cells.of(np.array(faces), np.arange(len(faces)))


class Boundary:
    """The ``cells`` that cover the boundary of any region but a point cloud, on every rank.

    They are tagged with their facets. A ``skin`` lists those, unless the region is an interval or a
    plain box.
    """

    def __init__(self, region: Region, selectors: Sequence[Selector]) -> None:
        self.region = region
        self.selectors = selectors
        self.skin: Skin | None = None
        self._ends: Samples | None = None
        if len(region.names) == 1:
            by_surface = [self.on(k, solid.corners()) for k, solid in enumerate(self.solids)]
            self._ends = ends = Samples.joined(by_surface)
            self._surfaces = ends.zones
            self.cells = Cells.of(ends.coordinates[:, None], np.arange(len(ends.parts)))
        elif region.is_box and not region.holes and len(region.zones) == 1:
            self.cells = _box_faces(region)
        else:
            self._skins = [solid.skin() for solid in self.solids]
            counts = np.array([len(skin.radii) for skin in self._skins])
            self._first_facets = starts(counts)
            self._surfaces = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
            self.skin = self._whole_skin()
            corners = simplex_cells(self.skin.corners)
            self.cells = Cells.of(corners, np.arange(len(corners)))

    @property
    def solids(self) -> list[Solid]:
        return [solid for solid, _ in self.region.surfaces]

    def on(self, surface: int, rim: Rim) -> Samples:
        """Return the points of a rim on one of the region's surfaces, with their parts."""
        return labelled(self.region, rim, self.selectors, surface)

    def _whole_skin(self) -> Skin:
        signs = [1 if hole is None else -1 for _, hole in self.region.surfaces]
        normals = [sign * skin.normals for sign, skin in zip(signs, self._skins, strict=True)]
        return self._skins[0]._replace(
            corners=np.concatenate([skin.corners for skin in self._skins]),
            normals=np.concatenate(normals),
            radii=np.concatenate([skin.radii for skin in self._skins]),
            cast=self.cast,
        )

    def _on_box(self, points: Floats, faces: Ints) -> Samples:
        normals = np.eye(points.shape[1])[faces // 2] * (2 * (faces[:, None] % 2) - 1)
        return labelled(self.region, Rim.smooth(points, normals, faces), self.selectors)

    def samples(self, points: Floats, facets: Ints) -> Samples:
        """Move points on the cells onto the boundary, and give each its part, which may be -1."""
        if self._ends is not None:
            return self._ends.subset(facets)
        if self.skin is None:
            return self._on_box(points, facets)
        result = Samples.inside(points.copy(), np.arange(len(points)), self.zones_of(facets))
        surfaces = self._surfaces[facets]
        for k in np.unique(surfaces).tolist():
            rows = np.flatnonzero(surfaces == k)
            rim = self._skins[k].rim(points[rows], facets[rows] - self._first_facets[k])
            rim.probes[:] = rim.samples.coordinates[:, None]
            found = self.on(k, rim)
            result.coordinates[rows] = found.coordinates
            result.parts[rows] = found.parts
            result.normals[rows] = found.normals
        return result

    def pieces(self, branches: Sequence[Selector]) -> Pieces | None:
        """Return what numbers the pieces that parts and ``branches`` cut the cells into, if any."""
        region = self.region
        # One facet may then face several zones.
        may_face_more = len(region.zones) > (1 if region.periodic.any() else 2)
        if not (self.selectors or branches or may_face_more):
            return None

        def numbered(points: Floats, facets: Ints) -> Ints:
            samples = self.samples(points, facets)
            behind = samples.coordinates - BEHIND * region.rounding * samples.normals[:, 0]
            return samples.parts[:, 0] + branch_codes(branches, behind)

        return numbered

    def cast(self, points: Floats, facets: Ints) -> Floats:
        """Move points on the cells onto the boundary."""
        points = points.copy()
        if self.skin is not None:
            curved = np.flatnonzero(self.skin.radii[facets] > 0)
            surfaces = self._surfaces[facets[curved]]
            for k in np.unique(surfaces).tolist():
                rows = curved[surfaces == k]
                own = facets[rows] - self._first_facets[k]
                points[rows] = self._skins[k].cast(points[rows], own)
        return points

    def zones_of(self, facets: Ints) -> Indices:
        """Return the zone that each facet bounds."""
        if len(self.region.zones) == 1:
            return np.zeros(len(facets), np.int32)
        return self._surfaces[facets]
