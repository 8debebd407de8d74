"""The state at time 0."""

import numpy as np
from sympy import S

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.parallel.collective import together
from gpmpi.solver.collocation import Collocation


def initial_values(level: Collocation) -> tuple[Floats, Floats]:
    """Return the unknowns, and the levels of the evolution, with a row for each point. Collective."""
    model, count = level.model, len(level.model.unknowns)
    evolution = model.evolution
    assert evolution is not None
    jets = [
        *(evolution.jet(k, 0) for k in range(count)),
        *(evolution.jet(*at) for at in evolution.levels),
    ]
    formula = Formula(
        evolution.initial.get(jet, model.guess.get(jet.field, S.Zero)) for jet in jets
    )
    with together(level.comm):
        values = model.scope.evaluate(formula, model.at_time(level.cloud.coordinates, 0.0))
        for point, _ in np.argwhere(~np.isfinite(values))[:1]:
            where = model.region.describe(level.cloud.coordinates[point])
            raise InputError(f"time.initial is not finite at {where}. Correct it.")
    return values[:, :count], values[:, count:]
