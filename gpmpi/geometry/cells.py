"""Cells that are halved until they suit a spacing, and points within them.

A cell is the multilinear image of the unit cube in k dimensions, in a space of d ≥ k. A triangle is
a square with two corners at one place. Cells carry the nodes of quadrature, the candidates for
graded points, and the search for narrow features in the data.
"""

import itertools
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Flags, Floats, Ints, scramble, starts, uniform
from gpmpi.geometry.sequences import kronecker, random_fractions
from gpmpi.parallel.collective import Comm, anywhere, share
from gpmpi.spatial.cloud import Metric, Partition

_MOST_ROUNDS = 45  # Of halving. A side is then within a few hundred roundings of nothing.


@cache
def _cube(k: int) -> Ints:
    """Return the corners of the unit cube, with the first axis changing slowest."""
    return np.array(list(itertools.product((0, 1), repeat=k)), np.int64).reshape(2**k, k)


def _factors(fractions: Floats) -> Floats:
    """Return each corner's weight along each axis: shape (..., corners, k)."""
    along = fractions[..., None, :]
    return np.where(_cube(fractions.shape[-1]), along, 1 - along)


class Cells(NamedTuple):
    """``corners`` has shape (cells, 2^k, d), with the cube's first axis changing slowest.

    Halves inherit the ``tags``. The ``identity`` is a hash that is the same on any number of ranks.
    """

    corners: Floats
    tags: Ints
    identity: Ints

    @classmethod
    def of(cls, corners: Floats, tags: Ints | int = 0) -> "Cells":
        count = len(corners)
        return cls(corners, np.full(count, tags, np.int64), scramble(np.arange(count)))

    @classmethod
    def of_box(cls, low: Floats, high: Floats) -> "Cells":
        return cls.of(np.where(_cube(len(low)), high, low)[None])

    @classmethod
    def joined(cls, pieces: list["Cells"]) -> "Cells":
        return cls(*(np.concatenate(column) for column in zip(*pieces, strict=True)))

    def subset(self, keep: Flags | Ints | slice) -> "Cells":
        return Cells(self.corners[keep], self.tags[keep], self.identity[keep])

    def shared(self, comm: Comm) -> "Cells":
        """Return this rank's share of cells that every rank has. Not collective."""
        return self.subset(share(comm, len(self.tags)))

    @property
    def dimension(self) -> int:
        """That of the cube, k."""
        return self.corners.shape[1].bit_length() - 1

    @property
    def centres(self) -> Floats:
        return self.corners.mean(axis=1)

    def _ends(self, axis: int) -> tuple[Floats, Floats]:
        at_end = _cube(self.dimension)[:, axis] == 1
        return self.corners[:, ~at_end], self.corners[:, at_end]

    def sides(self, unit: Floats) -> Floats:
        """Return the longest side along each axis of the cube, in ``unit``: shape (cells, k)."""
        sides = np.empty((len(self.tags), self.dimension))
        for axis in range(self.dimension):
            first, last = self._ends(axis)
            sides[:, axis] = np.linalg.norm((last - first) / unit, axis=2).max(axis=1)
        return sides

    def at(self, fractions: Floats) -> Floats:
        """Return the images, (cells, m, d), of points of the cube: (m, k) or (cells, m, k)."""
        origins = self.corners[:, :1]  # So that a face along an axis keeps its coordinate exactly.
        return origins + _factors(fractions).prod(axis=-1) @ (self.corners - origins)

    def stretch(self, fractions: Floats, unit: Floats | float = 1.0) -> Floats:
        """Return the k-dimensional measure per unit of the cube's, at such points: (cells, m)."""
        factors = _factors(fractions)
        offsets = (self.corners - self.corners[:, :1]) / unit
        tangents = np.empty((len(offsets), fractions.shape[-2], self.dimension, offsets.shape[2]))
        for axis, signs in enumerate(2 * _cube(self.dimension).T - 1):
            slopes = signs * np.delete(factors, axis, axis=-1).prod(axis=-1)
            tangents[:, :, axis] = slopes @ offsets
        if self.dimension == offsets.shape[2]:
            return np.abs(np.linalg.det(tangents))
        return np.sqrt(np.abs(np.linalg.det(tangents @ tangents.swapaxes(2, 3))))

    def measures(self, unit: Floats) -> Floats:
        """Return each cell's length, area or volume in ``unit``, by the midpoint rule."""
        return self.stretch(np.full((1, self.dimension), 0.5), unit)[:, 0]

    def halved(self, along: Flags, at: float = 0.5) -> "Cells":
        """Return the cells, cut ``at`` a share of each axis that is marked in (cells, k) flags."""
        cells = self
        for axis in range(self.dimension):
            cut = along[:, axis]
            whole = cells.subset(cut)
            first, last = whole._ends(axis)
            middles = first + at * (last - first)
            pieces = [cells.subset(~cut)]
            for end in (0, 1):
                corners = whole.corners.copy()
                corners[:, _cube(self.dimension)[:, axis] == end] = middles
                pieces.append(Cells(corners, whole.tags, scramble(whole.identity, 2 * axis + end)))
            cells = Cells.joined(pieces)
            along = np.concatenate([along[~cut], along[cut], along[cut]])
        return cells


class Verdict(NamedTuple):
    """For each cell: the ``axes`` to halve it along, and the ``spacing`` that it gets if none.

    A cell with an infinite spacing and no axes is dropped.
    """

    axes: Flags
    spacing: Floats


type Judge = Callable[[Cells], Verdict]


class Leaves(NamedTuple):
    """Cells that are small enough, each with the spacing at its centre."""

    cells: Cells
    spacing: Floats


def subdivided(comm: Comm, metric: Metric, cells: Cells, judge: Judge) -> Leaves:
    """Halve this rank's cells for as long as the ``judge`` says, which may communicate. Collective.

    They are shared out afresh in each round, since a few may have most of the descendants.
    """
    finished = []
    spacings = []
    for number in range(_MOST_ROUNDS + 1):
        if comm.size > 1:
            partition = Partition(comm, metric, cells.centres, cells.identity)
            cells = Cells._make(partition.move(np.asarray(column)) for column in cells)
        axes, spacing = judge(cells)
        is_cut = axes.any(axis=1) & (number < _MOST_ROUNDS)
        is_leaf = ~is_cut & np.isfinite(spacing)
        finished.append(cells.subset(is_leaf))
        spacings.append(spacing[is_leaf])
        if not anywhere(comm, is_cut.any()):
            break
        cells = cells.subset(is_cut).halved(axes[is_cut])
    return Leaves(Cells.joined(finished), np.concatenate(spacings))


def grid[T: np.generic](lines: list[NDArray[T]]) -> NDArray[T]:
    """Return all points with one coordinate from each line: shape (points, lines)."""
    if not lines:
        return np.empty((1, 0))  # type: ignore[return-value]
    return np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(lines))


def powers_up_to(degree: int, dimension: int) -> Ints:
    """Return the exponents of each monomial of at most this total degree."""
    every = grid([np.arange(degree + 1)] * dimension).astype(np.int64)
    return every[every.sum(axis=1) <= degree]


def scattered(cells: Cells, counts: Floats, seed: int) -> tuple[Floats, Ints, Ints]:
    """Spread so many points evenly over each cell. Return them, their cells and their identities.

    A count that is not whole is rounded up or down by chance.
    """
    whole = (counts + uniform(cells.identity, seed)).astype(np.int64)
    cell = np.repeat(np.arange(len(whole)), whole)
    turn = np.arange(len(cell)) - starts(whole)[cell]
    shifts = random_fractions(cells.identity, cells.dimension, seed + 1)
    fractions = (kronecker(turn, cells.dimension) + shifts[cell]) % 1.0
    points = cells.subset(cell).at(fractions[:, None])[:, 0]
    return points, cell, scramble(cells.identity[cell] + turn)
