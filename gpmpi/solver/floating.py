"""Unknowns that are determined only up to a constant: their means, and whether the data allow a solution."""

from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.geometry.sequences import kronecker
from gpmpi.gp.prediction import Field, predict
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Route, mean, share, total
from gpmpi.solver.collocation import Collocation

_NODES = 20_000
NEGLIGIBLE = (
    1e-4  # A mismatch below this, relative to the equation's terms, is rounding in the data.
)


class NoSolution(ConvergenceError):
    """No number of points and no length of step would help."""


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
    values = np.hstack(
        predict(level.cloud, fields, [field.functionals[:1] for field in fields], points)
    )
    return total(comm, weights @ values) / comm.allreduce(weights.sum())


class Imbalance(NamedTuple):
    """The constant ``source`` that a floating unknown's equation needed, and the mean size of that one's ``terms``."""

    unknown: str
    row: int
    column: int  # Of z, from its end.
    source: float
    terms: float

    def stands(self, others: list[Floats], negligible: float = NEGLIGIBLE) -> bool:
        """Tell whether it matters, and whether solves on fewer points agree on it, given their constants."""
        doubt = max(
            (abs(self.source - constants[self.column]) for constants in others), default=0.0
        )
        return abs(self.source) > max(negligible * self.terms, 2 * doubt)

    def error(self, model: Model) -> NoSolution:
        return NoSolution(
            f"The problem has no solution, because its data are incompatible: with no condition on the value of "
            f"{self.unknown}, the sources and the boundary fluxes must balance, and {model.equations[self.row].label} "
            f"misses that by {abs(self.source):.3g} on average. Balance them, or fix {self.unknown} on some part."
        )


def imbalances(level: Collocation, z: Floats, sizes: Floats) -> list[Imbalance]:
    """Return one for each floating unknown. In the terms, the entries of z count with these ``sizes``. Collective."""
    model = level.model
    if not model.floating:
        return []
    jacobian = np.abs(level.linearise(z)[0].jacobian)
    found = []
    for column, k in enumerate(model.floating, -len(model.floating)):
        row = int(np.argmax(total(level.comm, jacobian[:, :, column].sum(axis=0))))
        terms = mean(level.comm, (jacobian[:, row] * sizes[level.indices[0]]).sum(axis=1))
        found.append(Imbalance(model.unknowns[k], row, column, float(z[column]), terms))
    return found


def check_compatible(level: Collocation, z: Floats, others: list[Floats]) -> None:
    """Refuse if a constant source was needed to make a solution exist, and solves on fewer points agree on it.

    ``others`` holds those solves' constants. Collective.
    """
    for imbalance in imbalances(level, z, np.abs(z)) if others else []:
        if imbalance.stands(others):
            raise imbalance.error(level.model)
