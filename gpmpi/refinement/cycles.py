"""Solve, estimate, move the points, and again, until the goal is met. All is collective."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.inputs.problem import USUAL_COUNT
from gpmpi.parallel.collective import largest
from gpmpi.progress import Progress
from gpmpi.refinement.goal import USUAL_TOLERANCE, Goal
from gpmpi.refinement.indicator import Indicator
from gpmpi.refinement.placement import Placed, Placer
from gpmpi.solver.approach import Approach
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.discretise import with_losses
from gpmpi.solver.floating import NoSolution, check_compatible
from gpmpi.solver.forward import Climb, Refined, climb, final_rule, solve_level, whole_error
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan

_STARTER = 625  # Even points, whose solution starts a nonlinear problem on the first graded ones.
_FIRST_OF_A_COUNT = 3  # With a count, the first cycle has so many times fewer points, or more.
_LEAST_GROWTH = 1.6  # Of the points, in a cycle. With less, two cycles would share their error.
_MOST_GROWTH = 3.0
_COARSEST = 0.92  # Of the spacing, so that a cycle's change shows the error everywhere.
_COARSEST_FOR_A_COUNT = 1.6
_WORTH_MOVING = 3.0  # The least gain for which a given count of points is placed again.
_MOST_MOVES = 3
_ROOM = 1.25  # Times the points: a smaller budget is not worth another cycle.
_WITHIN = 0.96  # Of the most points, since their number is foreseen only to a few per cent.
_SAFETY = 2.0  # The error may contract so many times less than the indicator does.
_FASTEST_CREDIBLE = 0.15  # The error, as a share of the change from the cycle before,
_SLOWEST = 2.0  # and the most that it is taken to be.
_AIM = 0.5  # Of the tolerance, so that one more cycle is seldom needed for a near miss.
_PATIENCE = 3  # Cycles in which the estimate must fall,
_PROGRESS = 0.5  # to this share.
_SMOOTH = 3.0  # A solution is smooth if moving its points would gain less than this,
_EVEN = 8.0  # and if their spacing varies by less than this.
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
    """``likely`` is the best guess at the relative error, where the estimate errs on the high side."""

    placed: Placed
    plan: Plan
    climbed: Climb
    indicator: Indicator
    share: float  # The estimate, relative to the variation, for the worst unknown or output.
    likely: float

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
        self._placer = Placer(even, plan)
        self._conservation = Conservation.of(even.model, plan)
        self._approach = Approach(None, progress, persists=True)

    def _assessed(self, placed: Placed, plan: Plan, climbed: Climb, last: _Cycle | None) -> _Cycle:
        fine = climbed.fine
        indicator = self._placer.indicator(placed, fine)
        optimism = _FASTEST_CREDIBLE
        if last is not None and fine.moved is not None:
            contraction = indicator.norm() / last.indicator.norm()
            left = contraction / max(1 - contraction, np.finfo(float).tiny)
            factor = float(np.clip(_SAFETY * left, _FASTEST_CREDIBLE, _SLOWEST))
            climbed = climbed._replace(error=factor * fine.moved)
            optimism = min(left / factor, 1.0)
        share = np.inf
        if climbed.error is not None:
            share = float(fine.shares(whole_error(fine, climbed.error)).max())
            self._progress.say(f"  estimated error {share:.1e} of the variation")
            if share <= self._goal.tolerance and not self._goal.count:
                share = max(share, self._watch(climbed))
        return _Cycle(placed, plan, climbed, indicator, share, share * optimism)

    def _solved(self, placed: Placed, plan: Plan, start: Refined | None) -> Refined:
        level = with_losses(placed.level)
        rule = final_rule(plan, level.cloud.count, start is not None)
        approach = self._approach
        if start is None and plan.guess is not None:
            approach = Approach(plan.guess, self._progress, persists=True)
        return solve_level(level, start, plan, rule, self._progress, approach, self._conservation)

    def _on_even_points(self) -> _Cycle:
        placed = self._placer.even
        climbed = climb(with_losses(placed.level), self._plan, self._progress, self._conservation)
        return self._assessed(placed, self._plan, climbed, None)

    def _starter(self) -> Refined | None:
        """Return a rough solution on even points, which Gauss-Newton finds more surely there."""
        if not self._even.is_linear and self._plan.guess is None:
            with suppress(ConvergenceError):
                return climb(self._even.coarsened(_STARTER), self._plan, self._progress, None).fine
        return None

    def _on_graded_points(self) -> _Cycle:
        goal = self._goal
        most = round(goal.most / _LEAST_GROWTH)
        count = self._even.cloud.count
        if goal.count:
            most = goal.count // 2
            count = min(goal.count // _FIRST_OF_A_COUNT, USUAL_COUNT)
        placed = self._placer.first(min(count, most), most)
        fine = self._solved(placed, self._plan, self._starter())
        return self._assessed(placed, self._plan, Climb(fine, [], None), None)

    def _order_for(self, last: _Cycle) -> Plan:
        """Return the plan, of a higher order if the solution is smooth and far from the goal."""
        plan = last.plan
        spacing = last.placed.spacing
        comm = self._even.comm
        is_even = largest(comm, spacing) < _EVEN * -largest(comm, -spacing)
        if self._goal.count or not is_even or last.share > USUAL_TOLERANCE or last.gain > _SMOOTH:
            return plan
        for _ in range(2 if last.share > _FAR * self._goal.tolerance else 1):
            plan = plan.smoother() or plan
        return plan

    def _following(self, last: _Cycle) -> _Cycle:
        goal = self._goal
        plan = self._order_for(last)
        if goal.count:
            count = min(goal.count, round(_MOST_GROWTH * _LEAST_GROWTH * last.count))
            wanted = last.indicator.for_count(count, _COARSEST_FOR_A_COUNT)
            placed = self._placer.following(last.placed, wanted, count, count)
        else:
            # The next estimate will be a share of the error that there is now.
            excess = _FASTEST_CREDIBLE * last.likely / (_AIM * goal.tolerance)
            order = min(kernel.nu for kernel in plan.kernels)
            growth = excess ** (self._even.model.dimension / order) if plan is last.plan else 0.0
            growth = np.clip(growth if last.share < np.inf else 0.0, _LEAST_GROWTH, _MOST_GROWTH)
            wanted = last.indicator.for_count(min(growth * last.count, goal.most), _COARSEST)
            placed = self._placer.following(last.placed, wanted, 0, round(_WITHIN * goal.most))
        fine = self._solved(placed, plan, last.climbed.fine)
        coarser = [*last.climbed.coarser[-1:], last.climbed.fine]
        check_compatible(fine.level, fine.limit, [each.state.constants for each in coarser])
        return self._assessed(placed, plan, Climb(fine, coarser, None), last)

    def _is_stuck(self, cycles: list[float], last: _Cycle) -> bool:
        fine = last.climbed.fine
        if last.climbed.error is not None:
            rounding = fine.shares(whole_error(fine, 0 * last.climbed.error)).max()
            if rounding > max(self._goal.tolerance, _PROGRESS * last.share) and not fine.level.lost:
                return True
        has_stalled = len(cycles) > _PATIENCE and last.share > _PROGRESS * cycles[-1 - _PATIENCE]
        return has_stalled and last.count > self._goal.modest

    def _goes_on(self, last: _Cycle, moves: int) -> bool:
        goal = self._goal
        if not goal.count:
            has_room = _ROOM * last.count <= goal.most or last.climbed.error is None
            return last.share > goal.tolerance and has_room
        if _ROOM * last.count <= goal.count and last.placed.level.is_refined:
            return True
        return last.share > goal.tolerance and moves < _MOST_MOVES and last.gain > _WORTH_MOVING

    def __call__(self) -> Reached:
        """Raises ConvergenceError if there is no solution on the first points."""
        last = self._on_even_points() if self._placer.is_plain else self._on_graded_points()
        shares = [last.share]
        moves = 0  # Of a given count of points, once they are all in use.
        is_stuck = False
        while self._goes_on(last, moves) and not is_stuck:
            moves += _ROOM * last.count > self._goal.most
            try:
                last = self._following(last)
            except NoSolution:
                raise
            except ConvergenceError:
                if last.climbed.error is None:
                    raise
                self._progress.say("  did not converge there; keeping the solution before")
                is_stuck = True
                break
            shares.append(last.share)
            is_stuck = self._is_stuck(shares, last)
        return Reached(last.climbed, last.plan, last.indicator.worst_place(), is_stuck)
