"""Finding the boundary points at which a solution is likely to be singular. All is collective."""

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.samples import Samples
from gpmpi.parallel.collective import anywhere, largest
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.elimination import redundant_misses
from gpmpi.solver.plan import FITTED_ON
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.visibility import nearest_visible


def _corners(level: Collocation, samples: Samples) -> tuple[Flags, Flags]:
    """Mark all corners; then the re-entrant ones, and changes of condition at a turn of less than a right angle."""
    edge = samples.parts[:, 0] >= 0
    rim = level.cloud.subset(edge)
    near = nearest_visible(
        rim, rim.points, min(2 * level.model.dimension - 1, rim.count), 2.5 * level.spacing[edge]
    )
    halo, normals = rim.ghosts(near.indices), samples.normals[edge, 0]
    listed = np.array(level.model.conditions_of)[samples.parts[edge, 0]]
    own, other = near.queries, halo.sites
    their_normals, step = (
        halo.extend(normals)[other],
        halo.extend(rim.coordinates)[other] - rim.coordinates[own],
    )
    agreement = (normals[own] * their_normals).sum(axis=1)
    wrapped = (np.abs(step) > rim.metric.period * rim.metric.unit / 2).any(axis=1)
    converge = ((their_normals - normals[own]) * step).sum(axis=1) < 0
    changes = (listed[own] != halo.extend(listed)[other]) & (agreement > 0.1)
    corner = (agreement < SMOOTH) & ~wrapped
    marked = np.zeros((2, len(edge)), bool)
    for row, pairs in zip(marked, (corner, (corner & converge) | changes), strict=True):
        row[np.flatnonzero(edge)[own[pairs]]] = True
    return marked[0], marked[1]


def _contradictory(level: Collocation) -> Flags:
    """Mark corners at which two conditions give different values."""
    marked, keep = np.zeros(len(level.cloud), bool), np.ones(len(level.cloud), bool)
    keep[level.groups[0].points] = False
    rim = level.subset(keep)
    linears = rim.linearise(np.append(np.zeros(rim.layout.size), rim.guessed))
    misses = [
        redundant_misses(group, linear) for group, linear in zip(rim.groups, linears, strict=True)
    ]
    size = largest(
        level.comm,
        np.concatenate([np.empty(0), *(np.nan_to_num(size).ravel() for _, size in misses)]),
    )
    for group, (missed, _) in zip(level.groups[1:], misses[1:], strict=True):
        marked[group.points] = (missed > 1e-6 * size).any(axis=1)
    return marked


def _distance(cloud: Cloud, marked: Flags) -> Floats:
    spots = cloud.subset(marked)
    return nearest(spots, cloud.points, 1).radius if spots.count else np.full(len(cloud), np.inf)


def singular_distance(level: Collocation, samples: Samples) -> Floats:
    """Return each point's distance, in the metric, to the nearest likely singularity, or infinity.

    An inverse problem would bend its unknowns to smooth out even the mild singularity of an ordinary corner. That
    counts at short range only: within three spacings of the points on which the kernels were fitted.
    """
    cloud, model = level.cloud, level.model
    if model.dimension == 1 or not anywhere(level.comm, (samples.parts[:, 0] >= 0).any()):
        return np.full(len(cloud), np.inf)
    corners, awkward = _corners(level, samples)
    distance = _distance(cloud, awkward | _contradictory(level))
    if not model.observations:
        return distance
    reach = 3 * FITTED_ON ** (
        -1 / model.dimension
    )  # Of the domain's size, where the others reach half across it.
    return np.minimum(distance, (_distance(cloud, corners) + level.spacing) * 0.5 / reach)
