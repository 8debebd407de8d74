"""Each island's share of a 2-D domain: 1 on it, and around the corners that it owns. Collective.

Least squares leaves a false source at a singular corner, on all sides of it. A test that jumps
there sees only some of that source, and needs the flux where it is infinite. So the neighbourhood
of each corner is given smoothly to one island, the stiffest that reaches it.
"""

import numpy as np
from scipy.spatial import KDTree

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.polyhedra import welded
from gpmpi.geometry.quadrature import Nodes
from gpmpi.parallel.collective import total
from gpmpi.solver.level import Level

_REACH = 0.9  # Of the way to the next corner, or to a place that the tests must keep away from.
_RESOLVED = 100  # Nodes in a neighbourhood. With fewer, the quadrature's error is the larger one.
_POWER = 6  # Of 1 - r², which is then smooth enough for Gauss's rule.
_TOUCHES = 5.0  # Times the distance from a corner to the nearest node of all.


def _distances(level: Level, corners: Floats, places: Floats) -> Floats:
    """Return how far each corner is from the nearest of all ranks' places."""
    own = KDTree(places).query(corners)[0]
    return np.min(level.comm.allgather(own), axis=0)


def _neighbourhoods(level: Level, places: KDTree, avoided: Floats) -> tuple[Floats, Floats]:
    """Return the centres and radii of those that nodes at these places resolve."""
    region = level.model.region
    zones = region.zones
    metric = level.cloud.metric
    corners = np.concatenate([body.corners().samples.coordinates for body in zones.bodies])
    if len(corners) == 0:
        return corners[:0], np.empty(0)
    corners = metric(welded(corners, zones.step.max())[0])
    apart = KDTree(corners).query(corners, 2)[0][:, 1].clip(max=metric.side)
    to_faces = np.abs(corners - metric(region.window)[:, None])
    to_a_period = to_faces[..., region.periodic].min(axis=(0, 2), initial=np.inf)
    radii = _REACH * np.min([apart, to_a_period, _distances(level, corners, avoided)], axis=0)
    counts = places.query_ball_point(corners, radii, return_length=True)
    is_resolved = total(level.comm, counts) >= _RESOLVED
    return corners[is_resolved], radii[is_resolved]


def shares(level: Level, nodes: Nodes, is_own: Flags, avoided: Floats) -> Floats:
    """Return the shares and their gradients, shape (1 + d, nodes, islands).

    ``is_own`` has shape (nodes, islands), by rising stiffness. No share changes near the
    ``avoided`` coordinates.
    """
    metric = level.cloud.metric
    places = metric(nodes.coordinates)
    found = np.zeros((1 + level.model.dimension, *is_own.shape))
    found[0] = is_own
    if level.model.dimension != 2:
        return found
    tree = KDTree(places)
    corners, radii = _neighbourhoods(level, tree, metric(avoided))
    if len(corners) == 0:
        return found
    nearest = _TOUCHES * _distances(level, corners, places)
    touches = np.column_stack([_distances(level, corners, places[own]) for own in is_own.T])
    for corner, radius, meet in zip(corners, radii, touches < nearest[:, None], strict=True):
        if not meet.any():
            continue
        rows = np.array(tree.query_ball_point(corner, radius), np.int64)
        rows = rows[~is_own[rows][:, ~meet].any(axis=1)]
        offsets = (places[rows] - corner) / radius
        left = 1 - np.square(offsets).sum(axis=1)
        slopes = -2 * _POWER * offsets.T / (radius * metric.unit[:, None])
        bump = np.vstack([left, slopes]) * left ** (_POWER - 1)
        is_owner = np.arange(len(meet)) == np.flatnonzero(meet)[-1]
        found[:, rows] += bump[..., None] * (is_owner - 1.0 * is_own[rows])
    return found
