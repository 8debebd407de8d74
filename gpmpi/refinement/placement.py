"""Levels whose points are placed where they are needed. All is collective."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.graded import Graded
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, largest, mean, share
from gpmpi.refinement.corners import Tips, find_tips, small_features
from gpmpi.refinement.data import narrow_data
from gpmpi.refinement.goal import can_place
from gpmpi.refinement.indicator import DEEPEST, Indicator
from gpmpi.solver.discretise import ordered, with_losses
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.solved import Refined
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.spacing import Marks, Spacing
from gpmpi.timing import phase

# By dimension: the most that the spacing grows for each unit of distance. A stencil then spans
# about a factor of two, and a re-entrant corner in 2-D costs 200 points for each factor e.
SLOPE = {1: 0.08, 2: 0.15, 3: 0.2}
_FIRST_TIP = 0.01  # Of the even spacing, at a corner that is likely to be singular.
_FIRST_EDGE = 0.6  # Likewise along an edge in 3-D, where each halving doubles the cost.
# By dimension, of the even spacing: grading that cannot go below this is worse than none.
_SHALLOWEST = {1: 0.5, 2: 0.1, 3: 0.7}
_MOST_SURVEYS = 3
_OVERSHOOT = 1.5  # Times the points that a cycle asks for.
_STRETCH = 1.15  # So many points too many are removed by widening all spacings, and so the slope.
_LOG_FACTORS = (-20.0, 20.0)
_DIGITS = 4  # Of that widening and of the even spacing, so that the ranks' rounding does not show.
_ONCE = 8  # Times the even points: the most for an inverse problem.
_UNRESOLVED = 2.0  # Times the spacing that a feature asks for.
_OWN_CELL = 0.7  # Spacings: how far from a point the spacing that it wants holds.
_NEAR_A_SINGULARITY = 2.5  # Spacings.
_SPACING_BIAS = 1.15  # The distance to the last of a point's near neighbours, over the spacing.
_NOTICEABLE = 0.5  # Of the even spacing. A feature that asks for more does not unsettle it.


@dataclass(frozen=True)
class Placed:
    """A level, with the ``spacing`` that was meant at each of its points and the ``tips``."""

    level: Level
    spacing: Floats
    tips: Tips


class Placer:
    """Knows what the geometry and the data ask for, given a level of ``even`` points."""

    def __init__(self, even: Level, plan: Plan) -> None:
        self._comm: Comm = even.comm
        self._model: Model = even.model
        self._plan = plan
        self._metric = metric = even.cloud.metric
        self.slope = SLOPE[even.model.dimension]
        boundary = even.model.tiling.boundary
        assert boundary is not None
        self._boundary = boundary
        self._even = even
        self._widest = float(f"{mean(self._comm, even.spacing) / _SPACING_BIAS:.{_DIGITS}g}")
        features = [
            small_features(self._comm, boundary, metric, _NOTICEABLE * self._widest, self.slope),
            *narrow_data(self._comm, even.model, metric, self._widest, self.slope),
        ]
        self._features = [marks for marks in features if marks.cloud.count]
        conditions = [each.residual for entry in self._model.conditions for each in entry]
        self._surplus = 1.0  # The points that the last survey gave, over those it was asked for.
        self.has_features = bool(self._features)
        self._tips = find_tips(self._comm, boundary, metric, self._model.branches(conditions))
        self.has_edges = even.is_singular and even.model.dimension == 3
        self.is_plain = not (self._features or even.is_singular)

    @property
    def even(self) -> Placed:
        return Placed(self._even, np.full(len(self._even.cloud), self._widest), self._tips)

    def _singular_tips(self) -> Tips:
        even = self._even
        cloud = even.cloud
        own = self._tips.coordinates[share(self._comm, len(self._tips.spacing))]
        ghosts = cloud.ghosts(nearest(cloud, cloud.metric(own), 1).indices)
        is_near = even.singular_distance <= _NEAR_A_SINGULARITY * even.spacing
        singular = np.concatenate(self._comm.allgather(ghosts.extend(is_near)[ghosts.sites]))
        return self._tips.at_most(np.where(singular, _FIRST_TIP * self._widest, np.inf))

    def first(self, count: int, most: int) -> Placed | None:
        """Return about ``count`` even points with more at features, or None if ``most`` are few.

        The finest features are left for later cycles, if there are too many.
        """
        even = self._even
        widest = self._widest * (even.cloud.count / count) ** (1 / self._model.dimension)
        marks = list(self._features)
        if self.has_edges:
            edges = even.cloud.subset(even.singular_distance == 0)
            spacing = np.full(len(edges), _FIRST_EDGE * widest)
            marks.append(Marks(edges, spacing, np.full(len(edges), self._widest / 2), self.slope))
        tips = self._singular_tips()
        survey = self._surveyed(marks, tips, widest)
        finest = survey.finest_for(most)
        if finest > _SHALLOWEST[self._model.dimension] * widest:
            return None
        if finest > survey.spacing.finest:
            survey = self._surveyed(marks, tips, widest, finest)
        return self._placed(survey, tips, 1.0)

    def following(
        self, last: Placed, indicator: Indicator, count: float, coarsest: float, most: int
    ) -> Placed:
        """Return about ``count`` points that would even out the error, and at ``most`` so many.

        Their spacing is nowhere above ``coarsest`` times the last. If that is above 1, the count is
        met closely.
        """
        cloud = last.level.cloud
        asked = count / self._surplus
        for _ in range(_MOST_SURVEYS):
            wanted = indicator.for_count(asked, coarsest)
            marks = Marks(cloud, wanted.spacing, _OWN_CELL * last.spacing, self.slope).limited()
            tips = replace(last.tips, spacing=wanted.tips)
            widest = largest(self._comm, marks.spacing)
            survey = self._surveyed([*self._features, marks], tips, widest)
            self._surplus = min(max(survey.count() / asked, 1.0), _OVERSHOOT)
            allowed = count if coarsest > 1 else min(most, _OVERSHOOT * count)
            if survey.finest_for(allowed * _STRETCH) <= survey.spacing.finest:
                break
            asked *= allowed / survey.count()  # The limit on the slope has added the rest.
        else:
            finest = min(survey.finest_for(allowed * _STRETCH), widest)
            survey = self._surveyed([*self._features, marks], tips, widest, finest)
        goal = count if coarsest > 1 else min(survey.count(), most)
        factor = np.exp(brentq(lambda x: survey.count(np.exp(x)) - goal, *_LOG_FACTORS))
        return self._placed(survey, tips, round(factor, _DIGITS))

    def is_coarser_than_its_features(self, placed: Placed | None) -> bool:
        """Tell whether a first level had to leave the finest of them unresolved."""
        finest = min(
            (-largest(self._comm, -each.spacing) for each in self._features), default=np.inf
        )
        reached = self._widest if placed is None else -largest(self._comm, -placed.spacing)
        return reached > _UNRESOLVED * finest

    def indicator(self, placed: Placed, solved: Refined) -> Indicator:
        return Indicator(solved, placed.spacing, placed.tips, self.slope)

    def _surveyed(
        self, marks: list[Marks], tips: Tips, widest: float, finest: float = 0.0
    ) -> Graded:
        with phase("points"):
            every = [*marks, tips.marks(self._comm, self._metric, self.slope)]
            asking = tuple(each for each in every if each.cloud.count)
            spacing = Spacing(asking, max(finest, DEEPEST * self._metric.side), widest)
            return Graded(self._comm, self._boundary, self._metric, spacing)

    def _placed(self, survey: Graded, tips: Tips, factor: float) -> Placed:
        with phase("points"):
            samples = survey.samples(factor, self._model.problem.points.seed)
        spacing = replace(survey.spacing, factor=factor)
        level = ordered(self._comm, self._model, self._plan, samples, spacing)
        pitch = level.grading.pitch
        return Placed(
            level, pitch * largest(self._comm, spacing(level.cloud.coordinates[pitch == 1])), tips
        )


def graded_once(even: Level, plan: Plan) -> Level:
    """Return a level for an inverse problem: graded to any point source or small zone."""
    model = even.model
    if not (model.has_deltas or len(model.materials) > 1) or not can_place(model, plan):
        return with_losses(even)
    placer = Placer(even, plan)
    count = model.problem.points.count
    budget = (count // 2, count) if count else (even.cloud.count, _ONCE * even.cloud.count)
    placed = placer.first(*budget) if placer.has_features else None
    if model.has_deltas and placer.is_coarser_than_its_features(placed):
        raise InputError(
            "The points are too few to resolve the sources that delta() gives. Raise points.count."
        )
    return with_losses(even if placed is None else placed.level)
