"""A circular cylinder in 3-D, along any axis."""

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.ball import unit_sphere
from gpmpi.geometry.curved import Curved
from gpmpi.geometry.facets import TINY
from gpmpi.geometry.polyhedra import Polyhedron, turned
from gpmpi.geometry.shapes import Face, Surface
from gpmpi.geometry.windows import tolerance

_SEGMENTS = 72  # Around it, which are right to 1e-3 of the radius.
_SIDE, _START, _END = range(3)


def _prism(start: Floats, end: Floats, radius: float) -> Polyhedron:
    circle, sides = unit_sphere(2, _SEGMENTS)
    axes = np.linalg.svd((end - start)[None])[2]
    axes[0] = end - start
    ring = radius * circle @ axes[1:]
    vertices = np.vstack([start + ring, end + ring, start, end])
    a, b = sides.T
    hubs = np.full(_SEGMENTS, 2 * _SEGMENTS)
    far_a = a + _SEGMENTS
    far_b = b + _SEGMENTS
    cells = np.hstack([[a, b, far_b], [a, far_b, far_a], [hubs, b, a], [hubs + 1, far_a, far_b]]).T
    labels = np.repeat([_SIDE, _SIDE, _START, _END], _SEGMENTS)
    return Polyhedron.of(vertices, turned(cells, np.linalg.det(axes) < 0), labels)


class Cylinder(Curved, Surface):
    """The points within ``radius`` of the axis from ``start`` to ``end``, and between the two."""

    def __init__(self, start: Floats, end: Floats, radius: float) -> None:
        self._start = start
        self._length = float(np.linalg.norm(end - start))
        self._axis = (end - start) / self._length
        self._radius = radius
        body = _prism(start, end, radius)
        faces = [Face(_SIDE, self), Face(_START), Face(_END)]
        super().__init__(body, faces, ["side", "start", "end"], tolerance(body.bounds))

    def _lengthwise(self, points: Floats) -> Floats:
        return (points - self._start) @ self._axis

    def heights(self, points: Floats, pieces: Ints) -> tuple[Floats, Floats]:
        spokes = points - self._start - np.outer(self._lengthwise(points), self._axis)
        distances = np.linalg.norm(spokes, axis=1).clip(TINY)
        return distances - self._radius, spokes / distances[:, None]

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        sign = 1 if outward else -1
        heights, normals = self.heights(points, np.zeros(len(points), np.int64))
        beyond_ends = np.abs(self._lengthwise(points) - self._length / 2) - self._length / 2
        within_side = heights <= sign * np.linalg.norm(normals * margin, axis=-1)
        return within_side & (beyond_ends <= sign * np.linalg.norm(self._axis * margin, axis=-1))
