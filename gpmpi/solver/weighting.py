"""Weights on the columns of U. Each column still says the same of z, with more or less confidence.

A stationary prior is as sure of smoothness at a corner as anywhere else, and least squares would
pay for that with errors everywhere. All is collective.
"""

import numpy as np

from gpmpi.arrays import Floats, SparseRows
from gpmpi.compiled import jit
from gpmpi.gp.factor import Columns
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import Layout
from gpmpi.parallel.collective import anywhere, mean
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.solver.level import Level

_HEAVIEST = 10.0  # Times the typical weight. Very close points give more, which swamps the rest.
_RELIEF_REACH = 0.5  # Of the domain's size: how far a singularity lightens the columns.
_EDGE_RELIEF = 3  # The power of the distance on refined points, which have weights only in 3-D.
_PITCH_RELIEF = 1.5  # Finer points shorten that reach by this power of the pitch.
# The power of the pitch that refined points are weighted down by, beyond what evens out their
# entries. A corner then pulls less on the rest, which gains three to ten times in 2-D.
_LIGHTER = 0.5
_ON_A_LINE = (
    -0.5
)  # In its place when stepping in 1-D, or rough data would make false sources there.
_THIN_LAYER = 4.0  # A column counts as at most so many times coarser than any point that it reads.


@jit
def _largest_entries(rows: SparseRows) -> Floats:
    largest = np.zeros(len(rows.starts) - 1)
    for row in range(len(largest)):
        for k in range(rows.starts[row], rows.starts[row + 1]):
            largest[row] = max(largest[row], abs(rows.entries[k]))
    return largest


def _relief(level: Level) -> Floats:
    """Return each point's weight, which falls like the squared distance from a singularity.

    Otherwise the limit is a smoother function than the solution. Grading may have done it already.
    """
    distance = np.maximum(level.singular_distance, level.spacing) / level.cloud.metric.side
    nearness = np.minimum(1.0, distance / (_RELIEF_REACH * level.grading.pitch**_PITCH_RELIEF))
    return nearness ** (_EDGE_RELIEF if level.is_refined else 2)


def _for_grading(level: Level, layout: Layout, kernels: list[Kernel], rows: SparseRows) -> Floats:
    """Take out the growth of the entries like pitch^-ν, since points are fine where u is rough."""
    pitch = layout.entries([level.grading.pitch[:, None]] * len(kernels))
    ghosts = Ghosts(level.comm, layout.size, rows.columns)
    filled = rows.lengths > 0
    finest = pitch.copy()
    finest[filled] = np.minimum.reduceat(
        ghosts.extend(pitch)[ghosts.sites], rows.starts[:-1][filled]
    )
    nu = layout.entries([np.array(kernel.nu) for kernel in kernels])
    if level.is_refined:  # A pressure, with its lower ν, is as much larger as the spacing is small.
        is_stepped_line = level.model.evolution and level.model.dimension == 1
        nu[:] = max(kernel.nu for kernel in kernels) + (_ON_A_LINE if is_stepped_line else _LIGHTER)
    return np.minimum(pitch, _THIN_LAYER * finest) ** nu


def column_weights(
    level: Level, layout: Layout, kernels: list[Kernel], columns: Columns, singular: bool = True
) -> Floats:
    """Return a weight for each column: all 1 for evenly spread points on a plain domain.

    Unless ``singular``, the level's singularities are ignored.
    """
    relief = _relief(level)[:, None]
    relieved = level.model.states if singular else [False] * len(kernels)
    weights = layout.entries([relief if each else np.ones(1) for each in relieved])
    if anywhere(level.comm, (level.grading.pitch < 1).any()):
        weights *= _for_grading(level, layout, kernels, columns.rows)

    # A column's entries should grow like its pattern's radius to the power -ν, and no faster.
    largest = _largest_entries(columns.rows)
    for kernel, index in zip(kernels, layout.index, strict=True):
        for own in index.T:
            own = own[own >= 0]
            own = own[columns.radius[own] > 0]
            excess = np.log(largest[own]) + kernel.nu * np.log(columns.radius[own])
            weights[own] *= np.minimum(1.0, _HEAVIEST * np.exp(mean(level.comm, excess) - excess))
    return weights


def capped(layout: Layout, diagonal: Floats, floors: Floats) -> Floats:
    """Return weights that leave each field's value its floor of deviation, given earlier points."""
    by_point = 1 / np.maximum(floors * layout.values(diagonal), 1.0)
    return layout.entries(list(by_point.T[..., None]))
