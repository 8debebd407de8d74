"""Coarse levels for multigrid, taken from the max-min ordering, and interpolation between them."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, Indices, Ints, numbering
from gpmpi.gp.blocks import ABSENT
from gpmpi.gp.conditioning import regress
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Stencils
from gpmpi.parallel.collective import offsets, together
from gpmpi.spatial.cloud import Cloud

# The column of a value that a condition fixes, whose correction is zero.
_PINNED = np.iinfo(np.int32).max
_LENGTH = 4.0  # Of the domain's size. Kriging with so long a kernel gives a polyharmonic spline.
_ROUGHEST = 2.5  # It reproduces quadratics, as a fourth-order operator like H needs.
_NOISE = 1e-10  # At a coarse point, all weights but one are below this.


@dataclass(frozen=True)
class Unknowns:
    """What the columns of J stand for.

    Column ``number[k][i, f]``, unless ABSENT, is ``functionals[k][f]`` of field k at point i, times
    ``scale`` of that column. Columns run point by point. ``tier`` ranks the points from coarse to
    fine. A value that an interface ties to its twin's is ``tied[i, k]`` points away from that.
    """

    cloud: Cloud
    tier: Ints
    functionals: tuple[tuple[Functional, ...], ...]
    number: list[Indices]
    scale: Floats
    tied: Ints

    @property
    def dimension(self) -> int:
        return self.cloud.points.shape[1]

    @property
    def counts(self) -> Ints:
        """The columns at each point."""
        return (np.hstack(self.number) != ABSENT).sum(axis=1)

    def coarsened(self, ratio: float) -> "Unknowns":
        """Return the free values at the coarsest 1/``ratio`` of the points. Collective."""
        keep = self.tier < self.cloud.count / ratio
        is_free = np.column_stack([own[keep, 0] != ABSENT for own in self.number])
        return Unknowns(
            cloud=self.cloud.subset(keep),
            tier=self.tier[keep],
            functionals=tuple(each[:1] for each in self.functionals),
            number=list(numbering(is_free).T[:, :, None]),
            scale=np.ones(int(is_free.sum())),
            tied=self.tied[keep],
        )


def interpolation(coarse: Unknowns, fine: Unknowns) -> csr_array:
    """Return this rank's rows of P, which kriges the ``fine`` unknowns. Collective."""
    comm = fine.cloud.comm
    metric = fine.cloud.metric
    bounds = offsets(comm, len(coarse.scale))
    neighbours = 4 + 5 * fine.dimension  # About twice what the quadratics need.
    stencils = Stencils(coarse.cloud, fine.cloud.coordinates, neighbours, fine.cloud.zones)
    tasks = []
    for k, (functionals, rows) in enumerate(zip(fine.functionals, fine.number, strict=True)):
        own = coarse.number[k][np.arange(len(coarse.tied)) + coarse.tied[:, k]]
        nu = max(_ROUGHEST, functionals[-1].order + 0.5)
        kernel = Kernel("matern", tuple(_LENGTH * metric.side * metric.unit), nu)
        columns = np.where(own == ABSENT, _PINNED, own + bounds[comm.rank]).astype(np.int32)
        columns = stencils.ghosts.extend(columns)
        tasks.append(stencils.task(kernel, functionals[:1], columns, functionals, rows))
    with together(comm):
        found = regress(tasks, len(fine.scale)).rows
    entries = -found.entries * np.repeat(fine.scale, found.lengths)
    keep = (found.columns != _PINNED) & (np.abs(entries) > _NOISE)
    starts = np.append(0, np.cumsum(keep))[found.starts].astype(np.int32)
    return csr_array((entries[keep], found.columns[keep], starts), (len(fine.scale), bounds[-1]))
