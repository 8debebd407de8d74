"""The sparse method: measure, eliminate, and solve what is left by bordered least squares."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from gpmpi.arrays import Floats, uniform
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.gp.sparsity import Sparsity
from gpmpi.linear.border import Response
from gpmpi.linear.least_squares import REDUCTION, Choice, LeastSquares
from gpmpi.linear.products import times
from gpmpi.parallel.collective import anywhere, total
from gpmpi.progress import Progress
from gpmpi.solver.bordered import Bordered
from gpmpi.solver.contrasts import stiffnesses
from gpmpi.solver.elimination import eliminate, log_pivots, settling
from gpmpi.solver.level import Level
from gpmpi.solver.measurement import Derivatives, Measurement
from gpmpi.solver.method import Linearisation, Step, evidence_of
from gpmpi.solver.plan import Plan
from gpmpi.solver.prior import Prior
from gpmpi.timing import phase

# For each unit of ν. From 0.1 to 0.001, flow past a cylinder gains tenfold or more.
_TIGHTER = 0.01
_DRIFT_REDUCTION = 0.1  # Times the drift. A step that is so far off needs no closer solve.
_DRAW_REDUCTION = 1e-3  # A hundred draws give a deviation only to 7 %.


def _tightened(kernels: list[Kernel]) -> list[Kernel]:
    """Shrink the amplitude of a field with a lower ν than the others, such as a pressure.

    At the scale of the points it would otherwise be so free that it took up the equations' errors.
    """
    smoothest = max(kernel.nu for kernel in kernels)
    return [
        replace(kernel, amplitude=kernel.amplitude * _TIGHTER ** (smoothest - kernel.nu))
        for kernel in kernels
    ]


class SparseMethod:
    """Holds the factor, J and the linear solver's set-up, each for as long as it serves."""

    def __init__(self, level: Level, kernels: list[Kernel], plan: Plan, progress: Progress) -> None:
        self._level = level
        self._kernels = kernels
        self._plan = plan
        self.amplitudes = np.array([kernel.amplitude for kernel in kernels])
        self.nonzeros = 0
        self._size_up(self.amplitudes)
        self.priors = _tightened(kernels) if level.is_refined else kernels  # Those of the factor.
        count = level.cloud.count
        choice = Choice(plan.solver_for(count), partial(plan.obstacle, count), plan.settings.petsc)
        self._solver = LeastSquares(choice, progress)
        if plan.study.repeats:
            self._solver.keep_fresh()
        self._allowed_drift = plan.study.drift
        self._settling: csr_array | None = None
        self._sparsity: Sparsity | None = None
        self._derivatives: Derivatives | None = None
        self._prior: Prior | None = None
        self._bordered: Bordered | None = None
        self._last: Linearisation | None = None

    def _size_up(self, amplitudes: Floats) -> None:
        self._local_sizes = self._level.sizes(self._level.spacing, amplitudes)
        self._smooth_sizes = self._level.smooth_sizes(amplitudes)

    def use(self, priors: list[Kernel]) -> None:
        """Build the factor from these kernels, which differ from its own in amplitude alone."""
        if priors != self.priors:
            self.close()
            self.priors = priors
            self._size_up(np.array([kernel.amplitude for kernel in priors]))

    def _factorised(self, linearisation: Linearisation) -> Prior:
        level = self._level
        plan = self._plan
        self.close()
        sparsity = self._sparsity
        sparsity = sparsity or Sparsity.of(level.cloud, level.ordering, level.spacing, plan.pattern)
        folds = plan.study.folds
        self._sparsity = sparsity if folds else None  # Otherwise it would never be used again.
        measurement = Measurement(level, linearisation.tangents, self._local_sizes, folds)
        by_zone = stiffnesses(level, linearisation.tangents)
        prior = Prior(level, sparsity, measurement, self.priors, plan.floors, by_zone)
        self.nonzeros = prior.nonzeros
        return prior

    def _prior_for(self, linearisation: Linearisation) -> tuple[Prior, float]:
        """Return the prior and its drift. It is built again if that has grown too large."""
        prior = self._prior
        drift = 0.0
        if prior is not None:
            drift = prior.measurement.drift(
                linearisation.tangents, self._smooth_sizes, self._local_sizes
            )
        if prior is None or drift > self._allowed_drift:
            del prior  # So that two factors are never held at once.
            with phase("factor"):
                prior = self._prior = self._factorised(linearisation)
            drift = 0.0
        self._allowed_drift = self._plan.study.drift
        readings = None if linearisation.readings is None else linearisation.readings.on_entries
        if not prior.has_beneath(readings):
            self._discard_products()
            prior.stack(readings)
        return prior, drift

    def _needs_stencils(self, linearisation: Linearisation) -> bool:
        """Tell whether anything reads the derivatives that are not measured."""
        level = self._level
        is_checked = bool(level.model.floating)  # For whether a solution exists.
        is_read = is_checked or self._plan.study.repeats or not level.is_linear
        if linearisation.constraints is not None and not is_read:
            values = level.layout.value_index[level.layout.support]
            reads = np.delete(linearisation.constraints.on_entries, values, axis=1)
            is_read = anywhere(level.comm, reads.any())
        return self._plan.study.folds and is_read

    def _on_measurements(
        self, linearisation: Linearisation, measurement: Measurement, jump: Floats, drift: float
    ) -> Linearisation:
        """Return the linearisation in y, once what is not measured has made its ``jump``."""
        level = self._level
        if drift:
            tangents = [
                tangent._replace(residual=tangent.applied(jump[index]))
                for tangent, index in zip(linearisation.tangents, level.indices, strict=True)
            ]
            linearisation = replace(linearisation, tangents=tangents)
        if linearisation.constraints is None:
            return linearisation
        rows, _, residual, _ = linearisation.constraints
        on_y = np.array([measurement.pulled_back(row, self._derivatives) for row in rows])
        residual = residual + total(level.comm, rows @ jump)
        constraints = linearisation.constraints._replace(on_entries=on_y, residual=residual)
        return replace(linearisation, constraints=constraints)

    def _bordered_for(self, linearisation: Linearisation, prior: Prior) -> Bordered:
        level = self._level
        last = None if self._bordered is None else self._bordered.elimination
        with phase("linearise"):
            elimination = eliminate(level, linearisation.tangents, prior.measurement.sizes, last)
        if self._bordered is not None and self._bordered.suits(elimination):
            self._bordered.update(elimination)
        else:
            self._discard_products()
            self._bordered = Bordered(level, prior, elimination, self.amplitudes, self._solver)
        return self._bordered

    def _residual(self, linearisation: Linearisation, prior: Prior, move: Floats) -> Floats:
        """Return Uᵀ y and the readings' residuals, after a move of y with the constants held."""
        residual = prior @ (prior.measurement.of(linearisation.state.entries) + move)
        if linearisation.readings is not None:
            residual[len(move) :] = linearisation.readings.residual + (prior @ move)[len(move) :]
        return residual

    def _made_ready(self, linearisation: Linearisation) -> tuple[Floats, float, float]:
        """Return the jump to the stencils' derivatives, the drift, and the solves' reduction."""
        level = self._level
        prior, drift = self._prior_for(linearisation)
        if self._derivatives is None and self._needs_stencils(linearisation):
            with phase("stencils"):
                self._derivatives = Derivatives(level, self._kernels, self._plan.reach)
        measurement = prior.measurement
        entries = linearisation.state.entries
        jump = measurement.unfolded(measurement.of(entries), self._derivatives) - entries
        self._last = self._on_measurements(linearisation, measurement, jump, drift)
        self._settling = None
        reduction = max(REDUCTION, _DRIFT_REDUCTION * drift)
        self._bordered_for(self._last, prior).set_border(self._last, reduction)
        return jump, drift, reduction

    def step(self, linearisation: Linearisation, accuracy: float = 0.0) -> Step:
        jump, drift, reduction = self._made_ready(linearisation)
        prior, bordered = self._prior, self._bordered
        assert prior is not None and bordered is not None and self._last is not None
        start = bordered.elimination.particular
        load = Response(start, self._residual(linearisation, prior, start))
        gaps = 0.0 if self._last.constraints is None else self._last.constraints.residual
        move, constants = bordered.solve(load, gaps, accuracy, reduction)
        unfolded = prior.measurement.unfolded(move, self._derivatives)
        change = State(self._level.layout, jump + unfolded, constants)
        return Step(change, bordered.elimination, bordered.precision, bordered.counted(), drift)

    def freeze(self, linearisation: Linearisation) -> None:
        """Keep its slopes for ``chord``."""
        self._made_ready(linearisation)

    def _settled(self) -> csr_array:
        assert self._bordered is not None and self._last is not None
        if self._settling is None:
            self._settling = settling(self._level, self._last.tangents, self._bordered.elimination)
        return self._settling

    def responses(self, residuals: Floats) -> Floats:
        """Return the least change of the values that cancels each column of ``residuals``.

        They are as for ``chord``, and the result has the shape (points, fields, columns). It holds
        no constraints and moves no constants. On one rank only.
        """
        assert self._bordered is not None
        layout = self._level.layout
        moves = self._bordered.least_moves(times(self._settled(), residuals))
        return moves[layout.value_index] * layout.support[..., None]

    def chord(
        self, state: State, residuals: Floats, gaps: Floats | float, reduction: float, least: bool
    ) -> tuple[State, list[int]]:
        """Step from any state with the slopes that were last frozen.

        The equations have these ``residuals`` there, in the order of ``settling``, and the
        constraints these ``gaps``. The step leads to the state of least norm, or else is itself the
        ``least`` that meets them. Return that state, and each Krylov solve's iterations.
        """
        prior, bordered = self._prior, self._bordered
        assert prior is not None and bordered is not None
        start = self._settled() @ residuals
        measurements = prior.measurement.of(state.entries)
        load = Response(start, prior @ (start if least else measurements + start))
        move, constants = bordered.solve(load, gaps, 0.0, reduction)
        entries = prior.measurement.unfolded(measurements + move, self._derivatives)
        return State(state.layout, entries, state.constants + constants), bordered.counted()

    def refresh(self) -> None:
        self._allowed_drift = 0.0

    def objective(self, linearisation: Linearisation, step: Step) -> float:
        assert self._prior is not None
        move = self._prior.measurement.of(step.change.entries)
        residual = self._residual(linearisation, self._prior, move)
        if linearisation.readings is not None:
            residual[len(move) :] += linearisation.readings.on_constants @ step.change.constants
        return self._level.comm.allreduce(float(residual @ residual))

    def evidence(self, linearisation: Linearisation) -> Evidence:
        """det(A Θ Aᵀ) is det Θ · det H · det(A's pivot columns)², with w in the units of y."""
        self.refresh()
        self._solver.ask_for_determinant()
        step = self.step(linearisation)
        assert self._prior is not None
        comm = self._level.comm
        elimination = step.elimination
        own = log_pivots(self._level, linearisation.tangents, elimination)
        own -= self._prior.log_diagonal + np.log(elimination.sizes[elimination.free]).sum()
        log_determinant = self._solver.log_determinant + 2 * comm.allreduce(own)
        objective = self.objective(linearisation, step)
        return evidence_of(comm, linearisation.readings, step, objective, log_determinant)

    def _answer(self, residual: Floats, reduction: float) -> State:
        assert self._prior is not None and self._bordered is not None
        layout = self._level.layout
        load = Response(np.zeros(layout.size), residual)
        move, constants = self._bordered.solve(load, 0.0, 0.0, reduction)
        return State(layout, self._prior.measurement.unfolded(move, self._derivatives), constants)

    def draw(self, seed: int) -> State:
        assert self._last is not None
        layout = self._level.layout
        identity = layout.start + np.arange(layout.size)
        if self._last.readings is not None:
            identity = np.append(identity, -1 - self._last.readings.identity)
        return self._answer(ndtri(uniform(identity, seed)), _DRAW_REDUCTION)

    def response(self, loads: Floats) -> State:
        return self._answer(np.append(np.zeros(self._level.layout.size), loads), REDUCTION)

    def fields(self, state: State) -> list[Field]:
        """They keep what is measured exactly. The rest would add nothing to the values."""
        level = self._level
        entries = state.entries
        if self._prior is not None:
            entries = np.where(self._prior.measurement.exact, entries, np.nan)
        fields = []
        for k, kernel in enumerate(self._kernels):
            table = level.layout.table(entries, k)
            kept = np.flatnonzero(total(level.comm, np.isfinite(table).sum(axis=0)))
            functionals = tuple(level.layout.functionals[k][f] for f in kept)
            fields.append(Field(kernel, functionals, table[:, kept], self._plan.reach))
        return fields

    def roughness(self, state: State) -> Floats:
        assert self._prior is not None
        return self._prior.roughness(state.entries) / self.amplitudes[0] ** 2

    def _discard_products(self) -> None:
        self._solver.forget()
        self._bordered = None

    def close(self) -> None:
        self._discard_products()
        if self._prior is not None:
            self._prior.close()
        self._prior = None
