"""From a solution's whitened residuals to the spacing that would suit it. All is collective.

The residual of a finest column of the factor is how far a value lies from what its neighbours
predict. It falls like the spacing to the power ν where the solution is smooth, and far more slowly
at a singular corner.
"""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.parallel.collective import largest, share, total
from gpmpi.refinement.corners import Tips
from gpmpi.solver.level import Level
from gpmpi.solver.solved import Refined
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.visibility import nearest_visible

DEEPEST = 1e-7  # Of the domain: the least spacing. Rounding in the geometry is a hundredth of it.
_NEARLY = 4.0  # Times that. A further cycle would hardly deepen such a tip.
_EVEN = 8.0  # Points count as even if their spacing varies by less than this.
_FINEST = 1.6  # Spacings. A point of larger scale belongs to a coarser level of the ordering.
_AVERAGED = {1: 6, 2: 12, 3: 20}  # Points, by dimension, since a single residual is erratic.
# A residual counts with its spacing to this power, by dimension. In 2-D that is how a singularity
# r^λ with λ = 1/2, the strongest that is common, pollutes the rest.
_REACH = {1: 0.0, 2: 0.5, 3: 1.0}
_AT_A_TIP = 0.5  # The power of the spacing with which a residual is taken to fall there.
_AROUND_A_TIP = 6  # Points.
_MOST_REFINEMENT = 3.0  # Of the spacing, in a cycle. Residuals say little of what is unresolved.
_MOST_DEEPENING = 100.0  # Of the spacing at a tip, in a cycle.
# Points that differed in their last digits would break ties in the ordering differently.
_STEPS_AN_OCTAVE = 12
_BISECTIONS = 14
_TARGETS = (1e-12, 1e6)  # Of the largest indicator: the range that is searched.


def in_steps(sizes: Floats | float) -> Floats:
    """Round to a coarse scale of ratios, so that no trace of the ranks' rounding is left."""
    return np.exp2(np.round(_STEPS_AN_OCTAVE * np.log2(sizes)) / _STEPS_AN_OCTAVE)


@dataclass(frozen=True)
class Wanted:
    """The spacing, in the metric, that is wanted at each of this rank's points and at each tip."""

    spacing: Floats
    tips: Floats


class Indicator:
    """The local error of a solution, on points that were meant to have this ``spacing``."""

    def __init__(self, solved: Refined, spacing: Floats, tips: Tips, slope: float) -> None:
        level = self._level = solved.level
        dimension = level.model.dimension
        self._spacing = spacing
        self._slope = slope
        reach = _REACH[dimension]
        self._power = max(kernel.nu for kernel in solved.kernels) + reach
        self._tip_power = _AT_A_TIP + reach
        relative = spacing / level.cloud.metric.side
        self.local = _averaged(level, solved.roughness) * relative**reach + np.finfo(float).tiny
        self._at_tips, self._tip_spacing = self._around(tips)
        self.order = min(kernel.nu for kernel in solved.kernels)
        self.is_even = largest(level.comm, spacing) < _EVEN * -largest(level.comm, -spacing)
        tip_sizes = self._tip_spacing / level.cloud.metric.side
        residuals = self._at_tips / tip_sizes**reach
        self.at_worst_tip = float(residuals.max(initial=0.0))
        self.at_deepest_tips = float(residuals[tip_sizes < _NEARLY * DEEPEST].max(initial=0.0))

    def _around(self, tips: Tips) -> tuple[Floats, Floats]:
        """Return the largest indicator around each tip, and the least spacing."""
        cloud = self._level.cloud
        own = tips.coordinates[share(cloud.comm, len(tips.spacing))]
        count = min(_AROUND_A_TIP, cloud.count)
        ghosts = cloud.ghosts(nearest(cloud, cloud.metric(own), count).indices)
        sites = ghosts.sites.reshape(len(own), count)
        found = [
            ghosts.extend(self.local)[sites].max(1),
            ghosts.extend(self._spacing)[sites].min(1),
        ]
        local, spacing = np.hstack(cloud.comm.allgather(np.array(found)))
        return local, spacing

    def norm(self, wanted: Wanted | None = None) -> float:
        """Return its root mean square over the points, as it is or as it would be."""
        ratios = np.ones(len(self.local)) if wanted is None else wanted.spacing / self._spacing
        points = ratios**-self._level.model.dimension
        squares = np.square(self.local * ratios**self._power) @ points
        added, count = total(self._level.comm, np.array([squares, points.sum()]))
        return float(np.sqrt(added / count))

    def worst_place(self) -> Floats:
        """Return the coordinates of the point at which it is largest."""
        cloud = self._level.cloud
        own: tuple[float, list[float]] = (-np.inf, [])
        if len(cloud):
            own = (self.local.max(), cloud.coordinates[self.local.argmax()].tolist())
        return np.array(max(cloud.comm.allgather(own))[1])

    def _for_target(self, target: float, coarsest: float) -> Wanted:
        ratios = in_steps((target / self.local) ** (1 / self._power))
        deepening = in_steps((target / self._at_tips) ** (1 / self._tip_power))
        return Wanted(
            self._spacing * ratios.clip(1 / _MOST_REFINEMENT, coarsest),
            self._tip_spacing * deepening.clip(1 / _MOST_DEEPENING, coarsest),
        )

    def _count(self, wanted: Wanted) -> float:
        ratios = self._spacing / wanted.spacing
        in_cones = np.pi / self._slope**2 * np.log(self._tip_spacing / wanted.tips).clip(0).sum()
        return self._level.comm.allreduce((ratios**self._level.model.dimension).sum()) + in_cones

    def for_count(self, count: float, coarsest: float) -> Wanted:
        """Return the spacing that evens out the error on about ``count`` points.

        It is nowhere more than ``coarsest`` times the present one.
        """
        low, high = np.log(_TARGETS) + np.log(largest(self._level.comm, self.local))
        with np.errstate(over="ignore", divide="ignore"):
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                wanted = self._for_target(np.exp(middle), coarsest)
                low, high = (middle, high) if self._count(wanted) > count else (low, middle)
            return self._for_target(float(in_steps(np.exp(low))), coarsest)


def _averaged(level: Level, squares: Floats) -> Floats:
    """Return the root mean, around each point, of the ``squares`` at the finest points."""
    cloud = level.cloud
    is_finest = level.ordering.scale < _FINEST * level.spacing
    averaged = min(_AVERAGED[level.model.dimension], cloud.count)
    near = nearest_visible(cloud, cloud.points, averaged, zones=cloud.zones)
    ghosts = cloud.ghosts(near.indices)
    added, count = (
        np.bincount(near.queries, ghosts.extend(each)[ghosts.sites], len(cloud))
        for each in (squares * is_finest, is_finest.astype(float))
    )
    return np.sqrt(added / np.maximum(count, 1))
