"""What is left of a shape where holes cut its boundary or each other, in 2 or 3 dimensions.

A Boolean difference of polyhedra finds the faces that are left, and the edges and corners where they meet. A ball
takes part as a polyhedron, and points on it are then moved to the true sphere. A window is a box that holds the
domain, given as two rows; only the piece of a shape near it is ever used, so the work does not grow with the shape.
"""

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.booleans import difference, intersection
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.polyhedra import Polyhedron, cuboid, turned
from gpmpi.geometry.shapes import ARITHMETIC, Ball, Rim, Shape

_EXACT = 1e-9  # Of the window: typed faces that are nearer than this are meant to coincide.
_COARSEST = 1e-4  # Of the window: no file's rounding excuses a thicker film.
_OVERSIZED = (
    10  # In windows. A shape's own tolerances, which go by its size, are too coarse beyond this.
)
_SEGMENTS = {
    2: 512,
    3: 96,
}  # Around a circle and a sphere, which are then right to 2e-5 and 1e-3 of the radius.
_LENS = (
    3  # In radii of the window: the radius and depth of the piece that stands for a larger ball.
)
_NEWTON_STEPS = 8  # From an error of 1e-3, and slowly where surfaces meet at a small angle.
_SETTLED = 1e-4  # Of the tolerance: a point this near to its surfaces is on them up to rounding.
_TANGENT = 1e-4  # Surfaces that meet at a smaller angle count as one.
_MOST_SHRINKS = 60  # Each at least halves the window along an axis.
EMPTY = "The domain is empty, or fills less than 1/4000 of its bounding box. Check its holes."


def _padded(window: Floats, share: float) -> Floats:
    return window + np.array([[-share], [share]]) * np.ptp(window, axis=0)


def _tolerance(window: Floats, shapes: list[Shape]) -> float:
    """Return the distance within which faces coincide. It goes by the shortest axis, since another may be a time."""
    size = np.ptp(window, axis=0).min()
    rounding = max([ARITHMETIC, *(shape.precision for shape in shapes)]) * np.abs(window).max()
    return float(_EXACT * size + min(2 * rounding, _COARSEST * size))


def _unit_sphere(dimension: int) -> tuple[Floats, Ints]:
    count = _SEGMENTS[dimension]
    if dimension == 2:
        numbers = np.arange(count)
        angles = 2 * np.pi * numbers / count
        return np.column_stack([np.cos(angles), np.sin(angles)]), np.column_stack(
            [numbers, np.roll(numbers, -1)]
        )
    from manifold3d import Manifold

    mesh = Manifold.sphere(1.0, count).to_mesh64()
    return np.array(mesh.vert_properties), np.array(mesh.tri_verts, np.int64)


def _inscribed(centre: Floats, radius: float, window: Floats) -> Polyhedron:
    """Return a polyhedron that is a close fit within the ball, inside the window."""
    directions, cells = _unit_sphere(len(centre))
    way = window.mean(axis=0) - centre
    reach = float(np.linalg.norm(np.ptp(window, axis=0))) / 2
    if np.linalg.norm(way) + reach < radius:
        return cuboid(*_padded(window, 1.0))
    if radius < (_LENS + 1) * reach:
        return Polyhedron.of(centre + radius * directions, cells)
    # Half of the directions cover the cap that faces the window, and the others close it from behind.
    axes = np.linalg.svd(way[None])[2]
    axes[0] *= np.sign(axes[0] @ way)
    sideways = _LENS * reach * directions[:, 1:]
    heights = np.sqrt(radius**2 - np.square(sideways).sum(axis=1)) + _LENS * reach * np.minimum(
        directions[:, 0], 0
    )
    return Polyhedron.of(
        centre + np.column_stack([heights, sideways]) @ axes, turned(cells, np.linalg.det(axes) < 0)
    )


def _circumscribed(ball: Ball, window: Floats) -> Polyhedron:
    inner = _inscribed(ball.centre, ball.radius, window)
    centres = inner.corners.mean(axis=1)
    heights = ((centres - ball.centre) * inner.normals).sum(axis=1)
    # A lens has a back, which is not meant to follow the sphere.
    near = np.linalg.norm(centres - window.mean(axis=0), axis=1) < 0.75 * np.linalg.norm(
        np.ptp(window, axis=0)
    )
    sag = (ball.radius - heights[near & (heights > 0)]).max(initial=0.0)
    return _inscribed(ball.centre, ball.radius + 1.1 * sag, window)


def _within(body: Polyhedron, window: Floats) -> Polyhedron:
    low, high = body.bounds
    if (low >= window[0]).all() and (high <= window[1]).all():
        return body
    box = cuboid(*window)
    return intersection(body, box._replace(labels=0 * box.labels), _tolerance(window, []))


def trimmed(shape: Shape, window: Floats) -> Shape:
    """Return a shape that is the same in and around the window, but not very much larger."""
    oversized = (shape.high - shape.low).max() > _OVERSIZED * np.ptp(window, axis=0).max()
    if not isinstance(shape, Faceted) or not oversized or shape.flaw:
        return shape
    body = _within(shape.body, _padded(window, 1.0))
    return Faceted(body, shape.parts, shape.precision) if len(body.cells) else shape


def _remainder(outer: Shape, holes: dict[int, Shape], window: Floats) -> Polyhedron:
    """Return a polyhedron that holds the outer shape less the holes. A hole's facets get its key as their label."""
    inner_window = _padded(window, 0.05)
    outer_window = _padded(
        window, 0.1
    )  # Larger, so that trimming a hole leaves nothing of the outer shape behind.
    cutters = []
    for label, hole in holes.items():
        whole = (
            _inscribed(hole.centre, hole.radius, outer_window)
            if isinstance(hole, Ball)
            else _body(hole)
        )
        cutter = _within(whole, outer_window)
        if len(cutter.cells):
            cutters.append(cutter._replace(labels=np.full(len(cutter.cells), label)))
    body = _within(
        _circumscribed(outer, inner_window) if isinstance(outer, Ball) else _body(outer),
        inner_window,
    )
    if cutters and len(body.cells):
        body = difference(body, cutters, _tolerance(window, [outer, *holes.values()]))
    if len(body.cells) == 0:
        raise InputError(EMPTY)
    return body


def _body(shape: Shape) -> Polyhedron:
    assert isinstance(shape, Faceted)
    return shape.body


def _ends_left(holes: list[Shape], window: Floats) -> Floats:
    """Return the first and the last point of an interval that no hole covers."""
    low, high = window[:, 0]
    tolerance = _tolerance(window, holes)
    for hole in sorted(holes, key=lambda hole: hole.low[0]):
        if hole.low[0] <= low + tolerance:
            low = max(low, hole.high[0])
    for hole in sorted(holes, key=lambda hole: -hole.high[0]):
        if hole.high[0] >= high - tolerance:
            high = min(high, hole.low[0])
    if low >= high:
        raise InputError(EMPTY)
    return np.array([[low], [high]])


def shrunk_window(outer: Shape, holes: list[Shape], window: Floats, fixed: Flags) -> Floats:
    """Shrink the window to what the holes leave, if that halves it along some axis, except along ``fixed`` axes."""
    for _ in range(_MOST_SHRINKS):
        left = (
            _ends_left(holes, window)
            if len(fixed) == 1
            else _remainder(outer, dict(enumerate(holes)), window).bounds
        )
        left = np.where(fixed, window, left.clip(*window))
        if (np.ptp(left, axis=0) > np.ptp(window, axis=0) / 2).all():
            break
        window = left
    return window


def _enclosing_ball(shape: Shape) -> tuple[Floats, float]:
    if isinstance(shape, Ball):
        return shape.centre, shape.radius
    return (shape.low + shape.high) / 2, float(np.linalg.norm(shape.high - shape.low)) / 2


def stand_clear(outer: Shape, is_box: bool, holes: list[Shape], window: Floats) -> Flags:
    """Tell which holes certainly lie within the outer shape, and touch neither it nor another hole."""
    gap = 2 * _tolerance(window, [outer, *holes])
    low = np.array([hole.low for hole in holes]) - gap
    high = np.array([hole.high for hole in holes]) + gap
    centres, radii = map(np.array, zip(*map(_enclosing_ball, holes), strict=True))
    radii = radii + gap
    boxes_meet = ((low[:, None] <= high) & (high[:, None] >= low)).all(axis=2)
    balls_meet = np.linalg.norm(centres[:, None] - centres, axis=2) <= radii[:, None] + radii
    alone = (boxes_meet & balls_meet).sum(axis=1) == 1
    if is_box:
        return alone & ((low > outer.low) & (high < outer.high)).all(axis=1)
    if isinstance(outer, Ball):
        return alone & (np.linalg.norm(centres - outer.centre, axis=1) + radii < outer.radius)
    return (
        alone
        & outer.inside(centres, np.zeros(low.shape[1]), True)
        & ~outer.near(centres, radii, False)
    )


class Carved(Faceted):
    """The boundary of the outer shape less some holes, each under its place in ``parts``. It is for placing points."""

    def __init__(
        self, outer: Shape, holes: dict[int, Shape], parts: list[str], window: Floats
    ) -> None:
        super().__init__(_remainder(outer, holes, window), parts)
        self._centres = np.zeros((len(parts), len(self.low)))
        self._radii = np.zeros(len(parts))  # Zero for a flat part, and negative for a hole.
        for label, shape in {0: outer, **holes}.items():
            if isinstance(shape, Ball):
                self._centres[label] = shape.centre
                self._radii[label] = -shape.radius if label in holes else shape.radius
        self._slack = _tolerance(window, [outer, *holes.values()]) + 8 * np.spacing(
            np.abs(self._radii).max()
        )

    def _heights(self, points: Floats, facets: Ints) -> tuple[Floats, Floats]:
        """Return how far outside the true surface of each of its facets a point is, and the normal there."""
        labels = self.body.labels[facets]
        radii = self._radii[labels]
        normals = self.body.normals[facets]
        heights = ((points[:, None] - self._corners[facets, 0]) * normals).sum(axis=2)
        curved = radii != 0
        spokes = (points[:, None] - self._centres[labels])[curved]
        distances = np.linalg.norm(spokes, axis=1) * np.sign(radii[curved])
        heights[curved] = distances - radii[curved]
        normals[curved] = spokes / distances[:, None]
        return heights * (facets >= 0), normals * (facets >= 0)[..., None]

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
            points[rows] -= (
                np.linalg.pinv(normals[unsettled], _TANGENT) @ heights[unsettled, :, None]
            )[:, :, 0]
        return points

    def _rim(self, coordinates: Floats, facets: Ints) -> Rim:
        samples, probes = rim = super()._rim(coordinates, facets)
        rows = np.flatnonzero(
            ((self._radii[self.body.labels[facets]] != 0) & (facets >= 0)).any(axis=1)
        )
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
        return rim
