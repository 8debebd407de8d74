"""The zones that regions and conditions cut a domain into. Not collective.

Within a *zone* every equation is smooth. Each has a body of its own, whose boundary is the domain's
or else ``INNER``. The interface between two zones belongs to the later one.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices
from gpmpi.geometry.cells import grid
from gpmpi.geometry.csg import Csg, Workshop
from gpmpi.geometry.curved import Curved
from gpmpi.geometry.ends import Ends
from gpmpi.geometry.polyhedra import Polyhedron

INNER = 2**30  # In place of a part, until it is known what lies across.

_FILM = 1e-7  # Of the domain: a thinner piece is what rounding, or a test for equality, cut off.
_NUDGES = np.array([1.0, 1e2, 1e4])  # Steps, by which a point may have to move to be in a zone.
_ASKEW = np.array([1.0, 0.83, 0.71])  # So that a nudge does not run along a diagonal interface.

type Truths = Mapping[Hashable, bool]


class Piece(NamedTuple):
    """A part of the domain, with whether each test that was made of it holds there."""

    body: Polyhedron
    truths: Truths


def split(workshop: Workshop, piece: Piece, key: Hashable, test: Csg, size: float) -> list[Piece]:
    """Return what is within a test and what is outside it, unless either is next to nothing."""
    halves = {}
    for truth in (True, False):
        body = workshop.cut(piece.body, test, INNER, truth)
        if body.thickness <= _FILM * size:
            return [Piece(piece.body, {**piece.truths, key: not truth})]
        halves[truth] = body
    return [Piece(body, {**piece.truths, key: truth}) for truth, body in halves.items()]


@dataclass(frozen=True, eq=False)
class Zones:
    """For each zone, its body and the ``truths`` of the ``tests`` in it. One alone has no body.

    A point that is a ``step`` from an interface, by axis, is clearly on one side of it.
    """

    truths: tuple[Truths, ...] = ({},)
    bodies: tuple[Curved | Ends, ...] = ()
    tests: Mapping[Hashable, Csg] = field(default_factory=dict)
    step: Floats = field(default_factory=lambda: np.zeros(1))
    in_domain: Callable[[Floats], Flags] = lambda points: np.ones(len(points), bool)

    def __len__(self) -> int:
        return len(self.truths)

    def _misses(self, points: Floats, margin: Floats) -> np.ndarray:
        """Return how many of each zone's tests each point fails to pass by the margin."""
        misses = np.zeros((len(self), len(points)), np.int32)
        for key, test in self.tests.items():
            within = test.inside(points, margin, outward=False)
            outside = ~(test.inside(points, margin, outward=True) if margin.any() else within)
            for row, truths in zip(misses, self.truths, strict=True):
                if key in truths:
                    row += ~(within if truths[key] else outside)
        return misses

    def plainly(self, points: Floats, margin: Floats | None = None) -> Indices:
        """Return the zone that each point is in, by a margin if one is given, or else -1."""
        if len(self) == 1:
            return np.zeros(len(points), np.int32)
        misses = self._misses(points, np.zeros(points.shape[1]) if margin is None else margin)
        return np.where(misses.min(axis=0) == 0, misses.argmin(axis=0), -1).astype(np.int32)

    def _nudged(
        self, points: Floats, wanted: Indices | None, avoided: Flags | bool = False
    ) -> tuple[Floats, Indices]:
        """Return places by the points that are clearly in the ``wanted`` zones, or in the first."""
        dimension = points.shape[1]
        margin = self.step / 4
        places = points.copy()
        zones = self.plainly(points, margin)
        if wanted is not None:
            zones[zones != wanted] = -1
        ways = np.vstack(
            [grid([np.array([-1.0, 1.0])] * dimension), *np.eye(dimension) * [[[1]], [[-1]]]]
        )
        for length in _NUDGES:
            rows = np.flatnonzero(zones < 0)
            if len(rows) == 0:
                break
            trials = points[rows, None] + length * ways * _ASKEW[:dimension] * self.step
            found = self.plainly(trials.reshape(-1, dimension), margin).reshape(len(rows), -1)
            is_fit = (found >= 0) & self.in_domain(trials.reshape(-1, dimension)).reshape(
                found.shape
            )
            if wanted is not None:
                is_fit &= found == wanted[rows, None]
            ranks = np.arange(len(self)) + len(self) * avoided
            best = np.where(is_fit, ranks[found], np.inf).argmin(axis=1)
            fits = np.flatnonzero(is_fit.any(axis=1))
            zones[rows[fits]] = found[fits, best[fits]]
            places[rows[fits]] = trials[fits, best[fits]]
        return places, zones

    def of(self, points: Floats, avoided: Flags | bool = False) -> Indices:
        """Return each point's zone. On an interface it is the first that is not ``avoided``."""
        if len(self) == 1:
            return np.zeros(len(points), np.int32)
        zones = self._nudged(points, None, avoided)[1]
        zones[zones < 0] = self._misses(points[zones < 0], 0 * self.step).argmin(axis=0)
        return zones

    def within(self, points: Floats, zones: Indices | None) -> Floats:
        """Return the points, with those on an interface moved just into their own ``zones``."""
        return points if zones is None or len(self) == 1 else self._nudged(points, zones)[0]

    def are_clear(self, points: Floats, zones: Indices, margin: Floats) -> Flags:
        """Tell which points stay in their zones if they move by the margin along any axis."""
        clear = np.ones(len(points), bool)
        for way in np.eye(points.shape[1]) if len(self) > 1 else []:
            for moved in (points - way * margin, points + way * margin):
                clear &= self.plainly(moved) == zones
        return clear
