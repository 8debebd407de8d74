"""Point sources whose singularity is known, and so is taken out of the unknown. Not collective.

Near a source, the solution of a steady second-order equation is the potential of its linear terms,
with their coefficients there. Writing u = w + potential leaves a w that few points resolve. The
solver sees only w, and the language's name for the unknown stands for the sum.

A stepped run takes out only what lies within a few spacings of the source, and lets that follow
the source's strength at once. This is right at times long beside diffusion over that distance.
For the strength that it starts with, what diffusion has yet to build up is taken off again.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from sympy import Add, Expr, Float, Matrix, S, Symbol

from gpmpi.arrays import Floats
from gpmpi.geometry.region import Region
from gpmpi.language.calculus import partial
from gpmpi.language.definitions import reading
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Jet, Positive, Where, jets_in, substitute
from gpmpi.model.deltas import PointSource
from gpmpi.model.equations import Statement
from gpmpi.model.green import Operator
from gpmpi.model.materials import Materials
from gpmpi.model.sought import Trial, TrialConstant, trial_fields

type Potentials = Mapping[str, Expr]  # By unknown.
type Guesses = dict[Expr, Expr]  # Of the parameters.

_CORE = 2e-5  # Of the domain: within this radius a potential is rounded off.
_JUST_AFTER = 1e-300  # The start, for a strength such as where(t > 0, 1, 0).
_WIDER = 1.4  # Grains: the width of a stepped run's smooth source, which has a dip around its peak.


def _core(region: Region) -> float:
    return _CORE * float((region.high - region.low).min())


def _at(scope: Scope, materials: Materials, expression: Expr, place: Floats) -> Expr:
    """Return it with numbers for the place, and for the data that do not change in time."""
    (own,) = materials.in_zone([expression], int(materials.region.zones.of(place[None])[0]))
    fixed = [
        name
        for name, source in scope.sources.items()
        if len(place) not in source.axes and not isinstance(source, Trial)
    ]
    data = jets_in([own], fixed)
    known = [*scope.coordinates[: len(place)], *(jet.symbol for jet in data)]
    at_the_start = np.pad(place, (0, len(scope.coordinates) - len(place)))[None]
    values = scope.evaluate(Formula(known), at_the_start)[0]
    return substitute([own], dict(zip(known, map(Float, values.tolist()), strict=True)))[0]


def _linear_terms(scope: Scope, residual: Expr) -> dict[Jet, Expr]:
    """Return the coefficients of the jets that the residual is linear in."""
    slopes = {
        jet: partial([residual], jet.symbol)[0] for jet in jets_in([residual], scope.unknowns)
    }
    return {jet: slope for jet, slope in slopes.items() if not jets_in([slope], scope.unknowns)}


def _number(expression: Expr, guesses: Guesses) -> float:
    """Return its value, or NaN if it still varies."""
    formula = Formula(substitute([expression], guesses))
    return math.nan if formula.symbols else float(formula({}, 1)[0, 0])


def _coefficients(
    scope: Scope, materials: Materials, statement: Statement, source: PointSource, guesses: Guesses
) -> dict[Jet, Expr] | None:
    """Return those of the terms that the potential is to cancel, if it is known."""
    region = materials.region
    dimension = len(region.names)
    slopes = _linear_terms(scope, statement.residual)
    jets = jets_in([statement.residual], scope.unknowns)
    highest = [jet for jet in jets if sum(jet.orders[:dimension]) > 1]
    zone = region.zones.plainly(source.place[None], np.full(dimension, _core(region)))[0]
    is_alone = len({jet.field for jet in highest}) == 1
    is_linear = all(jet in slopes and sum(jet.orders) == 2 for jet in highest)
    is_plain = "t" not in region.names and not region.periodic.any()
    if not (is_alone and is_linear and is_plain and zone in statement.zones):
        return None
    if dimension == len(scope.coordinates) == 3:
        highest = [jet for jet in slopes if jet.field == highest[0].field]
    there = {jet: _at(scope, materials, slopes[jet], source.place) for jet in highest}
    numbers = {jet: Float(_number(slope, guesses)) for jet, slope in there.items()}
    if not all(number.is_finite for number in numbers.values()):
        return None
    eigenvalues = np.linalg.eigvalsh(np.array(Operator.principal(numbers, dimension), float))
    return there if (eigenvalues * eigenvalues[0] > 0).all() else None


def _change(
    scope: Scope, residual: Expr, name: str, potential: Expr, there: dict[Jet, Expr]
) -> Expr:
    """Return what a residual gains with the potential, less what cancels the source ``there``."""
    slopes = _linear_terms(scope, residual)
    gains = {jet: scope.derivatives(potential, jet.orders) for jet in jets_in([residual], [name])}
    linear = [(slopes[jet] - there.get(jet, 0)) * gains[jet] for jet in gains if jet in slopes]
    others = {jet.symbol: jet.symbol + gain for jet, gain in gains.items() if jet not in slopes}
    (rest,) = substitute([residual], {jet.symbol: S.Zero for jet in slopes})
    return Add(*linear) + substitute([rest], others)[0] - rest


def _taken_out(
    scope: Scope,
    materials: Materials,
    statements: list[Statement],
    k: int,
    source: PointSource,
    guesses: Guesses,
) -> tuple[list[Expr], str, Expr] | None:
    """Return what each statement gains, an unknown and its potential, for a source in number k."""
    region = materials.region
    dimension = len(region.names)
    there = _coefficients(scope, materials, statements[k], source, guesses)
    strength = source.weight * _at(scope, materials, source.strength, source.place)
    if there is None or jets_in([strength], [*scope.unknowns, *trial_fields(scope)]):
        return None
    name = next(iter(there)).field
    operator = Operator.of(there, dimension)
    offsets = Matrix(
        [x - Float(at) for x, at in zip(scope.coordinates, source.place, strict=False)]
    )
    if len(scope.coordinates) == dimension:
        is_a_wave = _number(operator.squared_decay, guesses) < 0
        potential = strength * operator.potential(offsets, _core(region), is_a_wave)
        gains = [
            _change(scope, each.residual, name, potential, there if j == k else {})
            for j, each in enumerate(statements)
        ]
        return gains, name, potential
    time = scope.coordinates[-1]
    shape = (offsets, _core(region), _WIDER * region.grain)
    smooth, local = operator.split(*shape)
    slopes = _linear_terms(scope, statements[k].residual)
    uneven = [(slopes[jet] - there[jet]) * scope.derivatives(local, jet.orders) for jet in there]
    gains = [strength * Add(smooth, *uneven) * int(j == k) for j in range(len(statements))]
    known = strength * local
    in_time = {jet.orders[-1]: slope for jet, slope in slopes.items() if jet.field == name}
    (at_first,) = substitute([strength], {time: Float(_JUST_AFTER)})
    if max(in_time) == 1 and math.isfinite(_number(at_first, guesses)):
        diffusivity = -operator.size / _at(scope, materials, in_time[1], source.place)
        if _number(diffusivity, guesses) > 0:
            known -= at_first * operator.spread(*shape, 2 * diffusivity * time)
    return gains, name, Where(Positive(time), known, S.Zero)


def with_point_sources(
    scope: Scope,
    materials: Materials,
    statements: Sequence[Statement],
    guesses: Mapping[str, float],
) -> tuple[list[Statement], Potentials]:
    """Return the statements with their point sources put in, and the potentials that are taken out.

    The parameters have these ``guesses``. A source whose potential is not known is a Gaussian.
    """
    numbers: Guesses = {Symbol(name): Float(guess) for name, guess in guesses.items()}
    for name, own in scope.sources.items():
        if isinstance(own, TrialConstant):
            numbers[Jet(name, (0,) * len(scope.coordinates)).symbol] = Float(own.value)
    result = list(statements)
    potentials: dict[str, Expr] = {}
    for k, statement in enumerate(statements):
        for source in statement.points:
            with reading(statement.label, statement.text):
                found = _taken_out(scope, materials, result, k, source, numbers)
            if found is None:
                result[k] = result[k].plus(source.strength * source.gaussian)
            else:
                gains, name, potential = found
                result = list(map(Statement.plus, result, gains))
                potentials[name] = potentials.get(name, S.Zero) + potential
    return result, potentials
