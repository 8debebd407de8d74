"""Which points the coarser levels keep, and how many. All is collective."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.region import Region
from gpmpi.parallel.collective import largest, together
from gpmpi.parallel.sorting import sorted_places
from gpmpi.solver.twins import Twins
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.ordering import Ordering
from gpmpi.spatial.spacing import Spacing
from gpmpi.spatial.visibility import hidden

_KEPT_A_CORNER = 2  # Of a zone's points on every level, for each corner of a box.
_LARGE = 100_000  # Points. Above this a rougher start costs less than a closer level does.

type Density = Callable[[Floats], Floats]


class Grading(NamedTuple):
    """``tier`` ranks the points for coarser levels: as the ordering does, but keeping the grading.

    ``pitch`` is the spacing that was meant for each point's place, as a share of the widest.
    """

    tier: Ints
    pitch: Floats

    def subset(self, keep: Flags) -> "Grading":
        return Grading(self.tier[keep], self.pitch[keep])


def _twinned(cloud: Cloud, scale: Floats) -> Floats:
    """Give a point the scale of its nearest neighbour across a gap, so that both walls are kept."""
    near = nearest(cloud, cloud.points, 2, zones=cloud.zones)
    ghosts = cloud.ghosts(near.indices[near.starts[1:] - 1])
    across = hidden(
        cloud.metric, cloud.points, ghosts.extend(cloud.points)[ghosts.sites], cloud.zones
    )
    return np.maximum(scale, across * ghosts.extend(scale)[ghosts.sites])


def _first_in_each_zone(cloud: Cloud, ordering: Ordering, count: int) -> Flags:
    """Mark a few points of each zone, so that no level is without one, however small it is."""
    wanted = _KEPT_A_CORNER * 2 ** cloud.points.shape[1]
    own = [np.sort(ordering.place[cloud.zones == zone])[:wanted] for zone in range(count)]
    by_zone = zip(*cloud.comm.allgather(own), strict=True)
    firsts = [np.sort(np.concatenate(places))[:wanted] for places in by_zone]
    return np.isin(ordering.place, np.concatenate(firsts))


def _pitch(region: Region, placed_by: Density | Spacing | None, cloud: Cloud) -> Floats:
    if isinstance(placed_by, Spacing):
        return placed_by(cloud.coordinates)
    with together(cloud.comm):
        if placed_by is None:
            return region.pitch(cloud.coordinates)
        return placed_by(cloud.coordinates) ** (-1 / len(region.names))


def grade(
    region: Region,
    placed_by: Density | Spacing | None,
    cloud: Cloud,
    ordering: Ordering,
    twins: Twins | None = None,
) -> Grading:
    """Return the grading of points that were placed by this density or spacing, or evenly."""
    has_gaps = cloud.metric.barrier is not None
    if placed_by is None and not has_gaps and twins is None:
        return Grading(ordering.place, np.ones(len(cloud)))
    pitch = _pitch(region, placed_by, cloud)
    scale = _twinned(cloud, ordering.scale) if has_gaps else ordering.scale
    coarseness = np.where(ordering.place == 0, np.inf, scale / pitch)
    if twins is not None:
        coarseness[_first_in_each_zone(cloud, ordering, len(region.zones))] = np.inf
        coarseness = -twins.least(-coarseness)
    tier = sorted_places(cloud.comm, -coarseness, ordering.place)
    if twins is not None:
        tier = twins.least(tier)
    return Grading(tier, pitch / largest(cloud.comm, pitch))


def coarser_count(count: int, dimension: int) -> int:
    """Return the points on the next coarser level: a quarter, or half in 1-D. Not collective."""
    if dimension == 1:
        return count // 2
    return count // (4 if count <= _LARGE else 8)


def level_counts(count: int, dimension: int, fewest: int) -> list[int]:
    """Return the points on each level, rising to ``count`` from ``fewest`` or more."""
    counts = [count]
    while coarser_count(counts[0], dimension) >= fewest:
        counts.insert(0, coarser_count(counts[0], dimension))
    return counts
