"""Step after step, on points that follow the solution and beside a companion. All is collective."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.sparsity import local_spacing
from gpmpi.refinement.placement import SPACING_BIAS, Placed
from gpmpi.results.snapshot import Snapshot
from gpmpi.solver.discretise import with_losses
from gpmpi.solver.elimination import eliminate
from gpmpi.solver.failures import BadStart
from gpmpi.stepping.aim import Aim
from gpmpi.stepping.companion import SHARE, SLOW_SHARE, Companion
from gpmpi.stepping.degeneracy import Diffusivities
from gpmpi.stepping.following import Follower, Request
from gpmpi.stepping.moment import Clock, Moment
from gpmpi.stepping.outfit import Outfit, as_laid
from gpmpi.stepping.pace import Advance, Pace
from gpmpi.stepping.residuals import Residuals
from gpmpi.stepping.sizes import OF_A_HEIGHT, Sizes, determined, extents
from gpmpi.stepping.solvability import Solvability
from gpmpi.stepping.stage import iteration_cost
from gpmpi.stepping.timetable import Timetable
from gpmpi.stepping.track import Track
from gpmpi.timing import phase

_FIRST_STEP = 1e-3  # Of the run.
_AT_ONCE = 1e15  # The rate, times the run's length, at which no value has time to change.
_MOST_MOVES = 8  # Before one step.
_OF_THE_MISFIT = 0.5  # The least tolerance of a step, since the points resolve no more,
_LOOSEST = 1e-3  # unless that is more than this.
_LINGERING = 0.5  # Of the misfit, after a step. What a rough start leaves decays only so fast.
_FOR_A_CONSTRAINT = 10.0  # Times its scale, for an unknown that may be a derivative of another.
_RESOLVED = 0.3  # Of the tolerance. With a larger misfit the points are too few for a high order.
_UNRESOLVED = 0.06  # Of the size: the RMS misfit of a solution that is lost.
_A_MOVE = 150  # Iterations that cost as much.
_TOGETHER = 3  # Steps, after which the companion catches up,
_MOST_TOGETHER = 32  # or up to so many
_NEGLIGIBLE = 1e-11  # if they are fixed, and one as long as all would have an error this small.
_STALE = 0.25  # Of the time since a start: the most that the companion lags, once errors count.
_SUDDEN = 5.0  # Growth of an error between two comparisons, which the run's own would not show,
_UNEXPLAINED = 1e3  # unless it is within so many times its local errors,
_YOUNG = 3  # or so few comparisons have followed a start.
_GROWING = 1.5  # Growth between two comparisons at which the companion is looked at,
_RIPPLED = 30.0  # and times the run's local errors: a misfit that its wider spacing cannot explain.
_LOOSER_STAGES = 2.0  # For the companion.


@dataclass
class Errors:
    """Each unknown's estimated RMS errors.

    The companion shows the ``latest``, and the ``worst`` of those that count. It cannot see the
    ``drift``.
    """

    latest: Floats
    worst: Floats
    drift: Floats

    @property
    def whole(self) -> Floats:
        return np.maximum(self.latest, self.worst) + self.drift


class Stored(NamedTuple):
    """What a checkpoint holds of a march."""

    snapshot: Snapshot
    companion: Snapshot | None
    clock: dict[str, Any]
    constants: Floats


class March:
    """It is at a ``moment`` on a ``track``, once it has begun or resumed. Close it after use.

    If the last step followed a start, ``opening`` has the moments before and after that. It
    ``is_abreast`` while the companion is at the same time.
    """

    def __init__(self, outfit: Outfit, aim: Aim, timetable: Timetable) -> None:
        model = outfit.model
        assert model.problem.time is not None and model.evolution is not None
        self._outfit = outfit
        self._aim = aim
        self._keys = keys = model.problem.time
        self._evolution = model.evolution
        self._timetable = timetable
        self._pace = Pace(keys, timetable, outfit.plan.settings.tolerance)
        self.solvability = Solvability(model, outfit.plan, keys.end)
        self._follower = (
            Follower(outfit.even, outfit.plan, aim, timetable) if model.follows else None
        )
        self._diffusivities = Diffusivities(model)
        self._looseness = np.where(self._evolution.evolving, 1.0, _FOR_A_CONSTRAINT)
        self._looseness[~determined(model)] = np.inf
        self.errors = Errors(*np.zeros((3, len(model.unknowns))))
        self.opening: tuple[Moment, Moment] | None = None
        self.misfit = 0.0  # The RMS, as a share of the sizes.
        self._roughness = 0.0  # The same, but slow to fall.
        self.lost = 0.0  # As that of a level.
        self.moves = 0
        self.work = 0.0  # About the seconds that its steps take, but the same on any machine.
        self._pending: list[float] = []  # The ends of steps that the companion has yet to follow.
        self._is_saved = False  # Whether one of those is.
        self._since_a_start = 0  # The times that it has caught up since then, or since a restart.
        self._local = 0.0  # The largest misfit or step's error since it last did.
        self._caught_up = 0.0  # The companion's time.
        self._asked: tuple[Placed, Request, Clock] | None = None  # For the present points.
        self._tracks: list[Track] = []  # Those that are open.
        self._companion: Companion | None = None
        self._request: Request | None = None  # That of the last step.

    def _track(self, placed: Placed, is_rough: bool = False, counts: bool = True) -> Track:
        self._tracks.append(self._outfit.track(placed, is_rough, counts))
        return self._tracks[-1]

    def _close(self, track: Track) -> None:
        self._tracks.remove(track)
        track.close()

    def close(self) -> None:
        for track in list(self._tracks):
            self._close(track)

    def _first_points(self) -> Placed:
        first = self._follower and self._follower.first()
        if first is None:
            self._follower = None
        return first or as_laid(self._outfit.even)

    def _sized(self) -> Sizes:
        amplitudes = np.array([kernel.amplitude for kernel in self.track.kernels])
        reached = extents(self.track.level, self.moment.state)
        return Sizes(amplitudes, self._evolution.evolving, reached, np.zeros_like(reached[:2]))

    def begin(self) -> None:
        """Raises InputError if the initial state is not finite, or the data cannot be resolved."""
        keys = self._keys
        placed = self._first_points()
        self._outfit.balance_amplitudes(placed.level)
        first = min(keys.step or _FIRST_STEP * keys.end, keys.save_every or np.inf, keys.end)
        self.track = self._track(placed)
        self.moment = self._outfit.initial(self.track, Clock(0.0, first), roughly=True)
        self.sizes = self._sized()
        self._check_diffusion()
        self._settle()
        self.lost = with_losses(self.track.level).lost

    def resume(self, stored: Stored) -> None:
        outfit = self._outfit
        snapshot, theirs, keys, constants = stored
        outfit.balance_amplitudes(outfit.even)
        outfit.kernels = [
            replace(kernel, amplitude=field.kernel.amplitude)
            for kernel, field in zip(outfit.kernels, snapshot.fields, strict=True)
        ]
        placed = self._first_points()
        if self._follower and (keys["extra"].get("moves") or keys["extra"].get("marks")):
            spacing = local_spacing(snapshot.cloud) / SPACING_BIAS
            placed = self._follower.like(snapshot.cloud, spacing)
        clock = Clock(*(keys[name] for name in Clock._fields))
        self.track = self._track(placed, keys["extra"].get("is_rough", False))
        self.moment = outfit.recalled(self.track, snapshot, clock, constants)
        extra = keys["extra"]
        self.sizes = replace(self._sized(), foreseen=np.array(extra.get("foreseen", 0.0)))
        self.sizes = self.sizes.including(np.array(extra.get("extents", self.sizes.extents)))
        self.errors.worst += extra["spatial"]
        self.errors.latest += extra.get("latest", 0.0)
        self.errors.drift += keys["drift"] or 0.0
        self.moves = extra.get("moves", 0)
        self.work = extra.get("work", 0.0)
        self._roughness = extra.get("roughness", 0.0)
        self.lost = with_losses(self.track.level).lost
        self._check_diffusion()
        track = self._companions_track()
        moment = outfit.recalled(track, theirs or snapshot, clock, constants)
        self._companion = Companion(track, moment, self.track, self._timetable)

    def clock_keys(self) -> dict[str, Any]:
        """Return the numbers that ``resume`` needs."""
        extra = {
            "spatial": self.errors.worst.tolist(),
            "latest": self.errors.latest.tolist(),
            "extents": self.sizes.extents.tolist(),
            "foreseen": self.sizes.foreseen.tolist(),
            "roughness": self._roughness,
            "is_rough": self.track.is_rough,
            "moves": self.moves,
            "work": self.work,
        }
        own = {"drift": self.errors.drift.tolist(), "extra": extra}
        return self.moment.clock._asdict() | own

    def _companions_track(self) -> Track:
        placed = self.track.placed
        if self._follower is None or placed.recipe is None:
            placed = self._outfit.fewer_even()
        else:
            placed = self._follower.coarser(placed, self._asked)
        return self._track(placed, self.track.is_rough, counts=False)

    @property
    def companion(self) -> Companion:
        """It moves only when it is needed, since the run may try several sets of points."""
        last = self._companion
        if last is not None and last.main is self.track:
            return last
        track = self._companions_track()
        if last is None or last.moment.clock.time == 0:
            moment = self._outfit.initial(track, Clock(0.0, 0.0))
        else:
            moment = self._outfit.moved(last.moment, last.track, track)
        if last is not None:
            self._close(last.track)
        self._companion = Companion(track, moment, self.track, self._timetable)
        return self._companion

    @property
    def is_abreast(self) -> bool:
        return not self._pending

    @property
    def share(self) -> float:
        """Of its difference from the companion, which is its error."""
        # At a rough front the companion has over twice the spacing, which makes up for the order.
        is_graded = self.track.placed.recipe is not None and not self.track.is_rough
        return SLOW_SHARE if is_graded and self.misfit > _RESOLVED * self._aim.spatial else SHARE

    def _restart_the_companion(self) -> None:
        """Keep what it showed, and let it go on from the run's own state."""
        errors = self.errors
        errors.drift = errors.drift + np.maximum(errors.latest, self.misfit * self.sizes.scales)
        errors.latest = np.zeros_like(errors.latest)
        self._since_a_start = 0
        self.companion.moment = self._outfit.moved(self.moment, self.track, self.companion.track)

    def _credible(self) -> Floats:
        """Return the errors above which it is the companion that has failed, and not the run."""
        scales = self._looseness * self.sizes.scales
        if self._since_a_start < _YOUNG:
            return scales
        return np.minimum(
            _SUDDEN * self.errors.latest + _UNEXPLAINED * self._local * scales, scales
        )

    def _companion_is_unstable(self, latest: Floats) -> bool:
        """Tell whether the error grows by a ripple that the companion has, and the run has not."""
        if self._since_a_start < _YOUNG or (latest <= _GROWING * self.errors.latest).all():
            return False
        other = self.companion
        columns = other.moment.state.values / (self.sizes.heights * self._looseness)
        gauge = other.track.gauge
        return gauge.rms(gauge.misfits(columns)) > _RIPPLED * self._local

    def catch_up(self) -> None:
        """Bring the companion to the present, and estimate the error by it."""
        times, self._pending = self._pending, []
        if not times:
            return
        self._caught_up = times[-1]
        errors = self.errors
        tolerance = _LOOSER_STAGES * self._pace.stage_tolerance(self._tolerance)
        try:
            self.companion.catch_up(times, tolerance, self.sizes.scales)
            latest = self.share * self.companion.difference(self.moment)
        except ConvergenceError:
            latest = np.inf * self.sizes.scales
        if (latest < self._credible()).all() and not self._companion_is_unstable(latest):
            errors.latest = latest
        else:
            self._restart_the_companion()
        self._local = 0.0
        self._since_a_start += 1
        if self._is_saved or self._has_settled():
            errors.worst = np.maximum(errors.worst, errors.latest)
        self._is_saved = False

    def _has_settled(self) -> bool:
        """Tell whether a start or a switch is so long ago that errors count."""
        time = self.moment.clock.time
        began, ends = self._timetable.span(time - self.moment.clock.last / 2)
        wait = self._aim.counted_from
        return time >= wait and time - began >= min(wait, (ends - began) / 2)

    def _estimate_is_stale(self) -> bool:
        """Tell whether an error that counts could die away before the companion shows it."""
        time = self.moment.clock.time
        began, _ = self._timetable.span(time - self.moment.clock.last / 2)
        is_stale = time - self._caught_up > _STALE * (time - began)
        return is_stale and (self._is_saved or self._has_settled())

    @property
    def _tolerance(self) -> float:
        looseness = self._follower.looseness if self._follower else 1.0
        least = max(self._aim.step * looseness**0.75, _OF_THE_MISFIT * self._roughness)
        return max(self._aim.step, min(least, _LOOSEST))

    def _move(self, request: Request) -> None:
        assert self._follower is not None
        self.catch_up()
        last = self.track
        self._asked = (last.placed, request, self.moment.clock)
        track = self._track(self._follower.following(*self._asked), request.is_rough)
        self.moment = self._outfit.moved(self.moment, last, track)
        self.track = track
        self._close(last)
        self.moves += 1
        self.work += _A_MOVE * iteration_cost(track.level)

    def _check_diffusion(self) -> None:
        vanishes = self._diffusivities.vanish(self.track.level, self.moment)
        if self._follower is not None:
            self._follower.is_degenerate = vanishes

    def _imposed(self) -> Floats:
        """Return the levels of the evolution, with the values that conditions are about to give."""
        level = self.track.level
        clock, state, values = self.moment[:3]
        time = self._timetable.leg(clock.time, self._keys.end).clamp(clock.time)
        stage = level.at_stage(time, _AT_ONCE / self._keys.end, values)
        sizes = level.sizes(level.spacing, self.sizes.amplitudes)
        imposed = values.copy()
        with suppress(BadStart):
            jumps = level.layout.values(eliminate(stage, stage.tangents(state), sizes).particular)
            for column, (unknown, order) in enumerate(self._evolution.levels):
                imposed[:, column] += np.nan_to_num(jumps[:, unknown]) * (order == 0)
        return np.where(Residuals(level).reads_the_past, values, imposed)

    def _settle(self) -> None:
        """Move the points until they suit a start, before any factor is made for them."""
        unknowns, orders = np.array(self._evolution.levels).T
        for _ in range(_MOST_MOVES if self._follower else 0):
            assert self._follower is not None
            columns = self._imposed()
            level = self.track.level
            ends = np.array(
                level.comm.allgather(
                    [columns.max(0, initial=-np.inf), columns.min(0, initial=np.inf)]
                )
            )
            ranges = ends[:, 0].max(axis=0) - ends[:, 1].min(axis=0)
            scales = np.maximum(
                self.sizes.heights[unknowns] / self._keys.end**orders, OF_A_HEIGHT * ranges
            )
            misfits = self.track.gauge.misfits(columns / scales)
            self._roughness = self.track.gauge.rms(misfits)
            request = self._follower.request(self.track, misfits, self.moment, None)
            if request is None:
                return
            self._move(request)

    def _started(self, goal: float) -> Moment:
        clock = self.moment.clock
        stepper = self.track.stepper
        if clock.time == 0:
            self.moment = self._outfit.initial(self.track, clock)
        if not self.sizes.have_varied:
            self.sizes = self._pace.foreseen(stepper, self.moment, self.sizes)
        if clock.time == 0:
            self.solvability.check(stepper, self.moment, self.sizes, self._timetable)
        return stepper.start(self.moment, self._timetable.leg(clock.time, goal), self.sizes.scales)

    def _read(self, advance: Advance) -> Request | None:
        """Measure the misfit after a step, and return what it asks of the points."""
        moment = advance.moment
        scales = advance.sizes.heights * self._looseness
        columns = moment.state.values / scales
        gauge = self.track.gauge
        with phase("gauge"):
            misfits = gauge.misfits(columns)
            self.misfit = gauge.rms(misfits)
            if self._follower is None:
                return None
            slopes = np.zeros_like(columns)
            for column, (unknown, order) in enumerate(self._evolution.levels):
                slopes[:, unknown] += moment.slopes[:, column] / scales[unknown] * (order == 0)
            share = moment.clock.time / self._keys.end
            self._follower.looseness = self._aim.looseness(self.work, share)
            return self._follower.request(self.track, misfits, moment, (columns, slopes))

    def _steps_together(self, advance: Advance) -> int:
        if not self._keys.step or advance.share * (_TOGETHER + 1) ** 4 > _NEGLIGIBLE:
            return _TOGETHER
        count = _MOST_TOGETHER
        while advance.share * count**4 > _NEGLIGIBLE:
            count //= 2
        return count

    def _prepare(self, is_a_start: bool) -> None:
        clock = self.moment.clock
        if is_a_start and clock.time > 0:
            self._settle()
        follower = self._follower
        if follower and follower.has_travelling_data and self.is_abreast:
            time = min(clock.time + clock.step, self._keys.end)
            if request := follower.request_of_the_data(self.track, time):
                self._move(request)

    def step(self, goal: float) -> float:
        """Take one, no further than ``goal``, and return its error as a share of the sizes.

        Raises ConvergenceError if none can be taken.
        """
        if self._request is not None:
            self._move(self._request)
            self._request = None
        clock = self.moment.clock
        is_a_start = clock.time == 0 or self._timetable.switches_at(clock.time)
        self._prepare(is_a_start)
        for moves_left in reversed(range(_MOST_MOVES)):
            opened = self._started(goal) if is_a_start else self.moment
            stepper = self.track.stepper
            before = self._outfit.effort.newton_steps
            advance = self._pace(stepper, opened, self.sizes, goal, self._tolerance)
            self.work += (self._outfit.effort.newton_steps - before) * iteration_cost(stepper.level)
            together = self._steps_together(advance)
            is_due = len(self._pending) + 1 >= together
            is_read = together == _TOGETHER or is_due or is_a_start
            request = self._read(advance) if is_read else None
            # A move just after a rough start would carry over what the points cannot represent.
            is_redone = request and (request.is_lost or (is_a_start and request.is_lacking))
            if request is None or not (is_redone and moves_left):
                break
            step = min(clock.step, advance.moment.clock.step)
            self.moment = self.moment._replace(clock=(clock := clock._replace(step=step)))
            self._move(request)

        self.solvability.check(stepper, advance.moment, advance.sizes, self._timetable)
        self._local = max(self._local, self.misfit, advance.share, self._aim.step)
        if is_a_start:
            self._since_a_start = 0
            with suppress(ConvergenceError):  # It then fails to catch up, and is restarted.
                self.companion.start(clock.step, goal, advance.sizes.scales)
        self.opening = (self.moment, opened) if is_a_start else None
        self.moment, self.sizes = advance.moment, advance.sizes
        self._request = request
        self._roughness = max(self.misfit, _LINGERING * self._roughness)
        self._pending.append(advance.moment.clock.time)
        time = self.moment.clock.time
        self._is_saved |= time == goal
        if (
            is_due
            or self._estimate_is_stale()
            or request
            or time >= self._keys.end
            or self._timetable.ends_a_piece(time)
        ):
            self.catch_up()
            self._check_diffusion()
        if self.misfit > _UNRESOLVED and self._has_settled():
            raise ConvergenceError("it varies faster than the points can follow")
        return advance.share
