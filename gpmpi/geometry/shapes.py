"""The protocol that every domain meets, and its extension for those with a known boundary.

A ``Shape`` answers questions about points. A ``Solid`` is a shape whose boundary can also be
traced, so that points can be scattered on it and holes cut from it. To add a kind of domain,
subclass one of the two, override the defaults that do not hold, and build it in ``outlines.py``.

Points have shape (n, d), normals point outward, and nothing here is collective.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.polyhedra import Polyhedron
from gpmpi.geometry.samples import Samples
from gpmpi.inputs.problem import Points

type Share = Callable[[int], slice]  # Given a number of items, those that this rank takes.

ARITHMETIC = 1e-15  # The relative error of a few operations in double precision.
NUDGE = 1e-4  # Of a shape's extent: how far from a corner a side is probed.


class Rim(NamedTuple):
    """Boundary points. ``probes[i, k]`` is just inside the face that is side k of point i.

    The conditions of [domain.parts] are tested at the probes, which tell a corner's sides apart.
    """

    samples: Samples
    probes: Floats

    @classmethod
    def smooth(cls, coordinates: Floats, normals: Floats, part: Ints | int = 0) -> "Rim":
        """Return points that have one side each, and so are their own probes."""
        samples = Samples.inside(coordinates, np.arange(len(coordinates)))
        samples.parts[:, 0] = part
        samples.normals[:, 0] = normals
        return cls(samples, np.repeat(coordinates[:, None], samples.parts.shape[1], axis=1))

    @classmethod
    def joined(cls, pieces: list["Rim"]) -> "Rim":
        """Return the points of one piece after another."""
        samples = Samples.joined([piece.samples for piece in pieces])
        return cls(samples, np.concatenate([piece.probes for piece in pieces]))

    def subset(self, keep: Flags | Ints) -> "Rim":
        """Return a copy of the points that a mask or a list of rows selects."""
        return Rim(self.samples.subset(keep), self.probes[keep])

    def numbered(self, identity: Ints) -> "Rim":
        """Return the same points with other identities."""
        return Rim(self.samples._replace(identity=identity), self.probes)


class Path(NamedTuple):
    """A boundary curve, or in 3-D a sharp edge, as t runs from 0 to 1 at even speed."""

    at: Callable[[Floats], Rim]
    closed: bool


class Surface(Protocol):
    """A smooth surface, or several that are numbered as its pieces."""

    def heights(self, points: Floats, pieces: Ints) -> tuple[Floats, Floats]:
        """Return about how far each point is above its piece, and the upward unit normal."""


class Face(NamedTuple):
    """What the facets with one label stand for: a ``part``, flat or on a ``piece`` of a surface.

    Where two faces on one piece meet there is a corner only if either ``is_named`` by the problem.
    """

    part: int
    surface: Surface | None = None
    piece: int = 0
    is_named: bool = True


class Skin(NamedTuple):
    """Flat facets that stand for a boundary in 2 or 3 dimensions.

    ``corners`` has shape (facets, d, d). ``cast(points, facets)`` maps the facets smoothly onto the
    boundary, and ``rim`` likewise gives its points with their parts and normals. The ``radii`` of
    curvature are infinite for a facet that is only stretched, and 0 for one that is not moved.
    """

    corners: Floats
    normals: Floats
    radii: Floats
    cast: Callable[[Floats, Ints], Floats]
    rim: Callable[[Floats, Ints], Rim]


class Envelopes(NamedTuple):
    """For each of n bodies, a box and a ball that both hold it."""

    low: Floats
    high: Floats
    centres: Floats
    radii: Floats


class Walls(Protocol):
    """The gaps in a domain, such as a slit, that neighbours must not reach across."""

    @property
    def narrowest(self) -> float:
        """A width that no gap is below. It is infinite if there is none."""
        return 0.0

    def near(self, points: Floats, radius: Floats) -> Flags:
        """Tell at least which balls, of these centres and radii, could hold a blocked segment."""

    def blocks(self, a: Floats, b: Floats) -> Flags:
        """Tell which segments from a[i] to b[i] jump a gap between facing walls."""


class Volume(Protocol):
    """A set of points, which may be unbounded."""

    precision: float = 0.0  # Of its coordinates, relative to their size.
    doubt: float = 0.0  # How far its boundary may typically be from the one that it stands for.
    flaw: str | None = None  # Why no problem can be solved on it. A result on it still opens.

    def rounding(self, size: Floats) -> Floats:
        """Return, by axis, the error of its boundary where the coordinates have this size."""
        return max(ARITHMETIC, self.precision) * size

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        """Tell which finite points are in it once it is grown (``outward``) or shrunk.

        ``margin`` says by how much along each axis, and has shape (d,) or (n, d).
        """


class Faced(Volume, Protocol):
    """A volume that a polyhedron can stand for, whose labels are places in ``faces``."""

    @property
    def faces(self) -> list[Face]:
        """What each label stands for."""

    def polyhedron(self, window: Floats, covering: bool) -> Polyhedron:
        """Return a close fit in the window, if possible from outside if it is ``covering``."""


class Shape(Volume, Protocol):
    """A bounded domain. It does not change once it is built.

    It must have points of its own, or a solid to scatter points on, or both.
    """

    low: Floats  # The lowest corner of its bounding box.
    high: Floats
    parts: list[str]  # The names of the pieces of its boundary.
    has_normals: bool = True

    def walls(self) -> Walls | None:
        """Return the walls of a domain that fills the shape, or None if it is convex."""

    def solid(self) -> "Solid | None":
        """Return the shape with a boundary that can be traced, if it has one."""

    def own_points(self, share: Share, unit: Floats, points: Points) -> Rim | None:
        """Return a share of all its points, the interior too, or None to have them scattered.

        They are used if there are no holes and no density. Lengths are measured in ``unit``.
        """
        return None

    def pitch(self, points: Floats) -> Floats:
        """Return the spacing that it dictates around these points, up to a constant."""
        return np.ones(len(points))

    def trimmed(self, window: Floats) -> "Shape":
        """Return a shape that is the same in and around the window, with tolerances to suit it."""
        return self

    def surrounds(self, bodies: Envelopes) -> Flags:
        """Tell which bodies certainly lie within it, clear of its boundary. Others are carved."""
        return np.zeros(len(bodies.radii), bool)


class Solid(Shape, Faced, Protocol):
    """A shape in at most 3 dimensions with a known boundary. Every hole is one."""

    def corners(self) -> Rim:
        """Return the points where paths end, or the two ends of an interval."""

    def paths(self) -> list[Path]:
        """Return the boundary curves in 2-D, and the sharp edges in 3-D."""

    def area(self, unit: Floats) -> float:
        """Return the area of a 3-D shape's surface, with lengths measured in ``unit``."""

    def surface(self, fractions: Floats, unit: Floats) -> Rim:
        """Map points of the unit cube onto that surface, evenly by area."""

    def skin(self) -> Skin:
        """Return as few facets as will stand for a 2-D or 3-D boundary, to cut into cells."""

    def reaches(self, points: Floats, radius: Floats) -> Flags:
        """Tell at least which balls meet its boundary where ``inside`` would not, with a margin."""
        return np.zeros(len(points), bool)

    def hole_walls(self) -> Walls:
        """Return the walls of a domain that lies around the shape."""

    @property
    def faces(self) -> list[Face]:
        return [Face(part) for part in range(len(self.parts))]

    @property
    def is_curved(self) -> bool:
        return any(face.surface is not None for face in self.faces)

    def enclosing_ball(self) -> tuple[Floats, float]:
        """Return the centre and the radius of a ball that holds it."""
        return (self.low + self.high) / 2, float(np.linalg.norm(self.high - self.low)) / 2

    def solid(self) -> "Solid":
        return self

    def trimmed(self, window: Floats) -> "Solid":
        return self
