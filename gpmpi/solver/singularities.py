"""Finding the boundary points at which a solution is likely to be singular. All is collective."""

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.samples import Samples
from gpmpi.parallel.collective import anywhere, largest
from gpmpi.solver.echelon import to_echelon
from gpmpi.solver.level import Group, Level, Tangent
from gpmpi.solver.plan import FITTED_ON
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.visibility import nearest_visible

_ADJACENT = 2.5  # Spacings within which boundary points are taken to be next to each other.
_BELOW_A_RIGHT_ANGLE = 0.1  # The cosine of a turn, with room for the corners of facets.
DISAGREEMENT = 1e-6  # Of the solution's size. Conditions that differ by less are one, rounded.
_CORNER_SPACINGS = 3  # How far an ordinary corner reaches, with observations.


def _corners(level: Level, samples: Samples) -> tuple[Flags, Flags]:
    """Mark all corners; then the re-entrant ones, and changes of condition at a slight turn."""
    edge = np.flatnonzero(samples.parts[:, 0] >= 0)
    rim = level.cloud.subset(samples.parts[:, 0] >= 0)
    count = min(2 * level.model.dimension - 1, rim.count)
    near = nearest_visible(rim, rim.points, count, _ADJACENT * level.spacing[edge], zones=rim.zones)
    ghosts = rim.ghosts(near.indices)
    own = near.queries

    normals = samples.normals[edge, 0]
    their_normals = ghosts.extend(normals)[ghosts.sites]
    step = ghosts.extend(rim.coordinates)[ghosts.sites] - rim.coordinates[own]
    cosine = (normals[own] * their_normals).sum(axis=1)
    wrapped = (np.abs(step) > rim.metric.period * rim.metric.unit / 2).any(axis=1)
    corner = (cosine < SMOOTH) & ~wrapped
    re_entrant = corner & (((their_normals - normals[own]) * step).sum(axis=1) < 0)

    conditions = np.array(level.model.conditions_of)[samples.parts[edge, 0]]
    changes = conditions[own] != ghosts.extend(conditions)[ghosts.sites]
    awkward = re_entrant | (changes & (cosine > _BELOW_A_RIGHT_ANGLE))
    is_inner = samples.parts[edge, 0] >= level.model.region.first_interface
    awkward |= changes & is_inner[own] & ghosts.extend(is_inner)[ghosts.sites]

    marked = np.zeros((2, len(level.cloud)), bool)
    marked[0, edge[own[corner]]] = True
    marked[1, edge[own[awkward]]] = True
    return marked[0], marked[1]


def _misses(group: Group, tangent: Tangent) -> tuple[Floats, Floats]:
    """Return, for the conditions on values alone, by how much each is missed, and what it asks."""
    count = group.rule.conditions
    slopes = tangent.jacobian[:, :count]
    is_derivative = [variable.functional.order > 0 for variable in group.rule.variables]
    on_values = ~slopes[..., is_derivative].any(axis=2)
    with np.errstate(all="ignore"):
        asked = np.abs(tangent.residual[:, :count]) / np.abs(slopes).max(axis=2)
    rows = np.concatenate([slopes, tangent.residual[:, :count, None]], axis=2)
    pivots = to_echelon(np.ascontiguousarray(rows), np.ones((len(rows), slopes.shape[2])))
    missed = np.where((pivots < 0) & on_values, np.abs(rows[..., -1]), 0.0)
    return missed, np.where(on_values & np.isfinite(asked), asked, 0.0)


def _contradictory(level: Level) -> Flags:
    """Mark corners at which two conditions give different values."""
    groups = level.groups[len(level.inner_groups) :]
    tangents = level.tangents(level.state())[len(level.inner_groups) :]
    misses = [_misses(group, tangent) for group, tangent in zip(groups, tangents, strict=True)]
    size = largest(level.comm, np.array([asked.max(initial=0.0) for _, asked in misses]))
    marked = np.zeros(len(level.cloud), bool)
    for group, (missed, _) in zip(groups, misses, strict=True):
        marked[group.points] = (missed > DISAGREEMENT * size).any(axis=1)
    return marked


def _distance(cloud: Cloud, marked: Flags) -> Floats:
    spots = cloud.subset(marked)
    return nearest(spots, cloud.points, 1).radius if spots.count else np.full(len(cloud), np.inf)


def singular_distance(level: Level, samples: Samples) -> Floats:
    """Return each point's distance, in the metric, to the nearest likely singularity, or infinity.

    An inverse problem would bend its unknowns to smooth out even the mild singularity of an
    ordinary corner. That counts at short range only: within a few spacings of the points on which
    the kernels were fitted.
    """
    cloud = level.cloud
    dimension = level.model.dimension
    if dimension == 1 or not anywhere(level.comm, (samples.parts[:, 0] >= 0).any()):
        return np.full(len(cloud), np.inf)
    corners, awkward = _corners(level, samples)
    distance = _distance(cloud, awkward | _contradictory(level))
    if not level.model.observations:
        return distance
    # Of the domain's size, where the others reach half across it.
    reach = _CORNER_SPACINGS * FITTED_ON ** (-1 / dimension)
    return np.minimum(distance, (_distance(cloud, corners) + level.spacing) * 0.5 / reach)
