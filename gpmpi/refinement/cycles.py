"""Solve, estimate, move the points, and again, until the goal is met. All is collective."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.inputs.problem import USUAL_COUNT
from gpmpi.progress import Progress
from gpmpi.refinement.assessment import Assessment
from gpmpi.refinement.goal import USUAL_TOLERANCE, WORST_ACCEPTED, Goal, shares_of_the_rise
from gpmpi.refinement.indicator import Indicator
from gpmpi.refinement.placement import Placed, Placer
from gpmpi.solver.approach import Approach
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.defect import check_defect
from gpmpi.solver.discretise import with_losses
from gpmpi.solver.extrapolation import whole_error
from gpmpi.solver.floating import NoSolution, check_compatible
from gpmpi.solver.forward import Climb, climb, final_rule, rough_rule, solve_level
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.solved import Refined

_STARTER = 625  # Even points, whose solution starts a nonlinear problem on the first graded ones.
_LABOURED = 10  # Steps there. With more, those points are too few to give a good start.
_FIRST_OF_A_COUNT = 4  # With a count, the first cycle has so many times fewer points, or more.
_LEAST_GROWTH = 1.6  # Of the points, in a cycle. With less, two cycles would share their error.
_MOST_GROWTH = 3.0
_COARSEST = 0.92  # Of the spacing, so that a cycle's change shows the error everywhere.
_COARSEST_FOR_A_COUNT = 1.6
_WORTH_MOVING = 3.0  # The least gain for which a given count of points is placed again.
_MOST_MOVES = 3
_ROOM = 1.5  # Times the points: a smaller budget is not worth another cycle,
_SHORT = 1.25  # and with this many fewer than a count, it is not yet reached.
_WITHIN = 0.96  # Of the most points, since their number is foreseen only to a few per cent.
_USUALLY_LEFT = 0.15  # The next estimate, as a share of the error that there is now.
_AIM = 0.5  # Of the tolerance, so that one more cycle is seldom needed for a near miss.
_PATIENCE = 3  # Cycles in which the estimate must fall,
_PROGRESS = 0.5  # to this share.
_STILL_GAINS = 0.2  # Of the error of the deepest tips: what finer points around them would leave.
_FOR_OUTPUTS = 0.65  # Of a modest budget, once only outputs call for more points.
_TELLING_GROWTH = 3.5  # Of the points, over which the defect of a true solution falls.
# Times the points up to which the direct solver is used. Multigrid is slower on graded ones,
_GRADED_REUSE = 5  # and each balance row needs a solve of its own.
_SMOOTH = 3.0  # A solution is smooth if moving its points would gain less than this.
_FAR = 100.0  # Times the tolerance. From there the order rises by two steps at once.

# Given a solution and its error, it returns the worst share by which an output may be off.
type Watch = Callable[[Climb], float]


class Reached(NamedTuple):
    """The best solution, with the error that levels show. Its ``trouble`` is worst at a place."""

    climbed: Climb
    plan: Plan
    trouble: Floats | None = None
    is_stuck: bool = False  # Whether more points had stopped helping.


@dataclass(frozen=True)
class _Cycle:
    placed: Placed
    plan: Plan
    climbed: Climb
    assessment: Assessment
    share: float  # The estimate, relative to the variation, for the worst unknown or output.

    @property
    def indicator(self) -> Indicator:
        return self.assessment.indicator

    @property
    def count(self) -> int:
        return self.placed.level.cloud.count

    @property
    def gain(self) -> float:
        """By how much the error would fall if as many points were placed where they are needed."""
        wanted = self.indicator.for_count(self.count, _COARSEST_FOR_A_COUNT)
        return self.indicator.norm() / self.indicator.norm(wanted)


class Refinement:
    """Call it for the best solution that the ``goal`` allows, starting from ``even`` points."""

    def __init__(
        self, even: Level, plan: Plan, goal: Goal, progress: Progress, watch: Watch
    ) -> None:
        self._even = even
        self._plan = plan
        self._goal = goal
        self._progress = progress
        self._watch = watch
        self._can_move = True  # Unless a given count is too few to grade.
        self._placer = Placer(even, plan)
        self._may_stay_even = goal.count is not None and not self._placer.has_features
        self._conservation = Conservation.of(even.model, plan)
        self._approach = Approach(None, progress, persists=True)

    def _assessed(self, placed: Placed, plan: Plan, climbed: Climb, last: _Cycle | None) -> _Cycle:
        indicator = self._placer.indicator(placed, climbed.fine)
        if last is None:
            assessment = Assessment(indicator, climbed.error)
        else:
            assessment = last.assessment.following(climbed.fine, indicator)
        climbed = climbed._replace(error=assessment.error)
        share = climbed.share
        if climbed.error is not None:
            self._progress.say(f"  estimated error {share:.1e} of the variation")
            if share <= self._goal.tolerance and not self._goal.count:
                share = max(share, self._watch(climbed))
        return _Cycle(placed, plan, climbed, assessment, share)

    def _solved(self, placed: Placed, plan: Plan, start: Refined | None) -> Refined:
        level = with_losses(placed.level)
        rule = final_rule(plan, level.cloud.count, start is not None)
        approach = self._approach
        if start is None and plan.guess is not None:
            approach = Approach(plan.guess, self._progress, persists=True)
        if level.model.dimension == 2 or (self._conservation and self._conservation.holds):
            plan = replace(plan, study=replace(plan.study, reuse=_GRADED_REUSE))
        return solve_level(level, start, plan, rule, self._progress, approach, self._conservation)

    def _on_even_points(self) -> _Cycle:
        placed = self._placer.even
        climbed = climb(with_losses(placed.level), self._plan, self._progress, self._conservation)
        return self._assessed(placed, self._plan, climbed, None)

    def _trial(self) -> Climb | None:
        """Return a solution on a few even points, if it is needed and can be found.

        Gauss-Newton reaches one more surely there. It may also show that the corners are harmless.
        """
        even = self._even
        climbed = partial(climb, plan=self._plan, progress=self._progress)
        trial = None
        with suppress(ConvergenceError):
            if self._may_stay_even:
                return climbed(even.coarsened(USUAL_COUNT), conservation=copy(self._conservation))
            if not even.is_linear and self._plan.guess is None:
                trial = climbed(even.coarsened(_STARTER), conservation=None)
                if len(trial.fine.outcome.strides) > _LABOURED:
                    level = even.coarsened(USUAL_COUNT)
                    rule = rough_rule(self._plan, USUAL_COUNT)
                    finer = solve_level(level, trial.fine, self._plan, rule, self._progress)
                    trial = Climb(finer, [], None)
        return trial

    def _first(self) -> _Cycle:
        goal = self._goal
        if self._placer.is_plain:
            return self._on_even_points()
        most = round(goal.most / _LEAST_GROWTH)
        count = min(self._even.cloud.count, round(most / _LEAST_GROWTH))
        if goal.count:
            count = min(goal.count // _FIRST_OF_A_COUNT, USUAL_COUNT)
        placed = self._placer.first(count, most)
        if placed is None:
            self._can_move = False
            return self._on_even_points()
        trial = self._trial()
        if trial is not None and self._may_stay_even and trial.share <= goal.tolerance:
            return self._on_even_points()
        plan = self._plan
        # A high order overshoots at an edge that the points can never resolve.
        if self._placer.has_edges and self._even.model.order(self._even.model.equations) <= 2:
            plan = plan.rougher()
        fine = self._solved(placed, plan, trial and trial.fine)
        return self._assessed(placed, plan, Climb(fine, [], None), None)

    def _order_for(self, last: _Cycle) -> Plan:
        """Return the plan, of a higher order if the solution is smooth and far from the goal."""
        plan = last.plan
        is_even = last.indicator.is_even
        if self._goal.count or not is_even or last.share > USUAL_TOLERANCE or last.gain > _SMOOTH:
            return plan
        for _ in range(2 if last.share > _FAR * self._goal.tolerance else 1):
            plan = plan.smoother() or plan
        return plan

    def _budget(self, last: _Cycle) -> int:
        """Return the most points. A modest budget is stretched for a result that would fail."""
        goal = self._goal
        error = last.climbed.error
        if last.climbed.share <= goal.tolerance and goal.most == goal.modest and not goal.is_asked:
            return round(_FOR_OUTPUTS * goal.most)
        if error is None or shares_of_the_rise(last.climbed.fine, error).max() <= WORST_ACCEPTED:
            return goal.most
        return goal.utmost

    def _following(self, last: _Cycle) -> _Cycle:
        goal = self._goal
        plan = self._order_for(last)
        if goal.count:
            count = min(goal.count, round(_MOST_GROWTH * _LEAST_GROWTH * last.count))
            coarsest = _COARSEST_FOR_A_COUNT
        else:
            excess = _USUALLY_LEFT * last.assessment.likely * last.share / (_AIM * goal.tolerance)
            order = min(kernel.nu for kernel in plan.kernels)
            growth = excess ** (self._even.model.dimension / order) if plan is last.plan else 0.0
            growth = np.clip(growth if last.share < np.inf else 0.0, _LEAST_GROWTH, _MOST_GROWTH)
            count = min(round(growth * last.count), self._budget(last))
            coarsest = _COARSEST
        most = round(_WITHIN * self._budget(last))
        placed = self._placer.following(last.placed, last.indicator, count, coarsest, most)
        fine = self._solved(placed, plan, last.climbed.fine)
        coarser = [*last.climbed.coarser[-1:], last.climbed.fine]
        check_compatible(fine.level, fine.limit, [each.state.constants for each in coarser])
        return self._assessed(placed, plan, Climb(fine, coarser, None), last)

    def _is_stuck(self, cycles: list[float], last: _Cycle) -> bool:
        fine = last.climbed.fine
        if last.climbed.error is not None:
            lasting = np.zeros_like(last.climbed.error) + _STILL_GAINS * last.assessment.lasting
            floor = fine.shares(whole_error(fine, lasting)).max()
            if floor > max(self._goal.tolerance, _PROGRESS * last.share) and not fine.level.lost:
                return True
        has_stalled = len(cycles) > _PATIENCE and last.share > _PROGRESS * cycles[-1 - _PATIENCE]
        return has_stalled and last.count > self._goal.modest

    def _check_exists(self, last: _Cycle, earlier: Refined) -> None:
        """Least squares gives a nonlinear problem a false solution, which settles only slowly."""
        if not self._even.is_linear and last.share > USUAL_TOLERANCE:
            check_defect(last.climbed.fine, earlier)

    def _goes_on(self, last: _Cycle, moves: int) -> bool:
        goal = self._goal
        if not goal.count:
            has_room = _ROOM * last.count <= self._budget(last) or last.climbed.error is None
            return last.share > goal.tolerance and has_room
        if _SHORT * last.count <= goal.count and last.placed.level.is_refined:
            return True
        may_move = self._can_move and moves < _MOST_MOVES
        return may_move and last.share > goal.tolerance and last.gain > _WORTH_MOVING

    def __call__(self) -> Reached:
        """Raises ConvergenceError if there is no solution on the first points."""
        last = self._first()
        shares = [last.share]
        moves = 0  # Of a given count of points, once they are all in use.
        is_stuck = False
        earlier = last.climbed.fine
        while self._goes_on(last, moves) and not is_stuck:
            moves += _SHORT * last.count > self._goal.most
            try:
                following = self._following(last)
            except NoSolution:
                raise
            except ConvergenceError:
                if last.climbed.error is None:
                    raise
                self._progress.say("  did not converge there; keeping the solution before")
                is_stuck = True
                break
            if moves and self._goal.count and following.share > last.share:
                break
            last = following
            shares.append(last.share)
            if last.count > _TELLING_GROWTH * earlier.level.cloud.count:
                self._check_exists(last, earlier)
                earlier = last.climbed.fine
            is_stuck = self._is_stuck(shares, last)
        return Reached(last.climbed, last.plan, last.indicator.worst_place(), is_stuck)
