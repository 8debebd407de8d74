"""The surrogate of a stepped problem: the points and steps of one rough run, taken again. One rank.

Its scheme reads no slope at the start of a step, so a switch or a rough start needs no care, and
first-order changes go through the same stages as the values do.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from gpmpi.arrays import Floats
from gpmpi.gp.prediction import Interpolation
from gpmpi.inference.reduced.sought import Changes
from gpmpi.inference.reduced.surrogate import Knot, on_fewer_points
from gpmpi.inference.reduced.tangents import Slopes, Stage, ThroughFields
from gpmpi.inputs.problem import Problem
from gpmpi.linear.products import times
from gpmpi.progress import QUIET
from gpmpi.refinement.placement import Placed
from gpmpi.solver.discretise import prepare
from gpmpi.stepping.aim import Aim
from gpmpi.stepping.initial import initial_expressions
from gpmpi.stepping.march import March
from gpmpi.stepping.moment import Clock, Moment
from gpmpi.stepping.outfit import Outfit
from gpmpi.stepping.schemes import SCHEMES
from gpmpi.stepping.stepper import Attempt
from gpmpi.stepping.timetable import make_timetable
from gpmpi.stepping.track import Track

_SCHEME = SCHEMES["opening"]
_STAGE_TOLERANCE = 1e-8  # Of the sizes, well below the difference that a slope is taken from.


class _Stretch(NamedTuple):
    """Points, and the ``ends`` of the steps that were taken on them."""

    placed: Placed
    is_rough: bool
    ends: list[float]


class _Tangent:
    """First-order changes of a run, along a last axis. ``values`` are those of the evolution."""

    def __init__(self, track: Track, changes: Changes) -> None:
        self._changes = changes
        level = track.level
        model = level.model
        assert model.evolution is not None
        self._levels = model.evolution.levels
        through_fields = ThroughFields(model, initial_expressions(model), level.nudged, changes)
        initial = through_fields(model.at_time(level.nudged, 0.0), {})
        self.values = initial.swapaxes(0, 1)
        self.unknowns = np.zeros((len(level.cloud), len(model.unknowns), changes.count))
        for column, (unknown, order) in enumerate(self._levels):
            if order == 0:
                self.unknowns[:, unknown] = self.values[:, column]
        self._track = track
        self._slopes = Slopes(level, changes)
        self._rates: list[Floats] = []  # The slopes in time, at each stage of this step.

    def move_to(self, track: Track) -> None:
        old = self._track
        cloud = track.level.cloud
        onto = Interpolation(
            old.level.cloud, cloud.coordinates, cloud.zones, old.smoothest, old.plan.reach
        )
        moved = onto(self.values.reshape(len(self.values), -1))
        self.values = moved.reshape(len(cloud), *self.values.shape[1:])
        self._track = track
        self._slopes = Slopes(track.level, self._changes)

    def follow(self, moment: Moment, stage: Stage, weights: Floats) -> None:
        """Take the stage that led to this moment, whose past has ``weights`` on the slopes."""
        pasts = self.values.copy()
        for weight, rates in zip(weights, self._rates, strict=True):
            pasts += weight * rates
        residuals = self._slopes.of_the_fields(moment.state, stage)
        on_pasts = self._slopes.in_the_pasts(moment.state, stage)
        residuals += times(on_pasts, pasts.reshape(-1, self._changes.count))
        self.unknowns = self._track.stepper.stages.responses(moment.state, residuals)
        values = self.unknowns[:, [unknown for unknown, _ in self._levels]]
        for column, (_, order) in enumerate(self._levels):
            if order:
                values[:, column] = stage.rate * (values[:, column - 1] - pasts[:, column - 1])
        self._rates.append(stage.rate * (values - pasts))
        if len(self._rates) == len(_SCHEME.table) - 1:
            self.values = values
            self._rates = []


class Replay:
    """Its first run is to a ``tolerance``, and on ``count`` points if that is given."""

    def __init__(self, problem: Problem, count: int | None, tolerance: float) -> None:
        assert problem.time is not None
        if count is None and problem.points.is_laid:
            count = problem.points.even
        free = {"count": None, "tolerance": None, "max": None}
        problem = on_fewer_points(problem, count) if count else problem.updated(points=free)
        roughly = {"tolerance": tolerance, "step": None, "save_every": None, "scheme": "esdirk4"}
        problem = problem.updated(time=roughly, solver={"linear": "direct", "steps": None})
        self.model, plan, samples = prepare(MPI.COMM_SELF, problem)
        self._timetable = make_timetable(MPI.COMM_SELF, self.model, samples)
        self._outfit = Outfit(MPI.COMM_SELF, self.model, plan, samples, QUIET)
        self._stretches: list[_Stretch] = []
        self.times = [0.0]
        self.pieces: list[list[float]] = []
        with closing(March(self._outfit, Aim.of(self.model, plan), self._timetable)) as march:
            self._record(march)
        self.points = max(each.placed.level.cloud.count for each in self._stretches)

    def _record(self, march: March) -> None:
        assert self.model.problem.time is not None
        end = self.model.problem.time.end
        march.begin()
        track = None
        while self.times[-1] < end:
            march.step(end)
            if march.track is not track:
                track = march.track
                self._stretches.append(_Stretch(track.placed, track.is_rough, []))
            if march.opening is not None:
                self.pieces.append([self.times[-1]] * 2)
            self.times.append(march.moment.clock.time)
            self.pieces[-1][1] = self.times[-1]
            self._stretches[-1].ends.append(self.times[-1])
        self._scales = march.sizes.scales

    def _stepped(
        self, track: Track, moment: Moment, end: float, tangent: _Tangent | None
    ) -> Moment:
        stepper = track.stepper
        stepper.aim_at(_STAGE_TOLERANCE, self._scales)
        start = moment
        leg = self._timetable.leg(start.clock.time, end)._replace(until=end)
        step = end - start.clock.time
        slopes = np.zeros((len(_SCHEME.table), *start.values.shape))
        for i in range(1, len(slopes)):
            weights = step * _SCHEME.table[i, 1:i]
            pasts = start.values + np.tensordot(weights, slopes[1:i], 1)
            time = leg.clamp(start.clock.time + step * _SCHEME.shares[i])
            stage = Stage(time, 1 / (step * _SCHEME.table[i, i]), pasts)
            state = stepper.stages.solve(moment.state, *stage)
            values, slopes[i] = stepper.values_and_slopes(state, stage.rate, pasts)
            moment = moment._replace(state=state, values=values, slopes=slopes[i])
            if tangent is not None:
                tangent.follow(moment, stage, weights)
        return stepper.accepted(Attempt(moment, step, np.empty(0), np.empty(0)), leg, step)

    def knots(self, changes: Changes | None = None) -> Iterator[Knot]:
        outfit = self._outfit
        first = self._stretches[0]
        track = outfit.track(first.placed, first.is_rough)
        tangent = None if changes is None else _Tangent(track, changes)

        def knot() -> Knot:
            values = track.values(moment)
            moved = np.empty((*values.shape, 0)) if tangent is None else tangent.unknowns
            time = moment.clock.time
            return Knot(track.level, track.smoothest, track.plan.reach, time, values, moved)

        try:
            moment = outfit.initial(track, Clock(0.0, 0.0))
            yield knot()
            for stretch in self._stretches:
                if stretch is not first:
                    with closing(track) as last:
                        track = outfit.track(stretch.placed, stretch.is_rough)
                        moment = outfit.moved(moment, last, track)
                    if tangent is not None:
                        tangent.move_to(track)
                for end in stretch.ends:
                    moment = self._stepped(track, moment, end, tangent)
                    yield knot()
        finally:
            track.close()

    def keep(self) -> None:
        """Every run starts from the initial state."""

    def close(self) -> None:
        """Each run frees its own factors."""
