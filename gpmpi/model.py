"""A problem as understood: its domain, and its equations and conditions in SymPy. Not collective."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sympy import Expr, S

from gpmpi.arrays import Floats
from gpmpi.errors import InputError, excerpt, suggest
from gpmpi.geometry.region import Region
from gpmpi.language.jumps import refuse_jumps
from gpmpi.language.scope import Scope, reading
from gpmpi.language.symbols import jets_in, normal, substitute, symbols_in
from gpmpi.problem import Problem
from gpmpi.rules import Equation, Rule

# For each side that a point lies on: its list of conditions, and which components of its normal are not zero.
type Kind = tuple[tuple[int, tuple[bool, ...]], ...]


@dataclass(frozen=True)
class _PythonFunction:
    name: str
    function: Callable[..., Any] | None
    differentiable: bool = False

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        if self.function is None:
            raise InputError(f"'{self.name}' was given in Python and is not stored with the result. Leave it out.")
        values = np.asarray(self.function(*coordinates.T))
        if values.shape not in ((), (len(coordinates),)) or values.dtype.kind not in "biuf":
            raise InputError(
                f"The function '{self.name}' returned {values.dtype} of shape {values.shape} for "
                f"{len(coordinates)} points. It must return one real number for each."
            )
        return np.broadcast_to(values.astype(float), len(coordinates))


def _only_known(table: str, keys: Iterable[str], known: list[str], kind: str) -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"Unknown key '{table}.{key}': it is not {kind}. {suggest(key, known)}")


class Model:
    """``conditions`` holds each distinct list of boundary conditions, and ``conditions_of`` each part's."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.unknowns = problem, problem.unknowns
        self.region = region = Region(problem.domain)
        self.dimension = len(region.names)
        for name in region.names:
            if not name.isidentifier() or name in ("pi", "and", "or"):
                raise InputError(f"{excerpt(name)} cannot name a coordinate. Use a single word, such as x.")
        texts = {name: value for name, value in problem.define.items() if isinstance(value, str)}
        sources = {name: _PythonFunction(name, value) for name, value in problem.define.items() if name not in texts}
        self.scope = Scope(dict(zip(region.names, region.rounding, strict=True)), self.unknowns, (), texts, sources)
        self.equations = self._read_equations()
        self.conditions, self.conditions_of = self._read_boundary()
        self.guess, self.exact = (
            self._read_fields("guess", problem.guess),
            self._read_fields("exact", problem.exact),
        )
        _only_known("kernel", problem.kernel.of, self.unknowns, "a kernel key or an unknown")
        self._rules: dict[Kind, Rule] = {}
        self._check_posed()
        self.refuse_jumps()

    def refuse_jumps(self) -> None:
        refuse_jumps(self.scope, self.region.low, self.region.high, self.region.contains)

    def _read(self, label: str, text: str) -> list[Equation]:
        residuals = self.scope.equations(label, text)
        with reading(label, text):
            if not all(jets_in([residual], self.unknowns) for residual in residuals):
                raise InputError(f"it does not involve an unknown ({', '.join(self.unknowns)}). Correct it.")
        return [Equation(label, residual) for residual in residuals]

    def interior(self, label: str, text: str, expressions: list[Expr]) -> None:
        """Refuse expressions that have a meaning only on the boundary."""
        with reading(label, text):
            if any(symbol.name.startswith("normal:") for symbol in symbols_in(expressions)):
                raise InputError("dn() and the normal have a meaning only in [boundary]. Use diff() here.")

    def _read_equations(self) -> list[Equation]:
        equations = []
        for number, text in enumerate(self.problem.equations, 1):
            equations += (read := self._read(f"equation {number}", text))
            self.interior(f"equation {number}", text, [equation.residual for equation in read])
        return equations

    def _read_boundary(self) -> tuple[list[list[Equation]], list[int]]:
        boundary, parts = self.problem.boundary, self.region.parts
        _only_known("boundary", boundary, [*parts, "default"], "a part of the boundary")
        if "default" not in boundary and (bare := [part for part in parts if part not in boundary]):
            raise InputError(
                f"No boundary condition covers {', '.join(bare[:12])}. "
                "Give each an entry in [boundary] ([] for none), or add a default."
            )
        keys = list(boundary)
        conditions = [[e for text in boundary[key] for e in self._read(f"boundary.{key}", text)] for key in keys]
        return conditions, [keys.index(part if part in boundary else "default") for part in parts]

    def _read_fields(self, table: str, texts: dict[str, str]) -> dict[str, Expr]:
        _only_known(table, texts, self.unknowns, "an unknown")
        fields = {name: self.scope.expression(f"{table}.{name}", text) for name, text in texts.items()}
        for name, field in fields.items():
            self.interior(f"{table}.{name}", texts[name], [field])
            with reading(f"{table}.{name}", texts[name]):
                if jets_in([field], self.unknowns):
                    raise InputError("it involves an unknown. Write it in the coordinates alone.")
        return fields

    def order(self, equations: Iterable[Equation], unknowns: Iterable[str] | None = None) -> int:
        """Return the highest order to which the equations differentiate the unknowns, or -1 if they hold none."""
        jets = jets_in([equation.residual for equation in equations], unknowns or self.unknowns)
        return max((sum(jet.orders) for jet in jets), default=-1)

    @property
    def everything(self) -> list[Equation]:
        """The equations, and the conditions that some part uses."""
        return [*self.equations, *(e for k in sorted(set(self.conditions_of)) for e in self.conditions[k])]

    def _check_posed(self) -> None:
        if len(self.equations) != len(self.unknowns):
            raise InputError(
                f"There are {len(self.equations)} scalar equations for {len(self.unknowns)} unknowns. "
                "Give one for each."
            )
        for name in self.unknowns:
            if self.order(self.equations, [name]) < 0:
                raise InputError(f"The unknown '{name}' is in no equation. Use it or remove it.")

    def rule(self, kind: Kind) -> Rule:
        """Return what holds at points of one kind; the interior's is ().

        The equations hold on the boundary too, unless a condition there fixes a value.
        """
        if kind not in self._rules:
            equations: list[Equation] = []
            for side, (conditions, slanted) in enumerate(kind):
                normals = {normal(k): normal(k, side) if slanted[k] else S.Zero for k in range(self.dimension)}
                for label, residual in self.conditions[conditions]:
                    if (equation := Equation(label, substitute([residual], normals)[0])) not in equations:
                        equations.append(equation)
            interior = self.equations if all(self.order([equation]) > 0 for equation in equations) else []
            with reading("the equations", ""):
                self._rules[kind] = Rule(equations, interior, self.unknowns, self.dimension)
        return self._rules[kind]
