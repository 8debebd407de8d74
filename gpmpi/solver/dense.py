"""The dense method, z = Θ Aᵀ (A Θ Aᵀ)⁻¹ b: for any kernel, on a few thousand points.

Rank 0 holds all the points. The rows of A are the equations, the constraints and the readings,
and only the last have noise. It is the oracle that the sparse method is tested against.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from mpi4py import MPI
from scipy.sparse import coo_array, csr_array, eye_array, vstack

from gpmpi.arrays import Flags, Floats, Indices, numbering
from gpmpi.errors import ConvergenceError
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.linear.border import BorderColumns, Response
from gpmpi.parallel.collective import together
from gpmpi.solver.elimination import Elimination, eliminate
from gpmpi.solver.level import Level
from gpmpi.solver.method import Linearisation, Step, evidence_of
from gpmpi.timing import phase

_ROUNDING = 1e-10  # Of a field.


class _Rows(NamedTuple):
    """Rows of A: on_entries · δ + on_constants · (their change) + residual is 0, or noise."""

    on_entries: csr_array
    on_constants: Floats
    residual: Floats
    noisy: Flags


def _exact(on_entries: Any, on_constants: Floats, residual: Floats) -> _Rows:
    return _Rows(csr_array(on_entries), on_constants, residual, np.zeros(len(residual), bool))


def _stacked(level: Level, linearisation: Linearisation, elimination: Elimination) -> _Rows:
    """Return all the rows, without the equations that repeat others."""
    size = level.layout.size
    parts = []
    groups = zip(level.indices, linearisation.tangents, elimination.used, strict=True)
    for index, tangent, used in groups:
        point, _ = np.nonzero(used)
        at = np.repeat(np.arange(len(point)), index.shape[1])
        entries = (tangent.jacobian[used].ravel(), (at, index[point].ravel()))
        on_entries = coo_array(entries, (len(point), size))
        parts.append(_exact(on_entries, tangent.on_constants[used], tangent.residual[used]))
    pins = csr_array(eye_array(size))[level.pinned]
    nothing = np.zeros((pins.shape[0], len(linearisation.state.constants)))
    parts.append(_exact(pins, nothing, np.zeros(pins.shape[0])))
    if linearisation.constraints is not None:
        parts.append(_exact(*linearisation.constraints[:-1]))
    if linearisation.readings is not None:
        noisy = np.ones(len(linearisation.readings.residual), bool)
        parts.append(_Rows(*linearisation.readings[:3], noisy))
    on_entries, *others = zip(*parts, strict=True)
    return _Rows(vstack(on_entries, format="csr"), *map(np.concatenate, others))


class DenseMethod:
    """Holds Θ for each field, and the factor of the last step's A Θ Aᵀ."""

    def __init__(self, level: Level, kernels: list[Kernel]) -> None:
        self._level = level
        self._kernels = kernels
        self.amplitudes = np.array([kernel.amplitude for kernel in kernels])
        self._sizes = level.sizes(level.spacing, self.amplitudes)
        self._weights = np.zeros(level.layout.size)  # Θ⁻¹ z.
        self._grams: list[tuple[Indices, Floats]] = []
        self._roots: list[Floats] = []
        self._root = np.empty((0, 0))  # L, with L Lᵀ = A Θ Aᵀ + noise.
        self._objective = 0.0
        self._constants: BorderColumns | None = None
        points = level.cloud.coordinates
        period = level.cloud.metric.period * level.cloud.metric.unit
        layout = level.layout
        with phase("factor"), together(level.comm):
            for k, kernel in enumerate(kernels):
                present = layout.index[k] >= 0
                own = numbering(present)
                gram = gram_matrix(kernel, layout.functionals[k], points, own, points, own, period)
                if level.cloud.zones is not None:
                    zones = level.cloud.zones.repeat(present.sum(axis=1))
                    gram *= zones[:, None] == zones
                gram[np.diag_indices_from(gram)] *= 1 + kernel.nugget
                self._grams.append((layout.index[k][present], gram))
        self.nonzeros = sum(gram.size for _, gram in self._grams)

    def _cholesky(self, matrix: Floats) -> Floats:
        try:
            return scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            raise ConvergenceError(
                f"The dense kernel matrix on {self._level.cloud.count:,} points is singular in "
                f"float64. Raise kernel.nugget from {self._kernels[0].nugget:g}, or shorten "
                "kernel.lengthscale."
            ) from None

    def _response(self, target: Floats) -> Response:
        """Return the least z that the rows map to ``target``, as Θ⁻¹ z."""
        solve = scipy.linalg.solve_triangular
        whitened = solve(self._root, target, lower=True, check_finite=False)
        dual = solve(self._root, whitened, trans="T", lower=True, check_finite=False)
        return Response(self._rows.on_entries.T @ dual, whitened)

    def _answer(self, target: Floats) -> tuple[State, Response]:
        response = self._response(target)
        change = np.zeros(self._rows.on_constants.shape[1])
        if self._constants is not None:
            response, change = self._constants.freed(response)
        entries = np.empty(len(response.move))
        for own, gram in self._grams:
            entries[own] = gram @ response.move[own]
        return State(self._level.layout, entries, change), response

    def _solve(self, linearisation: Linearisation, elimination: Elimination) -> State:
        rows = self._rows = _stacked(self._level, linearisation, elimination)
        by_field = ((rows.on_entries[:, own], gram) for own, gram in self._grams)
        matrix: Any = sum(part @ (part @ gram).T for part, gram in by_field)
        matrix[np.diag_indices_from(matrix)] += rows.noisy
        self._root = self._cholesky(matrix)
        count = 0 if linearisation.held else rows.on_constants.shape[1]
        responses = [self._response(-rows.on_constants[:, j]) for j in range(count)]
        self._constants = BorderColumns(MPI.COMM_SELF, responses) if responses else None
        entries = linearisation.state.entries
        found, response = self._answer(rows.on_entries @ entries - rows.residual)
        self._weights = response.move
        self._objective = float(response.residual @ response.residual)
        return State(found.layout, found.entries - entries, found.constants)

    def _shared(self, state: State) -> State:
        return State(state.layout, state.entries, self._level.comm.bcast(state.constants))

    def step(self, linearisation: Linearisation, accuracy: float = 0.0) -> Step:
        comm = self._level.comm
        elimination = eliminate(self._level, linearisation.tangents, self._sizes)
        change = linearisation.state * 0.0
        with phase("linear"), together(comm):
            if comm.rank == 0:
                change = self._solve(linearisation, elimination)
        undetermined = np.zeros((len(change.constants),) * 2)
        precision = undetermined if self._constants is None else self._constants.precision
        return Step(self._shared(change), elimination, comm.bcast(precision), [])

    def refresh(self) -> None:
        """Its steps leave out nothing."""

    def objective(self, linearisation: Linearisation, step: Step) -> float:
        return self._level.comm.bcast(self._objective)

    def evidence(self, linearisation: Linearisation) -> Evidence:
        comm = self._level.comm
        step = self.step(linearisation)
        log_determinant = comm.bcast(2 * np.log(np.diag(self._root)).sum())
        objective = self.objective(linearisation, step)
        return evidence_of(comm, linearisation.readings, step, objective, log_determinant)

    def _gram_roots(self) -> list[Floats]:
        self._roots = self._roots or [self._cholesky(gram.copy()) for _, gram in self._grams]
        return self._roots

    def _draw(self, seed: int) -> State:
        """Draw from the prior, and take away what the rows would infer from that draw."""
        random = np.random.default_rng(seed)
        entries = np.empty(self._level.layout.size)
        for (own, _), root in zip(self._grams, self._gram_roots(), strict=True):
            entries[own] = root @ random.normal(size=len(own))
        noise = self._rows.noisy * random.normal(size=len(self._rows.noisy))
        inferred, _ = self._answer(self._rows.on_entries @ entries + noise)
        return State(inferred.layout, entries - inferred.entries, -inferred.constants)

    def _from_rank_0(self, compute: Callable[[], State]) -> State:
        found = self._level.state()
        with together(self._level.comm):
            if self._level.comm.rank == 0:
                found = compute()
        return self._shared(found)

    def draw(self, seed: int) -> State:
        return self._from_rank_0(lambda: self._draw(seed))

    def response(self, loads: Floats) -> State:
        def answer() -> State:
            exact = np.zeros(len(self._rows.noisy) - len(loads))
            return self._answer(-np.append(exact, loads))[0]

        return self._from_rank_0(answer)

    def _weights_for(self, state: State) -> Floats:
        """Return Θ⁻¹ z. That of the last step lacks any trend that was added to its answer."""
        weights = self._weights.copy()
        for k, (own, gram) in enumerate(self._grams):
            left = state.entries[own] - gram @ weights[own]
            if np.linalg.norm(left) > _ROUNDING * np.linalg.norm(state.entries[own]):
                weights[own] += scipy.linalg.cho_solve((self._gram_roots()[k], True), left)
        return weights

    def fields(self, state: State) -> list[Field]:
        with together(self._level.comm):
            weights = self._weights_for(state)
        layout = self._level.layout
        return [
            Field(
                kernel,
                layout.functionals[k],
                layout.table(state.entries, k),
                weights=layout.table(weights, k),
            )
            for k, kernel in enumerate(self._kernels)
        ]

    def roughness(self, state: State) -> Floats:
        """It has no columns to tell this by."""
        return np.zeros(len(state.values))

    def close(self) -> None:
        self._grams.clear()
        self._roots.clear()
        self._root = np.empty((0, 0))
