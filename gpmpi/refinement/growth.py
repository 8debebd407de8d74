"""Meeting a tolerance with points that lie as the user or the method has them. Collective."""

import numpy as np

from gpmpi.geometry.sampling import sample
from gpmpi.progress import Progress
from gpmpi.refinement.cycles import Reached
from gpmpi.refinement.goal import Goal
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.discretise import discretise, with_losses
from gpmpi.solver.forward import checked, climb
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan

_GROWTH = 3  # Of the points, in a round.
_ROOM = 1.25  # Times the points: a smaller budget is not worth another round.
_PROGRESS = 0.7  # Of the estimate: what a round must bring it below.


def grown(level: Level, plan: Plan, goal: Goal, progress: Progress) -> Reached:
    """Solve on the level, and then on ever more points if a tolerance is asked for and missed."""
    model = level.model
    conservation = Conservation.of(model, plan)
    level = with_losses(level)
    share = np.inf
    while True:
        climbed = climb(level, plan, progress, conservation)
        if not goal.is_asked or model.region.is_cloud:
            return Reached(climbed, plan)
        if climbed.error is None:
            climbed = checked(climbed, plan, progress)
        before, share = share, climbed.share
        count = level.cloud.count
        is_stuck = share > _PROGRESS * before
        if share <= goal.tolerance or _ROOM * count > goal.most or is_stuck:
            return Reached(climbed, plan, None, is_stuck)
        keys = model.problem.points.scaled(min(_GROWTH * count, goal.most), model.dimension)
        samples = sample(level.comm, model.region, keys, model.density, model.selectors)
        level = discretise(level.comm, model, plan, samples)
