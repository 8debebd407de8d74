"""Fine points ahead of a front, so that they need not move again at once."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.parallel.collective import Route
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest

_REACH = {1: 160, 2: 24, 3: 6}  # By dimension: the spacings that they reach ahead,
_MARKS = {1: 16, 2: 5, 3: 2}  # which are marked at so many places.
STEPS = 60  # They reach no farther than the front goes in so many steps.


class Lead(NamedTuple):
    """Fronts have these ``velocities``. The spacing ahead of them stays above the ``floors``."""

    velocities: Floats
    floors: Floats


def _lowered(cloud: Cloud, spacing: Floats, places: Floats, asked: Floats) -> Floats:
    """Return the spacing, lowered to what is ``asked`` at the point nearest to each place."""
    period = cloud.metric.period
    places = np.where(np.isfinite(period), places % period, places.clip(0, cloud.metric.side))
    indices = nearest(cloud, np.ascontiguousarray(places), 1).indices
    route = Route(cloud.comm, np.searchsorted(cloud.offsets, indices, side="right") - 1)
    lowered = spacing.copy()
    np.minimum.at(lowered, route.send(indices) - cloud.start, route.send(asked))
    return lowered


def led_spacings(
    cloud: Cloud, spacing: Floats, carried: Floats, travels: Floats, is_fine: Flags
) -> Iterator[Floats]:
    """Yield the spacing with ever shorter leads. Collective.

    Each point that ``is_fine`` asks for its ``carried`` spacing along its vector in ``travels``.
    """
    dimension = travels.shape[1]
    leads = is_fine & travels.any(axis=1)
    travels, asked = travels[leads], carried[leads]
    lengths = np.linalg.norm(travels, axis=1).clip(np.finfo(float).tiny)
    travels = travels * (np.minimum(lengths, _REACH[dimension] * asked) / lengths)[:, None]
    shares = np.linspace(0, 1, _MARKS[dimension] + 1)[1:, None, None]
    places = cloud.points[leads] + shares * travels
    for count in range(len(places), 0, -1):
        ahead = places[:count].reshape(count * len(asked), dimension)
        yield _lowered(cloud, spacing, ahead, np.tile(asked, count))
