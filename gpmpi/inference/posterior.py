"""The Gaussian posterior of a linearised problem, sparse and dense. All is collective."""

from typing import NamedTuple, Protocol

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array, hstack, vstack
from scipy.special import ndtri

from gpmpi.arrays import Floats, uniform
from gpmpi.gp.evidence import Evidence
from gpmpi.inference.misfit import Rows
from gpmpi.parallel.collective import anywhere, together, total
from gpmpi.parallel.matrices import apply, local_rows
from gpmpi.parallel.split import SplitMatrix
from gpmpi.solver.collocation import Collocation, Linearisation
from gpmpi.solver.dense import DenseMethod
from gpmpi.solver.elimination import Elimination, log_pivots
from gpmpi.solver.newton import Method
from gpmpi.solver.sparse import SparseMethod


class Fit(NamedTuple):
    """The step to the minimum, the objective there, and the precision of the constants."""

    delta: Floats
    objective: float
    precision: Floats


class Posterior(Method, Protocol):
    def fit(
        self,
        z: Floats,
        linears: list[Linearisation],
        reduced: Elimination,
        rows: Rows,
        frozen: bool = False,
    ) -> Fit:
        """Minimise the norm plus the ``rows``, with the constants held still if ``frozen``."""

    def evidence(
        self,
        z: Floats,
        linears: list[Linearisation],
        reduced: Elimination,
        rows: Rows,
        frozen: bool = False,
    ) -> Evidence:
        """Fit, and return the terms of -2 log p(data) for the linearised equations and the ``rows``."""

    def draw(self, seed: int) -> Floats:
        """Return a draw from the last fit's posterior, less its mean."""


def _change(precision: Floats, pull: Floats) -> Floats:
    """Solve for the constants, leaving alone any combination that nothing determines."""
    scale = np.sqrt(np.maximum(np.diag(precision), 1e-300))
    return (
        np.linalg.pinv(precision / scale / scale[:, None], 1e-10, hermitian=True)
        @ (pull / scale)
        / scale
    )


def _evidence(
    level: Collocation, reduced: Elimination, rows: Rows, fit: Fit, volume: float
) -> Evidence:
    """Put the rows back in their own units, and integrate over the constants."""
    own = np.array(
        [2 * np.log(rows.deviation).sum(), np.count_nonzero(~reduced.free) + len(rows.deviation)]
    )
    units, count = total(level.comm, own)
    constants = np.log(np.maximum(np.diag(fit.precision), 1e-300)).sum()
    return Evidence(
        fit.objective, float(volume + units + constants), int(count) - level.layout.constants
    )


class SparsePosterior(SparseMethod):
    _rows: Rows | None = None

    def _stack(self, rows: Rows) -> None:
        """Put the rows beneath Uᵀ, unless they are there."""
        comm, size = self._level.comm, self._level.layout.size
        old = None if self._rows is None else self._rows.on_z
        if anywhere(
            comm,
            old is None
            or old.shape != rows.on_z.shape
            or not np.array_equal(old.data, rows.on_z.data),
        ):
            whole = vstack([local_rows(self.factor.mat)[:size], rows.on_z], format="csr")
            self.close()
            self.factor = SplitMatrix(
                comm,
                whole.indptr.astype(np.int64),
                whole.indices.astype(np.int32),
                whole.data,
                size,
            )
            first = self._labels[:size].max(initial=-1) + 1
            self._labels, self._last = (
                np.append(self._labels[:size], first + np.arange(len(rows.residual))),
                None,
            )
        self._rows = rows

    def _settle(
        self, start: Floats, residual: Floats, passes: int, reduction: float = 1e-6
    ) -> tuple[Floats, Floats]:
        """Add to ``start`` the Z w that minimises the residual which goes with it, and return both."""
        assert self._last is not None
        for _ in range(passes):
            step = self._last.basis @ self.linear.solve(residual, 0.0, reduction)
            start, residual = start + step, residual + apply(self.factor.mat, step)
        return start, residual

    def _with_constants(self, delta: Floats, residual: Floats) -> tuple[Floats, Floats]:
        change = -_change(self._precision, total(self._level.comm, self._whitened.T @ residual))
        return np.concatenate(
            [delta + self._moves @ change, change]
        ), residual + self._whitened @ change

    def fit(
        self,
        z: Floats,
        linears: list[Linearisation],
        reduced: Elimination,
        rows: Rows,
        frozen: bool = False,
    ) -> Fit:
        comm, size = self._level.comm, self._level.layout.size
        self._stack(rows)
        self._update(reduced)
        self._moves, self._whitened = (
            reduced.border * 0,
            np.zeros((size + len(rows.residual), len(z) - size)),
        )
        for j in range(0 if frozen else len(z) - size):
            direct = apply(self.factor.mat, reduced.border[:, j]) + np.append(
                np.zeros(size), rows.on_constants[:, j]
            )
            self._moves[:, j], self._whitened[:, j] = self._settle(reduced.border[:, j], direct, 2)
        self._precision = total(comm, self._whitened.T @ self._whitened)
        residual = np.append(apply(self.factor.mat, z[:size])[:size], rows.residual) + apply(
            self.factor.mat, reduced.particular
        )
        delta, residual = self._with_constants(*self._settle(reduced.particular, residual, 1))
        return Fit(delta, comm.allreduce(float(residual @ residual)), self._precision)

    def evidence(
        self,
        z: Floats,
        linears: list[Linearisation],
        reduced: Elimination,
        rows: Rows,
        frozen: bool = False,
    ) -> Evidence:
        """det(A Θ Aᵀ) is det Θ · det H · det(A's pivot columns)², for free variables in their own units."""
        self.linear.ask_for_determinant()
        fit, level = self.fit(z, linears, reduced, rows, frozen), self._level
        own = (
            log_pivots(level, linears, reduced)
            - np.log(reduced.sizes[reduced.free]).sum()
            - self.log_diagonal
        )
        return _evidence(
            level, reduced, rows, fit, self.linear.log_determinant + 2 * level.comm.allreduce(own)
        )

    def draw(self, seed: int) -> Floats:
        assert self._rows is not None
        layout = self._level.layout
        identity = np.concatenate([layout.start + np.arange(layout.size), -1 - self._rows.identity])
        noise = ndtri(uniform(identity, seed))
        return self._with_constants(*self._settle(np.zeros(layout.size), noise, 1, 1e-3))[0]


class DensePosterior(DenseMethod):
    """Rank 0 holds everything."""

    _roots: list[Floats] | None = None
    _factor: tuple[Floats, bool]
    _whole: csr_array
    _pulls: Floats
    _precision: Floats

    def _answer(self, target: Floats) -> tuple[Floats, Floats]:
        """Return the z and constants of least norm that the rows map to ``target``, and its weights."""
        size = self._level.layout.size
        solved = scipy.linalg.cho_solve(self._factor, target)
        change = _change(self._precision, self._pulls.T @ target)
        dual = solved - self._pulls @ change
        weights, result = self._whole.T @ dual, np.append(np.zeros(size), change)
        for own, gram in self._grams:
            result[own] = gram @ weights[own]
        self._objective = float(dual @ (target - self._whole[:, size:] @ change))
        return result, weights

    def fit(
        self,
        z: Floats,
        linears: list[Linearisation],
        reduced: Elimination,
        rows: Rows,
        frozen: bool = False,
    ) -> Fit:
        comm, size, delta = self._level.comm, self._level.layout.size, np.zeros(len(z))
        self._objective, self._precision = 0.0, np.empty((0, 0))
        with together(comm):
            if size:
                constraints, residual = self._constraints(linears, reduced)
                self._whole = whole = csr_array(
                    vstack([constraints, hstack([rows.on_z, csr_array(rows.on_constants)])])
                )
                matrix = sum(whole[:, own] @ (whole[:, own] @ gram).T for own, gram in self._grams)
                self._noisy = np.arange(whole.shape[0]) >= len(residual)
                self._factor = self._cholesky(matrix + np.diag(self._noisy))
                self._pulls = scipy.linalg.cho_solve(self._factor, whole[:, size:].toarray()) * (
                    not frozen
                )
                self._precision = whole[:, size:].T @ self._pulls
                start = np.append(z[:size], np.zeros(len(z) - size))
                found, self._weights = self._answer(
                    whole @ start - np.append(residual, rows.residual)
                )
                delta = found - start
        delta[size:], objective, precision = comm.bcast(
            (delta[size:], self._objective, self._precision)
        )
        return Fit(delta, objective, precision)

    def evidence(
        self,
        z: Floats,
        linears: list[Linearisation],
        reduced: Elimination,
        rows: Rows,
        frozen: bool = False,
    ) -> Evidence:
        fit, comm = self.fit(z, linears, reduced, rows, frozen), self._level.comm
        volume = comm.bcast(2 * np.log(np.diag(self._factor[0])).sum() if comm.rank == 0 else None)
        return _evidence(self._level, reduced, rows, fit, volume)

    def draw(self, seed: int) -> Floats:
        size, random = self._level.layout.size, np.random.default_rng(seed)
        result = np.zeros(size + self._level.layout.constants)
        with together(self._level.comm):
            if size:
                self._roots = self._roots or [
                    np.triu(self._cholesky(gram.copy())[0]).T for _, gram in self._grams
                ]
                for (own, _), root in zip(self._grams, self._roots, strict=True):
                    result[own] = root @ random.normal(size=len(own))
                result -= self._answer(
                    self._whole @ result + self._noisy * random.normal(size=len(self._noisy))
                )[0]
        result[size:] = self._level.comm.bcast(result[size:])
        return result
