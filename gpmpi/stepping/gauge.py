"""How well some points resolve given values. All is collective.

A point's *misfit* is how far its value lies from what its nearest neighbours predict. That is the
steady solver's whitened residual, taken of the values alone and in their own units.
"""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats
from gpmpi.gp.factor import factor_columns, independent
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.layout import Layout
from gpmpi.gp.prediction import Interpolation
from gpmpi.gp.sparsity import Sparsity, Supernodes
from gpmpi.parallel.collective import total
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.refinement.indicator import Averaging
from gpmpi.solver.level import Level
from gpmpi.spatial.visibility import nearest_visible

_NEIGHBOURS = {1: 8, 2: 27, 3: 55}  # By dimension. They pin polynomials as the solve's columns do.


def _left_out(level: Level, kernel: Kernel, neighbours: int) -> tuple[Ghosts, csr_array]:
    """Return rows of unit length that give each value less its prediction from the others."""
    cloud = level.cloud
    count = len(cloud)
    near = nearest_visible(cloud, cloud.points, min(neighbours + 1, cloud.count), zones=cloud.zones)
    is_own = near.indices == cloud.start + near.queries
    own_last = np.lexsort((is_own, near.queries))
    ghosts = cloud.ghosts(near.indices[own_last])
    nodes = Supernodes(
        near.starts, ghosts.sites, is_own[own_last], ghosts, near.radius, np.arange(count)
    )
    layout = Layout.of(level.comm, (level.layout.functionals[0][:1],), np.ones((count, 1), bool))
    rows = factor_columns(Sparsity(cloud, nodes, None), layout, independent(layout, [kernel])).rows
    parts = (rows.entries, ghosts.localise(rows.columns), rows.starts)
    matrix = csr_array(parts, (count, len(ghosts)))
    matrix.data /= np.sqrt(matrix.power(2).sum(axis=1)).repeat(rows.lengths)
    return ghosts, matrix


class Gauge:
    """Measures columns of values on a level, with this ``kernel``."""

    def __init__(self, level: Level, kernel: Kernel) -> None:
        self._level = level
        self._kernel = kernel
        self.nu = kernel.nu
        self._neighbours = _NEIGHBOURS[min(level.model.dimension, 3)]
        self._ghosts, self._regression = _left_out(level, kernel, self._neighbours)
        self._of_a_constant = self._regression.sum(axis=1)[:, None]
        self._averaging = Averaging(level)
        volumes = level.grading.pitch**level.model.dimension
        self._shares = volumes / level.comm.allreduce(volumes.sum())

    def misfits(self, columns: Floats) -> Floats:
        """Return the RMS misfit around each point, over all the columns together."""
        residuals = self._regression @ self._ghosts.extend(columns) - self._of_a_constant * columns
        return np.sqrt(self._averaging.means(np.square(residuals).sum(axis=1)))

    def smoothed(self, values: Floats) -> Floats:
        """Return the mean of those that are finite around each point, or 0."""
        is_finite = np.isfinite(values)
        sums = self._averaging.means(np.column_stack([np.where(is_finite, values, 0), is_finite]))
        return sums[:, 0] / sums[:, 1].clip(np.finfo(float).tiny)

    def rms(self, misfits: Floats) -> float:
        """Return that over the domain."""
        return float(np.sqrt(total(self._level.comm, np.square(misfits) @ self._shares)))

    @cached_property
    def _gradient(self) -> Interpolation:
        cloud = self._level.cloud
        axes = np.eye(self._level.model.dimension, dtype=int).tolist()
        wanted = tuple(Functional.derivative(tuple(axis)) for axis in axes)
        return Interpolation(
            cloud, cloud.coordinates, cloud.zones, self._kernel, self._neighbours, wanted
        )

    def velocities(self, columns: Floats, slopes: Floats) -> Floats:
        """Return, in the metric, how the level lines move around each point: -u_t ∇u / |∇u|²."""
        gradients = self._gradient(columns) * self._level.cloud.metric.unit[:, None]
        pushes = -np.einsum("pdk,pk->pd", gradients, slopes)
        steepness = np.square(gradients).sum(axis=(1, 2))
        sums = self._averaging.means(np.column_stack([pushes, steepness]))
        return sums[:, :-1] / sums[:, -1:].clip(np.finfo(float).tiny)
