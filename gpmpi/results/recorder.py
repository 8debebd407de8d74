"""Outputs of many solutions on the same points, as after each time step. All is collective.

Nodes and stencils are made once, and read the values alone. An extreme is taken at the nodes.
"""

from functools import cached_property

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.quadrature import Nodes, Quadrature
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Interpolation
from gpmpi.language.algebra import entries
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import Reduction, jets_in, normal
from gpmpi.model.model import Model
from gpmpi.model.outputs import reductions_in
from gpmpi.parallel.collective import largest, together
from gpmpi.results.sites import Site
from gpmpi.spatial.cloud import Cloud
from gpmpi.timing import phase

# By dimension: the spacing of the nodes at which an extreme is sought, over that of the points.
_FOR_AN_EXTREME = {1: 0.1, 2: 0.6}


class _AtNodes:
    """A site's expression at its ``nodes``."""

    def __init__(
        self, model: Model, cloud: Cloud, site: Site, nodes: Nodes, kernel: Kernel, reach: int
    ) -> None:
        self._model = model
        self._comm = cloud.comm
        self.nodes = nodes
        forms = site.forms or {-1: site.of}
        self._formulas: list[tuple[Flags, Formula]] = []
        for part, form in forms.items():
            for zone in site.zones:
                here = (nodes.zones == zone) & (part < 0 or nodes.parts == part)
                self._formulas.append((here, Formula(model.materials.in_zone([form], zone))))

        self._stencils = []
        every_jet = jets_in(forms.values(), model.unknowns)
        for twin in sorted({jet.twin for jet in every_jet}):
            jets = [jet for jet in every_jet if jet.twin == twin]
            orders = sorted({jet.orders for jet in jets})
            wanted = tuple(Functional.derivative(each[: model.dimension]) for each in orders)
            zones = (nodes.mirrored(model.region) if twin else nodes).zones
            places = {
                jet.symbol: (orders.index(jet.orders), model.unknowns.index(jet.field))
                for jet in jets
            }
            stencils = Interpolation(cloud, nodes.coordinates, zones, kernel, reach, wanted)
            self._stencils.append((stencils, places))

    def __call__(self, values: Floats, time: float, numbers: dict[Symbol, float]) -> Floats:
        model = self._model
        columns = {normal(axis): column for axis, column in enumerate(self.nodes.normals.T)}
        for stencils, places in self._stencils:
            found = stencils(values)
            columns |= {symbol: found[:, row, field] for symbol, (row, field) in places.items()}
        coordinates = model.at_time(self.nodes.coordinates, time)
        result = np.zeros(len(coordinates))
        with together(self._comm):
            for here, formula in self._formulas:
                if here.any():
                    given = {symbol: column[here] for symbol, column in columns.items()}
                    table = model.scope.evaluate(formula, coordinates[here], {**numbers, **given})
                    result[here] = table[:, 0]
        return result


class Recorder:
    """Gives the entries of all [outputs] in a row, for values on this ``cloud``."""

    def __init__(
        self, model: Model, cloud: Cloud, spacing: Floats, kernel: Kernel, reach: int
    ) -> None:
        self._model = model
        self._cloud = cloud
        self._spacing = spacing
        expressions = [entry for value in model.outputs.values() for entry in entries(value)]
        self._formula = Formula(expressions)
        self._reductions = reductions_in(model.scope, expressions)
        self._at_nodes = {}
        with phase("outputs"):
            for symbol, reduction in self._reductions.items():
                site = Site.named(model, reduction.of, reduction.part)
                nodes = self._nodes(reduction, site)
                self._at_nodes[symbol] = _AtNodes(model, cloud, site, nodes, kernel, reach)

    @cached_property
    def _plain_rule(self) -> Quadrature:
        return Quadrature(self._model.tiling, self._cloud, self._spacing)

    def _rule(self, of: Expr, fineness: float) -> Quadrature:
        branches = self._model.branches([of], fixed=True)
        if not branches and fineness == 1:
            return self._plain_rule
        return Quadrature(self._model.tiling, self._cloud, fineness * self._spacing, branches)

    def _nodes(self, reduction: Reduction, site: Site) -> Nodes:
        model = self._model
        cloud = self._cloud
        if reduction.kind == "at":
            place = np.array([reduction.place])
            node = Nodes.inside(place, np.ones(1), model.zones_for([reduction.of], place))
            return node.subset(slice(cloud.comm.rank == 0))
        is_extreme = reduction.kind in ("maximum", "minimum")
        rule = self._rule(site.of, _FOR_AN_EXTREME.get(model.dimension, 1.0) if is_extreme else 1.0)
        nodes = rule.volume if site.parts is None else rule.surface
        if is_extreme and site.parts is None:
            is_own = model.region.zones.plainly(nodes.coordinates) == nodes.zones
            inner = nodes.subset(is_own & model.contains(nodes.coordinates))
            points = Nodes.inside(cloud.coordinates, np.zeros(len(cloud)), cloud.own_zones)
            nodes = Nodes.joined([inner, points])
        return nodes.subset(site.holds(model.region, nodes))

    def _reduced(self, kind: str, found: Floats, weights: Floats) -> float:
        comm = self._cloud.comm
        if kind in ("maximum", "minimum"):
            sign = 1 if kind == "maximum" else -1
            return sign * largest(comm, sign * found[np.isfinite(found)])
        added = comm.allreduce(float(found @ weights))
        return added / (comm.allreduce(float(weights.sum())) or np.nan) if kind == "mean" else added

    def __call__(self, values: Floats, time: float) -> Floats:
        """``values`` has the unknowns at the points."""
        model = self._model
        numbers = dict.fromkeys(model.constants, 0.0)
        with phase("outputs"), np.errstate(all="ignore"):
            for symbol, reduction in self._reductions.items():
                at_nodes = self._at_nodes[symbol]
                found = at_nodes(values, time, numbers)
                numbers[symbol] = self._reduced(reduction.kind, found, at_nodes.nodes.weights)
            with together(self._cloud.comm):
                origin = model.at_time(model.region.low[None], time)
                return model.scope.evaluate(self._formula, origin, numbers)[0]
