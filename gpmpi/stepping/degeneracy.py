"""Equations in which the solution multiplies its own highest derivatives."""

import numpy as np

from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import jets_in
from gpmpi.model.diffusion import diffusivities
from gpmpi.model.model import Model
from gpmpi.parallel.collective import largest, together
from gpmpi.solver.floating import NoSolution
from gpmpi.solver.level import Level
from gpmpi.stepping.moment import Moment

_VANISHES = 1e-5  # Of a coefficient's largest size.
_BACKWARD = 0.05  # Likewise: more than an overshoot could make it negative by.


def is_quasilinear(model: Model) -> bool:
    """Tell whether an unknown multiplies a highest derivative in space or time. Not collective."""
    for equation in model.equations:
        jets = jets_in([equation.residual], model.unknowns)
        highest = max(model.order([equation]), 1)
        leading = [jet for jet in jets if jet.orders[-1] or sum(jet.orders) == highest]
        slopes = [partial([equation.residual], jet.symbol)[0] for jet in leading]
        if jets_in(slopes, model.unknowns):
            return True
    return False


class Diffusivities:
    """The coefficients of diffusion. In a system, only those that depend on the unknowns."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._found = [
            (zone, label, Formula([coefficient]), varies)
            for zone in range(len(model.materials))
            for label, residual in model.in_zone(model.equations, zone)
            for coefficient, varies in diffusivities(residual, model.unknowns).items()
            if varies or len(model.unknowns) == 1
        ]

    def vanish(self, level: Level, moment: Moment) -> bool:
        """Tell whether an unknown makes one do so. Collective.

        Raises NoSolution if any is negative.
        """
        model = self._model
        vanishes = False
        for zone, label, formula, varies in self._found:
            here = level.cloud.own_zones == zone
            symbols = (model.value(name).symbol for name in model.unknowns)
            given = dict(zip(symbols, moment.state.values[here].T, strict=True))
            with together(level.comm):
                places = model.at_time(level.cloud.coordinates[here], moment.clock.time)
                values = np.nan_to_num(model.scope.evaluate(formula, places, given))
            least, size = -largest(level.comm, -values), largest(level.comm, np.abs(values))
            if least < -_BACKWARD * size:
                raise NoSolution(
                    f"The coefficient of diffusion in {label} is negative in places, which makes "
                    "the problem ill-posed. Check its sign, and the range of the unknowns."
                )
            vanishes |= varies and least <= _VANISHES * size
        return vanishes
