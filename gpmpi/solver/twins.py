"""From places to points. A place on an interface has a *twin* point in each zone that meets there.

Twins follow each other on one rank. They share nothing but their conditions: a point's neighbours
are all in its own zone, so each zone has a prior of its own. All is collective.
"""

import numpy as np

from gpmpi.arrays import Floats, Ints, scramble, starts
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.parallel.sorting import sorted_places
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.ordering import Ordering, maximin


class Twins:
    """Point i is twin ``number[i]`` of the ``place[i]``, whose first point is at ``first[place]``.

    ``zones`` lists each place's zones, padded with -1. Making them is not collective.
    """

    def __init__(self, zones: np.ndarray) -> None:
        self.place, self.number = np.nonzero(zones >= 0)
        self.zones = zones[self.place, self.number]
        self.first = starts((zones >= 0).sum(axis=1))[:-1]

    def samples(self, region: Region, places: Samples) -> Samples:
        """Return the points, with the interfaces of a later twin as its own zone sees them."""
        points = places.subset(self.place)._replace(zones=self.zones)
        later = np.flatnonzero(self.number)
        is_its_own = region.across(points.parts[later]) == self.zones[later, None]
        points.parts[later] = np.where(is_its_own, points.parts[later], -1)
        points.normals[later] *= -1.0 * is_its_own[..., None]
        points.tidied()
        # An interface at the end of a period has its other side at the other end.
        extent = region.high - region.low
        beyond = points.coordinates[later] - points.normals[later, 0] * region.zones.step
        is_outside = (beyond < region.low) | (beyond > region.high)
        points.coordinates[later] += (
            np.round(points.normals[later, 0]) * extent * (is_outside & region.periodic)
        )
        return points

    def least(self, values: Floats | Ints) -> np.ndarray:
        """Return for each point the least value among its twins."""
        return np.minimum.reduceat(values, self.first)[self.place] if len(values) else values


def zoned_maximin(cloud: Cloud, count: int) -> Ordering:
    """Return the max-min orderings of so many zones, each by itself, merged by their scales."""
    if cloud.zones is None:
        return maximin(cloud)
    scale = np.empty(len(cloud))
    for zone in range(count):
        own = cloud.subset(cloud.zones == zone)
        if own.count:
            scale[cloud.zones == zone] = maximin(own).scale
    numbers = cloud.start + np.arange(len(cloud))
    return Ordering(sorted_places(cloud.comm, -scale, scramble(numbers)), scale)
