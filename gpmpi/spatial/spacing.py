"""The spacing that is wanted between points, as a function of place. All is collective."""

from dataclasses import dataclass, replace

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.parallel.collective import Comm, Route, anywhere
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.spatial.cloud import Cloud, Metric, Partition
from gpmpi.spatial.neighbours import nearest

_CONSULTED = 4  # Marks for each dimension, of those nearest to a place.
_SETTLED = 0.98  # Limiting the slope ends when no spacing falls below this share in a round.


def _lowest_cones(heights: Floats, distances: Floats, slope: float) -> Floats:
    return (heights + slope * distances).min(axis=1, initial=np.inf)


@dataclass(frozen=True)
class Marks:
    """Each point of a ``cloud`` asks for a ``spacing`` within its ``radius``, all in the metric.

    Farther off, what it asks for grows with this ``slope``.
    """

    cloud: Cloud
    spacing: Floats
    radius: Floats
    slope: float

    @classmethod
    def of(
        cls,
        comm: Comm,
        metric: Metric,
        coordinates: Floats,
        rows: Floats,
        identity: Ints,
        slope: float,
    ) -> "Marks":
        """Return marks at any rank's ``coordinates``, with ``rows`` of a spacing and a radius."""
        partition = Partition(comm, metric, coordinates, identity)
        spacing, radius = partition.move(rows).T.copy()
        return cls(partition.cloud, spacing, radius, slope).limited()

    def _around(self, points: Floats) -> tuple[Ghosts, Floats]:
        """Return the marks that are nearest to points in the metric, and the ways from them."""
        cloud = self.cloud
        count = min(_CONSULTED * points.shape[1], cloud.count)
        ghosts = cloud.ghosts(nearest(cloud, points, count).indices)
        sites = ghosts.sites.reshape(len(points), count)
        ways = np.abs(ghosts.extend(cloud.points)[sites] - points[:, None])
        distances = np.linalg.norm(np.minimum(ways, cloud.metric.period - ways), axis=2)
        return ghosts, distances

    def limited(self) -> "Marks":
        """Return the marks with each lowered to what its neighbours ask for at its place."""
        ghosts, distances = self._around(self.cloud.points)
        sites = ghosts.sites.reshape(distances.shape)
        spacing = self.spacing
        while True:
            asked = _lowest_cones(ghosts.extend(spacing)[sites], distances, self.slope)
            has_fallen = (asked < _SETTLED * spacing).any()
            spacing = np.minimum(spacing, asked)
            if not anywhere(self.cloud.comm, has_fallen):
                return replace(self, spacing=spacing)

    def __call__(self, coordinates: Floats) -> Floats:
        points = self.cloud.metric(coordinates)
        route = Route(self.cloud.comm, self.cloud.home(points))
        ghosts, distances = self._around(route.send(points))
        sites = ghosts.sites.reshape(distances.shape)
        beyond = np.maximum(distances - ghosts.extend(self.radius)[sites], 0.0)
        return route.answer(_lowest_cones(ghosts.extend(self.spacing)[sites], beyond, self.slope))


@dataclass(frozen=True)
class Spacing:
    """The least that any of some sets of ``marks`` asks for, within bounds, times a ``factor``."""

    marks: tuple[Marks, ...]
    finest: float
    widest: float
    factor: float = 1.0

    def __call__(self, coordinates: Floats) -> Floats:
        spacing = np.full(len(coordinates), self.widest)
        for marks in self.marks:
            spacing = np.minimum(spacing, marks(coordinates))
        return self.factor * np.maximum(spacing, self.finest)
