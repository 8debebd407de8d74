"""The state at time 0."""

import numpy as np
from sympy import S

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.parallel.collective import together
from gpmpi.solver.level import Level


def initial_values(level: Level) -> tuple[Floats, Floats]:
    """Return the unknowns, and the levels of the evolution, with a row for each point. Collective.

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
