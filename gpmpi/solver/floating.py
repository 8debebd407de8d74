"""Unknowns that are fixed only up to a constant: their means, and whether a solution exists."""

from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.geometry.quadrature import Quadrature
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field, predict
from gpmpi.language.symbols import symbols_in
from gpmpi.model.model import Model
from gpmpi.parallel.collective import mean, total
from gpmpi.solver.level import Level

_MOST_NODES = 20_000  # Points' worth, for a mean.
NEGLIGIBLE = 1e-4  # A mismatch below this, beside the equation's terms, is rounding in the data.
_SURE = 2.0  # A mismatch must be so many times what levels disagree about it.


class NoSolution(ConvergenceError):
    """No number of points and no length of step would help."""


def zero_mean(level: Level, state: State, fields: list[Field]) -> State:
    """Return the state with zero mean over the domain for each floating unknown. Collective."""
    floating = list(level.model.floating)
    if not floating:
        return state
    coarseness = max(level.cloud.count / _MOST_NODES, 1.0) ** (1 / level.model.dimension)
    nodes = Quadrature(level.model.tiling, level.cloud, coarseness * level.spacing).volume
    fields = [fields[k] for k in floating]
    wanted = [field.functionals[:1] for field in fields]
    values = np.hstack(predict(level.cloud, fields, wanted, nodes.coordinates, zones=nodes.zones))
    values += level.model.known_parts(nodes.coordinates, state.constants)[:, floating]
    means = np.zeros(len(level.model.unknowns))
    volumes = total(level.comm, nodes.weights @ level.model.lives[nodes.zones][:, floating])
    means[floating] = total(level.comm, nodes.weights @ values) / volumes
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
    tangents = level.tangents(state)
    found = []
    for column, k in enumerate(model.floating, len(model.problem.parameters)):
        symbol = model.constants[column]
        row = next(
            r for r, each in enumerate(model.equations) if symbol in symbols_in([each.residual])
        )
        reaches = [
            tangents[g].reach(sizes[level.indices[g]])[tangents[g].on_constants[..., column] != 0]
            for g in level.inner_groups
        ]
        source = float(state.constants[column])
        terms = mean(level.comm, np.concatenate(reaches)) + abs(source)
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
