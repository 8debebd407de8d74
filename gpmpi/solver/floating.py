"""Unknowns that are fixed only up to a constant: their means, and whether a solution exists."""

from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.geometry.region import Region
from gpmpi.geometry.sequences import kronecker
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field, predict
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Route, mean, share, total
from gpmpi.solver.level import Level

_MOST_NODES = 20_000
_NODES_A_POINT = 8  # For quasi-Monte Carlo. Gauss's rule needs only as many nodes as points.
_MOST_GAUSS_NODES = 200  # Along an axis.
NEGLIGIBLE = 1e-4  # A mismatch below this, beside the equation's terms, is rounding in the data.
_SURE = 2.0  # A mismatch must be so many times what levels disagree about it.


class NoSolution(ConvergenceError):
    """No number of points and no length of step would help."""


def _nodes(region: Region, points: int) -> tuple[Floats, Floats]:
    """Return nodes in the unit cube and their weights, by Gauss's rule or quasi-Monte Carlo."""
    dimension = len(region.names)
    if not region.is_box or region.holes:
        count = min(_MOST_NODES, _NODES_A_POINT * points)
        return kronecker(np.arange(count), dimension), np.ones(count)
    side = min(round(min(_MOST_NODES, points) ** (1 / dimension)) + 1, _MOST_GAUSS_NODES)
    line, weights = np.polynomial.legendre.leggauss(side)
    nodes = np.indices([side] * dimension).reshape(dimension, -1).T
    return (line[nodes] + 1) / 2, weights[nodes].prod(axis=1)


def zero_mean(level: Level, state: State, fields: list[Field]) -> State:
    """Return the state with zero mean over the domain for each floating unknown. Collective."""
    floating = list(level.model.floating)
    if not floating:
        return state
    region = level.model.region
    comm = level.comm
    fractions, weights = _nodes(region, level.cloud.count)
    mine = share(comm, len(weights))
    nodes = region.low + fractions[mine] * (region.high - region.low)
    inside = region.contains(nodes)
    route = Route(comm, level.cloud.home(level.cloud.metric(nodes[inside])))
    nodes = route.send(nodes[inside])
    weights = route.send(weights[mine][inside])
    fields = [fields[k] for k in floating]
    values = predict(level.cloud, fields, [field.functionals[:1] for field in fields], nodes)
    means = np.zeros(len(level.model.unknowns))
    means[floating] = total(comm, weights @ np.hstack(values)) / comm.allreduce(weights.sum())
    return state.shifted(-means)


class Imbalance(NamedTuple):
    """The constant ``source`` that a floating unknown's equation needed.

    That is equation ``row``, whose ``terms`` have this mean size. The source is unknown constant
    number ``column``.
    """

    unknown: str
    row: int
    column: int
    source: float
    terms: float

    def stands(self, others: list[Floats], negligible: float = NEGLIGIBLE) -> bool:
        """Tell whether it matters, and whether solves with these ``others`` as constants agree."""
        doubt = max((abs(self.source - each[self.column]) for each in others), default=0.0)
        return abs(self.source) > max(negligible * self.terms, _SURE * doubt)

    def error(self, model: Model) -> NoSolution:
        return NoSolution(
            "The problem has no solution, because its data are incompatible: with no condition on "
            f"the value of {self.unknown}, the sources and the boundary fluxes must balance, and "
            f"{model.equations[self.row].label} misses that by {abs(self.source):.3g} on average. "
            f"Balance them, or fix {self.unknown} on some part."
        )


def imbalances(level: Level, state: State, sizes: Floats) -> list[Imbalance]:
    """Return one for each floating unknown, where z's entries count with ``sizes``. Collective."""
    model = level.model
    if not model.floating:
        return []
    inside = level.tangents(state)[0]
    reach = inside.reach(sizes[level.indices[0]])
    found = []
    for column, k in enumerate(model.floating, len(model.problem.parameters)):
        row = int(
            np.argmax(total(level.comm, np.abs(inside.on_constants[..., column]).sum(axis=0)))
        )
        source = float(state.constants[column])
        terms = mean(level.comm, reach[:, row]) + abs(source)
        found.append(Imbalance(model.unknowns[k], row, column, source, terms))
    return found


def check_compatible(level: Level, state: State, others: list[Floats]) -> None:
    """Raise NoSolution if a constant source was needed, and solves on fewer points agree on it.

    ``others`` holds those solves' constants. Collective.
    """
    if not others:
        return
    for imbalance in imbalances(level, state, np.abs(state.entries)):
        if imbalance.stands(others):
            raise imbalance.error(level.model)
