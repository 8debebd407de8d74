"""Where the points of a stepped run should be, and when they should move. All is collective."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.parallel.collective import anywhere, largest
from gpmpi.refinement.data import Survey
from gpmpi.refinement.indicator import Indicator, Wanted, in_steps
from gpmpi.refinement.placement import Placed, Placer, Recipe
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.spacing import Marks
from gpmpi.stepping import leads
from gpmpi.stepping.aim import Aim
from gpmpi.stepping.degeneracy import is_quasilinear
from gpmpi.stepping.floors import Floors
from gpmpi.stepping.initial import initial_expressions
from gpmpi.stepping.leads import Lead
from gpmpi.stepping.moment import Clock, Moment
from gpmpi.stepping.timetable import Timetable
from gpmpi.stepping.track import Track
from gpmpi.stepping.travelling import in_place_and_travelling

_MISFIT = 0.1  # Of the tolerance. A solution is worse than its interpolant.

# By dimension, each of these.
_WITH_A_COUNT = {1: 1e-3, 2: 0.2, 3: 1.0}  # Of that, as far as a given count of points allows.
_BEYOND_NU = {1: 2.0, 2: 0.5, 3: 0.0}  # The power of the spacing that a misfit falls with, less ν.
_MOST_REFINEMENT = {1: 8.0, 2: 3.0, 3: 2.0}  # Of the spacing, in one move.
_SURPLUS = {1: 1.3, 2: 1.5, 3: 1.5}  # Times the points that are wanted, once the slope is limited.

_FOUND = 20.0  # Times what may be missed of other data: enough of the initial state to gauge it.
_MOST_COARSENING = 6.0
_LACKING = 1.55  # Times the wanted spacing, from which the points move,
_LOST = 2.0  # and from which the last step is taken again.
_FAR = 2.6  # Times a spacing: what is clearly of another scale.
_ALIKE = 3.0  # Times finer than the points that a front lacks: what is taken to go with it.
_REMEMBERED = 4  # The steps on the present points, over those whose misfits count,
_MOST_REMEMBERED = 40  # but no more than about so many.
_SPARE = 0.5  # Of the points. Once so few would do, they move too.
_UNEVEN = 2.0  # Times the even spacing: the widest, for a given count.
_CROWDED = 0.6  # Of the most points. With more, the least spacing stays as it is.
_LOOSER = 2.0  # The factor by which the target rises, until the points are affordable.
_MOST_LOOSENINGS = 40
# For the companion, times the least spacing, since an error that it bounds falls only slowly.
_BLUNTER = 2.0
WIDENING = 1.28  # Of its spacing elsewhere, where the error falls with the fifth power or faster.
_FOR_A_LEAD = 1.5  # Times the points, if there are none to spare.
_LOOKS_AHEAD = 3  # At data that travel, two steps apart.
_LOOKS = 13  # At data that travel, to see whether they are ever narrow.


class Request(NamedTuple):
    """A ``wanted`` spacing that is to stay above the ``floors``.

    The present one is at most ``lack`` times as wide. A solution that ``is_rough`` needs a low
    order. The points may be asked for a ``lead``.
    """

    wanted: Wanted
    floors: Floats
    lack: float
    is_rough: bool
    lead: Lead | None = None

    @property
    def is_lacking(self) -> bool:
        return self.lack > _LACKING

    @property
    def is_lost(self) -> bool:
        return self.lack > _LOST


def _floored(spacing: Floats, floors: Floats, bluntness: float) -> Floats:
    """Return the spacing above the floors, and up to ``bluntness`` times more where they bind."""
    return np.maximum(spacing, floors) * (floors / spacing).clip(1.0, bluntness)


class _Recent:
    """The largest misfits of the latest steps, so that points do not follow each swing."""

    def __init__(self) -> None:
        self._steps = self._turn = 0
        self._older: Floats | float = 0.0
        self._newer: Floats | float = 0.0

    def including(self, misfits: Floats) -> Floats:
        self._steps += 1
        if self._steps > self._turn:
            self._turn = self._steps + min(self._steps // _REMEMBERED, _MOST_REMEMBERED)
            self._older, self._newer = self._newer, 0.0
        self._newer = np.maximum(self._newer, misfits)
        return np.maximum(self._older, self._newer)


class Follower:
    """Places the points of a run that would else have these ``even`` ones."""

    def __init__(self, even: Level, plan: Plan, aim: Aim, timetable: Timetable) -> None:
        model = even.model
        assert model.problem.time is not None
        self._end = model.problem.time.end
        self._comm = even.comm
        self._model = model
        self._aim = aim
        self._dimension = dimension = model.dimension
        self._floors = Floors(model.problem.time, aim, timetable, even.cloud.metric.side, dimension)
        in_place, self._travelling = in_place_and_travelling(model)
        self._placer = Placer(even, plan, in_place)
        self._count = aim.goal.count
        self._widest = self._placer.widest * (_UNEVEN if self._count else 1.0)
        self._tips = self._placer.singular_tips()
        self._is_quasilinear = is_quasilinear(model)
        self.is_degenerate = False  # Whether diffusion vanishes somewhere.
        self._surplus = _SURPLUS[dimension]
        self._slack = 1.0  # By which the spacing was widened to keep within the most points.
        self._recent = _Recent()
        self.looseness = 1.0  # Times the tolerance.
        self._needed = 0.0  # The points that were wanted when these were new.
        times = self._end * ((np.arange(_LOOKS) + 0.5) / _LOOKS) ** 1.1
        if not any(self._placer.narrow(self._travelling, time) for time in times):
            self._travelling = []

    @property
    def even(self) -> Placed:
        return self._placer.even

    def first(self) -> Placed | None:
        """Return points that suit the geometry and the data, or None if they are too few to."""
        model = self._model
        placer = self._placer
        initial = [
            Survey(model.materials.in_zone(initial_expressions(model), zone), None, zone, _FOUND)
            for zone in range(len(model.materials))
        ]
        more = placer.narrow([*initial, *self._travelling])
        if placer.is_plain and not more:
            return placer.even
        if not self._count:
            return placer.first(placer.even.level.cloud.count, self._aim.most, more)
        placed = placer.first(self._count // 2**self._dimension, self._count, more)
        if placed is None or placed.recipe is None:
            return None
        return placer.within(placed.recipe, self._count, exactly=True)

    def _affordable(self, track: Track, misfits: Floats, floors: Floats) -> Wanted:
        """Return the spacing that is wanted, if the points that it needs above the floors allow."""
        placed = track.placed
        dimension = self._dimension
        power = track.gauge.nu + _BEYOND_NU[dimension]
        indicator = Indicator(
            track.level, misfits, power, placed.spacing, placed.tips, self._placer.slope
        )
        target = _MISFIT * self._aim.spatial * self.looseness
        if self._count and track.level.is_refined:  # They are all to be of use.
            target *= _WITH_A_COUNT[dimension]
        allowed = self._aim.most / (1.0 if self._count else self._surplus)
        at_tips = -largest(self._comm, -floors) if len(placed.tips.spacing) else 0.0
        for _ in range(_MOST_LOOSENINGS):
            spacing, tips = indicator.for_target(
                target, _MOST_COARSENING, 1 / _MOST_REFINEMENT[dimension]
            )
            wanted = Wanted(np.minimum(spacing, self._widest), tips.clip(at_tips))
            count = indicator.count(wanted._replace(spacing=np.maximum(wanted.spacing, floors)))
            if count <= allowed:
                break
            target *= _LOOSER
        return wanted

    def _points_for(self, placed: Placed, spacing: Floats) -> float:
        return self._comm.allreduce(((placed.spacing / spacing) ** self._dimension).sum())

    def _lack(self, placed: Placed, spacing: Floats) -> float:
        return largest(self._comm, placed.spacing / spacing)

    def _is_rough(self, track: Track, wanted: Wanted, floors: Floats) -> bool:
        """Tell whether a high order would overshoot somewhere, and so upset the equations."""
        margin = _LACKING if track.is_rough else _FAR
        is_unresolved = margin * wanted.spacing < np.minimum(floors, track.placed.spacing)
        return self._is_quasilinear and anywhere(self._comm, is_unresolved.any())

    def request(
        self, track: Track, misfits: Floats, moment: Moment, moving: tuple[Floats, Floats] | None
    ) -> Request | None:
        """Return what the misfits ask for, if the points should move or the order change.

        The values and their slopes in time tell where fronts are ``moving``, unless at a start.
        """
        placed = track.placed
        misfits = misfits if moving is None else self._recent.including(misfits)
        settling = self._floors.while_settling(track, moment)
        depth = self._floors.when_dry if self.is_degenerate else self._floors.depth
        floors = np.full(len(misfits), depth)
        floors = floors if settling is None else np.maximum(floors, settling)
        wanted = self._affordable(track, misfits, floors)
        lead = None
        is_lacking = self._lack(placed, wanted.spacing) > _LACKING
        if is_lacking and moving is not None and settling is None:
            velocities = track.gauge.velocities(*moving)
            time = moment.clock.time
            crossed = self._floors.of_fronts(velocities, time, self.looseness, track.is_rough)
            lead = Lead(velocities, crossed)
            floors = np.maximum(floors, np.minimum(lead.floors, placed.spacing))

        spacing = np.maximum(wanted.spacing, floors)
        count = self._points_for(placed, spacing)
        points = track.level.cloud.count
        self._needed = self._needed or min(count, points)
        is_spare = count < _SPARE * self._needed and not self._count
        is_crowded = points > _CROWDED * self._aim.most
        kept = placed.recipe.finest * placed.recipe.factor if placed.recipe and is_crowded else 0.0
        lack = self._lack(placed, (self._slack * spacing).clip(kept))
        is_rough = self.is_degenerate or (
            is_lacking and self._is_rough(track, wanted, floors.clip(kept))
        )
        if lack <= _LACKING and not is_spare and is_rough == track.is_rough:
            return None
        lead = (lead and lack > _LACKING and self._of_fronts(placed, spacing, lead)) or None
        return Request(wanted, floors, lack, is_rough, lead)

    def _of_fronts(self, placed: Placed, spacing: Floats, lead: Lead) -> Lead | None:
        """Return the lead of what has outrun its points, unless it steepens or spreads."""
        finest = -largest(self._comm, -spacing[placed.spacing > _LACKING * spacing])
        present, least = (-largest(self._comm, -each) for each in (placed.spacing, spacing))
        if _LACKING * finest < present or least > _FAR * present:
            return None
        return lead._replace(velocities=lead.velocities * (_ALIKE * spacing > finest)[:, None])

    def request_of_the_data(self, track: Track, time: float) -> Request | None:
        """Return one to keep the spacing, if data that travel will have left the fine points."""
        placed = track.placed
        asked = placed.spacing
        for marks in self._placer.narrow(self._travelling, time):
            asked = np.minimum(asked, marks(placed.level.cloud.coordinates))
        floors = np.full(len(asked), self._floors.depth)
        finest = placed.recipe.finest if placed.recipe else 0.0
        if self._lack(placed, asked.clip(max(self._floors.depth, finest))) <= _FAR:
            return None
        return Request(Wanted(placed.spacing, placed.tips.spacing), floors, 1.0, track.is_rough)

    @property
    def has_travelling_data(self) -> bool:
        return bool(self._travelling)

    def _asked(self, last: Placed, request: Request, clock: Clock, bluntness: float) -> Marks:
        """Return marks for a request, with as much of its lead as is affordable."""
        cloud = last.level.cloud
        spacing = _floored(request.wanted.spacing, request.floors, bluntness)
        marks = self._placer.marks_for(last, spacing)
        if request.lead is None:
            return marks
        velocities, floors = request.lead
        carried = np.maximum(spacing, _floored(request.wanted.spacing, floors, bluntness))
        travels = velocities * min(leads.STEPS * clock.step, self._end - clock.time)
        is_fine = _FAR * carried < self._widest
        allowed = max(self._aim.most, _FOR_A_LEAD * self._points_for(last, marks.spacing))
        for led in leads.led_spacings(cloud, spacing, carried, travels, is_fine):
            if self._points_for(last, led) <= allowed:
                return self._placer.marks_for(last, led)
        return marks

    def _recipe(self, request: Request, asked: Marks, clock: Clock) -> Recipe:
        placer = self._placer
        asked = replace(asked, spacing=self._slack * asked.spacing)
        marks = [*placer.features, *placer.edges(self._widest), asked]
        for steps in range(_LOOKS_AHEAD if self._travelling else 0):
            time = min(clock.time + 2 * steps * clock.step, self._end)
            marks += placer.narrow(self._travelling, time)
        return Recipe(marks, self._tips.at_most(request.wanted.tips), self._widest)

    def following(self, last: Placed, request: Request, clock: Clock) -> Placed:
        """Return the points that a request asks for."""
        self._needed = 0.0
        self._recent = _Recent()
        asked = self._asked(last, request, clock, 1.0)
        excess = self._points_for(last, asked.spacing) / self._aim.most
        self._slack = float(in_steps(max(excess, 1.0) ** (1 / self._dimension)))
        recipe = self._recipe(request, asked, clock)
        placed = self._placer.within(recipe, self._aim.most, exactly=bool(self._count))
        foreseen = self._points_for(last, np.maximum(request.wanted.spacing, request.floors))
        surplus = in_steps(placed.level.cloud.count / foreseen)
        self._surplus = float(surplus.clip(1.0, _SURPLUS[self._dimension]))
        return placed

    def like(self, cloud: Cloud, spacing: Floats) -> Placed:
        """Return points with about the ``spacing`` that another cloud has."""
        marks = Marks(cloud, spacing, spacing / 2, self._placer.slope).limited()
        recipe = Recipe([*self._placer.features, marks], self._tips, self._widest)
        return self._placer.within(recipe, self._aim.most, exactly=bool(self._count))

    def coarser(self, placed: Placed, asked: tuple[Placed, Request, Clock] | None) -> Placed:
        """Return the companion's points, given how the others were ``asked`` for."""
        own = placed.recipe
        assert own is not None
        marks = own.marks
        if asked is not None:
            last, request, clock = asked
            marks = self._recipe(request, self._asked(last, request, clock, _BLUNTER), clock).marks
        tips = replace(own.tips, spacing=_BLUNTER * own.tips.spacing)
        finest = min(own.finest * _BLUNTER ** (1 / self._dimension), own.widest)
        factor = own.factor * WIDENING
        return self._placer.made_from(Recipe(marks, tips, own.widest, finest, factor))
