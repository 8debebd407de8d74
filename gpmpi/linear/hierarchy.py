"""Coarse levels for multigrid, taken from the max-min ordering, and interpolation between them."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Flags, Floats, Indices, Ints
from gpmpi.gp.conditioning import ABSENT, regress
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Stencils
from gpmpi.parallel.collective import offsets, together
from gpmpi.spatial.cloud import Cloud

_PINNED = np.iinfo(
    np.int32
).max  # The column of a value that a condition fixes, whose correction is zero.


def numbering(flags: Flags) -> Indices:
    return np.where(flags, np.cumsum(flags).reshape(flags.shape) - 1, ABSENT).astype(np.int32)


@dataclass(frozen=True)
class Unknowns:
    """What the columns of J stand for.

    Column ``number[k][i, f]``, unless ABSENT, is ``functionals[k][f]`` of field k at point i, times
    ``scale`` of that column. Columns run point by point. ``place`` ranks the points from coarse to fine.
    """

    cloud: Cloud
    place: Ints
    functionals: tuple[tuple[Functional, ...], ...]
    number: list[Indices]
    scale: Floats

    @property
    def counts(self) -> Ints:
        return (np.hstack(self.number) != ABSENT).sum(axis=1)

    def coarsened(self, ratio: float) -> "Unknowns":
        """Return the free values at the coarsest 1/``ratio`` of the points. Collective."""
        keep = self.place < self.cloud.count / ratio
        number = numbering(np.column_stack([own[keep, 0] != ABSENT for own in self.number]))
        values = tuple(each[:1] for each in self.functionals)
        scale = np.ones(int((number != ABSENT).sum()))
        return Unknowns(
            self.cloud.subset(keep), self.place[keep], values, list(number.T[:, :, None]), scale
        )


def interpolation(coarse: Unknowns, fine: Unknowns) -> csr_array:
    """Return this rank's rows of P, by kriging with a long Matérn kernel: a polyharmonic spline. Collective."""
    comm, metric = fine.cloud.comm, fine.cloud.metric
    bounds = offsets(comm, len(coarse.scale))
    stencils = Stencils(coarse.cloud, fine.cloud.coordinates, 4 + 5 * len(metric.unit))
    tasks = []
    for own, functionals, rows in zip(coarse.number, fine.functionals, fine.number, strict=True):
        nu = max(2.5, functionals[-1].order + 0.5)
        kernel = Kernel("matern", tuple(4 * metric.side * metric.unit), nu)
        columns = stencils.halo.extend(
            np.where(own == ABSENT, _PINNED, own + bounds[comm.rank]).astype(np.int32)
        )
        tasks.append(stencils.task(kernel, functionals[:1], columns, functionals, rows))
    with together(comm):
        found = regress(tasks, len(fine.scale))
    entries = -found.weights * np.repeat(fine.scale, np.diff(found.starts))
    keep = (found.columns != _PINNED) & (
        np.abs(entries) > 1e-10
    )  # At a coarse point all but one are noise.
    starts = np.append(0, np.cumsum(keep))[found.starts].astype(np.int32)
    return csr_array((entries[keep], found.columns[keep], starts), (len(fine.scale), bounds[-1]))
