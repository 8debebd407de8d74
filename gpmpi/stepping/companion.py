"""A second run on fewer points and with longer steps. All is collective.

The error of a run is a share of its difference from this one. That covers the sampling of the data,
and whatever errors build up or die away.
"""

from functools import cached_property

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.prediction import Interpolation
from gpmpi.solver.failures import NewtonFailure
from gpmpi.stepping.moment import Moment
from gpmpi.stepping.timetable import Timetable
from gpmpi.stepping.track import Track

# Of the difference. With 1.28 times the spacing, an error of order 4 is this share of it,
SHARE = 0.6
SLOW_SHARE = 1.5  # and one of order 2 is this.
_MOST_HALVINGS = 4  # Of a step that fails.


class Companion:
    """It is at this ``moment`` on its own ``track``, beside the run's ``main`` one."""

    def __init__(self, track: Track, moment: Moment, main: Track, timetable: Timetable) -> None:
        self.track = track
        self.moment = moment
        self.main = main
        self._timetable = timetable

    def start(self, step: float, goal: float, scales: Floats) -> None:
        """Find the slopes at time 0 or at a switch, as the run did before a step so long."""
        clock = self.moment.clock._replace(step=step)
        leg = self._timetable.leg(clock.time, goal)
        self.moment = self.track.stepper.start(self.moment._replace(clock=clock), leg, scales)

    def _step_to(self, time: float, halvings: int = 0, is_alike: bool = False) -> None:
        stepper = self.track.stepper
        now = self.moment.clock.time
        leg = self._timetable.leg(now, time)._replace(until=time)
        try:
            attempt = stepper.attempt(self.moment, time - now, leg)
            if is_alike:  # The run has made the same error, which the difference would not show.
                attempt.moment.values[:] += attempt.error / SHARE
            self.moment = stepper.accepted(attempt, leg, 0.0)
        except NewtonFailure:
            if halvings == _MOST_HALVINGS:
                raise
            self._step_to((now + time) / 2, halvings + 1)
            self._step_to(time, halvings + 1)

    def catch_up(self, times: list[float], tolerance: float, scales: Floats) -> None:
        """Go where the run's steps to these ``times`` went: in two steps for three, or else in one.

        The stages are solved as by ``Stepper.aim_at``. Raises NewtonFailure if that fails.
        """
        self.track.stepper.aim_at(tolerance, scales)
        if len(times) == 3:
            self._step_to((times[0] + times[1]) / 2)
        self._step_to(times[-1], is_alike=len(times) == 1)

    @cached_property
    def _from_the_run(self) -> Interpolation:
        main = self.main
        cloud = self.track.level.cloud
        return Interpolation(
            main.level.cloud, cloud.coordinates, cloud.zones, main.smoothest, main.plan.reach
        )

    def difference(self, moment: Moment) -> Floats:
        """Return each unknown's RMS difference from the run's moment at this time."""
        theirs = self._from_the_run(self.main.values(moment))[:, 0]
        differences = theirs - self.track.values(self.moment)
        return self.track.level.rms(np.nan_to_num(differences, nan=np.inf))
