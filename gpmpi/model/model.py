"""A problem as understood: its domain, and its equations and conditions in SymPy. Not collective."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from sympy import Expr, S, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError, excerpt, suggest
from gpmpi.geometry.region import Region
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.problem import Problem
from gpmpi.language.formula import Formula
from gpmpi.language.jumps import refuse_jumps
from gpmpi.language.scope import Scope, reading
from gpmpi.language.symbols import Jet, jets_in, normal, substitute, symbols_in
from gpmpi.model.evolution import RATE, Evolution, past
from gpmpi.model.observations import Observed
from gpmpi.model.rules import Equation, Rule
from gpmpi.model.sources import make_source

_USUAL_SAMPLES = 100  # They give a standard deviation to about 7 %.

# For each side that a point lies on: its list of conditions, and which components of its normal are not zero.
type Kind = tuple[tuple[int, tuple[bool, ...]], ...]


def _only_known(table: str, keys: Iterable[str], known: list[str], kind: str) -> None:
    for key in keys:
        if key not in known:
            raise InputError(
                f"Unknown key '{table}.{key}': it is not {kind}. {suggest(key, known)}"
            )


class Model:
    """``conditions`` holds each list of boundary conditions, and ``conditions_of`` each part's place in it or -1.

    An unknown that appears only differentiated is ``floating``. Its equations then have a solution only for
    compatible data, so one of them gets an unknown constant source, among ``constants``, which should vanish.
    """

    def __init__(self, problem: Problem, stored_files: dict[str, bytes] | None = None) -> None:
        # The caller may change an array later, and a result must store the one that was solved with.
        copies = {name: array.copy() for name, array in problem.arrays.items()}
        self.problem = problem = problem.model_copy(update={"define": problem.define | copies})
        self.unknowns = problem.unknowns
        self.files = Attachments(problem.folder, stored_files)
        for name in problem.domain.box or ():
            if not name.isidentifier() or name in ("pi", "and", "or"):
                raise InputError(
                    f"{excerpt(name)} cannot name a coordinate. Use a single word, such as x."
                )
        graded = problem.points.density is not None or bool(problem.time and problem.time.adapt)
        self.region = region = Region(problem.domain, self.files, problem.points.count, graded)
        self.dimension = len(region.names)
        texts = {name: value for name, value in problem.define.items() if isinstance(value, str)}
        end = problem.time.end if problem.time else None
        sources = {
            name: make_source(name, value, region, self.files, end)
            for name, value in problem.define.items()
            if name not in texts
        }
        rounding = dict(zip(region.names, region.rounding, strict=True))
        if problem.time and "t" in rounding:
            raise InputError(
                "t is both a coordinate of the box and stepped by [time]. Remove one or the other."
            )
        self.scope = Scope(
            rounding | ({"t": 1e-12} if problem.time else {}),
            self.unknowns,
            list(problem.parameters),
            texts,
            sources,
            stepped=bool(problem.time),
        )
        self.equations = self._read_equations()
        if (
            stored_files is None
        ):  # A stored result must open, whatever its parts were called when it was solved.
            _only_known(
                "boundary", problem.boundary, [*region.groups, "default"], "a part of the boundary"
            )
        self.conditions, self.conditions_of = self._read_boundary()
        self.guess, self.exact = (
            self._read_fields("guess", problem.guess),
            self._read_fields("exact", problem.exact),
        )
        self.selectors = [self._selector(name, text) for name, text in problem.domain.parts.items()]
        self.density = (
            None if problem.points.density is None else self._density(problem.points.density)
        )
        _only_known("kernel", problem.kernel.of, self.unknowns, "a kernel key or an unknown")
        self._rules: dict[Kind, Rule] = {}
        self._check_count()
        residuals = [equation.residual for equation in self.everything]
        self.evolution = (
            Evolution(self.scope, residuals, problem.time.initial) if problem.time else None
        )
        self.constants = [Symbol(name) for name in problem.parameters]
        self.observations = self._read_observations()
        self.floating = [] if self.observations else self._free_the_floating()

    def refuse_jumps(self) -> None:
        low, high = (
            self.at_time(self.region.low[None], 0.0)[0],
            self.at_time(self.region.high[None])[0],
        )
        refuse_jumps(self.scope, low, high, self.contains)

    def at_time(self, coordinates: Floats, time: float | None = None) -> Floats:
        """Add a column for t, by default the end, if the problem is stepped in time."""
        if self.problem.time is None:
            return coordinates
        return np.column_stack(
            [
                coordinates,
                np.full(len(coordinates), self.problem.time.end if time is None else time),
            ]
        )

    def contains(self, coordinates: Floats) -> Flags:
        return self.region.contains(coordinates[:, : self.dimension])

    def stage_inputs(
        self, rate: float, values: Floats | None = None
    ) -> dict[Symbol, Floats | float]:
        """Return the inputs of a stage whose past is ``values``, or zero."""
        count = len(self.evolution.levels) if self.evolution else 0
        return {RATE: rate} | {
            past(level): 0.0 if values is None else values[:, level] for level in range(count)
        }

    def value(self, unknown: str) -> Jet:
        return Jet(unknown, (0,) * len(self.scope.coordinates))

    def _read(self, label: str, text: str) -> list[Equation]:
        residuals = self.scope.equations(label, text)
        with reading(label, text):
            if not all(jets_in([residual], self.unknowns) for residual in residuals):
                raise InputError(
                    f"it does not involve an unknown ({', '.join(self.unknowns)}). Correct it."
                )
        return [Equation(label, residual) for residual in residuals]

    def interior(self, label: str, text: str, expressions: list[Expr]) -> None:
        """Refuse expressions that have a meaning only on the boundary."""
        with reading(label, text):
            if any(symbol.name.startswith("normal:") for symbol in symbols_in(expressions)):
                raise InputError(
                    "dn() and the normal have a meaning only in [boundary]. Use diff() here."
                )

    def _known(self, label: str, text: str, read: Callable[[str, str], Expr]) -> Expr:
        """Return an expression in the coordinates alone."""
        self.interior(label, text, [expression := read(label, text)])
        with reading(label, text):
            if jets_in([expression], self.unknowns) or symbols_in([expression]) & {
                *map(Symbol, self.problem.parameters)
            }:
                raise InputError("it involves an unknown. Write it in the coordinates alone.")
        return expression

    def _read_equations(self) -> list[Equation]:
        equations = []
        for number, text in enumerate(self.problem.equations, 1):
            equations += (read := self._read(f"equation {number}", text))
            self.interior(f"equation {number}", text, [equation.residual for equation in read])
        return equations

    def _read_boundary(self) -> tuple[list[list[Equation]], list[int]]:
        boundary = self.problem.boundary
        for part in boundary.keys() & self.region.joined:
            raise InputError(
                f"boundary.{part} cannot hold, because that direction is periodic. Remove it."
            )
        keys = list(boundary)
        conditions = [
            [e for text in boundary[key] for e in self._read(f"boundary.{key}", text)]
            for key in keys
        ]
        return conditions, [entries[0] if entries else -1 for entries in self.region.entries(keys)]

    def _read_fields(self, table: str, texts: dict[str, str]) -> dict[str, Expr]:
        _only_known(table, texts, self.unknowns, "an unknown")
        return {
            name: self._known(f"{table}.{name}", text, self.scope.expression)
            for name, text in texts.items()
        }

    def _read_observations(self) -> list[Observed]:
        problem, observations = self.problem, []
        if problem.time and (problem.observations or problem.solver.samples):
            raise InputError(
                "Observations and samples need the space-time form. Make t a coordinate in place of [time]."
            )
        if problem.parameters and not problem.observations:
            raise InputError(
                "[parameters] are found from [[observations]], and there are none. Add some, or use [define]."
            )
        for number, keys in enumerate(problem.observations, 1):
            of = self.scope.expression(label := f"observations[{number}].of", keys.of)
            self.interior(label, keys.of, [of])
            if not jets_in([of], self.unknowns) and not symbols_in([of]) & {*self.constants}:
                raise InputError(f"{label} involves no unknown or parameter. Correct it.")
            observations.append(
                Observed(keys, of, self.unknowns, self.constants, self.region, self.files)
            )
        return observations

    def _selector(self, name: str, text: str) -> Callable[[Floats], Flags]:
        formula = Formula([self._known(f"domain.parts.{name}", text, self.scope.condition)])
        return lambda coordinates: (
            self.scope.evaluate(formula, self.at_time(coordinates, 0.0))[:, 0] == 1
        )

    def _density(self, text: str) -> Callable[[Floats], Floats]:
        formula = Formula([self._known("points.density", text, self.scope.expression)])

        def density(coordinates: Floats) -> Floats:
            values = self.scope.evaluate(formula, self.at_time(coordinates, 0.0))[:, 0]
            for k in np.flatnonzero(~(np.isfinite(values) & (values > 0)))[:1]:
                where = self.region.describe(coordinates[k])
                raise InputError(
                    f"points.density is {values[k]:g} at {where}. It must be positive and finite."
                )
            return values

        return density

    def order(self, equations: Iterable[Equation], unknowns: Iterable[str] | None = None) -> int:
        """Return the highest order to which the equations differentiate the unknowns, or -1 if they hold none."""
        jets = jets_in([equation.residual for equation in equations], unknowns or self.unknowns)
        return max((sum(jet.orders[: self.dimension]) for jet in jets), default=-1)

    @property
    def everything(self) -> list[Equation]:
        """The equations, and the conditions that some part uses."""
        return [
            *self.equations,
            *(e for k in sorted(set(self.conditions_of) - {-1}) for e in self.conditions[k]),
        ]

    @property
    def seeks_fields(self) -> bool:
        """Whether some unknowns are coefficients or sources, which only data can give."""
        return len(self.unknowns) > len(self.equations)

    @property
    def samples(self) -> int:
        """How many posterior samples are drawn."""
        return self.problem.solver.samples or (_USUAL_SAMPLES if self.observations else 0)

    @cached_property
    def states(self) -> list[bool]:
        """Which unknowns the equations solve for: those that they differentiate most."""
        ranked = sorted(self.unknowns, key=lambda name: -self.order(self.equations, [name]))
        return [name in ranked[: len(self.equations)] for name in self.unknowns]

    def _check_count(self) -> None:
        missing = len(self.unknowns) - len(self.equations)
        if missing < 0 or (missing and not self.problem.observations):
            counts = f"{len(self.equations)} scalar equations for {len(self.unknowns)} unknowns"
            raise InputError(f"There are {counts}. Give one for each.")
        for name in self.unknowns:
            if self.order(self.equations, [name]) < 0:
                raise InputError(f"The unknown '{name}' is in no equation. Use it or remove it.")

    def _free_the_floating(self) -> list[int]:
        present = jets_in([equation.residual for equation in self.everything], self.unknowns)
        valued = {jet.field for jet in present if not any(jet.orders[: self.dimension])}
        floating, rows = (
            [k for k, name in enumerate(self.unknowns) if name not in valued],
            set[int](),
        )
        for k in floating:
            orders = [self.order([equation], [self.unknowns[k]]) for equation in self.equations]
            # A potential's own equation; for a pressure, the constraint that it enforces.
            ranks = [order if order > 1 else 0.5 * (order < 0) for order in orders]
            rows.add(
                row := max(set(range(len(ranks))) - rows, key=lambda row: (ranks[row], row == k))
            )
            self.constants.append(source := Symbol(f"source:{self.unknowns[k]}"))
            self.equations[row] = Equation(
                self.equations[row].label, self.equations[row].residual + source
            )
        return floating

    def fixed_by(self, conditions: Iterable[Equation]) -> set[str]:
        """Return the unknowns that are in a condition on values alone."""
        values = [equation.residual for equation in conditions if self.order([equation]) == 0]
        return {jet.field for jet in jets_in(values, self.unknowns)}

    def rule(self, kind: Kind) -> Rule:
        """Return what holds at points of one kind; the interior's is ().

        An equation holds on the boundary too, unless a condition there fixes a value that the equation governs.
        """
        if kind not in self._rules:
            conditions: list[Equation] = []
            for side, (listed, slanted) in enumerate(kind):
                normals = {
                    normal(k): normal(k, side) if slanted[k] else S.Zero
                    for k in range(self.dimension)
                }
                for label, residual in self.conditions[listed]:
                    (residual,) = substitute([residual], normals)
                    if residual not in [condition.residual for condition in conditions]:
                        conditions.append(Equation(label, residual))
            highest = {
                name: self.order(self.equations, [name]) for name in self.fixed_by(conditions)
            }
            held = [
                e
                for e in self.equations
                if all(self.order([e], [name]) < top for name, top in highest.items())
            ]
            with reading("the equations", ""):
                if evolution := self.evolution:
                    conditions, held = (
                        [Equation(a, evolution.implicit(b)) for a, b in each]
                        for each in (conditions, held)
                    )
                values = [self.value(name) for name in self.unknowns]
                self._rules[kind] = Rule(conditions, held, values, self.constants, self.dimension)
        return self._rules[kind]
