"""The prior on one level, as rows of least squares: Uᵀ, with any readings beneath it."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, vstack

from gpmpi.arrays import Floats, SparseRows
from gpmpi.gp.factor import factor_columns, scale_rows
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.sparsity import Sparsity
from gpmpi.parallel.collective import anywhere, mean
from gpmpi.parallel.matrices import Product, local_rows
from gpmpi.parallel.split import SplitMatrix
from gpmpi.solver.level import Level
from gpmpi.solver.measurement import Measurement
from gpmpi.solver.weighting import capped, column_weights


class Prior:
    """The weighted factor for one ``measurement``. All is collective.

    ``rows`` has a row for each entry of z, and then one for each reading. Those with the same
    number in ``labels`` read the same columns. ``log_diagonal`` is this rank's part of log det U.
    Each unknown's value keeps at least its deviation in ``floors``, given the points before it.
    Its amplitude in each zone goes like the inverse cube root of its ``stiffnesses``.
    """

    def __init__(
        self,
        level: Level,
        sparsity: Sparsity,
        measurement: Measurement,
        kernels: list[Kernel],
        floors: Floats | None,
        stiffnesses: Floats,
    ) -> None:
        self.measurement = measurement
        self._comm = level.comm
        self._size = level.layout.size
        columns = factor_columns(sparsity, level.layout, measurement.families(kernels))
        weights = column_weights(level, level.layout, kernels, columns)
        by_point = np.cbrt(stiffnesses)[level.cloud.own_zones]
        self._for_zones = level.layout.entries(list(by_point.T[..., None]))
        weights *= self._for_zones
        if floors is not None:
            weights *= capped(level.layout, columns.diagonal * weights, floors)
        scale_rows(columns.rows, weights)
        self.log_diagonal = float(np.log((columns.diagonal * weights)[measurement.measured]).sum())
        self._diagonal = level.layout.values(columns.diagonal * weights / self._for_zones)
        self._level = level
        self.nonzeros = len(columns.rows.entries)
        self.labels = columns.supernode
        self.rows = SplitMatrix(self._comm, columns.rows, self._size)
        self._product = Product(self.rows.mat)
        self._stacked: csr_array | None = None

    @cached_property
    def local_rows(self) -> csr_array:
        """This rank's rows of Uᵀ, with global columns."""
        return local_rows(self.rows.mat)[: self._size]

    def has_beneath(self, readings: csr_array | None) -> bool:
        """Tell whether these are the rows beneath Uᵀ."""
        old = self._stacked
        if old is None or readings is None:
            return old is readings
        same = old.shape == readings.shape and np.array_equal(old.data, readings.data)
        return not anywhere(self._comm, not same)

    def stack(self, readings: csr_array | None) -> None:
        """Put these rows beneath Uᵀ, in place of any others."""
        parts = [local_rows(self.rows.mat)[: self._size]]
        if readings is not None:
            parts.append(readings)
        whole = vstack(parts, format="csr")
        labels = self.labels[: self._size]
        extra = labels.max(initial=0) + 1 + np.arange(whole.shape[0] - self._size)
        self.labels = np.append(labels, extra)
        self.close()
        rows = SparseRows(whole.indptr.astype(np.int64), whole.indices.astype(np.int32), whole.data)
        self.rows = SplitMatrix(self._comm, rows, self._size)
        self._product = Product(self.rows.mat)
        self._stacked = readings

    def __matmul__(self, measurements: Floats) -> Floats:
        return self._product(measurements)

    @cached_property
    def finest_variances(self) -> Floats:
        """Each field's typical variance at one of the finest points, given its neighbours."""
        is_fine = self._level.ordering.scale <= self._level.spacing
        logarithms = [
            mean(self._comm, np.log(column[column > 0])) for column in self._diagonal[is_fine].T
        ]
        return np.exp(-2 * np.array(logarithms))

    def roughness(self, entries: Floats) -> Floats:
        """Return the mean square of each point's whitened residuals, in the first field's units."""
        level = self._level
        measured = self.measurement.measured
        squares = np.square((self @ self.measurement.of(entries))[: self._size] / self._for_zones)
        index = np.hstack(level.layout.index)
        added, count = (np.append(each, 0.0)[index].sum(axis=1) for each in (squares, measured))
        return added / count * self.finest_variances[0]

    def close(self) -> None:
        self._product.close()
        self.rows.mat.destroy()
