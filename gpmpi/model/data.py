"""Expressions in the coordinates alone: guesses, exact solutions, parts and the points' density.

Not collective. Each reader raises InputError if its expression involves an unknown or the normal.
"""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.boundary import Selector
from gpmpi.geometry.candidates import Density
from gpmpi.geometry.region import Region
from gpmpi.inputs.problem import Problem
from gpmpi.language.definitions import reading
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import jets_in, symbols_in
from gpmpi.model.checks import refuse_normals, refuse_unknown_keys


def _check_known(problem: Problem, label: str, text: str, expression: Expr) -> None:
    refuse_normals(label, text, [expression])
    parameters = {Symbol(name) for name in problem.parameters}
    with reading(label, text):
        if jets_in([expression], problem.unknowns) or symbols_in([expression]) & parameters:
            raise InputError("it involves an unknown. Write it in the coordinates alone.")


def _known(problem: Problem, scope: Scope, label: str, text: str) -> Expr:
    expression = scope.expression(label, text)
    _check_known(problem, label, text, expression)
    return expression


def _at_start(problem: Problem, scope: Scope, formula: Formula, points: Floats) -> Floats:
    """Evaluate at points in space, and at t = 0 if time is stepped."""
    if problem.time:
        points = np.column_stack([points, np.zeros(len(points))])
    return scope.evaluate(formula, points)[:, 0]


def read_fields(
    problem: Problem, scope: Scope, table: str, texts: Mapping[str, str]
) -> Mapping[str, Expr]:
    """Return the expressions that ``table``, [guess] or [exact], gives for some unknowns."""
    refuse_unknown_keys(table, texts, problem.unknowns, "an unknown")
    fields = {name: _known(problem, scope, f"{table}.{name}", text) for name, text in texts.items()}
    return MappingProxyType(fields)


def _selector(problem: Problem, scope: Scope, label: str, text: str) -> Selector:
    condition = scope.condition(label, text)
    _check_known(problem, label, text, condition)
    formula = Formula([condition])
    return lambda points: _at_start(problem, scope, formula, points) == 1


def read_selectors(problem: Problem, scope: Scope) -> tuple[Selector, ...]:
    """Return, for each entry of [domain.parts], the test of whether points belong to it."""
    return tuple(
        _selector(problem, scope, f"domain.parts.{name}", text)
        for name, text in problem.domain.parts.items()
    )


def read_density(problem: Problem, scope: Scope, region: Region) -> Density | None:
    """Return points.density, if given. It raises InputError where not positive and finite."""
    if problem.points.density is None:
        return None
    formula = Formula([_known(problem, scope, "points.density", problem.points.density)])

    def density(points: Floats) -> Floats:
        values = _at_start(problem, scope, formula, points)
        valid = np.isfinite(values) & (values > 0)
        if not valid.all():
            first = np.argmin(valid)
            raise InputError(
                f"points.density is {values[first]:g} at {region.describe(points[first])}. "
                "It must be positive and finite."
            )
        return values

    return density
