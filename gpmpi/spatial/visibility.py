"""Neighbours that do not reach across a gap in the domain, such as a slit."""

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Flags, Floats, Indices, Ints, starts
from gpmpi.parallel.collective import anywhere
from gpmpi.spatial.cloud import Cloud, Metric
from gpmpi.spatial.neighbours import Neighbours, nearest

# Where some neighbours are hidden, the search is repeated for so many times as many candidates, and
# so many more, since a multiple of a small count can still lie wholly across the gap.
_SURPLUS = 4
_SPARE = 16
# The candidates reach well beyond the neighbours that are kept, so the radius that is reported is
# at most this multiple of the first search's.
_MOST_GROWTH = 1.5


def hidden(metric: Metric, a: Floats, b: Floats, zones: Indices | None) -> Flags:
    """Tell which pairs of points, given in the metric, a gap separates. Not collective."""
    assert metric.barrier is not None
    start, end = (points * metric.unit + metric.origin for points in (a, b))
    return metric.barrier.blocks(start, end, zones)


def near_a_gap(metric: Metric, points: Floats, radius: Floats, zones: Indices | None) -> Flags:
    """Tell which points, given in the metric, may have a gap within ``radius``. Not collective."""
    assert metric.barrier is not None
    return metric.barrier.near(points * metric.unit + metric.origin, radius, zones)


def _screen(
    cloud: Cloud, points: Floats, found: Neighbours, zones: Indices | None
) -> tuple[Ints, Flags]:
    """Return each entry's query, and whether it is hidden from it."""
    query = found.queries
    at_risk = near_a_gap(cloud.metric, points, found.radius, zones)
    tested = np.flatnonzero(at_risk[query])
    halo = cloud.ghosts(found.indices[tested])
    blocked = np.zeros(len(query), bool)
    others = halo.extend(cloud.points)[halo.sites]
    own = None if zones is None else zones[query[tested]]
    blocked[tested] = hidden(cloud.metric, points[query[tested]], others, own)
    return query, blocked


def nearest_visible(
    cloud: Cloud,
    points: Floats,
    count: int,
    radius: Floats | float = np.inf,
    earlier: tuple[Ints, NDArray[np.integer]] | None = None,
    zones: Indices | None = None,
) -> Neighbours:
    """Like ``nearest``, but pass over points that the metric's barrier hides. Collective."""
    found = nearest(cloud, points, count, radius, earlier, zones)
    if cloud.metric.barrier is None:
        return found
    query, blocked = _screen(cloud, points, found, zones)
    again = np.unique(query[blocked])
    if not anywhere(cloud.comm, len(again) > 0):
        return found

    radii = np.broadcast_to(radius, len(points))[again]
    if earlier is not None:
        place, before = earlier
        earlier = place, before[again]
    zones = None if zones is None else zones[again]
    wider = nearest(cloud, points[again], _SURPLUS * count + _SPARE, radii, earlier, zones)
    which, blocked = _screen(cloud, points[again], wider, zones)
    visible_so_far = np.append(0, np.cumsum(~blocked))
    place_in_list = visible_so_far[1:] - visible_so_far[wider.starts[which]]  # From 1.
    keep = ~blocked & (place_in_list <= count)
    sizes = np.bincount(which[keep], minlength=len(again))
    reach = np.minimum(wider.radius, _MOST_GROWTH * found.radius[again])
    return found.replaced(again, Neighbours(starts(sizes), wider.indices[keep], reach))
