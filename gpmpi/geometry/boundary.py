"""A region's boundary as cells, and the parts that points on it belong to. Not collective."""

from collections.abc import Callable, Sequence

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints, scramble, starts
from gpmpi.geometry.cells import Cells
from gpmpi.geometry.gauss import Pieces
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.shapes import Rim, Skin, Solid

type Selector = Callable[[Floats], Flags]

# Of an interval: beyond rounding, and within any piece that points could resolve.
_BEHIND_AN_END = 5e-6


def labelled(
    region: Region, rim: Rim, selectors: Sequence[Selector], hole_part: int | None = None
) -> Samples:
    """Give each side to the first part that selects it, and drop the sides that bound nothing.

    If the rim is that of a hole, its normals are turned round. The rim is changed in place.
    """
    samples = rim.samples
    if hole_part is not None:
        samples.parts[samples.parts >= 0] = hole_part
        samples.normals[:] *= -1
    point, side = np.nonzero(samples.parts >= 0)
    probes = rim.probes[point, side]
    parts = samples.parts[point, side]
    dead = np.isin(parts, [region.parts.index(name) for name in region.joined])
    if region.holes:
        dead |= ~region.contains(samples.coordinates)[point]
    if region.holes and len(region.names) == 1:
        # Intervals are not carved, so an end that a hole just covers is found by looking behind it.
        depth = _BEHIND_AN_END * (region.high - region.low)
        behind = probes - depth * samples.normals[point, side]
        dead |= ~region.inside(behind, np.zeros(1), outward=True)
    first_selected = len(region.parts) - len(selectors)
    for part, selects in reversed(list(enumerate(selectors, first_selected))):
        parts = np.where(selects(probes), part, parts)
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
            ends = Samples.joined([self.on(k, s.corners()) for k, s in enumerate(self.solids)])
            self._ends = ends
            self.cells = Cells.of(ends.coordinates[:, None], np.arange(len(ends.parts)))
        elif region.is_box and not region.holes:
            self.cells = _box_faces(region)
        else:
            self._skins = [solid.skin() for solid in self.solids]
            self._first_facets = starts(np.array([len(skin.radii) for skin in self._skins]))
            self.skin = self._whole_skin()
            corners = simplex_cells(self.skin.corners)
            self.cells = Cells.of(corners, np.arange(len(corners)))

    @property
    def solids(self) -> list[Solid]:
        return [solid for solid, _ in self.region.surfaces]

    def on(self, surface: int, rim: Rim) -> Samples:
        """Return the points of a rim on one of the region's surfaces, with their parts."""
        return labelled(self.region, rim, self.selectors, self.region.surfaces[surface][1])

    def _whole_skin(self) -> Skin:
        outer, *holes = self._skins
        turned = [outer, *(skin._replace(normals=-skin.normals) for skin in holes)]
        arrays = zip(*(skin[:-1] for skin in turned), strict=True)
        corners, normals, centres, radii = map(np.concatenate, arrays)
        return Skin(corners, normals, centres, radii, outer.rim)

    def _on_box(self, points: Floats, faces: Ints) -> Samples:
        normals = np.eye(points.shape[1])[faces // 2] * (2 * (faces[:, None] % 2) - 1)
        return labelled(self.region, Rim.smooth(points, normals, faces), self.selectors)

    def samples(self, points: Floats, facets: Ints) -> Samples:
        """Move points on the cells onto the boundary, and give each its part, which may be -1."""
        if self._ends is not None:
            return self._ends.subset(facets)
        if self.skin is None:
            return self._on_box(points, facets)
        result = Samples.inside(points.copy(), np.arange(len(points)))
        surfaces = np.searchsorted(self._first_facets, facets, side="right") - 1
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
        if not (self.selectors or branches):
            return None

        def numbered(points: Floats, facets: Ints) -> Ints:
            samples = self.samples(points, facets)
            return samples.parts[:, 0] + branch_codes(branches, samples.coordinates)

        return numbered

    def shadows(self, points: Floats, facets: Ints) -> tuple[Floats, Floats, Floats]:
        """For points on facets that stand for a sphere, return how they are cast onto it.

        That is the way from the centre to each, the factor that takes it to the sphere, and the
        cosine between it and the facet's normal. A flat facet has 1 for both.
        """
        ones = np.ones(len(points))
        if self.skin is None:
            return points, ones, ones
        spokes = points - self.skin.centres[facets]
        radii = self.skin.radii[facets]
        lengths = np.where(radii > 0, np.linalg.norm(spokes, axis=1), 1.0)
        cosines = (spokes * self.skin.normals[facets]).sum(axis=1) / lengths
        return (
            spokes,
            np.where(radii > 0, radii / lengths, ones),
            np.where(radii > 0, cosines, ones),
        )
