"""From a problem's keys to its model. Not collective."""

from collections.abc import Mapping, Sequence
from functools import partial

from sympy import Expr, Symbol

from gpmpi.errors import InputError, excerpt
from gpmpi.geometry.boundary import Selector
from gpmpi.geometry.outlines import Reader, names_a_cloud
from gpmpi.geometry.region import Region
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.problem import Problem
from gpmpi.language.definitions import Definitions, reading
from gpmpi.language.parser import parse_expression
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Positive, jets_in
from gpmpi.model.axes import Axis, find_axes
from gpmpi.model.checks import refuse_unknown_keys
from gpmpi.model.data import read_density, read_fields, read_selectors
from gpmpi.model.equations import (
    Equations,
    Statement,
    entries_of_parts,
    equations_of,
    in_force,
    living,
    placed,
    read_conditions,
    read_statements,
    rows_of,
)
from gpmpi.model.evolution import read_evolution
from gpmpi.model.floating import floating_unknowns
from gpmpi.model.interfaces import interface_conditions, read_interfaces
from gpmpi.model.materials import REST, Materials, divided
from gpmpi.model.model import Model
from gpmpi.model.observations import read_observations
from gpmpi.model.outputs import read_outputs
from gpmpi.model.potentials import with_point_sources
from gpmpi.model.rules import Equation
from gpmpi.model.sought import sought_fields
from gpmpi.model.sources import make_source

_RESERVED = ("pi", "and", "or")  # Words that mean something else in an expression.
_TIME_ROUNDING = 1e-12  # Values of a stepped t this close are equal in a comparison.


def _with_own_arrays(problem: Problem) -> Problem:
    """The caller may change an array later, and a result must store the one it was solved with."""
    copies = {name: array.copy() for name, array in problem.arrays.items()}
    return problem.model_copy(update={"define": problem.define | copies})


class _Phrases:
    """Reads the conditions of shapes, with those of the problem's definitions that they need."""

    def __init__(self, problem: Problem) -> None:
        self._texts = {name: text for name, text in problem.define.items() if isinstance(text, str)}

    def names(self, label: str, text: str) -> set[str]:
        with reading(label, text):
            tree = parse_expression(text)
        return Definitions(self._texts).names_in(tree)

    def condition(self, label: str, text: str, coordinates: list[str]) -> Expr:
        needed = {name: self._texts[name] for name in self.names(label, text) & self._texts.keys()}
        return Scope(dict.fromkeys(coordinates, 0.0), [], definitions=needed).condition(label, text)


def _read_region(problem: Problem, files: Attachments, smooth: bool) -> Region:
    for name in problem.domain.box or ():
        if not name.isidentifier() or name in _RESERVED:
            raise InputError(
                f"{excerpt(name)} cannot name a coordinate. Use a single word, such as x."
            )
    taken = {*problem.unknowns, *problem.define, *problem.parameters, *_RESERVED, REST}
    reader = Reader(files, _Phrases(problem), problem.boundary, smooth)
    is_laid = problem.is_laid or names_a_cloud(problem.domain)
    region = Region(problem.domain, reader, problem.points.even, is_laid)
    for name in problem.domain.regions or ():
        if (
            name in taken
            or name in region.names
            or region.groups.get(name)
            or not name.isidentifier()
        ):
            raise InputError(
                f"{excerpt(name)} cannot name a region: it is not a single word, or it already "
                "names something else. Rename it."
            )
    return region


def _with_zones(
    problem: Problem, scope: Scope, region: Region, statements: list[Statement]
) -> Region:
    """Sheets and jumps that are differentiated need their interfaces, so they come first."""
    gaps = {Positive(sheet.gap): each for each in statements for sheet in each.sheets}
    coefficients = [operand for operand, _, _ in scope.differentiated]
    expressions = [*gaps, *coefficients, *(statement.residual for statement in statements)]
    region = divided(region, scope, expressions, is_declared=bool(problem.domain.regions))
    for gap, statement in gaps.items():
        with reading(statement.label, statement.text):
            if len({truths.get(gap) for truths in region.zones.truths} - {None}) < 2:
                raise InputError(
                    "its delta() must lie within a shape of at most 3 dimensions. Give a source on "
                    "the boundary as a flux in [boundary]."
                )
    return region


def _with_axes(
    problem: Problem,
    region: Region,
    selectors: Sequence[Selector],
    axes: Mapping[Axis, Equations],
    conditions: tuple[Equations, ...],
) -> tuple[tuple[Equations, ...], list[int]]:
    """Return the conditions and each part's entry. An axis that is given none is regular."""
    conditions_of = list(entries_of_parts(problem, region))
    own = [k for k, key in enumerate(problem.boundary) if key != "default" and conditions[k]]
    for entry, axis in enumerate(axes, len(conditions)):
        for part in axis.parts(region, selectors):
            if part < region.first_interface and conditions_of[part] not in own:
                conditions_of[part] = entry
    return (*conditions, *axes.values()), conditions_of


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
    is_stepped = bool(problem.time)
    regions = list(region.regions)
    return Scope(rounding, problem.unknowns, parameters, texts, sources, is_stepped, regions)


def read_model(
    problem: Problem, stored_files: dict[str, bytes] | None = None, plain: bool = False
) -> Model:
    """Read a problem's domain, expressions and tables, or raise InputError at the first fault.

    ``stored_files`` are the contents, by name, of the files that a result holds. Without them,
    files are read from the problem's folder. A ``plain`` model has flat facets and one zone, as
    the results of format 1 do.
    """
    problem = _with_own_arrays(problem)
    files = Attachments(problem.folder, stored_files)
    region = _read_region(problem, files, smooth=not plain)
    scope = _read_scope(problem, region, files)
    unknowns = problem.unknowns
    dimension = len(region.names)

    statements = read_statements(problem, scope, region)
    region = region if plain else _with_zones(problem, scope, region, statements)
    materials = Materials(region)
    scope.regions.update({name: partial(materials.holds, name) for name in region.regions})
    statements = [placed(materials, statement) for statement in statements]
    guesses = {name: parameter.guess for name, parameter in problem.parameters.items()}
    statements, potentials = with_point_sources(scope, materials, statements, guesses)
    rows = rows_of(scope, materials, statements)
    equations = equations_of(materials, rows)
    scope.take_out(potentials)
    # A stored result must open, whatever its parts were called when it was solved.
    if stored_files is None:
        parts = [*region.groups, "default"]
        refuse_unknown_keys("boundary", problem.boundary, parts, "a part of the boundary")
    conditions = read_conditions(problem, scope, region)

    guess = read_fields(problem, scope, "guess", problem.guess)
    exact = read_fields(problem, scope, "exact", problem.exact)
    selectors = read_selectors(problem, scope)
    density = read_density(problem, scope, region)
    refuse_unknown_keys("kernel", problem.kernel.of, unknowns, "a kernel key or an unknown")
    interfaces = read_interfaces(problem, materials, living(problem, materials, equations))
    axes = find_axes(scope, region, tuple(Equation("", each.residual) for each in statements))
    conditions, conditions_of = _with_axes(problem, region, selectors, axes, conditions)
    conditions_of += range(len(conditions), len(conditions) + len(region.interfaces))
    conditions += interface_conditions(problem, scope, interfaces, rows)

    everything = in_force(equations, conditions, conditions_of)
    sought = sought_fields(equations, unknowns, dimension) if problem.observations else ()
    time = problem.time
    evolution = read_evolution(scope, everything, time.initial, sought) if time else None
    observations = read_observations(problem, scope, region, files)
    floating = [] if observations else floating_unknowns(everything, unknowns, dimension)

    model = Model(
        problem=problem,
        files=files,
        is_plain=plain,
        scope=scope,
        region=region,
        selectors=selectors,
        density=density,
        equations=equations,
        conditions=conditions,
        conditions_of=tuple(conditions_of),
        rows=rows,
        interfaces=interfaces,
        axes=tuple(axes),
        evolution=evolution,
        floating=[],
        constants=tuple(Symbol(name) for name in problem.parameters),
        guess=guess,
        exact=exact,
        observations=observations,
        sought=sought,
        outputs=read_outputs(problem, scope, interfaces),
    )
    for name in sought:
        if not jets_in(model.expressions, [name]):
            raise InputError(f"The unknown '{name}' is in no equation. Use it or remove it.")
    return model.with_floating(floating)
