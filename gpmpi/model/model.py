"""A problem as understood: its geometry, its equations in SymPy, and its data. Not collective."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from sympy import Expr, Float, S, Symbol

from gpmpi.arrays import Flags, Floats, Indices
from gpmpi.geometry.boundary import Selector
from gpmpi.geometry.candidates import Density
from gpmpi.geometry.region import Region
from gpmpi.geometry.tiling import Tiling
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.problem import Problem
from gpmpi.language.algebra import Value
from gpmpi.language.definitions import reading
from gpmpi.language.formula import Formula, Values
from gpmpi.language.jumps import refuse_jumps
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import (
    Jet,
    Positive,
    jets_in,
    nodes,
    peak,
    substitute,
    symbols_in,
)
from gpmpi.model.axes import Axis
from gpmpi.model.checks import refuse_normals
from gpmpi.model.diffusion import BLUR
from gpmpi.model.equations import Equations, Row, in_force, spatial_order
from gpmpi.model.evolution import RATE, Evolution, past
from gpmpi.model.floating import source_of, with_sources
from gpmpi.model.interfaces import Interfaces
from gpmpi.model.materials import Materials
from gpmpi.model.observations import Observed
from gpmpi.model.rulebook import Kind, rule_for
from gpmpi.model.rules import Equation, Rule

_MOST_BRANCHES = 200  # That quadrature follows. Each is evaluated many times at every seam.
_MOST_TWINS = 4  # A corner in 3-D has three sides.
_PROBES = 500  # For a rough mean.
_USUAL_SAMPLES = 100  # They give a standard deviation to about 7 %.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """What every solver is given. ``gpmpi.model.reading.read_model`` makes one.

    Every rank holds the whole of it, and no method communicates.
    """

    # What it was read from.
    problem: Problem
    files: Attachments
    is_plain: bool  # Whether it has flat facets and one zone, whatever its problem says.
    scope: Scope  # The names that expressions may use, and how to evaluate them.

    # Geometry.
    region: Region
    selectors: tuple[Selector, ...]  # The entries of [domain.parts].
    density: Density | None  # Of the points, if the problem gives one.

    # Equations.
    equations: Equations  # Those of the interior. One is 0 where it does not hold.
    rows: tuple[Row, ...]  # How each was typed.
    interfaces: Interfaces
    axes: tuple[Axis, ...]
    conditions: tuple[Equations, ...]  # The entries of [boundary], then of axes and interfaces.
    conditions_of: tuple[int, ...]  # For each part, its entry's place or -1.
    evolution: Evolution | None  # If the problem is stepped in time.
    floating: list[int]  # The unknowns that appear only differentiated; a list, to index arrays.
    constants: tuple[Symbol, ...]  # The parameters, then a source for each floating unknown.

    # Data.
    guess: Mapping[str, Expr]
    exact: Mapping[str, Expr]
    observations: tuple[Observed, ...]
    sought: tuple[str, ...]  # The unknowns that no equation is left to solve for.
    outputs: Mapping[str, Value]  # In terms of the scope's reductions.

    _rules: dict[Kind, Rule] = field(default_factory=dict, init=False)

    @property
    def unknowns(self) -> list[str]:
        """The names of the unknown fields."""
        return self.problem.unknowns

    @property
    def dimension(self) -> int:
        """How many coordinates the region has. A time that is stepped is not one of them."""
        return len(self.region.names)

    @property
    def materials(self) -> Materials:
        return self.interfaces.materials

    @cached_property
    def has_deltas(self) -> bool:
        """Whether some source is a Gaussian that stands for a delta."""
        return any(isinstance(node, peak) for node in nodes(e.residual for e in self.everything))

    @property
    def follows(self) -> bool:
        """Whether it is stepped on points that go where they are needed."""
        problem = self.problem
        if problem.time is None or self.region.is_cloud or self.dimension > 3:
            return False
        if problem.time.adapt is None:
            return not (problem.points.is_laid or problem.solver.steps)
        return problem.time.adapt

    @property
    def lives(self) -> Flags:
        """Which unknowns each zone has: shape (zones, unknowns)."""
        return self.interfaces.lives

    def with_floating(self, floating: list[int]) -> "Model":
        """Return the model in which just these unknowns float, each with its source."""
        cleared = {source_of(self.unknowns[k]): S.Zero for k in self.floating}
        residuals = substitute([equation.residual for equation in self.equations], cleared)
        labels = [equation.label for equation in self.equations]
        equations = tuple(map(Equation, labels, residuals))
        parameters = self.constants[: len(self.problem.parameters)]
        return replace(
            self,
            equations=with_sources(equations, self.unknowns, floating, self.dimension),
            floating=floating,
            constants=(*parameters, *(source_of(self.unknowns[k]) for k in floating)),
        )

    @cached_property
    def tiling(self) -> Tiling:
        """The region as cells, for quadrature and for graded points."""
        return Tiling(self.region, self.selectors)

    @property
    def everything(self) -> list[Equation]:
        """The equations, and the conditions that some part uses."""
        return in_force(self.equations, self.conditions, self.conditions_of)

    @property
    def expressions(self) -> list[Expr]:
        """The residuals of ``everything``, any initial values, and what is observed."""
        initial = self.evolution.initial.values() if self.evolution else ()
        observed = (each.expression for each in self.observations)
        return [*(equation.residual for equation in self.everything), *initial, *observed]

    def centre_of(self, unknown: str) -> Expr:
        """Return that of its prior: its [guess], or the mean of one that may jump.

        The equations would not see such a jump, since they read only the slopes beside it.
        """
        guess = self.guess.get(unknown, S.Zero)
        if not any(isinstance(node, Positive) for node in nodes([guess])):
            return guess
        places = self.at_time(self.region.probes(_PROBES), 0.0)
        return Float(np.nanmean(self.scope.evaluate(Formula([guess]), places)))

    def readings_of(self, unknown: str) -> Floats:
        """Return the observations of an unknown itself."""
        tables = [
            each for each in self.observations if each.expression == self.value(unknown).symbol
        ]
        return np.concatenate([np.empty(0), *(each.values for each in tables)])

    @cached_property
    def seeks_fields(self) -> bool:
        """Whether some unknowns are coefficients or sources, which only data can give."""
        counts = (len(self.in_zone(self.equations, zone)) for zone in range(len(self.materials)))
        return bool((self.lives.sum(axis=1) > list(counts)).any())

    @property
    def samples(self) -> int:
        """How many posterior samples are drawn."""
        return self.problem.solver.samples or (_USUAL_SAMPLES if self.observations else 0)

    @property
    def states(self) -> tuple[bool, ...]:
        """Which unknowns the equations solve for."""
        return tuple(name not in self.sought for name in self.unknowns)

    @property
    def firm(self) -> list[int]:
        """The unknowns that errors are judged by. A floating pressure may be singular."""
        return [k for k in range(len(self.unknowns)) if k not in self.floating] or self.floating

    @cached_property
    def vectors(self) -> list[list[int]]:
        """The unknowns that are components of one vector, whose divergence an equation takes."""
        found = []
        for equation in self.equations:
            highest = self.order([equation])
            by_base: dict[tuple[int, ...], dict[int, str]] = {}
            for jet in jets_in([equation.residual], self.unknowns):
                orders = jet.orders[: self.dimension]
                for axis in np.flatnonzero(np.array(orders) * (sum(orders) == highest)).tolist():
                    base = tuple(order - (axis == k) for k, order in enumerate(orders))
                    by_base.setdefault(base, {}).setdefault(axis, jet.field)
            for by_axis in by_base.values():
                names = set(by_axis.values())
                is_alike = len({self.order(self.equations, [name]) for name in names}) == 1
                if is_alike and len(names) == self.dimension > 1:
                    found.append(sorted(map(self.unknowns.index, names)))
        return [list(each) for each in sorted({tuple(each) for each in found})]

    def at_time(self, coordinates: Floats, time: float | None = None) -> Floats:
        """Add a column for t, by default the end, if the problem is stepped in time."""
        if self.problem.time is None:
            return coordinates
        if time is None:
            time = self.problem.time.end
        return np.column_stack([coordinates, np.full(len(coordinates), time)])

    def contains(self, coordinates: Floats, zone: int | None = None) -> Flags:
        """Tell which rows lie in the region, or in one zone of it. A stepped time is ignored."""
        places = coordinates[:, : self.dimension]
        is_inside = self.region.contains(places)
        return (
            is_inside if zone is None else is_inside & (self.region.zones.plainly(places) == zone)
        )

    def branches(
        self, expressions: Iterable[Expr], time: float | None = None, fixed: bool = False
    ) -> list[Selector]:
        """Return the comparisons of coordinates at which expressions jump or kink within a zone.

        They are taken at a ``time``, or are only those that are ``fixed`` in a stepped time.
        """
        coordinates = set(self.scope.coordinates[: self.dimension if fixed else None])
        within = self.materials.by_zone(expressions)
        tests = [node for node in nodes(within) if isinstance(node, Positive)]
        return [
            partial(self._holds, Formula([test]), time)
            for test in tests[:_MOST_BRANCHES]
            if set() < symbols_in([test]) <= coordinates
        ]

    def _holds(self, test: Formula, time: float | None, points: Floats) -> Flags:
        return self.scope.evaluate(test, self.at_time(points, time))[:, 0] == 1

    def known_parts(
        self, coordinates: Floats, parameters: Iterable[float], time: float | None = None
    ) -> Floats:
        """Return what each unknown has beyond its field: shape (points, unknowns)."""
        if not self.scope.known_parts:
            return np.zeros((len(coordinates), len(self.unknowns)))
        parts = Formula(self.scope.known_parts.get(name, S.Zero) for name in self.unknowns)
        return self.scope.evaluate(
            parts,
            self.at_time(coordinates, time),
            dict(zip(self.constants, parameters, strict=False)),
        )

    def zones_for(self, expressions: list[Expr], places: Floats) -> Indices:
        """Return each place's zone. On an interface, the first where the expressions exist."""
        zones = range(len(self.materials))
        lacking = [not self.is_defined(self.materials.in_zone(expressions, z), z) for z in zones]
        return self.region.zones.of(places, np.array(lacking))

    def evaluate(
        self, expressions: list[Expr], coordinates: Floats, zones: Indices, given: Values
    ) -> Floats:
        """Do as ``Scope.evaluate`` does, with each point on the side of its own zone."""
        if len(self.materials) == 1:
            return self.scope.evaluate(Formula(expressions), coordinates, given)
        values = np.empty((len(coordinates), len(expressions)))
        for zone in np.unique(zones).tolist():
            here = zones == zone
            own = {
                key: each[here] if isinstance(each, np.ndarray) else each
                for key, each in given.items()
            }
            formula = Formula(self.materials.in_zone(expressions, zone))
            values[here] = self.scope.evaluate(formula, coordinates[here], own)
        return values

    def refuse_jumps(self) -> None:
        """Raise InputError if an expression is differentiated across a jump within a zone."""
        low = self.at_time(self.region.low[None], 0.0)[0]
        high = self.at_time(self.region.high[None])[0]
        refuse_jumps(self.scope, low, high, self.contains, self.materials.by_zone)

    def interior(self, label: str, text: str, expressions: list[Expr]) -> None:
        """Raise InputError if expressions read from ``text`` have a meaning only on a boundary."""
        refuse_normals(label, text, expressions)

    def value(self, unknown: str) -> Jet:
        """Return the jet that stands for an unknown or a source, not differentiated."""
        return Jet(unknown, (0,) * len(self.scope.coordinates))

    def order(self, equations: Iterable[Equation], unknowns: Iterable[str] | None = None) -> int:
        """Return the highest order in space of the unknowns, by default all, or -1 if absent."""
        return spatial_order(equations, unknowns or self.unknowns, self.dimension)

    def fixed_by(self, conditions: Iterable[Equation]) -> set[str]:
        """Return the unknowns that are in a condition on values alone."""
        on_values = [each.residual for each in conditions if self.order([each]) == 0]
        return {jet.field for jet in jets_in(on_values, self.unknowns)}

    def stage_inputs(
        self, rate: float, pasts: Sequence[Floats] = ()
    ) -> dict[Symbol, Floats | float]:
        """Return the inputs of an implicit stage, as ``gpmpi.model.evolution`` defines them.

        Each twin's past has the shape (points, levels), and is zero if it is not given.
        """
        inputs: dict[Symbol, Floats | float] = {RATE: rate, BLUR: 0.0}
        for level in range(len(self.evolution.levels) if self.evolution else 0):
            for twin in range(_MOST_TWINS):
                inputs[past(level, twin)] = pasts[twin][:, level] if twin < len(pasts) else 0.0
        return inputs

    def rule(self, kind: Kind) -> Rule:
        """Return what holds at points of one kind. Each is made once."""
        if kind not in self._rules:
            with reading("the equations", ""):
                self._rules[kind] = rule_for(self, kind)
        return self._rules[kind]

    @cached_property
    def inner_rule(self) -> Rule:
        """That of the interior, in the zone where it reads most."""
        rules = (self.rule(Kind(zone)) for zone in range(len(self.materials)))
        return max(rules, key=lambda rule: len(rule.variables))

    def in_zone(self, equations: Iterable[Equation], zone: int) -> list[Equation]:
        """Return the equations as they are in a zone, if their unknowns live there."""
        equations = list(equations)
        residuals = self.materials.in_zone([equation.residual for equation in equations], zone)
        return [
            Equation(equation.label, residual)
            for equation, residual in zip(equations, residuals, strict=True)
            if jets_in([residual], self.unknowns) and self.is_defined([residual], zone)
        ]

    def is_defined(self, expressions: Iterable[Expr], zone: int) -> bool:
        """Tell whether all the unknowns that the expressions read live in a zone."""
        return not jets_in(expressions, np.compress(~self.lives[zone], self.unknowns).tolist())
