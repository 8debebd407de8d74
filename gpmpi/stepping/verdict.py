"""How good a stepped run is, and whether to run it again or to refuse it. All is collective."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.solver.extrapolation import unseen_error
from gpmpi.stepping.aim import Aim
from gpmpi.stepping.march import March
from gpmpi.stepping.sizes import determined

# Of the variation. It is three times a steady run's bound, as the estimate is usually that high.
_REFUSED = 3e-2
_WORTH_A_RUN = 10.0  # Times the usual tolerance. A tolerance that is asked for must be met.
_AIM = 0.3  # Of the tolerance, so that a third run is seldom needed.
_TIGHTENINGS = (3e-3, 0.3)
_PROGRESS = 0.5  # Of the estimate: what a run must bring it below.
_FULL = 0.7  # Of the most points. With so many, a tighter tolerance would only shorten the steps.
_MODEST_WORK = 6.0  # As a march counts it: the most in a run that is worth repeating by default,
_MOST_WORK = 60.0  # or that is repeated rather than refused.
_RESCUED = 1e-2  # The tolerance for such a run.


def estimated_error(march: March) -> Floats:
    """Return each unknown's RMS error. One that floats also has that of any imbalance."""
    level = replace(march.track.level, lost=march.lost)
    moment = march.moment
    assert level.model.evolution is not None
    own = np.hypot(march.errors.whole, unseen_error(level, moment.state))
    imbalances = march.solvability.imbalances(march.track.stepper, moment, march.sizes)
    share = max((abs(each.source) / (each.terms or math.inf) for each in imbalances), default=0.0)
    return np.hypot(own, share * level.variation(moment.state) * ~level.model.evolution.evolving)


def _shares(march: March, sizes: Floats) -> Floats:
    return march.errors.whole / sizes * determined(march.track.level.model)


@dataclass(frozen=True)
class Verdict:
    """The ``first`` aim is tightened by a ``factor``, after a run that ``reached`` some error."""

    first: Aim
    factor: float = 1.0
    reached: float = 0.0

    @property
    def aim(self) -> Aim:
        return self.first.tightened(self.factor, at_any_cost=self.reached > _REFUSED)

    def keys(self) -> dict[str, Any]:
        return {"tightening": self.factor, "reached": self.reached}

    def recalled(self, keys: dict[str, Any]) -> "Verdict":
        return replace(self, factor=keys.get("tightening", 1.0), reached=keys.get("reached", 0.0))

    def again(self, march: March) -> "Verdict | None":
        """Return that of one more run, if errors have built up and that should mend it."""
        goal = self.first.goal
        model = march.track.level.model
        assert model.problem.time is not None
        share = float(_shares(march, march.sizes.scales).max())
        if self.reached and share > _PROGRESS * self.reached:
            return None
        if goal.is_asked:
            is_wanted = share > goal.tolerance
        else:
            keys = model.problem.time
            is_free = model.follows and not (
                self.reached or goal.count or keys.step or keys.tolerance
            )
            is_modest = march.work < (_MODEST_WORK if share < _REFUSED else _MOST_WORK)
            has_room = march.track.level.cloud.count < _FULL * self.first.most
            has_room &= not march.track.is_rough  # A front would need many times the work.
            is_wanted = is_free and is_modest and has_room and share > _WORTH_A_RUN * goal.tolerance
        aim = _AIM * (_RESCUED if share > _REFUSED and not goal.is_asked else goal.tolerance)
        factor = float(np.clip(aim / (share or 1.0), *_TIGHTENINGS))
        return Verdict(self.first, self.factor * factor, share) if is_wanted else None

    def shortfall(self, march: March) -> tuple[str, str] | None:
        """Return the cause and the remedy, if a finished run fails its goal."""
        goal = self.first.goal
        model = march.track.level.model
        assert model.problem.time is not None
        shares = _shares(march, march.sizes.scales if goal.is_asked else march.sizes.heights)
        if goal.is_asked and shares.max() > goal.tolerance:
            opening = f"The tolerance of {goal.tolerance:g} was not met"
            remedy = "Raise points.tolerance, or allow more points with points.max."
        elif shares.max() > _REFUSED and model.follows and not (goal.is_asked or goal.count):
            if model.problem.time.step or model.problem.time.tolerance:
                return None
            opening = "The solution does not settle under refinement"
            remedy = (
                "Give points.tolerance, which allows more points and steps. If it has a shock, add "
                "some viscosity. If it is unstable or chaotic, only its statistics can be right: "
                "give time.tolerance to accept it."
            )
        else:
            return None
        name = model.unknowns[int(shares.argmax())]
        error = f"the estimated error of {name} is {shares.max():.1e} of its variation"
        return f"{opening}: {error}.", remedy
