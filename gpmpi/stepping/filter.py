"""Hyperviscosity from the prior. Collocation gives waves and advection growing modes at the scale of the
spacing, and this damps them while it leaves resolved modes all but alone. All is collective.

After a step, v becomes the minimiser of Σ (v - v₀)²/τ + |R v|², where RᵀR is the precision of the point
values alone, scaled to a typical diagonal of 1, and τ is STRENGTH × the step × the local rate of transport.
"""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.factor import factor_columns, scale_rows
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import Layout
from gpmpi.gp.sparsity import Pattern
from gpmpi.parallel.collective import anywhere, mean
from gpmpi.parallel.matrices import PETSc, apply, as_cholesky, matrix, temporary
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.weighting import column_weights
from gpmpi.stepping.stage import Stages

STRENGTH = 300.0
_PECLET = 30.0  # Below this cell Péclet number, diffusion damps the growing modes itself.


def transport_rates(stages: Stages, z: Floats, time: float, state: Floats, rate: float) -> Floats:
    """Return, by point and unknown, how fast what is not diffusion acts over one spacing, less what diffusion does."""
    level, amplitudes = stages.level, stages.method.amplitudes
    assert level.model.evolution is not None
    orders, unit = np.array(level.model.evolution.orders), level.cloud.metric.unit
    jacobians = []
    for factor in (2, 1):
        stages.bind(time, factor * rate, state)
        jacobians.append([linear.jacobian for linear in level.linearise(z)])
    rates = np.zeros((len(level.cloud), len(orders)))
    for group, doubled, jacobian in zip(level.groups, *jacobians, strict=True):
        variables, spacing = group.rule.variables, level.spacing[group.points]
        for k, order in enumerate(orders):
            value = next(v for v, variable in enumerate(variables) if variable.unknown == k)
            mass = np.abs(doubled - jacobian)[:, group.rule.conditions :, value] / (
                max(2**order - 1, 1) * rate**order
            )
            net = np.zeros(mass.shape)
            for v, (other, functional, _) in enumerate(variables):
                for powers, c in functional.terms if functional.order and orders[other] else ():
                    size = abs(c) / np.prod(unit**powers) * spacing[:, None] ** -float(sum(powers))
                    diffusive = order == 1 and other == k and sum(powers) % 2 == 0
                    slope = (
                        np.abs(jacobian[:, group.rule.conditions :, v])
                        * amplitudes[other]
                        / amplitudes[k]
                    )
                    net += (-_PECLET if diffusive else 1) * slope * size
            speed = np.where(mass > 0, np.maximum(net, 0) / np.where(mass > 0, mass, 1), 0) ** (
                1 / max(order, 1)
            )
            rates[group.points, k] = np.nan_to_num(speed.max(axis=1, initial=0.0))
    return rates


class Filter:
    """For one unknown. It builds its factor when it is first needed."""

    def __init__(self, level: Collocation, kernel: Kernel, pattern: Pattern) -> None:
        self._level, self._kernel, self._pattern = level, kernel, pattern
        self._rows = self._precision = self._pc = None
        self._tau = np.zeros(len(level.cloud))

    def _build(self) -> None:
        level, count = self._level, len(self._level.cloud)
        layout = Layout.of(
            level.comm, (level.layout.functionals[0][:1],), np.ones((count, 1), bool)
        )
        lengths = tuple(2 * level.cloud.metric.side * level.cloud.metric.unit)
        kernel = Kernel("matern", lengths, 5.5 if len(lengths) == 1 else 4.5)
        pattern = Pattern((self._pattern.neighbours or 15) * 3 // 2, None, self._pattern.supernode)
        columns = factor_columns(
            level.cloud, level.ordering, level.spacing, layout, [kernel], pattern
        )
        weights = column_weights(level, layout, [kernel], columns, singular=False)
        typical = mean(level.comm, np.log(columns.diagonal * weights))
        scale_rows(columns.starts, columns.entries, weights / np.exp(typical))
        self._rows = rows = matrix(level.comm, *columns[:3], count)
        self._precision = precision = rows.transposeMatMult(rows)
        with temporary(precision.getDiagonal()) as diagonal:
            scale = np.exp(-mean(level.comm, np.log(diagonal.array)))
        precision.scale(scale)
        rows.scale(np.sqrt(scale))

    def __call__(self, columns: list[Floats], tau: Floats) -> None:
        """Filter each of ``columns`` in place."""
        comm = self._level.comm
        if not anywhere(comm, tau.any()):
            return
        if self._precision is None:
            self._build()
        assert self._precision is not None
        if anywhere(comm, not np.array_equal(tau, self._tau)):
            self._tau = tau
            with temporary(self._precision.copy(), self._precision.createVecRight()) as (
                system,
                root,
            ):
                root.array[:] = np.sqrt(tau)
                system.diagonalScale(root, root)
                system.shift(1.0)
                system.setOption(PETSc.Mat.Option.SPD, True)
                if self._pc is not None:
                    self._pc.destroy()
                self._pc = as_cholesky(PETSc.PC().create(comm), system, self._level.model.dimension)
        assert self._pc is not None
        with temporary(*self._precision.createVecs()) as (x, b):
            for column in columns:
                b.array[:] = np.sqrt(tau) * apply(
                    self._rows, apply(self._rows, column), transpose=True
                )
                self._pc.apply(b, x)
                column -= np.sqrt(tau) * x.array

    def close(self) -> None:
        for each in (self._pc, self._precision, self._rows):
            if each is not None:
                each.destroy()
