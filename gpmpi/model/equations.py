"""Reading a problem's equations and boundary conditions. Not collective."""

from collections.abc import Iterable, Sequence

from gpmpi.errors import InputError
from gpmpi.geometry.region import Region
from gpmpi.inputs.problem import Problem
from gpmpi.language.scope import Scope, reading
from gpmpi.language.symbols import jets_in
from gpmpi.model.checks import refuse_normals
from gpmpi.model.rules import Equation

type Equations = tuple[Equation, ...]


def spatial_order(equations: Iterable[Equation], unknowns: Iterable[str], dimension: int) -> int:
    """Return the unknowns' highest order in the first ``dimension`` coordinates; -1 if absent."""
    jets = jets_in([equation.residual for equation in equations], unknowns)
    return max((sum(jet.orders[:dimension]) for jet in jets), default=-1)


def in_force(
    equations: Equations, conditions: Sequence[Equations], conditions_of: Sequence[int]
) -> list[Equation]:
    """Return the equations, and then the conditions that some part of the boundary uses."""
    used = sorted(set(conditions_of) - {-1})
    return [*equations, *(condition for entry in used for condition in conditions[entry])]


def _scalar_equations(scope: Scope, label: str, text: str) -> list[Equation]:
    residuals = scope.equations(label, text)
    with reading(label, text):
        if not all(jets_in([residual], scope.unknowns) for residual in residuals):
            raise InputError(
                f"it does not involve an unknown ({', '.join(scope.unknowns)}). Correct it."
            )
    return [Equation(label, residual) for residual in residuals]


def read_equations(problem: Problem, scope: Scope) -> Equations:
    """Return the interior's equations, one for each component of those that are vectors."""
    equations = []
    for number, text in enumerate(problem.equations, 1):
        label = f"equation {number}"
        components = _scalar_equations(scope, label, text)
        refuse_normals(label, text, [component.residual for component in components])
        equations += components
    return tuple(equations)


def read_conditions(problem: Problem, scope: Scope, region: Region) -> tuple[Equations, ...]:
    """Return the scalar conditions of each entry of [boundary]."""
    for part in problem.boundary:
        if part in region.joined:
            raise InputError(
                f"boundary.{part} cannot hold, because that direction is periodic. Remove it."
            )
    entries = []
    for part, texts in problem.boundary.items():
        conditions = []
        for text in texts:
            conditions += _scalar_equations(scope, f"boundary.{part}", text)
        entries.append(tuple(conditions))
    return tuple(entries)


def entries_of_parts(problem: Problem, region: Region) -> tuple[int, ...]:
    """Return, for each part of the boundary, the place in [boundary] of its entry, or -1."""
    covering = region.entries(list(problem.boundary))
    return tuple(entries[0] if entries else -1 for entries in covering)


def check_count(problem: Problem, equations: Equations) -> None:
    """Raise InputError unless each unknown is in an equation, and has one or else observations."""
    missing = len(problem.unknowns) - len(equations)
    if missing < 0 or (missing and not problem.observations):
        counts = f"{len(equations)} scalar equations for {len(problem.unknowns)} unknowns"
        raise InputError(f"There are {counts}. Give one for each.")
    residuals = [equation.residual for equation in equations]
    for name in problem.unknowns:
        if not jets_in(residuals, [name]):
            raise InputError(f"The unknown '{name}' is in no equation. Use it or remove it.")
