"""The dense method, z = Θ Aᵀ (A Θ Aᵀ)⁻¹ b: for any kernel, on a few thousand points, all on rank 0."""

from typing import Any

import numpy as np
import scipy.linalg
from scipy.sparse import coo_array, csr_array, eye_array, vstack

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import Field
from gpmpi.parallel.collective import together
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation, Linearisation
from gpmpi.solver.elimination import Elimination


class DenseMethod:
    def __init__(self, level: Collocation, kernels: list[Kernel], progress: Progress) -> None:
        self._level, self._kernels, self._progress = level, kernels, progress
        self.amplitudes = np.array([kernel.amplitude for kernel in kernels])
        self._weights = np.zeros(level.layout.size + level.layout.constants)
        self._grams = []
        coordinates, metric = level.cloud.coordinates, level.cloud.metric
        with progress.phase("factor"), together(level.comm):
            for kernel, functionals, index in zip(
                kernels, level.layout.functionals, level.layout.index, strict=True
            ):
                own = np.where(index >= 0, np.cumsum(index >= 0).reshape(index.shape) - 1, -1)
                gram = gram_matrix(
                    kernel,
                    functionals,
                    coordinates,
                    own,
                    coordinates,
                    own,
                    metric.period * metric.unit,
                )
                gram[np.diag_indices_from(gram)] *= 1 + kernel.nugget
                self._grams.append((index[index >= 0], gram))
        self.nonzeros = sum(gram.size for _, gram in self._grams)

    def _constraints(
        self, linears: list[Linearisation], reduced: Elimination
    ) -> tuple[csr_array, Floats]:
        """Return A and F without the equations that repeat others."""
        blocks, residuals = [], []
        for index, linear, used in zip(self._level.indices, linears, reduced.used, strict=True):
            point, row = np.nonzero(used)
            rows = np.repeat(np.arange(len(point)), index.shape[1])
            entries = linear.jacobian[point, row].ravel(), (rows, index[point].ravel())
            blocks.append(coo_array(entries, (len(point), len(self._weights))))
            residuals.append(linear.residual[point, row])
        pins = csr_array(eye_array(len(self._weights)))[self._level.pinned]
        return csr_array(vstack([*blocks, pins])), np.concatenate(
            [*residuals, np.zeros(pins.shape[0])]
        )

    def _cholesky(self, matrix: Any) -> tuple[Floats, bool]:
        try:
            return scipy.linalg.cho_factor(matrix, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            raise ConvergenceError(
                f"The dense kernel matrix on {self._level.cloud.count:,} points is singular in float64. "
                f"Raise kernel.nugget from {self._kernels[0].nugget:g}, or shorten kernel.lengthscale."
            ) from None

    def step(
        self, z: Floats, linears: list[Linearisation], reduced: Elimination, accuracy: float
    ) -> Floats:
        result, size = np.zeros(len(z)), self._level.layout.size
        with self._progress.phase("linear"), together(self._level.comm):
            if size:
                constraints, residual = self._constraints(linears, reduced)
                matrix = sum(
                    constraints[:, own] @ (constraints[:, own] @ gram).T
                    for own, gram in self._grams
                )
                factor = self._cholesky(matrix)
                border = constraints[:, size:].toarray()
                solved = scipy.linalg.cho_solve(
                    factor, np.column_stack([border, constraints @ z - residual])
                )
                result[size:] = np.linalg.solve(border.T @ solved[:, :-1], border.T @ solved[:, -1])
                self._weights = constraints.T @ (solved[:, -1] - solved[:, :-1] @ result[size:])
                for own, gram in self._grams:
                    result[own] = gram @ self._weights[own]
        result[size:] = self._level.comm.bcast(result[size:])
        return result - z

    def fields(self, z: Floats) -> list[Field]:
        layout = self._level.layout
        return [
            Field(
                kernel,
                layout.functionals[k],
                layout.table(z, k),
                weights=layout.table(self._weights, k),
            )
            for k, kernel in enumerate(self._kernels)
        ]

    def close(self) -> None:
        self._grams.clear()
