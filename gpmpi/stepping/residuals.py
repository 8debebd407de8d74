"""The residuals of a stage's equations, at the least cost.

What is constant in time is evaluated once for the points, and the other data once for a stage.
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats, Indices
from gpmpi.gp.layout import State
from gpmpi.language.formula import Formula, separate
from gpmpi.language.symbols import Jet, jets_in, normal, symbols_in
from gpmpi.model.diffusion import BLUR
from gpmpi.model.evolution import RATE, past
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together
from gpmpi.solver.level import Group, Level


def sources_in_time(model: Model, expressions: list[Expr]) -> list[Jet]:
    """Return the tables and functions that the expressions read, and that depend on time."""
    sources = model.scope.sources
    return [j for j in jets_in(expressions, sources) if model.dimension in sources[j.field].axes]


class _InAGroup:
    """One group's residuals. Nothing here communicates."""

    def __init__(self, level: Level, group: Group, index: Indices, blurs: Floats) -> None:
        model = self._model = level.model
        assert model.evolution is not None
        rule = self._rule = group.rule
        self._time = model.scope.coordinates[-1]
        self._places = level.cloud.coordinates[group.points]
        self._index = np.ascontiguousarray(index.T)
        self.shape = (len(rule.labels), len(index))
        self.sources = sources_in_time(model, rule.data_expressions)

        columns = len(model.evolution.levels)
        pasts = {
            past(column, twin): (group.points + twin) * columns + column
            for column in range(columns)
            for twin in range(len(rule.zones))
        }
        changing = {self._time, *pasts, *(jet.symbol for jet in self.sources)}
        self.has_steady_slopes = rule.linear and not symbols_in(rule.coefficients) & changing
        data, constant = separate(rule.data_expressions, {RATE, *changing})
        self._data = Formula(data)
        self.pasts = {name: at for name, at in pasts.items() if name in self._data.symbols}

        normals = group.normals
        given = {normal(k, side): normals[:, side, k] for side, k in np.ndindex(normals.shape[1:])}
        given[BLUR] = blurs[group.points]
        table = model.scope.evaluate(Formula(constant.values()), model.at_time(self._places), given)
        self._inputs: dict[Symbol, Any] = dict(zip(constant, table.T.copy(), strict=True))
        self._values: dict[Symbol, Any] = {}

    def begin_stage(self, time: float, rate: float, pasts: Floats) -> None:
        inputs = self._inputs
        inputs[self._time] = np.float64(time)
        inputs[RATE] = rate
        for name, at in self.pasts.items():
            inputs[name] = pasts.take(at)
        for jet in self.sources:
            source = self._model.scope.sources[jet.field]
            inputs[jet.symbol] = source(self._model.at_time(self._places, time), jet.orders)
        self._values = dict(zip(self._rule.data_symbols, self._data.columns(inputs), strict=True))

    def fill(self, state: State, residuals: Floats) -> None:
        values = self._values
        values.update(zip(self._rule.symbols, state.entries.take(self._index), strict=True))
        values.update(zip(self._model.constants, state.constants, strict=True))
        for row, found in enumerate(self._rule.residual.columns(values)):
            residuals[row] = found


class Residuals:
    """F on one level. The caller silences NumPy's warnings.

    If it ``has_steady_slopes``, the equations are linear and only the rate changes their slopes.
    ``reads_the_past`` marks the values that evolve by an equation, and are not set by a condition.
    """

    def __init__(self, level: Level) -> None:
        self._comm = level.comm
        blurs = level.blurs
        with together(level.comm):
            groups = [
                _InAGroup(level, *each, blurs)
                for each in zip(level.groups, level.indices, strict=True)
            ]
        self.has_steady_slopes = all(group.has_steady_slopes for group in groups)
        assert level.model.evolution is not None
        self.reads_the_past = np.zeros((len(level.cloud), len(level.model.evolution.levels)), bool)
        for at in (at for group in groups for at in group.pasts.values()):
            self.reads_the_past.flat[at] = True
        self._may_raise = any(group.sources for group in groups)
        sizes = [np.prod(group.shape) for group in groups]
        self._flat = np.empty(sum(sizes))
        tables = np.split(self._flat, np.cumsum(sizes)[:-1])
        self._tables = {
            group: table.reshape(group.shape)
            for group, table in zip(groups, tables, strict=True)
            if table.size
        }

    def begin_stage(self, time: float, rate: float, pasts: Floats) -> None:
        """Change to a stage's data, given as to ``Level.at_stage``. Collective."""
        with together(self._comm) if self._may_raise else nullcontext():
            for group in self._tables:
                group.begin_stage(time, rate, pasts)

    def __call__(self, state: State) -> Floats:
        """Return F by group, equation and point, until the next call. Not collective."""
        for group, table in self._tables.items():
            group.fill(state, table)
        return self._flat
