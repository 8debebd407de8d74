"""What is left of a shape where holes cut its boundary or each other, in 2 or 3 dimensions.

A Boolean difference of polyhedra finds the faces that are left, and the edges and corners where
they meet. A ball takes part as a polyhedron, and points on it are then moved to the true sphere.
All of it is done within a window (see ``windows.py``), and none of it is collective.
"""

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.ball import SKIN_SEGMENTS
from gpmpi.geometry.booleans import difference
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.polyhedra import Polyhedron, components, unit_normals
from gpmpi.geometry.shapes import Envelopes, Rim, Shape, Skin, Solid
from gpmpi.geometry.windows import clipped, padded, tolerance

# Of the window: how much of the outer shape, and of a hole, is kept beyond it. A hole keeps more,
# so that clipping it leaves nothing of the outer shape behind.
_OUTER_PADDING = 0.05
_HOLE_PADDING = 0.1
_NEWTON_STEPS = 8  # From an error of 1e-3, and slowly where surfaces meet at a small angle.
_SETTLED = 1e-4  # Of the tolerance: a point this near to its surfaces is on them up to rounding.
_TANGENT = 1e-4  # Surfaces that meet at a smaller angle count as one.
_RADIUS_ROUNDING = 8  # In last places of a radius: the error of a height above its sphere.
_MOST_SHRINKS = 60  # Each at least halves the window along an axis.
EMPTY = "The domain is empty, or fills less than 1/4000 of its bounding box. Check its holes."


def _remainder(outer: Solid, holes: dict[int, Solid], window: Floats) -> Polyhedron:
    """Return a polyhedron that holds the outer shape less the holes, labelled by their keys."""
    hole_window = padded(window, _HOLE_PADDING)
    cutters = []
    for label, hole in holes.items():
        cutter = clipped(hole.polyhedron(hole_window, covering=False), hole_window)
        if len(cutter.cells):
            cutters.append(cutter._replace(labels=np.full(len(cutter.cells), label)))
    outer_window = padded(window, _OUTER_PADDING)
    body = clipped(outer.polyhedron(outer_window, covering=True), outer_window)
    if cutters and len(body.cells):
        body = difference(body, cutters, tolerance(window, [outer, *holes.values()]))
    if len(body.cells) == 0:
        raise InputError(EMPTY)
    return body


def _ends_left(holes: list[Solid], window: Floats) -> Floats:
    """Return the first and the last point of an interval that no hole covers."""
    low, high = window[:, 0]
    slack = tolerance(window, holes)
    for hole in sorted(holes, key=lambda hole: hole.low[0]):
        if hole.low[0] <= low + slack:
            low = max(low, hole.high[0])
    for hole in sorted(holes, key=lambda hole: -hole.high[0]):
        if hole.high[0] >= high - slack:
            high = min(high, hole.low[0])
    if low >= high:
        raise InputError(EMPTY)
    return np.array([[low], [high]])


def shrunk_window(outer: Solid, holes: list[Solid], window: Floats, fixed: Flags) -> Floats:
    """Shrink the window to what the holes leave, for as long as that halves it along some axis.

    The ``fixed`` axes keep their extent. Raises InputError if nothing is left.
    """
    for _ in range(_MOST_SHRINKS):
        if len(fixed) == 1:
            left = _ends_left(holes, window)
        else:
            left = _remainder(outer, dict(enumerate(holes)), window).bounds
        left = np.where(fixed, window, left.clip(*window))
        if (np.ptp(left, axis=0) > np.ptp(window, axis=0) / 2).all():
            break
        window = left
    return window


def _enclosing_ball(shape: Solid) -> tuple[Floats, float]:
    diagonal = float(np.linalg.norm(shape.high - shape.low))
    return shape.sphere() or ((shape.low + shape.high) / 2, diagonal / 2)


def stand_clear(outer: Shape, holes: list[Solid], window: Floats) -> Flags:
    """Tell which holes certainly lie within the outer shape, and touch neither it nor another."""
    gap = 2 * tolerance(window, [outer, *holes])
    low = np.array([hole.low for hole in holes]) - gap
    high = np.array([hole.high for hole in holes]) + gap
    balls = [_enclosing_ball(hole) for hole in holes]
    centres = np.array([centre for centre, _ in balls])
    radii = np.array([radius for _, radius in balls]) + gap
    boxes_meet = ((low[:, None] <= high) & (high[:, None] >= low)).all(axis=2)
    balls_meet = np.linalg.norm(centres[:, None] - centres, axis=2) <= radii[:, None] + radii
    alone = (boxes_meet & balls_meet).sum(axis=1) == 1
    return alone & outer.surrounds(Envelopes(low, high, centres, radii))


class Carved(Faceted):
    """The outer shape less some holes, each of which is keyed by its place in ``parts``.

    It is for placing points, which lie on the true spheres; ``inside`` goes by the polyhedron.
    Raises InputError if nothing is left.
    """

    def __init__(
        self, outer: Solid, holes: dict[int, Solid], parts: list[str], window: Floats
    ) -> None:
        super().__init__(_remainder(outer, holes, window), parts)
        self._centres = np.zeros((len(parts), len(self.low)))
        self._radii = np.zeros(len(parts))  # Zero for a flat part, and negative for a hole.
        for label, shape in {0: outer, **holes}.items():
            if sphere := shape.sphere():
                centre, radius = sphere
                self._centres[label] = centre
                self._radii[label] = -radius if label in holes else radius
        rounding = _RADIUS_ROUNDING * np.spacing(np.abs(self._radii).max())
        self._slack = tolerance(window, [outer, *holes.values()]) + rounding

    def _chords(self) -> tuple[Floats, Ints]:
        """Return a 2-D boundary with its arcs as a few chords, and a facet that each replaces."""
        labels = self.body.labels
        vertex = self._ridges[:, 0]
        spokes = self._corners.mean(axis=1) - self._centres[labels]
        turns = np.arctan2(spokes[:, 1], spokes[:, 0]) / (2 * np.pi)
        sectors = np.floor(turns * SKIN_SEGMENTS[2])
        first, second = self._pairs.T
        idle = ~self._sharp & (self._radii[labels[first]] != 0)
        idle &= (sectors[first] == sectors[second]) & (labels[first] == labels[second])
        chord = components(self._pairs[idle], len(labels))

        vertices = self._vertices.copy()
        vertices[vertex] = self._projected(vertices[vertex], self._pairs)
        corners = np.empty((chord.max() + 1, 2, 2))
        for end, ends in enumerate(self._cells.T):
            stays = ~np.isin(ends, vertex[idle])
            corners[chord[stays], end] = vertices[ends[stays]]
        return corners, np.unique(chord, return_index=True)[1]

    def skin(self) -> Skin:
        corners = self._corners
        facets = np.arange(len(corners))
        if len(self.low) == 2 and self._radii.any():
            corners, facets = self._chords()
        labels = self.body.labels[facets]
        radii = np.abs(self._radii[labels])
        normals = np.where(radii[:, None] > 0, unit_normals(corners), self.body.normals[facets])

        def rim(coordinates: Floats, which: Ints) -> Rim:
            return self._on_facets(coordinates, facets[which])

        return Skin(corners, normals, self._centres[labels], radii, rim)

    def _heights(self, points: Floats, facets: Ints) -> tuple[Floats, Floats]:
        """Return a point's height above the true surface of each of its facets, and the normal."""
        labels = self.body.labels[facets]
        radii = self._radii[labels]
        normals = self.body.normals[facets]
        heights = ((points[:, None] - self._corners[facets, 0]) * normals).sum(axis=2)
        curved = radii != 0
        spokes = (points[:, None] - self._centres[labels])[curved]
        distances = np.linalg.norm(spokes, axis=1) * np.sign(radii[curved])
        heights[curved] = distances - radii[curved]
        normals[curved] = spokes / distances[:, None]
        present = facets >= 0
        return heights * present, normals * present[..., None]

    def _projected(self, points: Floats, facets: Ints) -> Floats:
        """Move points to where the true surfaces of their facets meet, by Newton's method."""
        if facets.shape[1] == 1:
            heights, normals = self._heights(points, facets)
            return points - heights * normals[:, 0]
        points = points.copy()
        rows = np.arange(len(points))
        for _ in range(_NEWTON_STEPS):
            heights, normals = self._heights(points[rows], facets[rows])
            unsettled = (np.abs(heights) > _SETTLED * self._slack).any(axis=1)
            rows = rows[unsettled]
            steps = np.linalg.pinv(normals[unsettled], _TANGENT) @ heights[unsettled, :, None]
            points[rows] -= steps[:, :, 0]
        return points

    def _rim(self, coordinates: Floats, facets: Ints) -> Rim:
        samples, probes = super()._rim(coordinates, facets)
        curved = (self._radii[self.body.labels[facets]] != 0) & (facets >= 0)
        rows = np.flatnonzero(curved.any(axis=1))
        facets = facets[rows]
        points = self._projected(coordinates[rows], facets)
        heights, normals = self._heights(points, facets)
        shifts = points - coordinates[rows]
        for side in range(facets.shape[1]):
            probes[rows, side] = self._projected(probes[rows, side] + shifts, facets[:, [side]])
        # Polyhedra can meet where the spheres that they stand for do not.
        met = (np.abs(heights) <= self._slack).all(axis=1)
        samples.parts[rows[~met]] = -1
        samples.coordinates[rows[met]] = points[met]
        samples.normals[rows, : facets.shape[1]] = normals
        return Rim(samples, probes)
