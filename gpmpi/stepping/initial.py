"""The state at time 0. All is collective."""

import numpy as np
from sympy import Expr, S

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.quadrature import Quadrature
from gpmpi.language.formula import Formula
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together, total
from gpmpi.solver.level import Level
from gpmpi.stepping.means import FINENESS, Means
from gpmpi.stepping.transfer import with_means


def initial_expressions(model: Model) -> list[Expr]:
    """Return that of each level of the evolution. Not collective."""
    evolution = model.evolution
    assert evolution is not None
    return [evolution.initial[evolution.jet(*level)] for level in evolution.levels]


def initial_values(level: Level) -> tuple[Floats, Floats]:
    """Return the unknowns, and the levels of the evolution, with a row for each point.

    An unknown with no initial condition takes its [guess], or 0. Raises InputError if a value is
    not finite.
    """
    model = level.model
    evolution = model.evolution
    assert evolution is not None
    count = len(model.unknowns)
    jets = [evolution.jet(unknown, 0) for unknown in range(count)]
    jets += [evolution.jet(unknown, order) for unknown, order in evolution.levels]
    formula = Formula(
        evolution.initial.get(jet, model.guess.get(jet.field, S.Zero)) for jet in jets
    )
    with together(level.comm):
        values = model.scope.evaluate(formula, model.at_time(level.nudged, 0.0))
        values[~level.layout.support[:, [model.unknowns.index(jet.field) for jet in jets]]] = 0.0
        if not np.isfinite(values).all():
            point, _ = np.argwhere(~np.isfinite(values))[0]
            where = model.region.describe(level.cloud.coordinates[point])
            raise InputError(f"time.initial is not finite at {where}. Correct it.")
    return values[:, :count], values[:, count:]


def has_seams(model: Model) -> bool:
    """Tell whether the initial state jumps or kinks along something that quadrature can follow."""
    can_follow = model.dimension <= 3 and not model.region.is_cloud
    return can_follow and bool(model.branches(initial_expressions(model), 0.0))


def with_true_means(level: Level, means: Means, values: Floats) -> Floats:
    """Return the initial levels with their true integrals, however the points fall at a jump."""
    model = level.model
    expressions = initial_expressions(model)
    spacing = FINENESS[model.dimension] * level.spacing
    nodes = Quadrature(model.tiling, level.cloud, spacing, model.branches(expressions, 0.0)).volume
    with together(level.comm):
        at_nodes = model.evaluate(
            expressions, model.at_time(nodes.coordinates, 0.0), nodes.zones, {}
        )
    weights = nodes.weights * (nodes.zones == np.arange(len(model.materials))[:, None])
    sums = total(
        level.comm, weights @ np.column_stack([np.nan_to_num(at_nodes), np.ones(len(at_nodes))])
    )
    return with_means(level, means, values, sums[:, :-1] / sums[:, -1:])
