"""Where steps must end, so that none passes over a change in the data."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from gpmpi.arrays import Floats, Ints, hashed
from gpmpi.geometry.samples import Samples
from gpmpi.language.symbols import Jet
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.stepping.forcing import Forcing, Places
from gpmpi.stepping.survey import EARLIEST, Cells, Changes, Survey

# The change of level in one step. Some step then ends high on each pulse, and its error sees it.
_PACE = 0.5

_SAME = 1e-13  # Times that agree to this differ by rounding alone.
_NEAR = 1e-9  # A table's row this near to another stop would add a step too short to be accurate.
_DETAIL = 1e-4  # Of a source's range: a row that its neighbours predict this well is no stop.
_CHUNK_NUMBERS = 1 << 20  # Values of a source that are held at once.

# A Python function can only be sampled: at many times on a few points, and at fewer on all.
_FINE_TIMES = 32_769
_FEW_POINTS = 16
_COARSE_TIMES = 513


class Leg(NamedTuple):
    """A step may go up to ``until``. No switch lies between ``earliest`` and ``latest``."""

    until: float
    earliest: float = 0.0
    latest: float = np.inf

    def clamp(self, time: float) -> float:
        """Keep rounding from reading the data on the wrong side of a switch."""
        return min(max(time, self.earliest), self.latest)


@dataclass(frozen=True)
class Timetable:
    """The switches and the pace of the data over a run. It is the same on every rank.

    Switch k happens between ``before[k]`` and ``after[k]``. Steps also end on the ``rows`` of
    tables. ``activity`` is the change of level from the start to ``times``, in whichever part of
    the data is fastest.
    """

    before: Floats
    after: Floats
    rows: Floats
    times: Floats
    activity: Floats

    @cached_property
    def is_empty(self) -> bool:
        return not (len(self.before) or len(self.rows) or self.activity.any())

    def ends_a_piece(self, time: float) -> bool:
        """Tell whether ``time`` is that of a switch or of a row, which no step may pass."""
        if self.is_empty:
            return False
        row = np.searchsorted(self.rows, time * (1 - _NEAR))
        return self.switches_at(time) or bool(
            (self.rows[row : row + 1] <= time * (1 + _NEAR)).any()
        )

    def _passed(self, time: float) -> int:
        """Return how many switches have begun by ``time``."""
        return bisect_right(self.before, time * (1 + _SAME))

    def switches_at(self, time: float) -> bool:
        """Tell whether ``time`` is that of a switch, but for rounding."""
        passed = self._passed(time)
        return passed > 0 and time <= self.after[passed - 1] * (1 + _SAME)

    def span(self, time: float) -> tuple[float, float]:
        """Return the times of the last switch and of the next, or else 0 and infinity."""
        passed = self._passed(time)
        earliest = float(self.after[passed - 1]) if passed else 0.0
        return earliest, float(self.before[passed]) if passed < len(self.before) else np.inf

    def leg(self, time: float, goal: float) -> Leg:
        """Return the room for a step from ``time`` toward ``goal``."""
        if self.is_empty:
            return Leg(goal)
        earliest, latest = self.span(time)
        until = latest if latest < goal * (1 - _SAME) else goal
        row = np.searchsorted(self.rows, time * (1 + _NEAR), side="right")
        if row < len(self.rows) and self.rows[row] < until * (1 - _NEAR):
            until = float(self.rows[row])
        reached = np.interp(time, self.times, self.activity)
        paced = float(np.interp(reached + _PACE, self.activity, self.times, right=np.inf))
        if time < paced < until:
            until = min(paced, (time + until) / 2)  # So that no sliver is left.
        return Leg(until, earliest, latest)

    def outpaces(self, time: float, step: float) -> bool:
        """Tell whether the data change faster than a ``step`` can follow, that near to ``time``."""
        if self.is_empty:
            return False
        first, last = np.searchsorted(self.times, [time - step, time + step])
        near = slice(max(first - 1, 0), last + 1)
        changes = np.diff(self.activity[near])
        spans = np.diff(self.times[near])
        return bool((changes * step > _PACE * spans).any())

    @cached_property
    def briefest(self) -> float:
        """The time that the data take over one pace, where they are fastest."""
        rates = np.diff(self.activity) / np.diff(self.times)
        return _PACE / rates.max() if rates.any() else np.inf


def _surprise(times: Floats, values: Floats) -> Floats:
    """Return how badly every second time predicts those between, and so on with twice the gaps.

    ``values`` has shape (times, points). A miss counts for the time and for both its neighbours.
    """
    from scipy.interpolate import PchipInterpolator

    surprise = np.zeros(len(times))
    if not np.ptp(values, axis=0).any():
        return surprise
    rows = np.arange(len(times))
    while len(rows) > 2:
        coarse = np.append(rows[:-1:2], rows[-1])
        between = rows[1:-1:2]
        with np.errstate(all="ignore"):
            predicted = PchipInterpolator(times[coarse], values[coarse])(times[between])
        miss = np.abs(predicted - values[between]).max(axis=1)
        for near in (coarse[: len(between)], between, coarse[1 : len(between) + 1]):
            surprise[near] = np.maximum(surprise[near], miss)
        rows = coarse
    return surprise


def _telling_rows(comm: Comm, forcing: Forcing, jet: Jet, points: Ints, times: Floats) -> Floats:
    """Return the times at which a source differs from what the others predict. Collective."""
    surprise = np.zeros(len(times))
    extremes = np.full(2, -np.inf)  # The negated least value, and the greatest.
    chunk = max(_CHUNK_NUMBERS // len(times), 1)
    with together(comm):
        for first in range(0, len(points), chunk):
            some = points[first : first + chunk]
            values = forcing.source(jet, some, np.broadcast_to(times, (len(some), len(times)))).T
            values = np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
            extremes = np.maximum(extremes, [-values.min(), values.max()])
            surprise = np.maximum(surprise, _surprise(times, values))
    comm.Allreduce(MPI.IN_PLACE, surprise, MPI.MAX)
    comm.Allreduce(MPI.IN_PLACE, extremes, MPI.MAX)
    detail = _DETAIL * extremes.sum()
    rounding = _SAME * extremes.max()
    return times[surprise > max(detail, rounding, 0.0)]


def _few(comm: Comm, places: Places) -> Ints:
    """Return this rank's part of a few points, chosen by their coordinates alone. Collective."""
    lots = hashed(places.coordinates)
    lowest_by_rank = comm.allgather(np.sort(lots)[:_FEW_POINTS])
    drawn = np.sort(np.concatenate(lowest_by_rank))[:_FEW_POINTS]
    return np.flatnonzero(np.isin(lots, drawn))


def _rows(comm: Comm, model: Model, forcing: Forcing, end: float) -> Floats:
    """Return the times at which steps must end for the sake of tables and functions. Collective."""
    jets = [Jet.of(part) for part in forcing.watched if part.is_Symbol]
    names = dict.fromkeys(jet.field for jet in jets if jet)
    everywhere = np.arange(forcing.count)
    found = [np.empty(0)]
    for name in names:
        jet = model.value(name)
        times = model.scope.sources[name].times
        if times is None:
            assert forcing.places is not None
            few = _few(comm, forcing.places)
            found.append(_telling_rows(comm, forcing, jet, few, np.linspace(0, end, _FINE_TIMES)))
            times = np.linspace(0, end, _COARSE_TIMES)
        times = np.unique(np.clip(times, 0, end))
        found.append(_telling_rows(comm, forcing, jet, everywhere, times))
    return np.unique(np.concatenate(found))


def _forcings(comm: Comm, model: Model, samples: Samples) -> list[tuple[Comm, Forcing]]:
    """Return each forcing that has parts to watch, with the ranks that survey it together.

    What depends on time alone comes first, and each rank surveys that for itself.
    """
    scope = model.scope
    inside = Places(samples.coordinates, np.empty((len(samples.coordinates), 0)))
    forcings = [
        (MPI.COMM_SELF, Forcing(scope, [equation.residual for equation in model.everything])),
        (comm, Forcing(scope, [equation.residual for equation in model.equations], inside)),
    ]
    point, side = np.nonzero(samples.parts >= 0)
    listed = np.array(model.conditions_of)[samples.parts[point, side]]
    for k, conditions in enumerate(model.conditions):
        here = listed == k
        places = Places(samples.coordinates[point[here]], samples.normals[point[here], side[here]])
        residuals = [condition.residual for condition in conditions]
        forcings.append((comm, Forcing(scope, residuals, places)))
    return [(among, forcing) for among, forcing in forcings if forcing.watched]


def _brief(switches: Cells, step: float) -> Cells:
    """Return the switches that their point undoes within two steps."""
    switches = switches.subset(np.lexsort((switches.start, switches.point)))
    gaps = np.diff(switches.start)
    same_point = np.diff(switches.point) == 0
    distinct = gaps > _SAME * switches.start[1:]
    close = same_point & distinct & (gaps < 2 * step)
    return switches.subset(np.flatnonzero(np.append(close, False) | np.append(False, close)))


def _merged(switches: Cells, end: float) -> tuple[Floats, Floats]:
    """Return the times just before and after each switch, joining those split by rounding."""
    switches = switches.subset(switches.start > EARLIEST * end)
    before = np.sort(switches.start)
    after = np.sort(switches.end)
    apart = before[1:] > after[:-1] * (1 + _SAME)
    opens = np.append(True, apart)[: len(before)]
    closes = np.append(apart, True)[: len(after)]
    return before[opens], after[closes]


def _activity(changes: list[Changes], end: float) -> tuple[Floats, Floats]:
    """Return rising times, and the integral up to each of the fastest rate among ``changes``."""
    edges = [times for each in changes for times in (each.start, each.end)]
    times = np.unique(np.concatenate([[0.0, end], *edges]))
    rates = np.zeros(len(times) - 1)
    for each in changes:
        covered = slice(*np.searchsorted(times, [each.start[0], each.end[-1]]))
        span = np.searchsorted(each.start, times[covered], side="right") - 1
        within = times[covered] < each.end[span]
        rates[covered] = np.maximum(rates[covered], each.rate[span] * within)
    return times, np.append(0.0, np.cumsum(rates * np.diff(times)))


def make_timetable(comm: Comm, model: Model, samples: Samples) -> Timetable:
    """Survey the data of a stepped problem over the whole run, at this rank's ``samples``.

    Collective, and every rank gets the same timetable. Raises InputError if the data change too
    often to follow.
    """
    keys = model.problem.time
    assert keys is not None
    rows = np.empty(0)
    switches: list[Cells] = []
    changes: list[Changes] = []
    for among, forcing in _forcings(comm, model, samples):
        rows = np.union1d(rows, _rows(among, model, forcing, keys.end))
        survey = Survey(among, forcing, keys.end)
        survey.run(np.union1d(rows, [0.0, keys.end]))
        own = survey.switches
        if keys.step and forcing.places is not None:
            # A fixed step is not cut for each point that a front passes.
            own = _brief(own, keys.step)
        _, distinct = np.unique(own.start, return_index=True)
        switches += among.allgather(own.subset(distinct))
        for of_rank in among.allgather(survey.changes):
            changes += of_rank
    before, after = _merged(Cells.joined(switches), keys.end)
    times, activity = _activity(changes, keys.end)
    return Timetable(before, after, rows, times, activity)
