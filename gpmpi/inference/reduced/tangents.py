"""How the equations at the points change with the sought fields, and with the past. One rank."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.gp.layout import State
from gpmpi.inference.reduced.sought import Changes
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula, Values
from gpmpi.language.symbols import jets_in, normal, symbols_in
from gpmpi.model.diffusion import BLUR
from gpmpi.model.evolution import past
from gpmpi.model.model import Model
from gpmpi.model.sought import trial_fields
from gpmpi.solver.level import Group, Level


class Stage(NamedTuple):
    """The data of an implicit stage, as ``Level.at_stage`` takes them."""

    time: float
    rate: float
    pasts: Floats


def _slopes(expressions: list[Expr], symbols: list[Symbol]) -> Formula:
    return Formula(slope for symbol in symbols for slope in partial(expressions, symbol))


class ThroughFields:
    """The changes of some expressions at fixed ``places``, for some ``changes`` of the fields.

    It holds the fields as they are when it is made.
    """

    def __init__(
        self, model: Model, expressions: list[Expr], places: Floats, changes: Changes
    ) -> None:
        self._model = model
        sources = model.scope.sources
        jets = jets_in(expressions, trial_fields(model.scope))
        self._slopes = _slopes(expressions, [jet.symbol for jet in jets])
        self.fields = {jet.symbol: sources[jet.field](places, jet.orders) for jet in jets}
        self._changes = [changes.of(jet.field, jet.orders, places) for jet in jets]
        self._shape = (len(expressions), len(places), changes.count)

    def __call__(self, coordinates: Floats, given: Values) -> Floats:
        """Return shape (expressions, places, changes). The ``coordinates`` may add a time."""
        slopes = self._model.scope.evaluate(self._slopes, coordinates, {**given, **self.fields}).T
        by_jet = slopes.reshape(len(self._changes), *self._shape[:2])
        result = np.zeros(self._shape)
        for own, changes in zip(by_jet, self._changes, strict=True):
            result += own[..., None] * changes
        return result


class _OfAGroup:
    def __init__(self, level: Level, group: Group, changes: Changes) -> None:
        model = level.model
        self.group = group
        places = level.cloud.coordinates[group.points]
        self.through_fields = ThroughFields(model, group.rule.expressions, places, changes)
        levels = len(model.evolution.levels) if model.evolution else 0
        read = symbols_in(group.rule.expressions)
        # For each past that it reads: where that is among the pasts, at each of its points.
        self.pasts = {
            past(column, twin): (group.points + twin) * levels + column
            for column in range(levels)
            for twin in range(len(group.rule.zones))
            if past(column, twin) in read
        }
        self.on_pasts = _slopes(group.rule.expressions, list(self.pasts))


class Slopes:
    """Those of the residuals on one level, which run by group, by equation and then by point."""

    def __init__(self, level: Level, changes: Changes) -> None:
        self._level = level
        self._count = changes.count
        self._groups = [_OfAGroup(level, group, changes) for group in level.groups]

    def _inputs(self, number: int, state: State, stage: Stage | None) -> tuple[Floats, Values]:
        level = self._level
        model = level.model
        group = level.groups[number]
        normals = group.normals
        given: dict[Symbol, Floats | float] = {
            normal(k, side): normals[:, side, k] for side, k in np.ndindex(normals.shape[1:])
        }
        given.update(zip(group.rule.symbols, state.entries[level.indices[number].T], strict=True))
        given.update(zip(model.constants, state.constants, strict=True))
        given.update(self._groups[number].through_fields.fields)
        places = level.cloud.coordinates[group.points]
        if stage is None:
            return places, given
        pasts = [stage.pasts[group.points + twin] for twin in range(len(group.rule.zones))]
        inputs: Mapping[Symbol, Floats | float] = model.stage_inputs(stage.rate, pasts)
        blurs = {BLUR: level.blurs[group.points]}
        return model.at_time(places, stage.time), {**given, **inputs, **blurs}

    def of_the_fields(self, state: State, stage: Stage | None = None) -> Floats:
        """Return that of each residual, for the changes of the fields: (residuals, changes)."""
        parts = [
            own.through_fields(*self._inputs(number, state, stage))
            for number, own in enumerate(self._groups)
        ]
        return np.concatenate([part.reshape(-1, self._count) for part in parts])

    def in_the_pasts(self, state: State, stage: Stage) -> csr_array:
        """Return the matrix from changes of the pasts, flattened, to those of the residuals."""
        triples = [(np.empty(0), np.empty(0, int), np.empty(0, int))]
        first = 0
        for number, own in enumerate(self._groups):
            equations = len(own.group.rule.labels)
            rows = first + np.arange(equations * len(own.group.points))
            table = self._level.model.scope.evaluate(
                own.on_pasts, *self._inputs(number, state, stage)
            )
            by_past = table.T.reshape(len(own.pasts), len(rows))
            for slopes, columns in zip(by_past, own.pasts.values(), strict=True):
                triples.append((slopes, rows, np.tile(columns, equations)))
            first += len(rows)
        entries, at, of = (np.concatenate(column) for column in zip(*triples, strict=True))
        return coo_array((entries, (at, of)), (first, stage.pasts.size)).tocsr()
