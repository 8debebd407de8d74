"""What a shape must tell the point generator, and the ball, which can tell it exactly."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.facets import FACING
from gpmpi.geometry.samples import Samples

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
    """In one dimension this is an interval, whose ends may be two ``parts``."""

    precision = 0.0

    def __init__(self, centre: Floats, radius: float, parts: list[str] | None = None) -> None:
        self._centre, self._radius, self.parts = centre, radius, parts or ["surface"]
        self.low, self.high = centre - radius, centre + radius

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        reach = margin.min(axis=-1) * (1 if outward else -1)
        return np.linalg.norm(points - self._centre, axis=1) <= self._radius + reach

    def _rim(self, normals: Floats) -> Rim:
        return Rim.smooth(self._centre + self._radius * normals, normals, (normals[:, 0] > 0) * (len(self.parts) - 1))

    def corners(self) -> Rim:
        return self._rim(np.array([[-1.0], [1.0]]) if len(self._centre) == 1 else np.empty((0, len(self._centre))))

    def paths(self) -> list[Path]:
        circle = Path(lambda t: self._rim(np.column_stack([np.cos(2 * np.pi * t), np.sin(2 * np.pi * t)])), True)
        return [circle] * (len(self._centre) == 2)

    def area(self, unit: Floats) -> float:
        return float(4 * np.pi * self._radius**2 * np.mean(unit / unit.prod()))

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        z, angle = 2 * fractions[:, 0] - 1, 2 * np.pi * fractions[:, 1]
        return self._rim(np.column_stack([np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z]))

    def near(self, points: Floats, radius: Floats, hole: bool) -> Flags:
        return hole & (np.linalg.norm(points - self._centre, axis=1) < self._radius + radius)

    def blocks(self, a: Floats, b: Floats, hole: bool) -> Flags:
        step = b - a
        along = np.clip(((self._centre - a) * step).sum(axis=1) / np.maximum((step * step).sum(axis=1), 1e-300), 0, 1)
        miss = np.linalg.norm(a + along[:, None] * step - self._centre, axis=1)
        return hole & (miss < self._radius * np.sqrt((1 + FACING) / 2))
