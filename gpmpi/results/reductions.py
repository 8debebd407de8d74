"""Integrals, means, extremes and point values of a solution. All is collective."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.geometry.quadrature import Nodes, Quadrature
from gpmpi.gp.sparsity import local_spacing
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import Reduction, normal
from gpmpi.model.model import Model
from gpmpi.parallel.collective import largest, together, total
from gpmpi.results.snapshot import Snapshot, jets_by_unknown

# The rules that an integral is taken by, as multiples of the spacing. The first gives its value,
# and the others its error. One alone might agree with it by chance.
_RULES = (1.0, 1.3, 1.7)
_MOST_NODES = 100_000  # Points' worth. A smooth integrand needs no more, however many there are.
_PLACED_WITHIN = 2e-9  # Of the domain: how well curves, and the edges of parts, are followed.
_WINDOW = 2.0  # Spacings to either side of an extreme, within which it is sought more closely.
_ZOOM = 0.2  # Of the window, in each round.
_ZOOMS = 6
_PEAKS = 4  # The most that are looked at closely,
_CONTENDS = 0.02  # of those within this share of the range from the highest.


class Variant(NamedTuple):
    """A solution, or one to compare it with, and the values of the symbols that are not fields."""

    snapshot: Snapshot
    numbers: dict[Symbol, float]


class Reduced(NamedTuple):
    """A reduction's value for each variant, and the ``error`` of taking it in the first."""

    values: Floats
    error: float


def _parts_named(model: Model, name: str) -> list[int]:
    region = model.region
    if name in region.groups:
        return region.groups[name]
    entries = list(model.problem.boundary)
    return [
        k
        for k, entry in enumerate(model.conditions_of)
        if name == "boundary" or entries[entry] == name
    ]


class Reducer:
    """Takes reductions of some ``variants``, by rules that suit the first."""

    def __init__(self, model: Model, variants: Sequence[Variant]) -> None:
        self._model = model
        self._variants = variants
        self._cloud = variants[0].snapshot.cloud
        self._comm = self._cloud.comm
        self._rules: dict[float, Quadrature] = {}

    @cached_property
    def _spacing(self) -> Floats:
        return local_spacing(self._cloud)

    def _rule(self, coarseness: float) -> Quadrature:
        if coarseness not in self._rules:
            self._rules[coarseness] = Quadrature(
                self._model.tiling, self._cloud, coarseness * self._spacing
            )
        return self._rules[coarseness]

    def _nodes(self, rule: Quadrature, part: str | None) -> Nodes:
        if part is None:
            return rule.volume
        return rule.surface.subset(np.isin(rule.surface.parts, _parts_named(self._model, part)))

    def _values(self, expression: Expr, where: Nodes, variant: Variant) -> Floats:
        model = self._model
        jets = jets_by_unknown(model, [expression])
        given: dict[Symbol, Floats | float] = dict(variant.numbers)
        given |= {normal(axis): column for axis, column in enumerate(where.normals.T)}
        if jets:
            found = variant.snapshot.jets(model, jets, where.coordinates)
            given |= {jet.symbol: column for jet, column in zip(jets, found.T, strict=True)}
        with together(self._comm):
            coordinates = model.at_time(where.coordinates, variant.snapshot.time)
            return model.scope.evaluate(Formula([expression]), coordinates, given)[:, 0]

    def _sums(self, reduction: Reduction, where: Nodes, variant: Variant) -> Floats:
        """Return the integral or the mean, and the same of the integrand's size."""
        values = self._values(reduction.of, where, variant)
        with np.errstate(all="ignore"):
            terms = np.stack([values, np.abs(values), np.ones(len(values))]) @ where.weights
            *sums, measure = total(self._comm, terms)
            return np.array(sums) / (measure if reduction.kind == "mean" else 1.0)

    def _integral(self, reduction: Reduction) -> Reduced:
        dimension = self._model.dimension
        coarseness = max(self._cloud.count / _MOST_NODES, 1.0) ** (1 / dimension)
        rules = [self._rule(coarseness * each) for each in _RULES]
        if branches := self._model.branches([reduction.of], self._variants[0].snapshot.time):
            rules = [
                Quadrature(
                    self._model.tiling, self._cloud, coarseness * each * self._spacing, branches
                )
                for each in _RULES
            ]
        finest, *others = (self._nodes(rule, reduction.part) for rule in rules)
        sums = np.array([self._sums(reduction, finest, variant) for variant in self._variants])
        value, size = sums[0]
        rougher = np.array([self._sums(reduction, each, self._variants[0])[0] for each in others])
        error = np.abs(rougher - value).max()
        tiling = self._model.tiling
        if tiling.boundary is None:  # A cloud's outline is known only to within a spacing.
            error += size * self._cloud.count ** (-1 / dimension)
        elif not tiling.is_exact(on_boundary=reduction.part is not None):
            error += size * rules[0].mismatch
        elif self._model.selectors or (tiling.boundary.skin and tiling.boundary.skin.radii.any()):
            error += size * _PLACED_WITHIN
        return Reduced(sums[:, 0], float(error))

    def _at(self, expression: Expr, node: Nodes) -> Floats:
        """Return each variant's value at a node that every rank has."""
        own = node.subset(slice(self._comm.rank == 0))
        values = [self._values(expression, own, variant).sum() for variant in self._variants]
        return total(self._comm, np.array(values))

    def _highest(self, where: Nodes, values: Floats) -> tuple[float, Nodes]:
        """Return the highest of all ranks' values, and its node. A NaN counts as highest."""
        own: tuple = (-np.inf, (), None)
        if len(values):
            k = int(np.argmax(values))
            height = np.inf if np.isnan(values[k]) else values[k]
            own = (height, tuple(where.coordinates[k]), where.subset(slice(k, k + 1)))
        height, _, node = max(self._comm.allgather(own), key=lambda each: each[:2])
        return height, node

    def _zoomed(
        self, expression: Expr, part: str | None, height: float, node: Nodes
    ) -> tuple[float, Nodes]:
        """Look for a higher value ever more closely around a node."""
        rule = self._rule(_RULES[0])
        reach = _WINDOW * rule.spacing_at(node.coordinates)[0]
        for _ in range(_ZOOMS if self._model.dimension <= 3 else 0):
            close = rule.within(node.coordinates[0], reach)
            where = self._candidates(close, part)
            values = self._values(expression, where, self._variants[0])
            height, node = max(
                (height, node), self._highest(where, values), key=lambda each: each[0]
            )
            reach *= _ZOOM
        return height, node

    def _candidates(self, rule: Quadrature, part: str | None) -> Nodes:
        if part is not None:
            return self._nodes(rule, part)
        inner = rule.volume
        return Nodes.joined([inner.subset(self._model.contains(inner.coordinates)), rule.surface])

    def _maximum(self, expression: Expr, part: str | None) -> Reduced:
        rule = self._rule(_RULES[0])
        if part is None:
            points = Nodes.inside(self._cloud.coordinates, np.zeros(len(self._cloud)))
            where = Nodes.joined([points, rule.surface])
        else:
            where = self._nodes(rule, part)
        values = self._values(expression, where, self._variants[0])
        top, node = self._highest(where, values)
        if node is None:
            return Reduced(np.full(len(self._variants), np.nan), 0.0)
        least = top - _CONTENDS * (top + largest(self._comm, -values))
        peaks = [(top, node)]
        for _ in range(_PEAKS if np.isfinite(top) else 0):
            height, node = self._highest(where, values)
            if height < least:
                break
            peaks.append(self._zoomed(expression, part, height, node))
            distances = np.linalg.norm(
                (where.coordinates - node.coordinates) / self._cloud.metric.unit, axis=1
            )
            values = np.where(
                distances < 2 * _WINDOW * rule.spacing_at(node.coordinates), -np.inf, values
            )
        _, node = max(peaks, key=lambda each: each[0])
        return Reduced(self._at(expression, node), 0.0)

    def __call__(self, reduction: Reduction) -> Reduced:
        if reduction.kind == "at":
            node = Nodes.inside(np.array([reduction.place]), np.zeros(1))
            return Reduced(self._at(reduction.of, node), 0.0)
        if reduction.kind == "maximum":
            return self._maximum(reduction.of, reduction.part)
        if reduction.kind == "minimum":
            values, error = self._maximum(-reduction.of, reduction.part)
            return Reduced(-values, error)
        return self._integral(reduction)
