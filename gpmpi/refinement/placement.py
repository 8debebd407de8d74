"""Levels whose points are placed where they are needed. All is collective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.graded import Graded
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, largest, mean, share
from gpmpi.refinement.corners import Tips, find_tips, small_features
from gpmpi.refinement.data import Survey, narrow_data, surveys
from gpmpi.refinement.goal import can_place
from gpmpi.refinement.indicator import DEEPEST, Averaging, Indicator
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
SPACING_BIAS = 1.15  # The distance to the last of a point's near neighbours, over the spacing.
_NOTICEABLE = 0.5  # Of the even spacing. A feature that asks for more does not unsettle it.


@dataclass(frozen=True)
class Placed:
    """A level, with the ``spacing`` that was meant at each of its points and the ``tips``.

    Unless they are even, it has the ``recipe`` that they were made from.
    """

    level: Level
    spacing: Floats
    tips: Tips
    recipe: "Recipe | None" = None


@dataclass(frozen=True)
class Recipe:
    """The least that ``marks`` and ``tips`` ask for, within bounds, and then times a ``factor``."""

    marks: list[Marks]
    tips: Tips
    widest: float
    finest: float = 0.0
    factor: float = 1.0


class Placer:
    """Knows what the geometry and the data ask for, given a level of ``even`` points.

    It looks at all the data, unless some are ``wanted``.
    """

    def __init__(self, even: Level, plan: Plan, wanted: list[Survey] | None = None) -> None:
        self._comm: Comm = even.comm
        self._model: Model = even.model
        self._plan = plan
        self._metric = metric = even.cloud.metric
        self.slope = SLOPE[even.model.dimension]
        boundary = even.model.tiling.boundary
        assert boundary is not None
        self._boundary = boundary
        self._even = even
        self.widest = float(f"{mean(self._comm, even.spacing) / SPACING_BIAS:.{_DIGITS}g}")
        features = [
            small_features(self._comm, boundary, metric, _NOTICEABLE * self.widest, self.slope),
            *self.narrow(surveys(even.model) if wanted is None else wanted),
        ]
        self.features = [marks for marks in features if marks.cloud.count]
        conditions = [each.residual for entry in self._model.conditions for each in entry]
        self._surplus = 1.0  # The points that the last survey gave, over those it was asked for.
        self.has_features = bool(self.features)
        self._tips = find_tips(self._comm, boundary, metric, self._model.branches(conditions))
        self.has_edges = even.is_singular and even.model.dimension == 3
        self.is_plain = not (self.features or even.is_singular)

    def narrow(self, wanted: list[Survey], time: float = 0.0) -> list[Marks]:
        """Return marks where some data change too fast for the even points."""
        return narrow_data(
            self._comm, self._model, self._metric, self.widest, self.slope, wanted, time
        )

    @property
    def even(self) -> Placed:
        return Placed(self._even, np.full(len(self._even.cloud), self.widest), self._tips)

    def singular_tips(self) -> Tips:
        even = self._even
        cloud = even.cloud
        own = self._tips.coordinates[share(self._comm, len(self._tips.spacing))]
        ghosts = cloud.ghosts(nearest(cloud, cloud.metric(own), 1).indices)
        is_near = even.singular_distance <= _NEAR_A_SINGULARITY * even.spacing
        singular = np.concatenate(self._comm.allgather(ghosts.extend(is_near)[ghosts.sites]))
        return self._tips.at_most(np.where(singular, _FIRST_TIP * self.widest, np.inf))

    def first(self, count: int, most: int, more: Sequence[Marks] = ()) -> Placed | None:
        """Return about ``count`` even points with more at features, or None if ``most`` are few.

        The finest features are left for later cycles, if there are too many. There may be ``more``
        of them.
        """
        even = self._even
        widest = self.widest * (even.cloud.count / count) ** (1 / self._model.dimension)
        recipe = Recipe([*self.features, *more, *self.edges(widest)], self.singular_tips(), widest)
        survey = self._surveyed(recipe)
        finest = survey.finest_for(most)
        if finest > _SHALLOWEST[self._model.dimension] * widest:
            return None
        if finest > survey.spacing.finest:
            recipe = replace(recipe, finest=finest)
            survey = self._surveyed(recipe)
        return self._placed(survey, recipe)

    def edges(self, widest: float) -> list[Marks]:
        """Return marks along the singular edges of a solid, if it has any."""
        if not self.has_edges:
            return []
        edges = self._even.cloud.subset(self._even.singular_distance == 0)
        spacing = np.full(len(edges), _FIRST_EDGE * widest)
        return [Marks(edges, spacing, np.full(len(edges), self.widest / 2), self.slope)]

    def marks_for(self, last: Placed, spacing: Floats) -> Marks:
        """Return marks that ask for a ``spacing`` around each of the last points."""
        return Marks(last.level.cloud, spacing, _OWN_CELL * last.spacing, self.slope).limited()

    def following(
        self, last: Placed, indicator: Indicator, count: float, coarsest: float, most: int
    ) -> Placed:
        """Return about ``count`` points that would even out the error, and at ``most`` so many.

        Their spacing is nowhere above ``coarsest`` times the last. If that is above 1, the count is
        met closely.
        """
        asked = count / self._surplus
        for _ in range(_MOST_SURVEYS):
            wanted = indicator.for_count(asked, coarsest)
            marks = self.marks_for(last, wanted.spacing)
            tips = replace(last.tips, spacing=wanted.tips)
            recipe = Recipe([*self.features, marks], tips, largest(self._comm, marks.spacing))
            survey = self._surveyed(recipe)
            self._surplus = min(max(survey.count() / asked, 1.0), _OVERSHOOT)
            allowed = count if coarsest > 1 else min(most, _OVERSHOOT * count)
            if survey.finest_for(allowed * _STRETCH) <= survey.spacing.finest:
                break
            asked *= allowed / survey.count()  # The limit on the slope has added the rest.
        return self._fitted(recipe, survey, allowed, count if coarsest > 1 else None, most)

    def _fitted(
        self, recipe: Recipe, survey: Graded, allowed: float, count: float | None, most: float
    ) -> Placed:
        """Leave out the finest points beyond those ``allowed``, and then scale the spacing."""
        finest = survey.finest_for(allowed * _STRETCH)
        if finest > survey.spacing.finest:
            recipe = replace(recipe, finest=min(finest, recipe.widest))
            survey = self._surveyed(recipe)
        goal = count or min(survey.count(), most)
        factor = np.exp(brentq(lambda x: survey.count(np.exp(x)) - goal, *_LOG_FACTORS))
        return self._placed(survey, replace(recipe, factor=round(factor, _DIGITS)))

    def within(self, recipe: Recipe, most: int, exactly: bool) -> Placed:
        """Return points as near to a recipe as at ``most``, or ``exactly``, so many can be."""
        return self._fitted(recipe, self._surveyed(recipe), most, most if exactly else None, most)

    def made_from(self, recipe: Recipe) -> Placed:
        return self._placed(self._surveyed(recipe), recipe)

    def is_coarser_than_its_features(self, placed: Placed | None) -> bool:
        """Tell whether a first level had to leave the finest of them unresolved."""
        finest = min(
            (-largest(self._comm, -each.spacing) for each in self.features), default=np.inf
        )
        reached = self.widest if placed is None else -largest(self._comm, -placed.spacing)
        return reached > _UNRESOLVED * finest

    def indicator(self, placed: Placed, solved: Refined) -> Indicator:
        level = solved.level
        power = max(kernel.nu for kernel in solved.kernels)
        residuals = Averaging(level)(solved.roughness)
        return Indicator(level, residuals, power, placed.spacing, placed.tips, self.slope)

    def _surveyed(self, recipe: Recipe) -> Graded:
        with phase("points"):
            every = [*recipe.marks, recipe.tips.marks(self._comm, self._metric, self.slope)]
            asking = tuple(each for each in every if each.cloud.count)
            finest = max(recipe.finest, DEEPEST * self._metric.side)
            spacing = Spacing(asking, finest, recipe.widest)
            return Graded(self._comm, self._boundary, self._metric, spacing)

    def _placed(self, survey: Graded, recipe: Recipe) -> Placed:
        with phase("points"):
            samples = survey.samples(recipe.factor, self._model.problem.points.seed)
        spacing = replace(survey.spacing, factor=recipe.factor)
        level = ordered(self._comm, self._model, self._plan, samples, spacing)
        pitch = level.grading.pitch
        widest = largest(self._comm, spacing(level.cloud.coordinates[pitch == 1]))
        return Placed(level, pitch * widest, recipe.tips, recipe)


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
