"""The sparse method, in precision form: minimise |Uᵀ(z + δ₀ + Z w)|² over w, with J = Uᵀ Z."""

from functools import partial

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.factor import factor_columns, scale_rows
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import Field
from gpmpi.linear.hierarchy import Unknowns, numbering
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.least_squares import Choice, LeastSquares
from gpmpi.parallel.collective import anywhere, total
from gpmpi.parallel.matrices import apply
from gpmpi.parallel.split import SplitMatrix
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation, Linearisation
from gpmpi.solver.elimination import Elimination
from gpmpi.solver.plan import Plan
from gpmpi.solver.weighting import capped, column_weights


class SparseMethod:
    """Holds Uᵀ, which serves every step, and the linear solver's set-up while that stays useful."""

    def __init__(
        self, level: Collocation, kernels: list[Kernel], plan: Plan, progress: Progress
    ) -> None:
        self._level, self._kernels, self._plan, self._progress = level, kernels, plan, progress
        self.amplitudes = np.array([kernel.amplitude for kernel in kernels])
        with progress.phase("factor"):
            columns = factor_columns(
                level.cloud, level.ordering, level.spacing, level.layout, kernels, plan.pattern
            )
            weights = column_weights(level, level.layout, kernels, columns)
            if plan.floors is not None:
                weights *= capped(level.layout, columns.diagonal * weights, plan.floors)
            scale_rows(columns.starts, columns.entries, weights)
            self.log_diagonal = float(np.log(columns.diagonal * weights).sum())
            self.factor = SplitMatrix(level.comm, *columns[:3], level.layout.size)
        self._labels = columns.supernode
        self.nonzeros = int(columns.starts[-1])
        count = level.cloud.count
        choice = Choice(plan.solver_for(count), partial(plan.obstacle, count), plan.settings.petsc)
        self.linear = LeastSquares(choice, progress)
        self._last: Elimination | None = None
        self._responses: Floats | None = None

    def _unknowns(self, reduced: Elimination) -> Unknowns:
        level, layout = self._level, self._level.layout
        number = np.append(numbering(reduced.free), np.int32(-1))
        scale = (layout.vector(list(self.amplitudes))[: layout.size] / reduced.sizes)[reduced.free]
        columns = [number[index] for index in layout.index]
        return Unknowns(level.cloud, level.tier, layout.functionals, columns, scale)

    def _update(self, reduced: Elimination) -> None:
        comm, basis, last = self._level.comm, reduced.basis, self._last
        reshaped = anywhere(comm, last is None or not np.array_equal(last.free, reduced.free))
        if changed := reshaped or anywhere(
            comm, last is None or not np.array_equal(last.basis.data, basis.data)
        ):
            with self._progress.phase("products"):
                if reshaped:
                    self._jacobian = Jacobian.of_local(self.factor, self._labels, basis)
                else:
                    self._jacobian.refill(basis.data)
            self.linear.set_matrix(self._jacobian, self._unknowns(reduced) if reshaped else None)
        if changed or anywhere(
            comm, last is None or not np.array_equal(last.border, reduced.border)
        ):
            self._responses = None
        self._last = reduced

    def _minimise(self, z: Floats, reduced: Elimination, accuracy: float) -> Floats:
        """Return the Z w that minimises |Uᵀ(z + Z w)|."""
        return reduced.basis @ self.linear.solve(apply(self.factor.mat, z), accuracy)

    def step(
        self, z: Floats, linears: list[Linearisation], reduced: Elimination, accuracy: float
    ) -> Floats:
        """The constants are dense columns of J, so they stay out of H, in a Schur complement."""
        self._update(reduced)
        size = self._level.layout.size
        delta = reduced.particular + self._minimise(
            z[:size] + reduced.particular, reduced, accuracy
        )
        if size == len(z):
            return delta
        if self._responses is None:
            self._responses = reduced.border.copy()
            for column in self._responses.T:
                for _ in range(2):
                    column += self._minimise(column, reduced, 0.0)
        whitened = np.column_stack(
            [apply(self.factor.mat, x) for x in (*self._responses.T, z[:size] + delta)]
        )
        gram = total(self._level.comm, whitened.T @ whitened)
        change = -np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        return np.concatenate([delta + self._responses @ change, change])

    def fields(self, z: Floats) -> list[Field]:
        layout = self._level.layout
        return [
            Field(kernel, layout.functionals[k], layout.table(z, k), self._plan.reach)
            for k, kernel in enumerate(self._kernels)
        ]

    def close(self) -> None:
        self.linear.close()
        self.factor.mat.destroy()
