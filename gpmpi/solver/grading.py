"""Which points the coarser levels keep. Collective."""

from typing import Any

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.model.model import Model
from gpmpi.parallel.collective import largest, together
from gpmpi.parallel.sorting import sorted_places
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.ordering import Ordering
from gpmpi.spatial.visibility import hidden


def _twinned(cloud: Cloud, scale: Floats) -> Floats:
    """Give a point the scale of its nearest neighbour across a gap, so that both walls keep their points."""
    near = nearest(cloud, cloud.points, 2)
    halo = cloud.ghosts(near.indices[near.starts[1:] - 1])
    across = hidden(cloud.metric, cloud.points, halo.extend(cloud.points)[halo.sites])
    return np.maximum(scale, across * halo.extend(scale)[halo.sites])


def grading(model: Model, cloud: Cloud, ordering: Ordering) -> tuple[Ints, Floats]:
    """Return each point's tier, and the spacing that was meant for its place as a share of the widest."""
    outer: Any = model.region.outer
    pitch, gaps = np.ones(len(cloud)), cloud.metric.barrier is not None
    if model.density is None and not gaps:
        return ordering.place, pitch
    with together(cloud.comm):
        if model.density is not None:
            pitch = model.density(cloud.coordinates) ** (-1 / model.dimension)
        elif model.region.is_cloud:
            pitch = outer.pitch(cloud.coordinates)
    scale = _twinned(cloud, ordering.scale) if gaps else ordering.scale
    coarseness = np.where(ordering.place == 0, np.inf, scale / pitch)
    return sorted_places(cloud.comm, -coarseness, ordering.place), pitch / largest(
        cloud.comm, pitch
    )
