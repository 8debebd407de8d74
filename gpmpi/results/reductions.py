"""Integrals, means, extremes and point values of a solution. All is collective."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.geometry.quadrature import Nodes, Quadrature
from gpmpi.gp.sparsity import local_spacing
from gpmpi.language.symbols import Positive, Reduction, nodes, normal
from gpmpi.model.laws import Laws
from gpmpi.model.model import Model
from gpmpi.model.rules import Equation
from gpmpi.parallel.collective import largest, together, total
from gpmpi.results.reactions import Reaction
from gpmpi.results.sites import Site
from gpmpi.results.snapshot import Snapshot, jets_by_unknown

# The rules that an integral is taken by, as multiples of the spacing. The first gives its value,
# and the others its error. One alone might agree with it by chance.
_RULES = (1.0, 1.3, 1.7)
_MOST_NODES = 100_000  # Points' worth. A smooth integrand needs no more, however many there are.
_PLACED_WITHIN = 2e-9  # Of the domain: how well curves, and the edges of parts, are followed.
_IN_SIZE = 6.0  # A cube's surface times its side, over its volume.
_ROUNDING = 1e-14  # Of the integral of the integrand's size.
_GOOD_ENOUGH = 1e-4  # Of a flux. With a larger spread, its balance is worth a volume integral.
_CLEARLY = 3.0  # Times less spread. The lesser of two alike would be too small by chance.
_FAR_MORE = 2.5  # Times the points. With so many more, a slope at one place gains as the RMS does.
_OFF_AN_AXIS = 1e-3  # Of the domain. An even function there is within about 1e-6 of its limit.
_SLOW_LIMIT = 2.0  # Times its change at twice that distance, which is half of a 1/r.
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

    @property
    def spread(self) -> float:
        return float(np.abs(self.values - self.values[0]).max()) + self.error


# It gives an integral by a rule, of a variant, and that of the integrand's size.
type Summation = Callable[[Quadrature, Variant], Floats]


class Reducer:
    """Takes reductions of some ``variants``, by rules that suit the first.

    If that ``is_refined``, the second is the solution on the points before.
    """

    def __init__(self, model: Model, variants: Sequence[Variant], is_refined: bool) -> None:
        self._is_refined = is_refined
        self._model = model
        self._variants = variants
        self._cloud = variants[0].snapshot.cloud
        self._comm = self._cloud.comm
        self._in_the_volume: dict[tuple[Quadrature, int], Floats] = {}  # Jets, for all reactions.
        self._rules: dict[float, Quadrature] = {}
        self._branched: dict[tuple[Expr, ...], list[Quadrature]] = {}

    @cached_property
    def _spacing(self) -> Floats:
        return local_spacing(self._cloud)

    @cached_property
    def _laws(self) -> Laws:
        return Laws(self._model)

    def _rule(self, coarseness: float) -> Quadrature:
        if coarseness not in self._rules:
            self._rules[coarseness] = Quadrature(
                self._model.tiling, self._cloud, coarseness * self._spacing
            )
        return self._rules[coarseness]

    def _kept(self, nodes: Nodes, site: Site) -> Nodes:
        return nodes.subset(site.holds(self._model.region, nodes))

    def _nodes(self, rule: Quadrature, site: Site) -> Nodes:
        return self._kept(rule.volume if site.parts is None else rule.surface, site)

    def _evaluated(
        self, expressions: list[Expr], where: Nodes, variant: Variant, jets: dict[Symbol, Floats]
    ) -> Floats:
        model = self._model
        normals = {normal(axis): column for axis, column in enumerate(where.normals.T)}
        given = {**dict.fromkeys(model.constants, 0.0), **variant.numbers, **normals, **jets}
        with together(self._comm):
            coordinates = model.at_time(where.coordinates, variant.snapshot.time)
            return model.evaluate(expressions, coordinates, where.zones, given)

    def _table(self, expressions: list[Expr], where: Nodes, variant: Variant) -> Floats:
        model = self._model
        known: dict[Symbol, Floats] = {}
        for twin in (0, 1):
            if jets := [jet for jet in jets_by_unknown(model, expressions) if jet.twin == twin]:
                zones = (where.mirrored(model.region) if twin else where).zones
                found = variant.snapshot.jets(model, jets, where.coordinates, zones=zones)
                known |= {jet.symbol: column for jet, column in zip(jets, found.T, strict=True)}
        return self._evaluated(expressions, where, variant, known)

    def _values(self, site: Site, where: Nodes, variant: Variant) -> Floats:
        table = self._table(list(site.forms.values()) or [site.of], where, variant)
        return table[where.parts[:, None] == list(site.forms)] if site.forms else table[:, 0]

    def _pointwise(self, site: Site, where: Nodes, variant: Variant, away: float = 1.0) -> Floats:
        """Return the values, with the limit in place of 0/0 on an axis, as of u/r."""
        model = self._model
        places = where.coordinates.copy()
        for axis in model.axes:
            if axis.has_pole(model.scope, model.region, site.of):
                along = (places[:, axis.coordinate] - axis.place) / axis.inward
                is_near = along < away * _OFF_AN_AXIS
                places[is_near, axis.coordinate] = axis.place + away * _OFF_AN_AXIS * axis.inward
        return self._values(site, where._replace(coordinates=places), variant)

    def _sums(self, values: Floats, where: Nodes) -> Floats:
        """Return the integrals of the values and of their sizes."""
        with np.errstate(all="ignore"):
            return total(self._comm, np.stack([values, np.abs(values)]) @ where.weights)

    def _directly(self, site: Site, rule: Quadrature, variant: Variant) -> Floats:
        where = self._nodes(rule, site)
        return self._sums(self._values(site, where, variant), where)

    def _by_balance(
        self, reaction: Reaction, site: Site, rule: Quadrature, variant: Variant
    ) -> Floats:
        own = self._nodes(rule, site)
        rest = rule.surface.subset(~site.holds(self._model.region, rule.surface))
        metric = self._cloud.metric
        amplitudes = np.array([field.kernel.amplitude for field in variant.snapshot.fields])
        evaluate = partial(self._table, variant=variant)
        outside = reaction.on_the_rest(
            self._comm, rest, evaluate, amplitudes, metric.side * metric.unit
        )
        key = (rule, id(variant))
        if key not in self._in_the_volume:
            self._in_the_volume[key] = evaluate(list(reaction.laws.jets), rule.volume)
        known = dict(zip(reaction.laws.jets, self._in_the_volume[key].T, strict=True))
        inside = self._evaluated([reaction.inside()], rule.volume, variant, known)[:, 0]
        return (
            self._sums(inside, rule.volume)
            + self._sums(evaluate([reaction.remainder], own)[:, 0], own)
            + self._sums(outside, rest)
        )

    def _rules_for(self, expressions: list[Expr]) -> list[Quadrature]:
        coarseness = max(self._cloud.count / _MOST_NODES, 1.0) ** (1 / self._model.dimension)
        model = self._model
        key = tuple(expressions)
        if key not in self._branched:
            branches = model.branches(expressions, self._variants[0].snapshot.time)
            self._branched[key] = [
                Quadrature(model.tiling, self._cloud, coarseness * each * self._spacing, branches)
                if branches
                else self._rule(coarseness * each)
                for each in _RULES
            ]
        return self._branched[key]

    def _geometry_error(self, rule: Quadrature, on_boundary: bool) -> float:
        """Return by what share the rule may miss the region, however fine it is."""
        tiling = self._model.tiling
        if tiling.boundary is None:  # A cloud's outline is known only to within a spacing.
            return self._cloud.count ** (-1 / self._model.dimension)
        if not tiling.is_exact(on_boundary):
            return rule.mismatch + _IN_SIZE * self._model.region.doubt
        return _PLACED_WITHIN if tiling.is_curved or self._model.selectors else 0.0

    def _integrated(self, summed: Summation, rules: list[Quadrature], on_boundary: bool) -> Reduced:
        finest, *others = rules
        sums = np.array([summed(finest, variant) for variant in self._variants])
        value, size = sums[0]
        rougher = np.array([summed(rule, self._variants[0])[0] for rule in others])
        error = np.abs(rougher - value).max() + size * self._geometry_error(finest, on_boundary)
        return Reduced(sums[:, 0], float(error + _ROUNDING * size))

    def _as_a_reaction(self, site: Site) -> Reduced | None:
        model = self._model
        if model.evolution or model.dimension > 3 or site.forms:
            return None
        reaction = Reaction.of(model, self._laws, site.of) if self._laws.laws else None
        if reaction is None:
            return None
        tests = [
            node for node in nodes(model.materials.by_zone([site.of])) if isinstance(node, Positive)
        ]
        rules = self._rules_for([*(equation.residual for equation in model.everything), *tests])
        return self._integrated(partial(self._by_balance, reaction, site), rules, False)

    def _integral(self, site: Site, is_mean: bool) -> Reduced:
        """Of the two ways to a flux through a part, take the one that varies less."""
        rules = self._rules_for([site.of])
        found = self._integrated(partial(self._directly, site), rules, site.parts is not None)
        if site.parts is not None and found.spread > _GOOD_ENOUGH * abs(found.values[0]):
            other = self._as_a_reaction(site)
            if other is not None and _CLEARLY * other.spread < found.spread:
                found = other
        if not is_mean:
            return found
        measure = total(self._comm, self._nodes(rules[0], site).weights.sum(keepdims=True))[0]
        with np.errstate(all="ignore"):
            return Reduced(found.values / measure, float(found.error / measure))

    def _at(self, site: Site, node: Nodes) -> Reduced:
        """Return each variant's value at a node that every rank has.

        A slope there converges erratically, so it is trusted only as far as two cycles agree.
        """
        own = node.subset(slice(self._comm.rank == 0))
        values = [self._pointwise(site, own, variant).sum() for variant in self._variants]
        found = total(self._comm, np.array(values))
        of_the_limit = 0.0
        if self._model.axes:
            farther = self._comm.allreduce(self._pointwise(site, own, self._variants[0], 2).sum())
            of_the_limit = _SLOW_LIMIT * abs(farther - found[0])
        is_slope = self._model.order([Equation("", site.of)]) > 0
        is_close = self._cloud.count < _FAR_MORE * self._variants[1].snapshot.cloud.count
        is_erratic = self._is_refined and is_slope and is_close
        return Reduced(found, of_the_limit + (abs(found[1] - found[0]) if is_erratic else 0.0))

    def _highest(self, where: Nodes, values: Floats) -> tuple[float, Nodes]:
        """Return the highest of all ranks' values, and its node. A NaN counts as highest."""
        own: tuple = (-np.inf, (), None)
        if len(values):
            k = int(np.argmax(values))
            height = np.inf if np.isnan(values[k]) else values[k]
            own = (height, tuple(where.coordinates[k]), where.subset(slice(k, k + 1)))
        height, _, node = max(self._comm.allgather(own), key=lambda each: each[:2])
        return height, node

    def _zoomed(self, site: Site, height: float, node: Nodes) -> tuple[float, Nodes]:
        """Look for a higher value ever more closely around a node."""
        rule = self._rule(_RULES[0])
        reach = _WINDOW * rule.spacing_at(node.coordinates)[0]
        for _ in range(_ZOOMS if self._model.dimension <= 3 else 0):
            close = rule.within(node.coordinates[0], reach)
            where = self._candidates(close, site)
            values = self._pointwise(site, where, self._variants[0])
            height, node = max(
                (height, node), self._highest(where, values), key=lambda each: each[0]
            )
            reach *= _ZOOM
        return height, node

    def _candidates(self, rule: Quadrature, site: Site) -> Nodes:
        if site.parts is not None:
            return self._nodes(rule, site)
        inner = rule.volume
        is_own = self._model.region.zones.plainly(inner.coordinates) == inner.zones
        inner = inner.subset(is_own & self._model.contains(inner.coordinates))
        return self._kept(Nodes.joined([inner, rule.surface]), site)

    def _maximum(self, site: Site) -> Reduced:
        rule = self._rule(_RULES[0])
        cloud = self._cloud
        points = Nodes.inside(cloud.coordinates, np.zeros(len(cloud)), cloud.own_zones)
        where = self._kept(Nodes.joined([points, rule.surface]), site)
        values = self._pointwise(site, where, self._variants[0])
        top, node = self._highest(where, values)
        if node is None:
            return Reduced(np.full(len(self._variants), np.nan), 0.0)
        least = top - _CONTENDS * (top + largest(self._comm, -values))
        peaks = [(top, node)]
        for _ in range(_PEAKS if np.isfinite(top) else 0):
            height, node = self._highest(where, values)
            if height < least:
                break
            peaks.append(self._zoomed(site, height, node))
            distances = np.linalg.norm(
                (where.coordinates - node.coordinates) / self._cloud.metric.unit, axis=1
            )
            values = np.where(
                distances < 2 * _WINDOW * rule.spacing_at(node.coordinates), -np.inf, values
            )
        _, node = max(peaks, key=lambda each: each[0])
        return self._at(site, node)

    def __call__(self, reduction: Reduction) -> Reduced:
        sign = -1 if reduction.kind == "minimum" else 1
        site = Site.named(self._model, sign * reduction.of, reduction.part)
        if reduction.kind == "at":
            place = np.array([reduction.place])
            node = Nodes.inside(place, np.zeros(1), self._model.zones_for([reduction.of], place))
            return self._at(site, node)
        if reduction.kind in ("maximum", "minimum"):
            values, error = self._maximum(site)
            return Reduced(sign * values, error)
        return self._integral(site, reduction.kind == "mean")
