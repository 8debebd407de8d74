"""Closed boundaries of segments (in 2-D) or triangles (in 3-D): how their facets join, and which way they face.

A ridge is where facets meet: a vertex in 2-D, an edge in 3-D. Side j of facet f, which starts at its corner j,
has the number f d + j in d dimensions.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.facets import Facets

_PROBE_STEP = (
    1e-7  # Of the extent: far above rounding, and below any wall or slit that points could resolve.
)
_NOISE = 1e-12  # A smaller component of a unit normal is rounding.
NO_SURFACE = (
    "{name} holds no surface. Check that it is whole, and in the format that its name says."
)


def spans(corners: Floats) -> Floats:
    """Return a normal to each facet whose length is the facet's size."""
    edges = corners[:, 1:] - corners[:, :1]
    return (
        edges[:, 0, ::-1] * [1, -1]
        if corners.shape[1] == 2
        else np.cross(edges[:, 0], edges[:, 1]) / 2
    )


def unit_normals(corners: Floats) -> Floats:
    """Return the normals that the order of the corners gives, and zero for a facet of no size."""
    normals = spans(corners)
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), np.finfo(float).tiny)
    normals[np.abs(normals) < _NOISE] = 0.0
    return normals


class Polyhedron(NamedTuple):
    """``cells`` lists each facet's vertices anticlockwise from outside, and ``labels`` its part of the boundary.

    A facet narrower than ``grain`` may be an artefact of a Boolean operation.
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
        return cls(
            vertices[used], numbers.reshape(cells.shape), unit_normals(vertices[cells]), labels
        )

    @classmethod
    def joined(cls, pieces: list["Polyhedron"]) -> "Polyhedron":
        firsts = np.cumsum([0, *(len(piece.vertices) for piece in pieces[:-1])])
        return cls(
            np.concatenate([piece.vertices for piece in pieces]),
            np.concatenate(
                [piece.cells + first for piece, first in zip(pieces, firsts, strict=True)]
            ),
            np.concatenate([piece.normals for piece in pieces]),
            np.concatenate([piece.labels for piece in pieces]),
            max(piece.grain for piece in pieces),
        )

    @property
    def corners(self) -> Floats:
        return self.vertices[self.cells]

    @property
    def sizes(self) -> Floats:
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
    def bounds(self) -> Floats:
        """The lowest and the highest corner of its bounding box, as two rows."""
        return np.array([self.vertices.min(axis=0), self.vertices.max(axis=0)])


def components(pairs: Ints, count: int) -> Ints:
    """Return a number for each of ``count`` items, the same for those that ``pairs`` link."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), False)[
        1
    ].astype(np.int64)


def welded(vertices: Floats, tolerance: float) -> tuple[Floats, Ints]:
    """Return the distinct vertices, counting as one those within ``tolerance``, and each one's number."""
    from scipy.spatial import KDTree

    distinct, number = np.unique(vertices + 0.0, axis=0, return_inverse=True)
    group = components(
        KDTree(distinct).query_pairs(tolerance, output_type="ndarray"), len(distinct)
    )
    return distinct[np.unique(group, return_index=True)[1]], group[number.ravel()]


def is_proper(cells: Ints) -> Flags:
    """Tell which cells repeat no vertex."""
    return (np.diff(np.sort(cells, axis=1), axis=1) > 0).all(axis=1)


def turned(cells: Ints, which: Flags | bool) -> Ints:
    """Return the cells with some facing the other way."""
    return np.where(np.reshape(which, (-1, 1)), cells[:, ::-1], cells)


class Ridges:
    """``ends`` lists each ridge's vertices and ``counts`` its facets. Side s lies on the ridge ``of_side[s]``.

    Two facets face the same way if just one of their sides on a ridge runs ``forward``.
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
        _, example, self.of_side, self.counts = np.unique(keys, True, True, True)
        self.ends = sides[example]

    @property
    def balanced(self) -> bool:
        """Whether as many sides run each way along every ridge, as they do if each body's facets face one way."""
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
        """Return the sheet that these pairs of sides join each facet to, and which to turn so that each faces one way.

        Every facet is taken twice, as it is and turned over; a sheet then falls into two components.
        """
        count = len(self.of_side) // self._dimension
        first, second = (pairs // self._dimension).T
        clash = self.forward[pairs[:, 0]] == self.forward[pairs[:, 1]]
        links = np.hstack(
            [[first, second + count * clash], [first + count, second + count * ~clash]]
        )
        as_it_is, turned_over = components(links.T, 2 * count).reshape(2, count)
        return np.unique(np.minimum(as_it_is, turned_over), return_inverse=True)[
            1
        ], turned_over < as_it_is


def place(point: Floats) -> str:
    return "(" + ", ".join(f"{x:.6g}" for x in point) + ")"


def require_finite(name: str, vertices: Floats) -> None:
    if not np.isfinite(vertices).all():
        raise InputError(f"{name} has a coordinate that is not finite. Export it again.")


def require_closed(name: str, vertices: Floats, ridges: Ridges, bad: Flags, remedy: str) -> None:
    """Refuse a surface without facets, or with ``bad`` ridges."""
    if len(ridges.ends) == 0:
        raise InputError(NO_SURFACE.format(name=name))
    if bad.any():
        example = place(vertices[ridges.ends[bad][0]].mean(axis=0))
        raise InputError(
            f"{name} is not a closed surface: it is open or branches in {bad.sum()} places, such as {example}. {remedy}"
        )


def enclosed_beside(corners: Floats, places: Floats, side: int = 1) -> Flags:
    """Tell where the surface encloses, an odd number of times, a point just in front of a facet (or behind, for -1).

    ``places`` has shape (..., facets, d), and so holds one or several points on each facet.
    """
    normals = unit_normals(corners)
    step = side * _PROBE_STEP * np.abs(normals) @ np.ptp(corners, axis=(0, 1))
    probes = places + step[:, None] * normals
    return (
        Facets(corners, normals)
        .encloses(probes.reshape(-1, corners.shape[1]))
        .reshape(places.shape[:-1])
    )


def oriented(vertices: Floats, cells: Ints, labels: Ints) -> Polyhedron:
    """Return what closed cells of any orientation enclose, where a surface within another bounds a cavity."""
    ridges = Ridges(cells)
    sheet, turn = ridges.sheets(ridges.unbranched())
    cells = turned(cells, turn)
    corners = vertices[cells]
    sizes = np.linalg.norm(spans(corners), axis=1)
    inward = enclosed_beside(corners, corners.mean(axis=1))
    mostly_inward = np.bincount(sheet, np.where(inward, sizes, -sizes)) > 0
    return Polyhedron.of(vertices, turned(cells, mostly_inward[sheet]), labels)


def cuboid(low: Floats, high: Floats) -> Polyhedron:
    """Return a box in 2 or 3 dimensions. Label 2a is the low end of axis a, and 2a + 1 the high end."""
    dimension = len(low)
    ends = np.array(list(itertools.product((0, 1), repeat=dimension)))
    faces = [np.flatnonzero(ends[:, axis] == end) for axis in range(dimension) for end in (0, 1)]
    cells = np.array([face[k : k + dimension] for face in faces for k in range(dimension - 1)])
    inward = (spans(ends[cells]) * (ends[cells[:, 0]] - 0.5)).sum(axis=1) < 0
    return Polyhedron.of(
        np.where(ends, high, low), turned(cells, inward), np.arange(len(cells)) // (dimension - 1)
    )
