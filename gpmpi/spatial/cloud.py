"""Points shared out among ranks in runs along a Hilbert curve.

A point's global index is its place on the curve, so it is the same on any number of ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Flags, Floats, Indices, Ints
from gpmpi.parallel.collective import Comm, Route, offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.parallel.sorting import sorted_places
from gpmpi.spatial.curve import Curve
from gpmpi.spatial.tree import Tree, build_tree, reached_groups

# Every rank knows so many boxes round each other rank's points. One box would take in much that a
# run of the curve winds round, and so draw needless queries. A power of 2, as a tree's leaves are.
_BOXES_PER_RANK = 16


class Barrier(Protocol):
    """The gaps in a domain, in its own coordinates. With ``zones``, only each one's own."""

    def near(self, coordinates: Floats, radius: Floats, zones: Indices | None = None) -> Flags:
        """Tell which points may have a gap within ``radius``."""

    def blocks(self, a: Floats, b: Floats, zones: Indices | None = None) -> Flags:
        """Tell for each i whether a gap lies between a[i] and b[i]."""


@dataclass(frozen=True)
class Metric:
    """How distance is measured: after x -> (x - origin) / unit, which maps into [0, side]^d."""

    origin: Floats
    unit: Floats
    side: float
    period: Floats  # In the new coordinates; infinite where there is none.
    barrier: Barrier | None = None
    zones_of: Callable[[Floats], Indices] | None = None  # Given coordinates, if there are several.

    @classmethod
    def of_box(
        cls,
        low: Floats,
        high: Floats,
        lengthscale: Floats,
        periodic: Flags | None = None,
        barrier: Barrier | None = None,
        zones_of: Callable[[Floats], Indices] | None = None,
    ) -> "Metric":
        """Return the metric for the box with corners ``low`` and ``high``.

        It measures in lengthscales, up to a common factor, so that their size does not affect ties.
        """
        unit = np.asarray(lengthscale, float) / np.max(lengthscale)
        extent = (high - low) / unit
        period = np.where(False if periodic is None else periodic, extent, np.inf)
        return cls(low, unit, float(extent.max()) or 1.0, period, barrier, zones_of)

    @property
    def curve(self) -> Curve:
        """The Hilbert curve through the metric's cube."""
        return Curve(self.side, len(self.unit))

    def __call__(self, coordinates: Floats) -> Floats:
        """Return the domain's ``coordinates``, shape (points, d), as points in the metric."""
        return np.ascontiguousarray((coordinates - self.origin) / self.unit)


class Cloud:
    """This rank's run of the points, which must already be in curve order. Collective.

    Attributes:
        coordinates: In the domain's own units, shape (points, d).
        points: The same, in the ``metric``.
        keys: Each point's distance along the curve.
        offsets: Rank r has the global indices from ``offsets[r]`` up to ``offsets[r + 1]``.
        start: The global index of this rank's first point.
        count: The number of points on all ranks; ``len`` gives the number on this one.
        zones: Each point's, if there are several. Only points of one zone are neighbours.
        tree: Over this rank's ``points``.
    """

    def __init__(
        self,
        comm: Comm,
        metric: Metric,
        coordinates: Floats,
        keys: Ints | None = None,
        zones: Indices | None = None,
    ) -> None:
        self.zones = zones
        self.comm = comm
        self.metric = metric
        self.coordinates = coordinates
        self.points = metric(coordinates)
        self.keys = metric.curve.keys(self.points) if keys is None else keys
        self.offsets = offsets(comm, len(coordinates))
        self.start = int(self.offsets[comm.rank])
        self.count = int(self.offsets[-1])
        self.tree = build_tree(self.points, self.points, metric.period)
        self._outlines = comm.allgather((self._outline(), self.keys[:1]))

    def _outline(self) -> Floats:
        """Return the low, and minus the high, corners of boxes round this rank's points.

        With that sign, a box that is infinite throughout is empty.
        """
        leaf_size = max(math.ceil(len(self) / _BOXES_PER_RANK), 1)
        tree = build_tree(self.points, self.points, self.metric.period, leaf_size)
        corners = np.full((2, _BOXES_PER_RANK, self.points.shape[1]), np.inf)
        corners[0, : tree.leaves] = tree.low[tree.leaves :]
        corners[1, : tree.leaves] = -tree.high[tree.leaves :]
        return corners

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def others(self) -> Tree:
        """A tree of boxes that cover the other ranks' points."""
        corners = np.stack([corners for corners, _ in self._outlines], axis=1)
        corners[:, self.comm.rank] = np.inf
        low, minus_high = corners.reshape(2, -1, self.points.shape[1])
        return build_tree(low, -minus_high, self.metric.period, leaf_size=1)

    def subset(self, keep: Flags) -> "Cloud":
        """Return some of the points, left on their ranks. Collective."""
        zones = None if self.zones is None else self.zones[keep]
        return Cloud(self.comm, self.metric, self.coordinates[keep], self.keys[keep], zones)

    @property
    def own_zones(self) -> Indices:
        """The ``zones``, which are 0 if there is just one."""
        return np.zeros(len(self), np.int32) if self.zones is None else self.zones

    def zones_at(self, coordinates: Floats, zones: Indices | None = None) -> Indices | None:
        """Return the zones to search for these places, if it has several. They may be given."""
        if self.zones is None or self.metric.zones_of is None:
            return None
        return self.metric.zones_of(coordinates) if zones is None else zones

    def ghosts(self, indices: NDArray[np.integer]) -> Ghosts:
        """Return the exchange that brings the rows of these global indices. Collective."""
        return Ghosts(self.comm, len(self), indices)

    def home(self, points: Floats) -> Ints:
        """Return the rank on whose stretch of the curve each point (in the metric) lies."""
        ranks = np.flatnonzero(np.diff(self.offsets))
        if len(ranks) < 2:
            return np.full(len(points), ranks[0] if len(ranks) else 0)
        firsts = np.concatenate([key for _, key in self._outlines])
        keys = self.metric.curve.keys(points)
        return ranks[np.searchsorted(firsts[1:], keys, side="right")]

    def reach(self, points: Floats, squares: Floats) -> tuple[Ints, Route]:
        """Find which other ranks' points may lie in the balls about ``points``. Collective.

        ``squares`` are the squared radii. Return a ball's number for each pair of a ball and a rank
        that it may meet, and the route that sends each pair to its rank.
        """
        balls, ranks = reached_groups(self.others, _BOXES_PER_RANK, points, squares)
        return balls, Route(self.comm, ranks)


class Partition:
    """The move that sorts scattered points along the curve and gives each rank an equal run.

    ``identity`` numbers the points uniquely. Only the first ``ranks`` ranks get points. ``cloud``
    holds the points after the move. All is collective.
    """

    def __init__(
        self,
        comm: Comm,
        metric: Metric,
        coordinates: Floats,
        identity: Ints,
        ranks: int | None = None,
    ) -> None:
        keys = metric.curve.keys(metric(coordinates))
        places = sorted_places(comm, keys, identity)
        count = max(comm.allreduce(len(keys)), 1)
        self._route = Route(comm, places * (ranks or comm.size) // count)
        self._order = np.argsort(self._route.send(places))
        self.cloud = Cloud(comm, metric, self.move(coordinates), self.move(keys))

    def move[T: np.generic](self, rows: NDArray[T]) -> NDArray[T]:
        """Send each point's row to where the point went."""
        return self._route.send(rows)[self._order]

    def restore[T: np.generic](self, rows: NDArray[T]) -> NDArray[T]:
        """Send each point's row back to where the point came from."""
        unsorted = np.empty_like(rows)
        unsorted[self._order] = rows
        return self._route.answer(unsorted)
