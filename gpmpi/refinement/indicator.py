"""From a solution's whitened residuals to the spacing that would suit it. All is collective.

The residual of a finest column of the factor is how far a value lies from what its neighbours
predict. It falls like the spacing to the power ν where the solution is smooth, and far more slowly
at a singular corner.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats
from gpmpi.parallel.collective import largest, share, total
from gpmpi.refinement.corners import Tips
from gpmpi.solver.level import Level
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


class Wanted(NamedTuple):
    """The spacing, in the metric, that is wanted at each of this rank's points and at each tip."""

    spacing: Floats
    tips: Floats


class Indicator:
    """The local error on a level whose points were meant to have this ``spacing``.

    ``residuals`` are the RMS ones around each point. They fall like the spacing to a ``power``.
    """

    def __init__(
        self,
        level: Level,
        residuals: Floats,
        power: float,
        spacing: Floats,
        tips: Tips,
        slope: float,
    ) -> None:
        self._level = level
        self._spacing = spacing
        self._slope = slope
        self._reach = reach = _REACH[level.model.dimension]
        self._power = power + reach
        self._tip_power = _AT_A_TIP + reach
        relative = spacing / level.cloud.metric.side
        self.local = residuals * relative**reach + np.finfo(float).tiny
        self._at_tips, self._tip_spacing = self._around(tips)
        self.order = power

    @cached_property
    def is_even(self) -> bool:
        comm = self._level.comm
        return largest(comm, self._spacing) < _EVEN * -largest(comm, -self._spacing)

    def _residuals_at_tips(self, within: float) -> float:
        sizes = self._tip_spacing / self._level.cloud.metric.side
        return float((self._at_tips / sizes**self._reach)[sizes < within].max(initial=0.0))

    @property
    def at_worst_tip(self) -> float:
        return self._residuals_at_tips(np.inf)

    @property
    def at_deepest_tips(self) -> float:
        return self._residuals_at_tips(_NEARLY * DEEPEST)

    def _around(self, tips: Tips) -> tuple[Floats, Floats]:
        """Return the largest indicator around each tip, and the least spacing."""
        if not len(tips.spacing):
            return tips.spacing, tips.spacing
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

    def for_target(
        self, target: float, coarsest: float, finest: float = 1 / _MOST_REFINEMENT
    ) -> Wanted:
        """Return the spacing that would bring it to a target, within these shares of its own."""
        ratios = in_steps((target / self.local) ** (1 / self._power))
        deepening = in_steps((target / self._at_tips) ** (1 / self._tip_power))
        return Wanted(
            self._spacing * ratios.clip(finest, coarsest),
            self._tip_spacing * deepening.clip(1 / _MOST_DEEPENING, coarsest),
        )

    def count(self, wanted: Wanted) -> float:
        """Return about how many points a spacing needs, before its slope is limited."""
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
                wanted = self.for_target(np.exp(middle), coarsest)
                low, high = (middle, high) if self.count(wanted) > count else (low, middle)
            return self.for_target(float(in_steps(np.exp(low))), coarsest)


class Averaging:
    """Means over the points around each point of a level."""

    def __init__(self, level: Level) -> None:
        cloud = level.cloud
        averaged = min(_AVERAGED[min(level.model.dimension, 3)], cloud.count)
        near = nearest_visible(cloud, cloud.points, averaged, zones=cloud.zones)
        self._ghosts = cloud.ghosts(near.indices)
        parts = (np.full(len(near.indices), 1 / averaged), self._ghosts.sites, near.starts)
        self._means = csr_array(parts, (len(cloud), len(self._ghosts)))
        self._is_finest = level.ordering.scale < _FINEST * level.spacing
        self._finest_share = np.maximum(self.means(self._is_finest.astype(float)), 1 / averaged)

    def means(self, rows: Floats) -> Floats:
        return self._means @ self._ghosts.extend(rows)

    def __call__(self, squares: Floats) -> Floats:
        """Return the root mean, around each point, of the ``squares`` at the finest points."""
        return np.sqrt(self.means(squares * self._is_finest) / self._finest_share)
