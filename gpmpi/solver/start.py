"""The states that Gauss-Newton may start from, when there is no coarser solution."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sympy import Add, Expr, Float

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import predict
from gpmpi.language.definitions import reading
from gpmpi.language.formula import Formula
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, Route, together, total
from gpmpi.results.solution import Solution
from gpmpi.solver.level import Level

_OFF_CENTRE = 0.50173  # A bowl's gradient then vanishes at no point of a grid.


class Start(NamedTuple):
    name: str
    state: State


def check_guess(comm: Comm, model: Model, earlier: Solution) -> None:
    """Raise InputError if an earlier result cannot start this problem. Not collective."""
    if model.evolution is not None:
        raise InputError(
            "A run with [time] starts from time.initial, so it takes no earlier result as a guess. "
            "Use --resume to go on with one."
        )
    if earlier.comm.Compare(comm) > 1:  # Neither identical nor congruent.
        raise InputError(
            "The guess lives on other ranks. Save it, and load it on this communicator."
        )
    theirs = earlier.model.region.names
    if list(theirs) != list(model.region.names):
        raise InputError(
            f"The guess has the coordinates {', '.join(theirs)}, and the problem has "
            f"{', '.join(model.region.names)}. Give a result with the same ones."
        )
    if not set(earlier.model.unknowns) & set(model.unknowns):
        raise InputError(
            f"The guess holds {', '.join(earlier.model.unknowns)}, and none of the unknowns "
            f"{', '.join(model.unknowns)}. Give a result that has one of them."
        )


def _from_result(level: Level, earlier: Solution, name: str) -> Floats:
    """Return an unknown's table from an earlier result. Beyond its box, that is held constant."""
    snapshot = earlier.snapshots[-1]
    cloud = snapshot.cloud
    field = snapshot.fields[earlier.model.unknowns.index(name)]
    functionals = level.layout.functionals[level.model.unknowns.index(name)]
    smooth_enough = tuple(each for each in functionals if field.kernel.admits(each.order))
    region = earlier.model.region
    coordinates = np.clip(level.nudged, region.low, region.high)
    route = Route(level.comm, cloud.home(cloud.metric(coordinates)))
    (found,) = predict(cloud, [field], [smooth_enough], route.send(coordinates))
    return np.pad(route.answer(found), [(0, 0), (0, len(functionals) - len(smooth_enough))])


def from_expression(level: Level, expression: Expr, name: str) -> Floats:
    """Return an unknown's table from an expression in the coordinates."""
    model = level.model
    functionals = level.layout.functionals[model.unknowns.index(name)]
    with together(level.comm):
        with reading("[guess]", ""):
            terms = [
                Add(*(c * model.scope.derivatives(expression, orders) for orders, c in each.terms))
                for each in functionals
            ]
        table = model.scope.evaluate(Formula(terms), model.at_time(level.nudged, 0.0))
        if not np.isfinite(table[:, 0]).all():
            point = np.flatnonzero(~np.isfinite(table[:, 0]))[0]
            where = model.region.describe(level.cloud.coordinates[point])
            raise InputError(f"guess.{name} is not finite at {where}. Correct it.")
    # The slope of sqrt(x) at 0 need not stop the solve.
    return np.nan_to_num(table, nan=0.0, posinf=0.0, neginf=0.0)


def _guessed(level: Level, earlier: Solution | None, others: list[Expr]) -> State:
    """Take each unknown from the earlier result, else from [guess], else from ``others``."""
    model = level.model
    tables = []
    for name, other in zip(model.unknowns, others, strict=True):
        if earlier is not None and name in earlier.model.unknowns:
            tables.append(_from_result(level, earlier, name))
        else:
            tables.append(from_expression(level, model.guess.get(name, other), name))
    constants = level.state().constants
    fitted = {} if earlier is None else earlier.summary["parameters"]
    for j, name in enumerate(model.problem.parameters):
        if name in fitted:
            constants[j] = fitted[name]["value"]
    return level.state(level.layout.entries(tables), constants)


def boundary_means(level: Level) -> Floats:
    """Return, for each unknown, the mean of the constants that would meet its conditions."""
    sums = np.zeros((2, len(level.model.unknowns)))
    for group, tangent in zip(level.groups, level.tangents(level.state()), strict=True):
        rule = group.rule
        is_value = [variable.functional.order == 0 for variable in rule.variables]
        if len(rule.zones) > 1:
            continue
        slopes = tangent.jacobian[:, : rule.conditions, is_value]
        unknowns = [
            variable.unknown for variable in rule.variables if variable.functional.order == 0
        ]
        with np.errstate(all="ignore"):
            constants = -tangent.residual[:, : rule.conditions, None] / slopes
        usable = np.isfinite(constants) & (np.count_nonzero(slopes, axis=2) == 1)[..., None]
        sums[0, unknowns] += np.where(usable, constants, 0.0).sum(axis=(0, 1))
        sums[1, unknowns] += usable.sum(axis=(0, 1))
    added, count = total(level.comm, sums)
    return added / np.maximum(count, 1)


def usual_start(level: Level, earlier: Solution | None) -> State:
    """Return the guess, with its mean boundary value for each unknown that has none. Collective."""
    return _guessed(level, earlier, [Float(mean) for mean in boundary_means(level)])


def at_rest(level: Level, earlier: Solution | None) -> State:
    """Return the guess, with zero for each unknown that has none. Collective."""
    return _guessed(level, earlier, [Float(0)] * len(level.model.unknowns))


def other_starts(level: Level, earlier: Solution | None) -> Iterator[Start]:
    """Yield starts for equations that degenerate at the usual one. Collective."""
    model = level.model
    if {*model.guess, *([] if earlier is None else earlier.model.unknowns)} >= {*model.unknowns}:
        return
    extents = model.region.high - model.region.low
    centre = model.region.low + _OFF_CENTRE * extents
    axes = zip(model.scope.coordinates, centre, extents, strict=False)
    offsets = [(x - middle) / extent for x, middle, extent in axes]
    means = boundary_means(level)
    shapes = {
        "a positive constant": 1,
        "a convex bowl": Add(*(offset**2 for offset in offsets)),
        "a negative constant": -2,
        "a ramp": Add(*offsets),
    }
    for name, shape in shapes.items():
        fields = [Float(mean) + Float(abs(mean) or 1.0) * shape for mean in means]
        yield Start(name, _guessed(level, earlier, fields))
    if means.any():
        yield Start("zero", at_rest(level, earlier))
