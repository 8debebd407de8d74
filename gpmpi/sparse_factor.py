"""The sparse Cholesky factor on its own, for Gaussian processes on scattered points."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.special import ndtri

from gpmpi.arrays import Floats, uniform
from gpmpi.errors import InputError
from gpmpi.gp.factor import factor_columns, independent
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.layout import Layout
from gpmpi.gp.sparsity import Pattern, Sparsity, local_spacing
from gpmpi.inputs.problem import KernelKeys, Solver
from gpmpi.linear.triangular import solve_triangular
from gpmpi.parallel.collective import Comm, offsets, together
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.parallel.launch import world
from gpmpi.parallel.matrices import PETSc, from_rows, local_rows, temporary
from gpmpi.spatial.cloud import Metric, Partition
from gpmpi.spatial.ordering import maximin

_USUAL_NEIGHBOURS = 30


def _checked(points: ArrayLike, lengthscale: ArrayLike) -> tuple[Floats, Floats]:
    """Return the coordinates, and a lengthscale for each dimension."""
    coordinates = np.asarray(points, float)
    if coordinates.ndim != 2 or not np.isfinite(coordinates).all():
        raise InputError(
            "The points must be finite numbers, in an array of shape (points, dimensions)."
        )
    dimension = coordinates.shape[1]
    if np.shape(lengthscale) not in ((), (dimension,)):
        raise InputError(
            f"The lengthscale must be one number, or one for each of {dimension} dimensions."
        )
    return coordinates, np.broadcast_to(np.asarray(lengthscale, float), dimension)


class SparseFactor:
    """U with U Uᵀ ≈ Θ⁻¹, where Θ is the Matérn covariance of the values at some points.

    All is collective. Each rank passes any share of the points, and vectors follow that share.

    Args:
        points: This rank's points, of shape (points, dimensions).
        nu: The kernel's regularity: 1.5, 2.5 and so on.
        lengthscale: One number, or one for each dimension.
        amplitude: The standard deviation of each value.
        nugget: η in Θ + η diag(Θ).
        neighbours: The nearest earlier points that a column reads; by default 30.
        rho: In place of those, a column reads all within rho times its scale.
        supernode: About the most columns that share one factorisation.
        comm: The ranks that hold the points. By default, the world.

    Attributes:
        log_determinant: log det Θ, as the factor approximates it.
        order: For each of this rank's points, its place in the max-min ordering.
        nonzeros: The entries of U, on all ranks.

    Raises:
        InputError: If there are no points, or an argument is out of range.
        ConvergenceError: If points coincide, and there is no nugget.
    """

    def __init__(
        self,
        points: ArrayLike,
        *,
        nu: float,
        lengthscale: ArrayLike,
        amplitude: float = 1.0,
        nugget: float = 0.0,
        neighbours: int | None = None,
        rho: float | None = None,
        supernode: int = 8,
        comm: Comm | None = None,
    ) -> None:
        self.comm = comm = world(comm)
        with together(comm):
            coordinates, lengths = _checked(points, lengthscale)
            KernelKeys(nu=nu, lengthscale=lengths.min(), amplitude=amplitude, nugget=nugget)
            Solver(neighbours=neighbours, rho=rho, supernode=supernode)
        bounds = offsets(comm, len(coordinates))
        if bounds[-1] == 0:
            raise InputError("There are no points. Give at least one.")
        low = np.min(comm.allgather(coordinates.min(axis=0, initial=np.inf)), axis=0)
        high = np.max(comm.allgather(coordinates.max(axis=0, initial=-np.inf)), axis=0)
        identity = bounds[comm.rank] + np.arange(len(coordinates))
        self._partition = Partition(comm, Metric.of_box(low, high, lengths), coordinates, identity)
        cloud = self._cloud = self._partition.cloud
        ordering = maximin(cloud)

        value = Functional.value(len(lengths))
        layout = Layout.of(comm, ((value,),), np.ones((len(cloud), 1), bool))
        kernel = Kernel("matern", tuple(map(float, lengths)), nu, amplitude, nugget)
        pattern = Pattern(None if rho else neighbours or _USUAL_NEIGHBOURS, rho, supernode)
        sparsity = Sparsity.of(cloud, ordering, local_spacing(cloud), pattern)
        rows, diagonal, *_ = factor_columns(sparsity, layout, independent(layout, [kernel]))
        self._rows = csr_array((rows.entries, rows.columns, rows.starts), (len(cloud), cloud.count))
        self._order = np.argsort(ordering.place)
        self._ghosts = Ghosts(comm, len(cloud), rows.columns)
        self.log_determinant: float = -2 * comm.allreduce(float(np.log(diagonal).sum()))
        self.order = self._partition.restore(ordering.place)
        self.nonzeros: int = comm.allreduce(len(rows.entries))

    @cached_property
    def _local(self) -> csr_array:
        parts = self._rows.data, self._ghosts.localise(self._rows.indices), self._rows.indptr
        return csr_array(parts, (len(self._cloud), len(self._ghosts)))

    @cached_property
    def _transposed(self) -> csr_array:
        with (
            temporary(from_rows(self.comm, self._rows, len(self._cloud))) as rows,
            temporary(rows.transpose(PETSc.Mat())) as transposed,
        ):
            return local_rows(transposed)

    def _take(self, vector: ArrayLike) -> Floats:
        with together(self.comm):
            x = np.asarray(vector, float)
            if x.shape != self.order.shape:
                raise InputError(
                    f"The vector has shape {x.shape}, and this rank gave {len(self.order)} points."
                )
        return self._partition.move(x)

    def whiten(self, vector: ArrayLike) -> Floats:
        """Return Uᵀ x, which is standard normal if x is a draw from the process."""
        return self._partition.restore(self._local @ self._ghosts.extend(self._take(vector)))

    def solve(self, vector: ArrayLike) -> Floats:
        """Return Θ⁻¹ x ≈ U Uᵀ x."""
        white = self._local @ self._ghosts.extend(self._take(vector))
        return self._partition.restore(self._ghosts.collect(self._local.T @ white))

    def multiply(self, vector: ArrayLike) -> Floats:
        """Return Θ x ≈ U⁻ᵀ U⁻¹ x."""
        white = solve_triangular(self.comm, self._transposed, self._order[::-1], self._take(vector))
        return self._partition.restore(solve_triangular(self.comm, self._rows, self._order, white))

    def sample(self, seed: int = 0) -> Floats:
        """Return a draw from the process, the same on any number of ranks."""
        white = ndtri(uniform(self._cloud.start + np.arange(len(self._cloud)), seed))
        return self._partition.restore(solve_triangular(self.comm, self._rows, self._order, white))
