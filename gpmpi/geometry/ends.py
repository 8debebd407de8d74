"""Any number of intervals on a line, as one solid."""

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.polyhedra import Polyhedron
from gpmpi.geometry.shapes import Face, Path, Rim, Skin, Solid, Walls


class _Gaps(Walls):
    def __init__(self, middles: Floats) -> None:
        self._middles = middles

    @property
    def narrowest(self) -> float:
        return 0.0 if len(self._middles) else np.inf

    def near(self, points: Floats, radius: Floats) -> Flags:
        return self.blocks(points - radius[:, None], points + radius[:, None])

    def blocks(self, a: Floats, b: Floats) -> Flags:
        return np.searchsorted(self._middles, a[:, 0]) != np.searchsorted(self._middles, b[:, 0])


class Ends(Solid):
    """The intervals that ``body`` bounds, whose labels are places in ``faces``."""

    def __init__(self, body: Polyhedron, faces: list[Face], parts: list[str]) -> None:
        self.body = body
        self.parts = parts
        self.low, self.high = body.bounds
        self._faces = faces
        self._ends = body.corners[:, 0, 0]

    @property
    def faces(self) -> list[Face]:
        return self._faces

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        reach = margin if outward else -margin
        lows, highs = self._ends.reshape(-1, 2).T
        return ((points >= lows - reach) & (points <= highs + reach)).any(axis=1)

    def walls(self) -> Walls:
        return _Gaps(self._ends[1:-1].reshape(-1, 2).mean(axis=1))

    def hole_walls(self) -> Walls:
        return _Gaps(self._ends.reshape(-1, 2).mean(axis=1))

    def polyhedron(self, window: Floats, covering: bool) -> Polyhedron:
        return self.body

    def corners(self) -> Rim:
        parts = np.array([face.part for face in self._faces])[self.body.labels]
        return Rim.smooth(self._ends[:, None].copy(), self.body.normals, parts)

    def on_each_facet(self) -> Rim:
        return self.corners()

    def area(self, unit: Floats) -> float:
        return float(len(self._ends))

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        return self.corners().subset((fractions[:, 0] * len(self._ends)).astype(np.int64))

    def skin(self) -> Skin:
        raise TypeError("The boundary of an interval has no facets.")

    def paths(self) -> list[Path]:
        return []
