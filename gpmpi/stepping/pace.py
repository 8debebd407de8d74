"""The length of each step: a given one, or one that meets a tolerance. All is collective."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.errors import ConvergenceError
from gpmpi.inputs.problem import Time
from gpmpi.solver.failures import NewtonFailure
from gpmpi.stepping.moment import Moment
from gpmpi.stepping.sizes import Sizes, extents
from gpmpi.stepping.stepper import SAME_LENGTH, Attempt, Stepper
from gpmpi.stepping.timetable import Leg, Timetable

_OUTPACED_TOLERANCE = 1e-5  # For a fixed step, where the data or the solution are too fast for it.
_TO_OPEN = 1e-3  # For the first step of a flow,
_AT_A_SWITCH = 1e-2  # and for one after a switch, which is no longer than the step before.
_STAGE_SHARE = 0.01  # Of a step's error, for each stage. Slopes magnify what a stage leaves.
_FIXED_STAGE_TOLERANCES = (1e-11, 1e-5)  # A fixed step may be far more accurate than any default.
_UNSEEN_SHARE = 1e-6  # Its error, until one has been taken.

_CAUTION = 0.85  # Of the step that would just meet the tolerance.
_MOST_SHRINKING = 0.03
_MOST_GROWTH = 5.0
# By dimension, since a new length costs a new factorisation: the least that the step grows by,
_WORTH_GROWING = {1: 1.3, 2: 1.6, 3: 2.0}
_WORTH_SHRINKING = 0.75  # and what it shrinks to once its error is
_NEARLY = 0.8  # this share of the tolerance.
_AFTER_A_FAILURE = 0.3
_CLEARLY = 0.6  # Of a step. An error in time would fall to a tenth,
_UNMOVED = 0.5  # and one that stays above this share has another cause.
_FEWEST_STEPS = 6  # Between two switches, so that a polynomial in time can follow the solution.
_EVENED = 10  # Steps. With no more left in a leg, they are made equal.
_SHORTEST = 1e-11  # Of the time since a start. A step that must be shorter has collapsed,
_WITHIN_A_PULSE = 1e-4  # unless it is longer than this share of the data's briefest change.
_EARLY = 1e-8  # Of the run: the least that counts as that time.
_FEWEST_ULPS = 16  # Of the time, in a step.

_SUDDEN = 1.1  # Growth of the size in one step, beyond which it is no guide to its future.
_LOOK_AHEAD = 10  # Legs of the timetable, which is enough to cross a pulse.
_LONG_STEPS = (0.13, 0.41, 1.0)  # Of the run: where they end, out of step with round periods.
_TRUSTED = 0.3  # Of the size that long backward Euler steps foresee,
_ROUGHLY = 1e-2  # which are solved to this share.


class Advance(NamedTuple):
    """The ``moment`` after a step, the ``sizes`` with it, and its error as a ``share`` of those."""

    moment: Moment
    sizes: Sizes
    share: float


class Pace:
    """Chooses the steps of a run, on whichever points. ``stage_tolerance`` may be the user's."""

    def __init__(self, keys: Time, timetable: Timetable, stage_tolerance: float | None) -> None:
        self._keys = keys
        self._timetable = timetable
        self._stage_tolerance = stage_tolerance
        self._last_share = _UNSEEN_SHARE

    def stage_tolerance(self, tolerance: float) -> float:
        """Return the share of the sizes that a stage may leave, in steps to this tolerance."""
        if self._keys.step:
            tightest, loosest = _FIXED_STAGE_TOLERANCES
            own = min(max(_STAGE_SHARE * self._last_share, tightest), loosest)
            return self._stage_tolerance or own
        return self._stage_tolerance or _STAGE_SHARE * tolerance

    def foreseen(self, stepper: Stepper, moment: Moment, sizes: Sizes) -> Sizes:
        """Return the sizes of a solution that grows from next to nothing, by backward Euler steps.

        Beside its own size so far, the foot of a pulse would be followed as closely as its peak.
        """
        time = moment.clock.time
        state, values = moment.state, moment.values
        goals = [self._keys.end * share for share in _LONG_STEPS]
        future = sizes
        stepper.aim_at(_ROUGHLY, sizes.scales)
        for _ in range(_LOOK_AHEAD):
            goal = next((goal for goal in goals if goal > time), None)
            if goal is None:
                break
            until = self._timetable.leg(time, goal).until
            # Over a long step an instability gives any size.
            if until == goal and sizes.have_varied:
                break
            rate = 1 / (until - time)
            try:
                state = stepper.stages.solve(state, (time + until) / 2, rate, values)
            except NewtonFailure:
                break
            values, _ = stepper.values_and_slopes(state, rate, values)
            future = future.including(extents(stepper.level, state))
            time = until
        trusted = _TRUSTED * future.variations_and_ranges * sizes.evolving
        return replace(sizes, foreseen=np.maximum(sizes.foreseen, trusted))

    def _refuse_collapse(self, time: float, step: float) -> None:
        reached = max(time - self._timetable.span(time)[0], _EARLY * self._keys.end)
        shortest = min(_SHORTEST * reached, _WITHIN_A_PULSE * self._timetable.briefest)
        if step < max(shortest, _FEWEST_ULPS * math.ulp(time)):
            raise ConvergenceError(f"the step fell to {step:.1e}")

    def _within(self, wanted: float, time: float, leg: Leg) -> float:
        """Return a step near the wanted one that leaves no sliver of the leg."""
        room = leg.until - time
        count = math.ceil(room / wanted * (1 - SAME_LENGTH))
        return room / count if count <= _EVENED else wanted

    def _following(self, stepper: Stepper, step: float, wanted: float, excess: float) -> float:
        """Return the step to want next, after one with this share of the allowed error."""
        if excess > _NEARLY:
            return _WORTH_SHRINKING * step
        growth = self._growth(stepper, excess)
        if growth < _WORTH_GROWING[min(stepper.level.model.dimension, 3)]:
            return min(wanted, max(growth, 1.0) * step)
        return max(wanted, growth * step) if growth == _MOST_GROWTH else growth * step

    def _growth(self, stepper: Stepper, excess: float) -> float:
        growth = _CAUTION * (excess or sys.float_info.min) ** (-1 / stepper.scheme.error_order)
        return min(max(growth, _MOST_SHRINKING), _MOST_GROWTH)

    def _advance(
        self, stepper: Stepper, attempt: Attempt, sizes: Sizes, leg: Leg, following: float
    ) -> Advance:
        self._last_share = math.hypot(*(attempt.errors / sizes.scales))
        moment = stepper.accepted(attempt, leg, following)
        return Advance(moment, sizes, self._last_share)

    def _adapted(
        self, stepper: Stepper, moment: Moment, sizes: Sizes, leg: Leg, tolerance: float
    ) -> Advance:
        time = moment.clock.time
        began, ends = self._timetable.span(time)
        wanted = min(moment.clock.step, (min(ends, self._keys.end) - began) / _FEWEST_STEPS)
        stage_tolerance = self._stage_tolerance or _STAGE_SHARE * tolerance
        if stepper.opens(moment):  # Its estimate is mostly the impulse that starts the flow.
            tolerance = max(tolerance, _AT_A_SWITCH if time else _TO_OPEN)
        looked_ahead = has_failed = False
        longest = None  # The first attempt with about the latest excess, that, and its extents.
        while True:
            step = self._within(wanted, time, leg)
            stepper.aim_at(stage_tolerance, sizes.scales)
            try:
                attempt = stepper.attempt(moment, step, leg)
            except NewtonFailure:
                has_failed = True
                wanted = _AFTER_A_FAILURE * step
                self._refuse_collapse(time, wanted)
                continue
            reached = extents(stepper.level, attempt.moment.state)
            if not looked_ahead and sizes.including(reached).whole > _SUDDEN * sizes.whole:
                looked_ahead = True
                sizes = self.foreseen(stepper, moment, sizes)
            excess = math.hypot(*(attempt.errors / sizes.including(reached).scales)) / tolerance
            # The first step away from nothing has no size to compare with.
            if excess <= 1 or (sizes.whole == 0 and step <= SAME_LENGTH * (leg.until - time)):
                break
            if longest is None or not _UNMOVED < excess / longest[1] < 1 / _UNMOVED:
                longest = (attempt, excess, reached)
            if step < _CLEARLY * longest[0].step and stepper.stages.has_pressures:
                # It is no error in time, but what moving or filtering left of a constraint.
                attempt, _, reached = longest
                return self._advance(stepper, attempt, sizes.including(reached), leg, attempt.step)
            wanted = step * min(self._growth(stepper, excess), _WORTH_SHRINKING)
            self._refuse_collapse(time, wanted)
        following = self._following(stepper, step, wanted, excess)
        following = min(following, wanted) if has_failed or stepper.opens(moment) else following
        return self._advance(stepper, attempt, sizes.including(reached), leg, following)

    def _fixed(
        self, stepper: Stepper, moment: Moment, sizes: Sizes, goal: float, length: float
    ) -> Advance:
        time = moment.clock.time
        margin = 10 * SAME_LENGTH
        mark = (math.floor(time / length + margin) + 1) * length
        is_whole = abs((mark - time) / length - 1) < SAME_LENGTH
        is_recovering = not is_whole and moment.clock.step < length
        if not (is_recovering or self._timetable.outpaces(time, length)):
            leg = self._timetable.leg(time, goal)
            # A whole step is the same to the bit, so that a linear problem keeps its matrix.
            step = length if is_whole else mark - time
            room = leg.until - time
            stepper.aim_at(self.stage_tolerance(0.0), sizes.scales)
            try:
                attempt = stepper.attempt(
                    moment, step if step < room * (1 + SAME_LENGTH) else room, leg
                )
                sizes = sizes.including(extents(stepper.level, attempt.moment.state))
                return self._advance(stepper, attempt, sizes, leg, length)
            except NewtonFailure:
                moment = moment._replace(clock=moment.clock._replace(step=_AFTER_A_FAILURE * step))
        leg = self._timetable.leg(time, mark if mark < goal - margin * length else goal)
        return self._adapted(stepper, moment, sizes, leg, _OUTPACED_TOLERANCE)

    def __call__(
        self, stepper: Stepper, moment: Moment, sizes: Sizes, goal: float, tolerance: float
    ) -> Advance:
        """Take one step, no further than ``goal`` and over no change in the data.

        Raises ConvergenceError if no step can be taken.
        """
        if self._keys.step:
            return self._fixed(stepper, moment, sizes, goal, self._keys.step)
        leg = self._timetable.leg(moment.clock.time, goal)
        return self._adapted(stepper, moment, sizes, leg, tolerance)
