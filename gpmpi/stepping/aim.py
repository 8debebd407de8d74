"""What a stepped run aims at, in space and in time, and how many points it may spend on that."""

import math
from dataclasses import dataclass, replace

from gpmpi.model.model import Model
from gpmpi.refinement.goal import Goal
from gpmpi.solver.plan import Plan

_USUAL_STEP = 1e-6
# By dimension, since a digit in space costs far more in three than in one.
_USUAL_SPATIAL = {1: 1e-6, 2: 2e-5, 3: 2e-4}
_OF_THE_WHOLE = 0.1  # Of points.tolerance: the first local one, since errors add up.
# By dimension: the share of a steady solve's modest budget. A step then takes about a second.
_MODEST = {1: 0.3, 2: 0.3, 3: 0.5}
_COUNTED_FROM = 1 / 8  # Of the run, unless a time before that is saved.
_PATIENCE = {1: 4.0, 2: 25.0, 3: 60.0}  # By dimension: about the seconds that a user waits gladly.
_HEAD_START = 0.3  # Of that, for a rough start.
_LOOSEST = 1e-3  # What a default tolerance gives way to, in a long run.
_TIGHTEST = 1e-12  # Rounding allows no less.


@dataclass(frozen=True)
class Aim:
    """The error of each ``step`` and the ``spatial`` one, as shares of the sizes.

    There are at ``most`` so many points. The ``goal`` is that of the whole run, whose errors are
    ``counted_from`` a time on.
    """

    step: float
    spatial: float
    most: int
    counted_from: float
    goal: Goal
    patience: float  # The work, as a march counts it, beyond which the tolerance gives way.
    factor: float = 1.0  # By which it has been tightened.
    loosest: float = _LOOSEST

    @classmethod
    def of(cls, model: Model, plan: Plan) -> "Aim":
        time = model.problem.time
        assert time is not None
        goal = Goal.of(model, plan)
        keys = model.problem.points
        dimension = min(model.dimension, 3)
        local = time.tolerance or (keys.tolerance and _OF_THE_WHOLE * keys.tolerance)
        is_bounded = keys.count or keys.max or keys.tolerance
        most = goal.most if is_bounded else round(_MODEST[dimension] * goal.modest)
        patience = math.inf if local or keys.count else _PATIENCE[dimension]
        counted_from = min(_COUNTED_FROM * time.end, time.save_every or time.end)
        return cls(
            local or _USUAL_STEP,
            local or _USUAL_SPATIAL[dimension],
            most,
            counted_from,
            goal,
            patience,
        )

    def looseness(self, work: float, share: float) -> float:
        """Return by how much a default tolerance gives way, once a ``share`` of the run is done."""
        lag = work / (self.patience * (_HEAD_START + share))
        return min(max(lag**3, 1.0), max(self.loosest / self.spatial, 1.0))

    def tightened(self, factor: float, at_any_cost: bool) -> "Aim":
        step, spatial = (max(factor * each, _TIGHTEST) for each in (self.step, self.spatial))
        loosest = self.loosest * (factor if at_any_cost else 1.0)
        return replace(self, step=step, spatial=spatial, factor=factor, loosest=loosest)
