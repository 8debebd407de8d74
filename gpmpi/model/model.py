"""A problem as understood: its geometry, its equations in SymPy, and its data. Not collective."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from sympy import Expr, S, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.boundary import Selector
from gpmpi.geometry.candidates import Density
from gpmpi.geometry.quadrature import Tiling
from gpmpi.geometry.region import Region
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.problem import Problem
from gpmpi.language.algebra import Value
from gpmpi.language.formula import Formula
from gpmpi.language.jumps import refuse_jumps
from gpmpi.language.scope import Scope, reading
from gpmpi.language.symbols import Jet, Positive, jets_in, nodes, normal, substitute, symbols_in
from gpmpi.model.checks import refuse_normals
from gpmpi.model.equations import Equations, in_force, spatial_order
from gpmpi.model.evolution import RATE, Evolution, past
from gpmpi.model.floating import source_of, with_sources
from gpmpi.model.observations import Observed
from gpmpi.model.rules import Equation, Rule

_MOST_BRANCHES = 200  # That quadrature follows. Each is evaluated many times at every seam.
_USUAL_SAMPLES = 100  # They give a standard deviation to about 7 %.

# For each side that a point lies on: the place of its conditions in Model.conditions, and which
# components of its normal are not zero.
type Kind = tuple[tuple[int, tuple[bool, ...]], ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """What every solver is given. ``gpmpi.model.reading.read_model`` makes one.

    Every rank holds the whole of it, and no method communicates.
    """

    # What it was read from.
    problem: Problem
    files: Attachments
    scope: Scope  # The names that expressions may use, and how to evaluate them.

    # Geometry.
    region: Region
    selectors: tuple[Selector, ...]  # The entries of [domain.parts].
    density: Density | None  # Of the points, if the problem gives one.

    # Equations.
    equations: Equations  # Those of the interior.
    conditions: tuple[Equations, ...]  # The entries of [boundary].
    conditions_of: tuple[int, ...]  # For each part of the boundary, its entry's place or -1.
    evolution: Evolution | None  # If the problem is stepped in time.
    floating: list[int]  # The unknowns that appear only differentiated; a list, to index arrays.
    constants: tuple[Symbol, ...]  # The parameters, then a source for each floating unknown.

    # Data.
    guess: Mapping[str, Expr]
    exact: Mapping[str, Expr]
    observations: tuple[Observed, ...]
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
    def seeks_fields(self) -> bool:
        """Whether some unknowns are coefficients or sources, which only data can give."""
        return len(self.unknowns) > len(self.equations)

    @property
    def samples(self) -> int:
        """How many posterior samples are drawn."""
        return self.problem.solver.samples or (_USUAL_SAMPLES if self.observations else 0)

    @cached_property
    def states(self) -> tuple[bool, ...]:
        """Which unknowns the equations solve for: those that they differentiate most."""
        ranked = sorted(self.unknowns, key=lambda name: -self.order(self.equations, [name]))
        solved_for = ranked[: len(self.equations)]
        return tuple(name in solved_for for name in self.unknowns)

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

    def contains(self, coordinates: Floats) -> Flags:
        """Tell which rows lie in the region. A column for a stepped time is ignored."""
        return self.region.contains(coordinates[:, : self.dimension])

    def branches(
        self, expressions: Iterable[Expr], time: float | None = None, fixed: bool = False
    ) -> list[Selector]:
        """Return the comparisons of coordinates at which the expressions may jump or kink.

        They are taken at a ``time``, or are only those that are ``fixed`` in a stepped time.
        """
        coordinates = set(self.scope.coordinates[: self.dimension if fixed else None])
        tests = [node for node in nodes(expressions) if isinstance(node, Positive)]
        return [
            partial(self._holds, Formula([test]), time)
            for test in tests[:_MOST_BRANCHES]
            if symbols_in([test]) <= coordinates
        ]

    def _holds(self, test: Formula, time: float | None, points: Floats) -> Flags:
        return self.scope.evaluate(test, self.at_time(points, time))[:, 0] == 1

    def refuse_jumps(self) -> None:
        """Raise InputError if an expression is differentiated across a jump in the region."""
        low = self.at_time(self.region.low[None], 0.0)[0]
        high = self.at_time(self.region.high[None])[0]
        refuse_jumps(self.scope, low, high, self.contains)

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
        self, rate: float, values: Floats | None = None
    ) -> dict[Symbol, Floats | float]:
        """Return the inputs of an implicit stage, as ``gpmpi.model.evolution`` defines them.

        Its past is ``values``, shape (points, levels), or else zero.
        """
        inputs: dict[Symbol, Floats | float] = {RATE: rate}
        for level in range(len(self.evolution.levels) if self.evolution else 0):
            inputs[past(level)] = 0.0 if values is None else values[:, level]
        return inputs

    def rule(self, kind: Kind) -> Rule:
        """Return what holds at points of one kind; the interior's is (). Each is made once."""
        if kind not in self._rules:
            conditions = self._conditions_at(kind)
            held = self._held_beside(conditions)
            values = [self.value(name) for name in self.unknowns]
            with reading("the equations", ""):
                conditions = self._implicit(conditions)
                held = self._implicit(held)
                self._rules[kind] = Rule(conditions, held, values, self.constants, self.dimension)
        return self._rules[kind]

    def _conditions_at(self, kind: Kind) -> list[Equation]:
        """Return the distinct conditions of all sides, each with its own side's normal."""
        distinct: dict[Expr, Equation] = {}
        for side, (entry, slanted) in enumerate(kind):
            normals = {
                normal(axis): normal(axis, side) if slanted[axis] else S.Zero
                for axis in range(self.dimension)
            }
            for label, general in self.conditions[entry]:
                (residual,) = substitute([general], normals)
                distinct.setdefault(residual, Equation(label, residual))
        return list(distinct.values())

    def _held_beside(self, conditions: Sequence[Equation]) -> list[Equation]:
        """An equation holds on the boundary too, unless a condition fixes a value it governs."""
        highest = {name: self.order(self.equations, [name]) for name in self.fixed_by(conditions)}
        return [
            equation
            for equation in self.equations
            if all(self.order([equation], [name]) < order for name, order in highest.items())
        ]

    def _implicit(self, equations: list[Equation]) -> list[Equation]:
        if self.evolution is None:
            return equations
        return [Equation(label, self.evolution.implicit(residual)) for label, residual in equations]
