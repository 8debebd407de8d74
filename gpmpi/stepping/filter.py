"""Hyperviscosity from the prior. All is collective.

Collocation gives waves and advection growing modes at the scale of the spacing. This damps them,
and leaves resolved modes all but alone. After a step, v becomes the minimiser of

    Σ (v - v₀)²/τ + |R v|²,

where RᵀR is the precision of the point values alone, scaled to a typical diagonal of 1, and τ is
STRENGTH × the step × the local rate of transport.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.factor import factor_columns, independent, scale_rows
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import Layout
from gpmpi.gp.sparsity import Pattern, Sparsity
from gpmpi.parallel.cholesky import as_cholesky
from gpmpi.parallel.collective import anywhere, mean
from gpmpi.parallel.matrices import Mat, PETSc, matrix, temporary
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.weighting import column_weights

STRENGTH = 300.0  # With much less, waves blow up, which a test shows.
_NEAR = 0.2  # Strengths that differ by less than this share count as one.


class _Damping(NamedTuple):
    """The ``root`` of τ, what it was made from, and a factor of I + √τ RᵀR √τ unless τ is 0."""

    rates: Floats
    strength: float
    root: Floats
    solver: Any


class Filter:
    """It builds R when it is first needed, and keeps a factorisation for each unknown."""

    def __init__(self, level: Level, plan: Plan) -> None:
        self._level = level
        # Values alone need more points to cancel the polynomials that the solve resolves.
        neighbours = max(plan.pattern.neighbours or 0, plan.reach // 2) * 3 // 2
        self._pattern = Pattern(neighbours, None, plan.pattern.supernode)
        self._dampings: dict[int, _Damping] = {}

    @cached_property
    def _matrices(self) -> tuple[Mat, Mat]:
        """R and RᵀR."""
        level = self._level
        count = len(level.cloud)
        layout = Layout.of(
            level.comm, (level.layout.functionals[0][:1],), np.ones((count, 1), bool)
        )
        lengths = tuple(2 * level.cloud.metric.side * level.cloud.metric.unit)
        kernels = [Kernel("matern", lengths, 5.5 if len(lengths) == 1 else 4.5)]
        sparsity = Sparsity.of(level.cloud, level.ordering, level.spacing, self._pattern)
        columns = factor_columns(sparsity, layout, independent(layout, kernels))
        weights = column_weights(level, layout, kernels, columns, singular=False)
        typical = mean(level.comm, np.log(columns.diagonal * weights))
        scale_rows(columns.rows, weights / np.exp(typical))
        rows = matrix(level.comm, columns.rows, count)
        precision = rows.transposeMatMult(rows)
        with temporary(precision.getDiagonal()) as diagonal:
            scale = np.exp(-mean(level.comm, np.log(diagonal.array)))
        precision.scale(scale)
        rows.scale(np.sqrt(scale))
        return rows, precision

    def _damping_for(self, unknown: int, rates: Floats, strength: float) -> _Damping:
        """Return the last one if it is near enough, since a new one costs a factorisation."""
        last = self._dampings.get(unknown)
        comm = self._level.comm
        if last and last.rates is rates and abs(strength - last.strength) <= _NEAR * strength:
            return last
        if last and last.solver:
            last.solver.destroy()
        root = np.sqrt(strength * rates[:, unknown])
        solver = None
        if anywhere(comm, root.any()):
            _, precision = self._matrices
            with temporary(precision.copy(), precision.createVecRight()) as (system, scale):
                scale.array[:] = root
                system.diagonalScale(scale, scale)
                system.shift(1.0)
                system.setOption(PETSc.Mat.Option.SPD, True)
                solver = as_cholesky(PETSc.PC().create(comm), system, self._level.model.dimension)
        self._dampings[unknown] = _Damping(rates, strength, root, solver)
        return self._dampings[unknown]

    @cached_property
    def _vectors(self) -> tuple[Any, Any]:
        return self._matrices[1].createVecs()

    def __call__(self, unknown: int, columns: list[Floats], rates: Floats, strength: float) -> None:
        """Filter each of an unknown's ``columns`` in place. τ is its ``rates`` × ``strength``."""
        _, _, root, solver = self._damping_for(unknown, rates, strength)
        if solver is None:
            return
        rows, _ = self._matrices
        one, other = self._vectors
        for column in columns:
            one.array_w[:] = column
            rows.mult(one, other)
            rows.multTranspose(other, one)
            other.array_w[:] = root * one.array_r
            solver.apply(other, one)
            column -= root * one.array_r

    def close(self) -> None:
        held = [each.solver for each in self._dampings.values() if each.solver]
        for each in (*held, *vars(self).get("_matrices", ()), *vars(self).get("_vectors", ())):
            each.destroy()
