"""Reading a problem's equations and boundary conditions. Not collective."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from sympy import Expr, S

from gpmpi.arrays import Flags
from gpmpi.errors import InputError
from gpmpi.geometry.region import Region
from gpmpi.inputs.problem import Problem
from gpmpi.language.calculus import partial
from gpmpi.language.definitions import reading
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Delta, Where, jets_in
from gpmpi.language.unexpanded import Unexpanded
from gpmpi.model.checks import refuse_normals
from gpmpi.model.deltas import PointSource, Sheet, without_deltas
from gpmpi.model.materials import Materials
from gpmpi.model.rules import Equation

type Equations = tuple[Equation, ...]

_ORDINARY = 0.73  # For what a coefficient reads, when only its sign matters.


class Statement(NamedTuple):
    """One ``component`` of the equation ``text``, which holds in some ``regions`` or else in all.

    The ``sheets`` and ``points`` are left out of its ``residual``, and something may have been
    ``added`` to that. It enters its row with this ``sign``.
    """

    label: str
    text: str
    component: int
    residual: Expr
    sheets: list[Sheet]
    points: list[PointSource]
    regions: list[str] | None
    zones: frozenset[int] = frozenset()
    sign: int = 1
    added: Expr = S.Zero

    def plus(self, term: Expr) -> "Statement":
        return self._replace(residual=self.residual + term, added=self.added + term)

    def written(self, scope: Unexpanded, region: Region) -> Expr:
        """Return it with its sign, and its derivatives left standing and nothing added."""
        residual = scope.residuals(self.text)[self.component]
        return self.sign * without_deltas(scope, region, residual).residual


type Row = tuple[Statement, ...]  # What is one equation, though it is typed apart for some zones.


def spatial_order(equations: Iterable[Equation], unknowns: Iterable[str], dimension: int) -> int:
    """Return the unknowns' highest order in the first ``dimension`` coordinates; -1 if absent."""
    jets = jets_in([equation.residual for equation in equations], unknowns)
    return max((sum(jet.orders[:dimension]) for jet in jets), default=-1)


def in_force(
    equations: Equations, conditions: Sequence[Equations], conditions_of: Sequence[int]
) -> list[Equation]:
    """Return the equations, and then the conditions that some part uses."""
    used = sorted(set(conditions_of) - {-1})
    return [*equations, *(condition for entry in used for condition in conditions[entry])]


def scalar_equations(scope: Scope, label: str, text: str, allowed: type) -> list[Expr]:
    """Return the residuals of a text, in which one kind of special function is ``allowed``."""
    residuals = scope.equations(label, text, [allowed])
    with reading(label, text):
        if not all(jets_in([residual], scope.unknowns) for residual in residuals):
            raise InputError(
                f"it does not involve an unknown ({', '.join(scope.unknowns)}). Correct it."
            )
    return residuals


def read_statements(problem: Problem, scope: Scope, region: Region) -> list[Statement]:
    """Return the interior's equations, one for each component of those that are vectors."""
    statements = []
    for number, entry in enumerate(problem.equations, 1):
        label = f"equation {number}"
        text, regions = (entry, None) if isinstance(entry, str) else (entry.equation, entry.regions)
        residuals = scalar_equations(scope, label, text, Delta)
        refuse_normals(label, text, residuals)
        for component, whole in enumerate(residuals):
            with reading(label, text):
                sources = without_deltas(scope, region, whole)
            statements.append(Statement(label, text, component, *sources, regions))
    return statements


def _governs(scope: Scope, materials: Materials, statement: Statement) -> tuple[tuple, int]:
    """Return the order and the unknown of an equation's leading term, and that term's sign."""
    dimension = len(materials.region.names)
    zone = min(statement.zones)
    (residual,) = materials.in_zone([statement.residual], zone)
    jets = jets_in([residual], scope.unknowns)
    order = max((sum(jet.orders[:dimension]) for jet in jets), default=0)
    pure = [jet for jet in jets if max(jet.orders[:dimension]) == order]
    formula = Formula(partial([residual], jet.symbol)[0] for jet in pure)
    place = materials.sample(zone)
    read = formula.symbols.keys() - set(scope.coordinates[:dimension])
    slopes = np.nan_to_num(scope.evaluate(formula, place, dict.fromkeys(read, _ORDINARY))[0])
    traces = [slopes[[jet.field == name for jet in pure]].sum() for name in scope.unknowns]
    unknown = int(np.abs(traces).argmax())
    return (order, unknown), -1 if traces[unknown] < 0 else 1


def placed(materials: Materials, statement: Statement) -> Statement:
    """Return it with its zones, or raise InputError if it names no region that has any."""
    if statement.regions is None:
        return statement._replace(zones=frozenset(range(len(materials))))
    with reading(statement.label, statement.text):
        zones = frozenset(zone for name in statement.regions for zone in materials.zones_in(name))
        if not zones:
            raise InputError("it holds nowhere, since the regions fill the domain.")
    return statement._replace(zones=zones)


def rows_of(scope: Scope, materials: Materials, statements: list[Statement]) -> tuple[Row, ...]:
    """Join the equations of different regions that govern the same unknown, with like signs."""
    rows: list[tuple[tuple, list[Statement]]] = []
    for statement in statements:
        if statement.regions is None:
            rows.append(((), [statement]))
            continue
        zones = statement.zones
        key, sign = _governs(scope, materials, statement)
        statement = statement._replace(sign=sign)
        vacant = (row for own, row in rows if own == key and not any(zones & s.zones for s in row))
        if row := next(vacant, None):
            row.append(statement)
        else:
            rows.append((key, [statement]))
    return tuple(tuple(row) for _, row in rows)


def merged(materials: Materials, row: Row, terms: Iterable[Expr]) -> Expr:
    """Return what is each of the ``terms`` where its statement holds, and 0 elsewhere."""
    whole = S.Zero
    for statement, term in zip(row, terms, strict=True):
        is_limited = len(statement.zones) < len(materials)
        whole = Where(materials.condition(statement.zones), term, whole) if is_limited else term
    return whole


def equations_of(materials: Materials, rows: Sequence[Row]) -> Equations:
    """Return one equation for each row."""
    return tuple(
        Equation(
            " and ".join(dict.fromkeys(statement.label for statement in row)),
            merged(materials, row, (each.sign * each.residual for each in row)),
        )
        for row in rows
    )


def read_conditions(problem: Problem, scope: Scope, region: Region) -> tuple[Equations, ...]:
    """Return the scalar conditions of each entry of [boundary]."""
    for part in problem.boundary:
        if part in region.joined:
            raise InputError(
                f"boundary.{part} cannot hold, because that direction is periodic. Remove it."
            )
    entries = []
    for part, texts in problem.boundary.items():
        label = f"boundary.{part}"
        conditions = []
        for text in texts:
            for residual in scalar_equations(scope, label, text, Delta):
                with reading(label, text):
                    smooth = without_deltas(scope, region, residual, on_boundary=True).residual
                conditions.append(Equation(label, smooth))
        entries.append(tuple(conditions))
    return tuple(entries)


def entries_of_parts(problem: Problem, region: Region) -> tuple[int, ...]:
    """Return, for each part that is no interface, the place in [boundary] of its entry, or -1."""
    covering = region.entries(list(problem.boundary))[: region.first_interface]
    return tuple(entries[0] if entries else -1 for entries in covering)


def living(problem: Problem, materials: Materials, equations: Equations) -> Flags:
    """Tell which unknowns each zone's equations read: shape (zones, unknowns).

    Raises InputError unless each of them has an equation there, or else observations.
    """
    lives = np.zeros((len(materials), len(problem.unknowns)), bool)
    for zone, row in enumerate(lives):
        residuals = materials.in_zone([equation.residual for equation in equations], zone)
        read = {jet.field for jet in jets_in(residuals, problem.unknowns)}
        row[:] = [name in read for name in problem.unknowns]
    if problem.observations:  # A condition or an initial state may be sought.
        lives |= ~lives.any(axis=0)
    for zone, own in enumerate(lives):
        row = own | ~lives.any(axis=0)
        residuals = materials.in_zone([equation.residual for equation in equations], zone)
        count = sum(bool(jets_in([residual], problem.unknowns)) for residual in residuals)
        if count == 0 or count > row.sum() or (count < row.sum() and not problem.observations):
            names = ", ".join(np.compress(row, problem.unknowns))
            where = f" ({names}) in {materials.title(zone)}" if len(materials) > 1 else ""
            remedy = "Give one for each." if count else "Give it some, or make it a hole."
            raise InputError(
                f"There are {count} scalar equations for {row.sum()} unknowns{where}. {remedy}"
            )
    for name, zones in zip(problem.unknowns, lives.T, strict=True):
        if not zones.any():
            raise InputError(f"The unknown '{name}' is in no equation. Use it or remove it.")
    return lives
