"""Weights on the columns of U. Each column still says the same of z, with more or less confidence.

A stationary prior is as sure of smoothness at a corner as anywhere else, and least squares would pay for
that with errors everywhere. All is collective.
"""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import jit
from gpmpi.gp.factor import Columns
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import Layout
from gpmpi.parallel.collective import anywhere, mean
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.solver.collocation import Collocation

_HEAVIEST = 10.0  # Times the typical weight.


@jit
def _largest_entries(starts: Ints, entries: Floats) -> Floats:
    sizes = np.zeros(len(starts) - 1)
    for row in range(len(sizes)):
        for k in range(starts[row], starts[row + 1]):
            sizes[row] = max(sizes[row], abs(entries[k]))
    return sizes


def column_weights(
    level: Collocation,
    layout: Layout,
    kernels: list[Kernel],
    columns: Columns,
    singular: bool = True,
) -> Floats:
    """Return weights, all 1 for evenly spread points on a plain domain.

    A column's entries grow like its pattern's radius to the power -ν. Points are graded toward where the
    solution is rough, so that growth is taken out. Very close points make a column far larger still, which
    would swamp the rest in rounding, so it is capped. Toward a singularity weights fall like the distance
    squared, unless grading has done that already: otherwise the limit is a smoother function than the solution.
    """
    size = _largest_entries(columns.starts, columns.entries)
    distance = np.maximum(level.singular_distance, level.spacing) / level.cloud.metric.side
    relief = np.minimum(1.0, 2 * distance / level.pitch**1.5) ** 2
    states = level.model.states if singular else [False] * len(kernels)
    weights = layout.vector([relief[:, None] ** state for state in states])[: layout.size]
    if anywhere(level.comm, (level.pitch < 1).any()):
        # A coarse column must not pull on a thin layer within its pattern, so the finest pitch there counts too.
        pitch = layout.vector([level.pitch[:, None]] * len(kernels))[: layout.size]
        ghosts = Ghosts(level.comm, layout.size, columns.indices)
        finest = np.minimum.reduceat(
            ghosts.extend(pitch)[ghosts.localise(columns.indices)], columns.starts[:-1]
        )
        nu = layout.vector([np.array(kernel.nu) for kernel in kernels])[: layout.size]
        weights *= np.minimum(pitch, 4 * finest) ** nu
    for kernel, index in zip(kernels, layout.index, strict=True):
        for own in index.T:
            own = own[own >= 0]
            own = own[columns.radius[own] > 0]
            excess = np.log(size[own]) + kernel.nu * np.log(columns.radius[own])
            weights[own] *= np.minimum(1.0, _HEAVIEST * np.exp(mean(level.comm, excess) - excess))
    return weights


def capped(layout: Layout, diagonal: Floats, floors: Floats) -> Floats:
    """Return weights that leave each field's value at least its floor of deviation, given the points before it."""
    by_point = np.minimum(1.0, 1 / np.maximum(floors * layout.values(diagonal), 1e-300))
    return layout.vector(list(by_point.T[..., None]))[: layout.size]
