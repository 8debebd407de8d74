"""Neighbours that do not reach across a gap in the domain, such as a slit."""

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Flags, Floats, Ints, starts
from gpmpi.parallel.collective import anywhere
from gpmpi.spatial.cloud import Cloud, Metric
from gpmpi.spatial.neighbours import Neighbours, nearest

_SURPLUS = 4  # Times as many candidates, where some are hidden.


def hidden(metric: Metric, a: Floats, b: Floats) -> Flags:
    """Tell which pairs of points, given in the metric, a gap separates. Not collective."""
    assert metric.barrier is not None
    return metric.barrier.blocks(a * metric.unit + metric.origin, b * metric.unit + metric.origin)


def near_a_gap(metric: Metric, points: Floats, radius: Floats) -> Flags:
    assert metric.barrier is not None
    return metric.barrier.near(points * metric.unit + metric.origin, radius)


def _screen(cloud: Cloud, points: Floats, found: Neighbours) -> tuple[Ints, Flags]:
    """Return each entry's query, and whether it is hidden from it."""
    query = found.queries
    tested = np.flatnonzero(near_a_gap(cloud.metric, points, found.radius)[query])
    halo, blocked = cloud.ghosts(found.indices[tested]), np.zeros(len(query), bool)
    others = halo.extend(cloud.points)[halo.sites]
    blocked[tested] = hidden(cloud.metric, points[query[tested]], others)
    return query, blocked


def nearest_visible(
    cloud: Cloud,
    points: Floats,
    count: int,
    radius: Floats | float = np.inf,
    earlier: tuple[Ints, NDArray[np.integer]] | None = None,
) -> Neighbours:
    """Like ``nearest``, but pass over points that the metric's barrier hides. Collective."""
    found = nearest(cloud, points, count, radius, earlier)
    if cloud.metric.barrier is None:
        return found
    query, blocked = _screen(cloud, points, found)
    again = np.unique(query[blocked])
    if not anywhere(cloud.comm, len(again) > 0):
        return found
    limits = (
        np.broadcast_to(radius, len(points))[again],
        earlier and (earlier[0], earlier[1][again]),
    )
    wider = nearest(cloud, points[again], _SURPLUS * count + 16, *limits)
    which, blocked = _screen(cloud, points[again], wider)
    seen = np.cumsum(~blocked)
    keep = ~blocked & (seen - np.append(0, seen)[wider.starts[which]] <= count)
    sizes, reach = (
        np.bincount(which[keep], minlength=len(again)),
        np.minimum(wider.radius, 1.5 * found.radius[again]),
    )
    return found.replaced(again, Neighbours(starts(sizes), wider.indices[keep], reach))
