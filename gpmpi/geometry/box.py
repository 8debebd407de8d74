"""A box in any number of dimensions as the outer shape. Its own points are a lattice."""

from dataclasses import dataclass, replace

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.lattice import box_points
from gpmpi.geometry.shapes import NUDGE, Envelopes, Rim, Shape, Share, Solid
from gpmpi.inputs.problem import Points


def face_names(coordinates: list[str]) -> list[str]:
    """Return the names of the low and the high face across each coordinate, in turn."""
    return [f"{name}_{end}" for name in coordinates for end in ("min", "max")]


@dataclass(eq=False)
class Box(Shape):
    """The points between ``low`` and ``high``. Parts 2a and 2a + 1 are the ends of axis a.

    It is never shrunk along a ``periodic`` axis, which has no boundary. ``faces`` is the same box
    as a solid, in at most 3 dimensions.
    """

    low: Floats
    high: Floats
    parts: list[str]
    periodic: Flags
    faces: Solid | None

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        reach = margin if outward else np.where(self.periodic, 0.0, -margin)
        return ((points >= self.low - reach) & (points <= self.high + reach)).all(axis=1)

    def walls(self) -> None:
        return None

    def solid(self) -> Solid | None:
        return self.faces

    def own_points(self, share: Share, unit: Floats, points: Points) -> Rim:
        samples = box_points(share, self.low, self.high, unit, self.periodic, points)
        on_boundary = np.flatnonzero(samples.parts[:, 0] >= 0)
        coordinates = samples.coordinates[on_boundary, None]
        middle = (self.low + self.high) / 2
        inward = np.sign(middle - coordinates) * NUDGE * (self.high - self.low)
        along_face = samples.normals[on_boundary] == 0
        probes = np.zeros(samples.normals.shape)
        probes[on_boundary] = coordinates + along_face * inward
        return Rim(samples, probes)

    def rounding(self, size: Floats) -> Floats:
        return super().rounding(size) if self.faces is None else self.faces.rounding(size)

    def trimmed(self, window: Floats) -> "Box":
        return self if self.faces is None else replace(self, faces=self.faces.trimmed(window))

    def surrounds(self, bodies: Envelopes) -> Flags:
        # A trimmed hole seems to end where the trimmed faces do, though the box goes on.
        bounds = self.faces or self
        return ((bodies.low > bounds.low) & (bodies.high < bounds.high)).all(axis=1)
