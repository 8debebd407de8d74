"""What a shape must tell the point generator, and the ball, which can tell it exactly."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.facets import FACING
from gpmpi.geometry.samples import Samples

ARITHMETIC = 1e-15  # The relative error of a few operations in double precision.
NUDGE = 1e-4  # Of a shape's extent: how far from a corner a side is probed.


class Rim(NamedTuple):
    """Boundary points. ``probes[i, k]`` is just inside the face that is side k of point i."""

    samples: Samples
    probes: Floats

    @classmethod
    def smooth(cls, coordinates: Floats, normals: Floats, part: Ints | int = 0) -> "Rim":
        samples = Samples.inside(coordinates, np.arange(len(coordinates)))
        samples.parts[:, 0], samples.normals[:, 0] = part, normals
        return cls(samples, np.repeat(coordinates[:, None], samples.parts.shape[1], axis=1))


class Path(NamedTuple):
    """A boundary curve, or in 3-D a sharp edge, as t runs from 0 to 1 at even speed."""

    at: Callable[[Floats], Rim]
    closed: bool


class Shape(Protocol):
    """A bounded body. Normals point out of it, and ``parts`` names the pieces of its boundary."""

    low: Floats
    high: Floats
    parts: list[str]
    precision: float  # Of its coordinates, relative to their size.
    flaw: (
        str | None
    )  # Why no problem can be solved on it. A stored result that has it can still be read.

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        """Tell which points are in the shape once it is grown, or shrunk, by ``margin`` along each axis."""

    def corners(self) -> Rim: ...

    def paths(self) -> list[Path]: ...

    def area(self, unit: Floats) -> float:
        """Return the area of a 3-D shape's surface, with lengths measured in ``unit``."""

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        """Map the unit cube onto that surface, evenly by area."""

    def near(self, points: Floats, radius: Floats, hole: bool) -> Flags:
        """Tell at least which balls could hold a segment that the shape blocks."""

    def blocks(self, a: Floats, b: Floats, hole: bool) -> Flags:
        """Tell which segments jump a gap between facing walls, of a domain inside it or around it."""


class Ball:
    """In one dimension this is an interval, whose low and high end are the ``parts`` at the places ``ends``."""

    precision = 0.0
    flaw: str | None = None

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
        self.low, self.high = centre - radius, centre + radius

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        reach = margin.min(axis=-1) * (1 if outward else -1)
        return np.linalg.norm(points - self.centre, axis=1) <= self.radius + reach

    def _rim(self, normals: Floats) -> Rim:
        return Rim.smooth(
            self.centre + self.radius * normals, normals, self._ends[1 * (normals[:, 0] > 0)]
        )

    def corners(self) -> Rim:
        return self._rim(
            np.array([[-1.0], [1.0]]) if len(self.centre) == 1 else np.empty((0, len(self.centre)))
        )

    def paths(self) -> list[Path]:
        circle = Path(
            lambda t: self._rim(np.column_stack([np.cos(2 * np.pi * t), np.sin(2 * np.pi * t)])),
            True,
        )
        return [circle] * (len(self.centre) == 2)

    def area(self, unit: Floats) -> float:
        return float(4 * np.pi * self.radius**2 * np.mean(unit / unit.prod()))

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        z, angle = 2 * fractions[:, 0] - 1, 2 * np.pi * fractions[:, 1]
        return self._rim(
            np.column_stack(
                [np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z]
            )
        )

    def near(self, points: Floats, radius: Floats, hole: bool) -> Flags:
        return hole & (np.linalg.norm(points - self.centre, axis=1) < self.radius + radius)

    def blocks(self, a: Floats, b: Floats, hole: bool) -> Flags:
        step = b - a
        along = np.clip(
            ((self.centre - a) * step).sum(axis=1) / np.maximum((step * step).sum(axis=1), 1e-300),
            0,
            1,
        )
        miss = np.linalg.norm(a + along[:, None] * step - self.centre, axis=1)
        return hole & (miss < self.radius * np.sqrt((1 + FACING) / 2))
