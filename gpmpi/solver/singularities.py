"""Finding the boundary points at which a solution is likely to be singular. All is collective."""

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.samples import Samples
from gpmpi.parallel.collective import anywhere, largest
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.elimination import redundant_misses
from gpmpi.spatial.cloud import Halo
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.visibility import nearest_visible


def _awkward(level: Collocation, samples: Samples) -> Flags:
    """Mark re-entrant corners, and where conditions change on a boundary that turns by less than a right angle."""
    edge = samples.parts[:, 0] >= 0
    rim = level.cloud.subset(edge)
    near = nearest_visible(rim, rim.points, min(2 * level.model.dimension - 1, rim.count), 2.5 * level.spacing[edge])
    halo, normals = Halo(rim, near.indices), samples.normals[edge, 0]
    listed = np.array(level.model.conditions_of)[samples.parts[edge, 0]]
    own, other = near.queries, halo.sites
    their_normals, step = halo.extend(normals)[other], halo.extend(rim.coordinates)[other] - rim.coordinates[own]
    agreement = (normals[own] * their_normals).sum(axis=1)
    wrapped = (np.abs(step) > rim.metric.period * rim.metric.unit / 2).any(axis=1)
    converge = ((their_normals - normals[own]) * step).sum(axis=1) < 0
    changes = (listed[own] != halo.extend(listed)[other]) & (agreement > 0.1)
    marked = np.zeros(len(edge), bool)
    marked[np.flatnonzero(edge)[own[((agreement < SMOOTH) & converge & ~wrapped) | changes]]] = True
    return marked


def _contradictory(level: Collocation) -> Flags:
    """Mark corners at which two conditions give different values."""
    marked, keep = np.zeros(len(level.cloud), bool), np.ones(len(level.cloud), bool)
    keep[level.groups[0].points] = False
    rim = level.subset(keep)
    linears = rim.linearise(np.append(np.zeros(rim.layout.size), rim.guessed))
    misses = [redundant_misses(group, linear) for group, linear in zip(rim.groups, linears, strict=True)]
    size = largest(level.comm, np.concatenate([np.empty(0), *(np.nan_to_num(size).ravel() for _, size in misses)]))
    for group, (missed, _) in zip(level.groups[1:], misses[1:], strict=True):
        marked[group.points] = (missed > 1e-6 * size).any(axis=1)
    return marked


def singular_distance(level: Collocation, samples: Samples) -> Floats:
    """Return each point's distance, in the metric, to the nearest likely singularity, or infinity."""
    cloud = level.cloud
    if level.model.dimension == 1 or not anywhere(level.comm, (samples.parts[:, 0] >= 0).any()):
        return np.full(len(cloud), np.inf)
    spots = cloud.subset(_awkward(level, samples) | _contradictory(level))
    return nearest(spots, cloud.points, 1).radius if spots.count else np.full(len(cloud), np.inf)
