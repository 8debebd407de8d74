"""What a steady solve aims at, and how many points it may spend on that."""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.model.model import Model
from gpmpi.solver.plan import Plan
from gpmpi.solver.solved import Refined
from gpmpi.solver.start import boundary_means

USUAL_TOLERANCE = 1e-4
WORST_ACCEPTED = 1e-2  # With no tolerance and no count, a larger error is a failure.
# By dimension: the points of a modest budget, for one unknown. Each takes some tens of seconds at
# most. Further unknowns divide it by the root of their number in 2-D, and by their number in 3-D.
_MODEST = {1: 20_000, 2: 40_000, 3: 12_000}
# The memory is for so many times the points, since quadrature and graded ones need more.
_SPARED = 1.5
_STRETCHED = {1: 1, 2: 2, 3: 4}  # By dimension: times the modest budget, rather than fail.
_BRACKET = 1.2  # The factor within which the most points that fit are found.
_MOST_POINTS = 10**8


def shares_of_the_rise(fine: Refined, error: Floats) -> Floats:
    """Return the errors beside the variation or, if larger, the rise over the boundary's values.

    A well-conducting part is nearly even, and what matters is how far it is above the ambient.
    Collective.
    """
    level = fine.level
    rise = level.rms(fine.state.values - boundary_means(level))
    return np.minimum(fine.shares(error), error / np.maximum(rise, np.finfo(float).tiny))


def _most_that_fit(plan: Plan, least: int) -> int:
    count = float(least)
    while count < _MOST_POINTS:
        trial = round(_SPARED * _BRACKET * count)
        if not plan.memory.fits(trial, plan.solver_for(trial)):
            break
        count *= _BRACKET
    return round(count)


def can_place(model: Model, plan: Plan) -> bool:
    """Tell whether the points may go where they are needed."""
    return not (model.problem.is_laid or model.region.is_cloud or plan.dense or model.dimension > 3)


@dataclass(frozen=True)
class Goal:
    """A ``tolerance``, to be met on at ``most`` so many points.

    Missing it is a failure if it ``is_asked`` for. With a ``count``, the points are that many.
    Beyond a ``modest`` number, refinement must be seen to gain. If the points are not ``placed``
    where they are needed, they lie as the user or the method has them.
    """

    tolerance: float
    is_asked: bool
    count: int | None
    modest: int
    most: int
    utmost: int  # For a result that would otherwise fail.
    placed: bool

    @classmethod
    def of(cls, model: Model, plan: Plan) -> "Goal":
        keys = model.problem.points
        dimension = model.dimension
        placed = can_place(model, plan)
        modest = _MODEST[min(dimension, 3)] / len(model.unknowns) ** (1 if dimension > 2 else 0.5)
        fitting = _most_that_fit(plan, keys.even)
        modest = max(min(round(modest), fitting), 2 * keys.even)
        count = None if keys.tolerance else keys.count
        most = count or keys.max or (fitting if keys.tolerance else modest)
        is_bounded = count or keys.max or keys.tolerance
        utmost = (
            most if is_bounded else max(most, min(_STRETCHED[min(dimension, 3)] * modest, fitting))
        )
        tolerance = keys.tolerance or USUAL_TOLERANCE
        return cls(tolerance, keys.tolerance is not None, count, modest, most, utmost, placed)
