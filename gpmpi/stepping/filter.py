"""Hyperviscosity from the prior. All is collective.

Collocation gives waves and advection growing modes at the scale of the spacing. This damps them,
and leaves resolved modes all but alone. After a step, v becomes the minimiser of

    Σ (v - v₀)²/τ + |R v|²,

where RᵀR is the precision of the point values alone, scaled to a typical diagonal of 1, and τ is
STRENGTH × the step × the local rate of transport.
"""

from functools import cached_property
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.factor import factor_columns, independent, scale_rows
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import Layout, State
from gpmpi.gp.sparsity import Pattern, Sparsity
from gpmpi.parallel.cholesky import as_cholesky
from gpmpi.parallel.collective import anywhere, mean
from gpmpi.parallel.matrices import Mat, PETSc, apply, matrix, temporary
from gpmpi.solver.level import Group, Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.weighting import column_weights
from gpmpi.stepping.stage import Stages

STRENGTH = 300.0  # With much less, waves blow up, which a test shows.
_PECLET = 30.0  # Below this cell Péclet number, diffusion damps the growing modes itself.


def _net_transport(stages: Stages, group: Group, jacobian: Floats, unknown: int) -> Floats:
    """Return, by point and equation, the terms that move an unknown, less those that diffuse it."""
    level = stages.level
    assert level.model.evolution is not None
    orders = level.model.evolution.orders
    amplitudes = stages.method.amplitudes
    spacing = level.spacing[group.points, None]
    net = np.zeros(jacobian.shape[:2])
    for v, (other, functional, _, _) in enumerate(group.rule.variables):
        if not (functional.order and orders[other]):
            continue
        slope = np.abs(jacobian[..., v]) * amplitudes[other] / amplitudes[unknown]
        for powers, c in functional.terms:
            size = abs(c) / np.prod(level.cloud.metric.unit**powers) / spacing ** sum(powers)
            diffuses = orders[unknown] == 1 and other == unknown and sum(powers) % 2 == 0
            net += (-_PECLET if diffuses else 1) * slope * size
    return np.maximum(net, 0)


def transport_rates(
    stages: Stages, state: State, time: float, values: Floats, rate: float
) -> Floats:
    """Return, by point and unknown, how fast transport acts over a spacing, net of diffusion."""
    level = stages.level
    assert level.model.evolution is not None
    orders = level.model.evolution.orders
    single = level.at_stage(time, rate, values).tangents(state)
    double = level.at_stage(time, 2 * rate, values).tangents(state)
    rates = np.zeros((len(level.cloud), len(orders)))
    for group, once, twice in zip(level.groups, single, double, strict=True):
        jacobian = once.jacobian[:, group.rule.conditions :]
        # What grows with the rate is the coefficient of the highest time derivative.
        growth = np.abs(twice.jacobian[:, group.rule.conditions :] - jacobian)
        for v, (unknown, functional, _, twin) in enumerate(group.rule.variables):
            if functional.order:
                continue
            order = orders[unknown]
            mass = growth[..., v] / (max(2**order - 1, 1) * rate**order)
            net = _net_transport(stages, group, jacobian, unknown)
            speed = (net / np.where(mass > 0, mass, np.inf)) ** (1 / max(order, 1))
            rates[group.points + twin, unknown] = np.nan_to_num(speed.max(axis=1, initial=0.0))
    return rates


class Filter:
    """It builds R when it is first needed, and keeps a factorisation for each unknown."""

    def __init__(self, level: Level, plan: Plan) -> None:
        self._level = level
        # Values alone need more points to cancel the polynomials that the solve resolves.
        neighbours = max(plan.pattern.neighbours or 0, plan.reach // 2) * 3 // 2
        self._pattern = Pattern(neighbours, None, plan.pattern.supernode)
        self._solvers: dict[int, tuple[Floats, Any]] = {}  # The last τ, and its factor.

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

    def _solver(self, unknown: int, tau: Floats) -> Any:
        """Return a factor of I + √τ RᵀR √τ."""
        comm = self._level.comm
        if unknown in self._solvers:
            last, solver = self._solvers[unknown]
            if not anywhere(comm, not np.array_equal(tau, last)):
                return solver
            solver.destroy()
        _, precision = self._matrices
        with temporary(precision.copy(), precision.createVecRight()) as (system, root):
            root.array[:] = np.sqrt(tau)
            system.diagonalScale(root, root)
            system.shift(1.0)
            system.setOption(PETSc.Mat.Option.SPD, True)
            solver = as_cholesky(PETSc.PC().create(comm), system, self._level.model.dimension)
        self._solvers[unknown] = (tau, solver)
        return solver

    def __call__(self, unknown: int, columns: list[Floats], tau: Floats) -> None:
        """Filter each of an unknown's ``columns`` in place."""
        if not anywhere(self._level.comm, tau.any()):
            return
        solver = self._solver(unknown, tau)
        rows, precision = self._matrices
        with temporary(*precision.createVecs()) as (correction, load):
            for column in columns:
                load.array[:] = np.sqrt(tau) * apply(rows, apply(rows, column), transpose=True)
                solver.apply(load, correction)
                column -= np.sqrt(tau) * correction.array

    def close(self) -> None:
        if self._solvers:
            for each in (*(solver for _, solver in self._solvers.values()), *self._matrices):
                each.destroy()
