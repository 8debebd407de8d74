"""Intervals, discs and balls, which answer exactly, and the polyhedra that stand for them."""

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.facets import FACING, TINY
from gpmpi.geometry.polyhedra import Polyhedron, cuboid, turned
from gpmpi.geometry.shapes import (
    ARITHMETIC,
    Envelopes,
    Face,
    Path,
    Rim,
    Skin,
    Solid,
    Surface,
    Walls,
)
from gpmpi.geometry.windows import padded

# Around a circle and a sphere, which are then right to 2e-5 and 1e-3 of the radius.
_SEGMENTS = {2: 512, 3: 96}
# Likewise for a skin. What lies between it and the sphere is integrated too, up to 0.5 % and 5 % of
# the radius beyond the domain.
_SKIN_SEGMENTS = {2: 32, 3: 16}
# In radii of the window: the radius and depth of the piece that stands for a larger ball.
_LENS = 3
# In diagonals of the window: facets this near its middle are on a lens's front, not on its back.
_LENS_FRONT = 0.75
# A polyhedron's sag grows with its radius, so one that must cover the ball grows by a little more.
_SAG_ALLOWANCE = 1.1


def unit_sphere(dimension: int, count: int) -> tuple[Floats, Ints]:
    """Return the vertices and cells of a polyhedron inscribed in the unit circle or sphere."""
    if dimension == 2:
        numbers = np.arange(count)
        angles = 2 * np.pi * numbers / count
        vertices = np.column_stack([np.cos(angles), np.sin(angles)])
        return vertices, np.column_stack([numbers, np.roll(numbers, -1)])
    from manifold3d import Manifold

    mesh = Manifold.sphere(1.0, count).to_mesh64()
    return np.array(mesh.vert_properties), np.array(mesh.tri_verts, np.int64)


def _inscribed(centre: Floats, radius: float, window: Floats) -> Polyhedron:
    """Return a polyhedron that is a close fit within the ball, inside the window."""
    directions, cells = unit_sphere(len(centre), _SEGMENTS[len(centre)])
    way = window.mean(axis=0) - centre
    reach = float(np.linalg.norm(np.ptp(window, axis=0))) / 2
    if np.linalg.norm(way) + reach < radius:
        return cuboid(*padded(window, 1.0))
    if radius < (_LENS + 1) * reach:
        return Polyhedron.of(centre + radius * directions, cells)
    # Half of the directions cover the cap that faces the window; the others close it from behind.
    axes = np.linalg.svd(way[None])[2]
    axes[0] *= np.sign(axes[0] @ way)
    sideways = _LENS * reach * directions[:, 1:]
    cap = np.sqrt(radius**2 - np.square(sideways).sum(axis=1))
    back = _LENS * reach * np.minimum(directions[:, 0], 0)
    vertices = centre + np.column_stack([cap + back, sideways]) @ axes
    return Polyhedron.of(vertices, turned(cells, np.linalg.det(axes) < 0))


def _circumscribed(centre: Floats, radius: float, window: Floats) -> Polyhedron:
    """Return a polyhedron that is a close fit around the ball, inside the window."""
    inner = _inscribed(centre, radius, window)
    middles = inner.corners.mean(axis=1)
    heights = ((middles - centre) * inner.normals).sum(axis=1)
    diagonal = np.linalg.norm(np.ptp(window, axis=0))
    front = np.linalg.norm(middles - window.mean(axis=0), axis=1) < _LENS_FRONT * diagonal
    sag = (radius - heights[front & (heights > 0)]).max(initial=0.0)
    return _inscribed(centre, radius + _SAG_ALLOWANCE * sag, window)


class _RoundHole(Walls):
    def __init__(self, centre: Floats, radius: float) -> None:
        self._centre = centre
        self._radius = radius

    def near(self, points: Floats, radius: Floats) -> Flags:
        return np.linalg.norm(points - self._centre, axis=1) < self._radius + radius

    def blocks(self, a: Floats, b: Floats) -> Flags:
        """A chord that misses the centre by m has normals at its ends of product 2 (m/r)² - 1."""
        step = b - a
        squared_length = np.maximum((step * step).sum(axis=1), TINY)
        along = np.clip(((self._centre - a) * step).sum(axis=1) / squared_length, 0, 1)
        miss = np.linalg.norm(a + along[:, None] * step - self._centre, axis=1)
        return miss < self._radius * np.sqrt((1 + FACING) / 2)


class Ball(Solid, Surface):
    """The points within ``radius`` of ``centre``, in 1 to 3 dimensions.

    Its boundary is one part, "surface". An interval may instead name ``parts``, and give in
    ``ends`` the places among them of its low and its high end.
    """

    def __init__(
        self,
        centre: Floats,
        radius: float,
        parts: list[str] | None = None,
        ends: Ints | None = None,
    ) -> None:
        self.centre = centre
        self.radius = radius
        self.parts = parts or ["surface"]
        self._ends = np.zeros(2, np.int64) if ends is None else ends
        self.low = centre - radius
        self.high = centre + radius

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        reach = margin.min(axis=-1) * (1 if outward else -1)
        return np.linalg.norm(points - self.centre, axis=1) <= self.radius + reach

    def walls(self) -> None:
        return None

    def hole_walls(self) -> Walls:
        return _RoundHole(self.centre, self.radius)

    def rounding(self, size: Floats) -> Floats:
        """A large ball's surface is found from its far centre, even where it passes the origin."""
        return ARITHMETIC * np.maximum(size, self.radius)

    def surrounds(self, bodies: Envelopes) -> Flags:
        return np.linalg.norm(bodies.centres - self.centre, axis=1) + bodies.radii < self.radius

    def enclosing_ball(self) -> tuple[Floats, float]:
        return self.centre, self.radius

    def heights(self, points: Floats, pieces: Ints) -> tuple[Floats, Floats]:
        spokes = points - self.centre
        distances = np.linalg.norm(spokes, axis=1).clip(TINY)
        return distances - self.radius, spokes / distances[:, None]

    @property
    def faces(self) -> list[Face]:
        return super().faces if len(self.centre) == 1 else [Face(0, self)]

    def polyhedron(self, window: Floats, covering: bool) -> Polyhedron:
        if len(self.centre) == 1:
            return cuboid(self.low, self.high)._replace(labels=self._ends)
        fit = _circumscribed if covering else _inscribed
        return fit(self.centre, self.radius, window)

    def skin(self) -> Skin:
        dimension = len(self.centre)
        directions, cells = unit_sphere(dimension, _SKIN_SEGMENTS[dimension])
        body = Polyhedron.of(self.centre + self.radius * directions, cells)
        radii = np.full(len(cells), self.radius)
        return Skin(body.corners, body.normals, radii, self._cast, self._beyond)

    def _cast(self, points: Floats, facets: Ints) -> Floats:
        return self.centre + self.radius * self.heights(points, facets)[1]

    def _beyond(self, points: Floats, facets: Ints) -> Rim:
        return self._rim(self.heights(points, facets)[1])

    def _rim(self, normals: Floats) -> Rim:
        parts = np.where(normals[:, 0] > 0, self._ends[1], self._ends[0])
        return Rim.smooth(self.centre + self.radius * normals, normals, parts)

    def corners(self) -> Rim:
        if len(self.centre) == 1:
            return self._rim(np.array([[-1.0], [1.0]]))
        return self._rim(np.empty((0, len(self.centre))))

    def _circle(self, t: Floats) -> Rim:
        angle = 2 * np.pi * t
        return self._rim(np.column_stack([np.cos(angle), np.sin(angle)]))

    def paths(self) -> list[Path]:
        return [Path(self._circle, closed=True)] if len(self.centre) == 2 else []

    def area(self, unit: Floats) -> float:
        return float(4 * np.pi * self.radius**2 * np.mean(unit / unit.prod()))

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        z = 2 * fractions[:, 0] - 1
        angle = 2 * np.pi * fractions[:, 1]
        ring = np.sqrt(1 - z * z)
        return self._rim(np.column_stack([ring * np.cos(angle), ring * np.sin(angle), z]))
