"""From a problem's keys to its model. Not collective."""

from sympy import Symbol

from gpmpi.errors import InputError, excerpt
from gpmpi.geometry.region import Region
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.problem import Problem
from gpmpi.language.scope import Scope
from gpmpi.model.checks import refuse_unknown_keys
from gpmpi.model.data import read_density, read_fields, read_selectors
from gpmpi.model.equations import (
    check_count,
    entries_of_parts,
    in_force,
    read_conditions,
    read_equations,
)
from gpmpi.model.evolution import read_evolution
from gpmpi.model.floating import floating_unknowns
from gpmpi.model.model import Model
from gpmpi.model.observations import read_observations
from gpmpi.model.outputs import read_outputs
from gpmpi.model.sources import make_source

_RESERVED = ("pi", "and", "or")  # Words that mean something else in an expression.
_TIME_ROUNDING = 1e-12  # Values of a stepped t this close are equal in a comparison.


def _with_own_arrays(problem: Problem) -> Problem:
    """The caller may change an array later, and a result must store the one it was solved with."""
    copies = {name: array.copy() for name, array in problem.arrays.items()}
    return problem.model_copy(update={"define": problem.define | copies})


def _read_region(problem: Problem, files: Attachments) -> Region:
    for name in problem.domain.box or ():
        if not name.isidentifier() or name in _RESERVED:
            raise InputError(
                f"{excerpt(name)} cannot name a coordinate. Use a single word, such as x."
            )
    return Region(problem.domain, files, problem.points.even)


def _read_scope(problem: Problem, region: Region, files: Attachments) -> Scope:
    end = problem.time.end if problem.time else None
    texts = {name: value for name, value in problem.define.items() if isinstance(value, str)}
    sources = {
        name: make_source(name, value, region, files, end)
        for name, value in problem.define.items()
        if name not in texts
    }
    rounding = dict(zip(region.names, region.rounding, strict=True))
    if problem.time:
        if "t" in rounding:
            raise InputError(
                "t is both a coordinate of the box and stepped by [time]. Remove one or the other."
            )
        rounding["t"] = _TIME_ROUNDING
    parameters = list(problem.parameters)
    return Scope(rounding, problem.unknowns, parameters, texts, sources, stepped=bool(problem.time))


def read_model(problem: Problem, stored_files: dict[str, bytes] | None = None) -> Model:
    """Read a problem's domain, expressions and tables, or raise InputError at the first fault.

    ``stored_files`` are the contents, by name, of the files that a result holds. Without them,
    files are read from the problem's folder.
    """
    problem = _with_own_arrays(problem)
    files = Attachments(problem.folder, stored_files)
    region = _read_region(problem, files)
    scope = _read_scope(problem, region, files)
    unknowns = problem.unknowns
    dimension = len(region.names)

    equations = read_equations(problem, scope)
    # A stored result must open, whatever its parts were called when it was solved.
    if stored_files is None:
        parts = [*region.groups, "default"]
        refuse_unknown_keys("boundary", problem.boundary, parts, "a part of the boundary")
    conditions = read_conditions(problem, scope, region)
    conditions_of = entries_of_parts(problem, region)

    guess = read_fields(problem, scope, "guess", problem.guess)
    exact = read_fields(problem, scope, "exact", problem.exact)
    selectors = read_selectors(problem, scope)
    density = read_density(problem, scope, region)
    refuse_unknown_keys("kernel", problem.kernel.of, unknowns, "a kernel key or an unknown")
    check_count(problem, equations)

    everything = in_force(equations, conditions, conditions_of)
    evolution = read_evolution(scope, everything, problem.time.initial) if problem.time else None
    observations = read_observations(problem, scope, region, files)
    floating = [] if observations else floating_unknowns(everything, unknowns, dimension)

    model = Model(
        problem=problem,
        files=files,
        scope=scope,
        region=region,
        selectors=selectors,
        density=density,
        equations=equations,
        conditions=conditions,
        conditions_of=conditions_of,
        evolution=evolution,
        floating=[],
        constants=tuple(Symbol(name) for name in problem.parameters),
        guess=guess,
        exact=exact,
        observations=observations,
        outputs=read_outputs(problem, scope, region),
    )
    return model.with_floating(floating)
