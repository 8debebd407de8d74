"""Unknowns that are determined only up to a constant: their means, and whether the data allow a solution."""

import math

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.geometry.sequences import kronecker
from gpmpi.gp.prediction import Field, predict
from gpmpi.parallel.collective import Route, mean, share, total
from gpmpi.solver.collocation import Collocation

_NODES = 20_000
_NEGLIGIBLE = 1e-4  # A mismatch below this, relative to the equation's terms, is rounding in the data.


def means(level: Collocation, fields: list[Field]) -> Floats:
    """Return the mean of each field over the domain, by Gauss's rule or quasi-Monte Carlo. Collective."""
    region, comm, d = level.model.region, level.comm, level.model.dimension
    count = min(_NODES, 8 * level.cloud.count)
    if region.is_box and not region.holes:
        line, weights = np.polynomial.legendre.leggauss(min(int(count ** (1 / d)), 200))
        nodes = np.indices([len(line)] * d).reshape(d, -1).T
        fractions, weights = (line[nodes] + 1) / 2, weights[nodes].prod(axis=1)
    else:
        fractions, weights = kronecker(np.arange(count), d), np.ones(count)
    mine = share(comm, len(weights))
    points = region.low + fractions[mine] * (region.high - region.low)
    inside = region.contains(points)
    route = Route(comm, level.cloud.home(level.cloud.metric(points[inside])))
    points, weights = route.send(points[inside]), route.send(weights[mine][inside])
    values = np.hstack(predict(level.cloud, fields, [field.functionals[:1] for field in fields], points))
    return total(comm, weights @ values) / comm.allreduce(weights.sum())


def check_compatible(level: Collocation, z: Floats, others: list[Floats]) -> None:
    """Refuse if a constant source was needed to make a solution exist, and solves on fewer points agree on it.

    ``others`` holds those solves' constants. Collective.
    """
    model, index, linear = level.model, level.indices[0], level.linearise(z)[0]
    first = len(model.constants) - len(model.floating)
    for j, k in enumerate(model.floating, first):
        column = j - len(model.constants)
        row = int(np.argmax(total(level.comm, np.abs(linear.jacobian[:, :, column]).sum(axis=0))))
        size = mean(level.comm, np.abs(linear.jacobian[:, row] * z[index]).sum(axis=1))
        doubt = max((abs(z[column] - constants[j]) for constants in others), default=math.inf)
        if abs(z[column]) > max(_NEGLIGIBLE * size, 2 * doubt):
            name, label = model.unknowns[k], model.equations[row].label
            raise ConvergenceError(
                f"The problem has no solution, because its data are incompatible: with no condition on the value of "
                f"{name}, the sources and the boundary fluxes must balance, and {label} misses that by "
                f"{abs(z[column]):.3g} on average. Balance them, or fix {name} on some part."
            )
