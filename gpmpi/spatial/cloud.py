"""Points shared out among ranks in runs along a Hilbert curve.

A point's global index is its place on the curve, so it is the same on any number of ranks.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.parallel.collective import Comm, Route, offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.parallel.sorting import sorted_places
from gpmpi.spatial.curve import Curve
from gpmpi.spatial.tree import Tree, build_tree, reached_groups

_BOXES_PER_RANK = 16


class Barrier(Protocol):
    """The gaps in a domain, in its own coordinates."""

    def near(self, coordinates: Floats, radius: Floats) -> Flags: ...

    def blocks(self, a: Floats, b: Floats) -> Flags: ...


@dataclass(frozen=True)
class Metric:
    """How distance is measured: after x -> (x - origin) / unit, which puts the points in [0, side]^d."""

    origin: Floats
    unit: Floats
    side: float
    period: Floats  # In the new coordinates; infinite where there is none.
    barrier: Barrier | None = None

    @classmethod
    def of_box(
        cls,
        low: Floats,
        high: Floats,
        lengthscale: Floats,
        periodic: Flags | None = None,
        barrier: Barrier | None = None,
    ) -> "Metric":
        """Measure in lengthscales, up to one common factor, so that their size does not affect ties."""
        unit = np.asarray(lengthscale, float) / np.max(lengthscale)
        extent = (high - low) / unit
        period = np.where(False if periodic is None else periodic, extent, np.inf)
        return cls(low, unit, float(extent.max()) or 1.0, period, barrier)

    @property
    def curve(self) -> Curve:
        return Curve(self.side, len(self.unit))

    def __call__(self, coordinates: Floats) -> Floats:
        return np.ascontiguousarray((coordinates - self.origin) / self.unit)


class Cloud:
    """This rank's run of the points, which must already be in curve order. Collective."""

    def __init__(
        self, comm: Comm, metric: Metric, coordinates: Floats, keys: Ints | None = None
    ) -> None:
        self.comm, self.metric, self.coordinates = comm, metric, coordinates
        self.points = metric(coordinates)
        self.keys = metric.curve.keys(self.points) if keys is None else keys
        self.offsets = offsets(comm, len(coordinates))
        self.start, self.count = int(self.offsets[comm.rank]), int(self.offsets[-1])
        self.tree = build_tree(self.points, self.points, metric.period)
        outline = build_tree(
            self.points, self.points, metric.period, -(-len(self) // _BOXES_PER_RANK) or 1
        )
        corners = np.full((2, _BOXES_PER_RANK, self.points.shape[1]), np.inf)
        corners[:, : outline.leaves] = (
            outline.low[outline.leaves :],
            -outline.high[outline.leaves :],
        )
        self._outlines = comm.allgather((corners, self.keys[:1]))

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def others(self) -> Tree:
        """A tree of boxes that cover the other ranks' points."""
        corners = np.stack([corners for corners, _ in self._outlines], axis=1)
        corners[:, self.comm.rank] = np.inf
        low, high = corners.reshape(2, -1, self.points.shape[1])
        return build_tree(low, -high, self.metric.period, leaf_size=1)

    def subset(self, keep: Flags) -> "Cloud":
        """Return some of the points, left on their ranks. Collective."""
        return Cloud(self.comm, self.metric, self.coordinates[keep], self.keys[keep])

    def ghosts(self, indices: NDArray[np.integer]) -> Ghosts:
        """Return the exchange that brings the rows of the points with these global indices. Collective."""
        return Ghosts(self.comm, len(self), indices)

    def home(self, points: Floats) -> Ints:
        """Return the rank whose stretch of the curve each point (in the metric) lies on."""
        ranks = np.flatnonzero(np.diff(self.offsets))
        if len(ranks) < 2:
            return np.full(len(points), ranks[0] if len(ranks) else 0)
        firsts = np.concatenate([key for _, key in self._outlines])
        return ranks[np.searchsorted(firsts[1:], self.metric.curve.keys(points), side="right")]

    def reach(self, points: Floats, squares: Floats) -> tuple[Ints, Route]:
        """Return balls, repeated, and a route to each other rank that they may meet. Collective."""
        balls, ranks = reached_groups(self.others, _BOXES_PER_RANK, points, squares)
        return balls, Route(self.comm, ranks)


class Partition:
    """The move that sorts scattered points along the curve and gives each rank an equal run. Collective.

    ``identity`` numbers the points uniquely. Only the first ``ranks`` ranks get points.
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
        self._route = Route(
            comm, places * (ranks or comm.size) // max(comm.allreduce(len(keys)), 1)
        )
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
