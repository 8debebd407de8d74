"""The least spacings of a stepped run. Finer points would cost far more than they gain."""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.inputs.problem import Time
from gpmpi.refinement.indicator import in_steps
from gpmpi.stepping.aim import Aim
from gpmpi.stepping.moment import Moment
from gpmpi.stepping.rates import spreads
from gpmpi.stepping.timetable import Timetable
from gpmpi.stepping.track import Track

# By dimension, each of these.
_DEPTH = {1: 1e-3, 2: 2e-3, 3: 0.05}  # Of the domain, times the root of the tolerance.
_DRY = {1: 6e-4, 2: 0.012, 3: 0.04}  # Of the domain, if diffusion vanishes.
_CROSSINGS = {1: 1500, 2: 400, 3: 60}  # Spacings that a front may cross, since each costs a step.
_DEARER = {1: 6.0, 2: 3.0, 3: 2.0}  # Times fewer for a rough one, which needs Newton's method.
# A jump that the points sample leaves an error of this times (h/w)^((d + 1)/2), once it has
# diffused over the distance w.
_SAMPLING = {1: 0.01, 2: 0.002, 3: 0.004}

_SETTLED = 8.0  # Spacings. Once diffusion has covered so many, what is still rough will last.
_FADED = 0.1  # Of the floor at a start. Below this it is dropped.
_SOONEST = 1e-3  # Of the time from which errors count: the least that a switch is given.


class Floors:
    """In a domain with this longest ``side``, no spacing is ever below the ``depth``."""

    def __init__(
        self, keys: Time, aim: Aim, timetable: Timetable, side: float, dimension: int
    ) -> None:
        self._keys = keys
        self._aim = aim
        self._timetable = timetable
        self._side = side
        self._dimension = dimension
        self.depth = _DEPTH[dimension] * side * aim.spatial**0.5
        self.when_dry = max(_DRY[dimension] * aim.factor * side, self.depth)
        self._spreads: tuple[Track, Floats] | None = None

    def while_settling(self, track: Track, moment: Moment) -> Floats | None:
        """Return those below which what is rough at a start diffuses before it counts. Collective.

        There are none once the start is long past.
        """
        time = moment.clock.time
        began, _ = self._timetable.span(time)
        every = self._keys.save_every or self._keys.end
        span = min(self._aim.counted_from, every - began % every)
        span = max(span, _SOONEST * self._aim.counted_from)
        share = (self._aim.spatial / _SAMPLING[self._dimension]) ** (2 / (self._dimension + 1))
        fading = 1 / (1 + ((time - began) / span / (_SETTLED * share) ** 2) ** 2)
        if fading < _FADED:
            return None
        if self._spreads is None or self._spreads[0] is not track:
            amplitudes = np.array([kernel.amplitude for kernel in track.kernels])
            at = self._timetable.leg(time, self._keys.end).clamp(time)
            lengths = spreads(track.level, amplitudes, moment, at, span)
            self._spreads = (track, track.gauge.smoothed(lengths).clip(self.depth, self._side))
        return np.minimum(in_steps(fading * share * self._spreads[1]), track.placed.spacing)

    def of_fronts(
        self, velocities: Floats, time: float, looseness: float, is_rough: bool
    ) -> Floats:
        """Return those below which fronts would cross too many points."""
        travel = np.linalg.norm(velocities, axis=1) * (time * self._keys.end) ** 0.5
        crossings = _CROSSINGS[self._dimension] / self._aim.factor / looseness**0.25
        crossings /= _DEARER[self._dimension] if is_rough else 1.0
        return in_steps(travel.clip(self.depth, self._side) / crossings)
