"""Closed boundaries of segments (2-D) or triangles (3-D): how facets join, and which way they face.

A ridge is where facets meet: a vertex in 2-D, an edge in 3-D. Side j of facet f, which starts at
its corner j, has the number f d + j in d dimensions. Arrays of corners have shape (facets, d, d).
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.facets import Facets

# Of the extent: far above rounding, and below any wall or slit that points could resolve.
_PROBE_STEP = 1e-7
_NOISE = 1e-12  # A smaller component of a unit normal is rounding.
NO_SURFACE = (
    "{name} holds no surface. Check that it is whole, and in the format that its name says."
)


def spans(corners: Floats) -> Floats:
    """Return a normal to each facet whose length is the facet's size."""
    edges = corners[:, 1:] - corners[:, :1]
    if corners.shape[1] == 2:
        return edges[:, 0, ::-1] * [1, -1]
    return np.cross(edges[:, 0], edges[:, 1]) / 2


def unit_normals(corners: Floats) -> Floats:
    """Return the normals that the order of the corners gives, and zero for a facet of no size."""
    normals = spans(corners)
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), np.finfo(float).tiny)
    normals[np.abs(normals) < _NOISE] = 0.0
    return normals


class Polyhedron(NamedTuple):
    """A closed boundary, with an outward unit normal for each facet.

    ``cells`` lists each facet's vertices anticlockwise from outside, and ``labels`` its part of the
    boundary. A facet narrower than ``grain`` may be an artefact of a Boolean operation.
    """

    vertices: Floats
    cells: Ints
    normals: Floats
    labels: Ints
    grain: float = 0.0

    @classmethod
    def of(cls, vertices: Floats, cells: Ints, labels: Ints | int = 0) -> "Polyhedron":
        """Make one from cells that face outward, leaving out unused vertices."""
        used, numbers = np.unique(cells, return_inverse=True)
        labels = np.full(len(cells), labels)
        normals = unit_normals(vertices[cells])
        return cls(vertices[used], numbers.reshape(cells.shape), normals, labels)

    @classmethod
    def joined(cls, pieces: list["Polyhedron"]) -> "Polyhedron":
        """Return the facets of one piece after another. No vertices are merged."""
        firsts = np.cumsum([0, *(len(piece.vertices) for piece in pieces[:-1])])
        cells = [piece.cells + first for piece, first in zip(pieces, firsts, strict=True)]
        return cls(
            np.concatenate([piece.vertices for piece in pieces]),
            np.concatenate(cells),
            np.concatenate([piece.normals for piece in pieces]),
            np.concatenate([piece.labels for piece in pieces]),
            max(piece.grain for piece in pieces),
        )

    @property
    def corners(self) -> Floats:
        """The places of each facet's vertices, shape (facets, d, d)."""
        return self.vertices[self.cells]

    @property
    def sizes(self) -> Floats:
        """The length of each segment, or the area of each triangle."""
        return np.linalg.norm(spans(self.corners), axis=1)

    @property
    def side_lengths(self) -> Floats:
        """The length of each facet's sides, shape (facets, d)."""
        corners = self.corners
        return np.linalg.norm(np.roll(corners, -1, axis=1) - corners, axis=2)

    @property
    def widths(self) -> Floats:
        """The length of each segment, or the least height of each triangle."""
        if self.cells.shape[1] == 2:
            return self.sizes
        return 2 * self.sizes / np.maximum(self.side_lengths.max(axis=1), np.finfo(float).tiny)

    @property
    def thickness(self) -> float:
        """Its volume over half its boundary's size, which for a sheet is the thickness."""
        if len(self.cells) == 0:
            return 0.0
        sizes = self.sizes if self.cells.shape[1] > 1 else np.ones(len(self.cells))
        heights = ((self.corners[:, 0] - self.vertices[0]) * self.normals).sum(axis=1)
        return float(2 * heights @ sizes / (self.cells.shape[1] * sizes.sum()))

    @property
    def bounds(self) -> Floats:
        """The lowest and the highest corner of its bounding box, as two rows."""
        return np.array([self.vertices.min(axis=0), self.vertices.max(axis=0)])


def components(pairs: Ints, count: int) -> Ints:
    """Return a number for each of ``count`` items, the same for those that ``pairs`` link."""
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(pairs)), pairs.T), (count, count))
    _, numbers = connected_components(links, directed=False)
    return numbers.astype(np.int64)


def welded(vertices: Floats, tolerance: float) -> tuple[Floats, Ints]:
    """Merge vertices within ``tolerance``. Return those left, and each one's number among them."""
    from scipy.spatial import KDTree

    # Adding 0 turns -0 into 0.
    distinct, number = np.unique(vertices + 0.0, axis=0, return_inverse=True)
    close_pairs = KDTree(distinct).query_pairs(tolerance, output_type="ndarray")
    group = components(close_pairs, len(distinct))
    _, first = np.unique(group, return_index=True)
    return distinct[first], group[number.ravel()]


def is_proper(cells: Ints) -> Flags:
    """Tell which cells repeat no vertex."""
    return (np.diff(np.sort(cells, axis=1), axis=1) > 0).all(axis=1)


def without_repeats(cells: Ints) -> Ints:
    """Return one of all the cells that have the same vertices, in whatever order."""
    _, first = np.unique(np.sort(cells, axis=1), axis=0, return_index=True)
    return cells[first]


def turned(cells: Ints, which: Flags | bool) -> Ints:
    """Return the cells with some facing the other way."""
    return np.where(np.reshape(which, (-1, 1)), cells[:, ::-1], cells)


class Ridges:
    """How the facets with these ``cells`` meet.

    ``ends`` lists each ridge's vertices and ``counts`` its facets. Side s lies on the ridge
    ``of_side[s]``. Two facets face the same way if just one of their sides on a ridge runs
    ``forward``. Pairs of sides have shape (pairs, 2).
    """

    def __init__(self, cells: Ints) -> None:
        self._dimension = cells.shape[1]
        first = cells.ravel()
        if self._dimension == 2:
            self.forward = np.arange(cells.size) % 2 == 0
            sides = first[:, None]
        else:
            second = np.roll(cells, -1, axis=1).ravel()
            self.forward = first < second
            sides = np.sort(np.column_stack([first, second]), axis=1)
        keys = sides[:, 0] * (cells.max(initial=0) + 1) + sides[:, -1]
        _, example, self.of_side, self.counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        self.ends = sides[example]

    @property
    def balanced(self) -> bool:
        """Whether as many sides run each way on every ridge, as when each body faces one way."""
        return bool((2 * np.bincount(self.of_side, self.forward) == self.counts).all())

    def in_order(self) -> Ints:
        """Pair the sides on each ridge in the order of their facets. Every count must be even."""
        return np.argsort(self.of_side, kind="stable").reshape(-1, 2)

    def opposed(self) -> Ints:
        """Pair each side with one that runs the other way. All facets must face outward."""
        return np.column_stack([self._sorted(self.forward), self._sorted(~self.forward)])

    def unbranched(self) -> Ints:
        """Pair the sides of the ridges that have just two."""
        return self._sorted(self.counts[self.of_side] == 2).reshape(-1, 2)

    def _sorted(self, which: Flags) -> Ints:
        sides = np.flatnonzero(which)
        return sides[np.argsort(self.of_side[sides], kind="stable")]

    def sheets(self, pairs: Ints) -> tuple[Ints, Flags]:
        """Return the sheet that these pairs of sides join each facet to, and which facets to turn.

        Once they are turned, each sheet faces one way. To find them, every facet is taken twice, as
        it is and turned over; a sheet then falls into two components.
        """
        count = len(self.of_side) // self._dimension
        first, second = (pairs // self._dimension).T
        clash = self.forward[pairs[:, 0]] == self.forward[pairs[:, 1]]
        links = np.hstack(
            [[first, second + count * clash], [first + count, second + count * ~clash]]
        )
        as_it_is, turned_over = components(links.T, 2 * count).reshape(2, count)
        _, sheet = np.unique(np.minimum(as_it_is, turned_over), return_inverse=True)
        return sheet, turned_over < as_it_is


def place(point: Floats) -> str:
    """Return a point as text for a message, such as "(0.5, 1)"."""
    return "(" + ", ".join(f"{x:.6g}" for x in point) + ")"


def require_finite(name: str, vertices: Floats) -> None:
    """Raise InputError if a vertex of the file ``name`` is infinite or NaN."""
    if not np.isfinite(vertices).all():
        raise InputError(f"{name} has a coordinate that is not finite. Export it again.")


def require_closed(name: str, vertices: Floats, ridges: Ridges, bad: Flags, remedy: str) -> None:
    """Raise InputError for a surface without facets, or with ``bad`` ridges."""
    if len(ridges.ends) == 0:
        raise InputError(NO_SURFACE.format(name=name))
    if bad.any():
        example = place(vertices[ridges.ends[bad][0]].mean(axis=0))
        raise InputError(
            f"{name} is not a closed surface: it is open or branches in {bad.sum()} places, "
            f"such as {example}. {remedy}"
        )


def enclosed_beside(corners: Floats, places: Floats, side: int = 1) -> Flags:
    """Tell where the surface encloses a point just in front of a facet (behind, if ``side`` is -1).

    Enclosed means an odd number of times. ``places`` has shape (..., facets, d), and so holds one
    or several points on each facet.
    """
    normals = unit_normals(corners)
    step = side * _PROBE_STEP * np.abs(normals) @ np.ptp(corners, axis=(0, 1))
    probes = places + step[:, None] * normals
    enclosed = Facets(corners, normals).encloses(probes.reshape(-1, corners.shape[1]))
    return enclosed.reshape(places.shape[:-1])


def oriented(vertices: Floats, cells: Ints, labels: Ints) -> Polyhedron:
    """Return what closed cells of any orientation enclose. A surface in another bounds a cavity."""
    ridges = Ridges(cells)
    sheet, turn = ridges.sheets(ridges.unbranched())
    cells = turned(cells, turn)
    corners = vertices[cells]
    sizes = np.linalg.norm(spans(corners), axis=1)
    inward = enclosed_beside(corners, corners.mean(axis=1))
    mostly_inward = np.bincount(sheet, np.where(inward, sizes, -sizes)) > 0
    return Polyhedron.of(vertices, turned(cells, mostly_inward[sheet]), labels)


def intervals(ends: Floats, labels: Ints) -> Polyhedron:
    """Return what lies between every other pair of rising ``ends``, shape (ends, 1)."""
    numbers = np.arange(len(ends))[:, None]
    return Polyhedron(ends, numbers, np.where(numbers % 2, 1.0, -1.0), labels)


def cuboid(low: Floats, high: Floats) -> Polyhedron:
    """Return a box in 1 to 3 dimensions. Labels 2a and 2a + 1 are the ends of axis a, low first."""
    dimension = len(low)
    if dimension == 1:
        return intervals(np.array([low, high]), np.arange(2))
    ends = np.array(list(itertools.product((0, 1), repeat=dimension)))
    faces = [np.flatnonzero(ends[:, axis] == end) for axis in range(dimension) for end in (0, 1)]
    cells = np.array([face[k : k + dimension] for face in faces for k in range(dimension - 1)])
    inward = (spans(ends[cells]) * (ends[cells[:, 0]] - 0.5)).sum(axis=1) < 0
    labels = np.arange(len(cells)) // (dimension - 1)
    return Polyhedron.of(np.where(ends, high, low), turned(cells, inward), labels)
