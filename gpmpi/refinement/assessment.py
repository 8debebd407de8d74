"""A cycle's error, from how far it moved and how fast the indicator falls. All is collective."""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.refinement.indicator import Indicator
from gpmpi.solver.solved import Refined

_SAFETY = 2.5  # The error may contract so many times less than the indicator does.
_FASTEST_CREDIBLE = 0.06  # The error, as a share of the change from the cycle before,
_WITH_A_HIGHER_ORDER = 0.01  # or from one of a lower order,
_SLOWEST = 2.0  # and the most that it is taken to be.
_BY_CHANCE = 0.3  # Of the likely error before, contracted: the least that is believed.
_LIKELY_AT_FIRST = 0.15  # Of an estimate from coarser levels, as measured on smooth problems.
_GRADED_FLOOR = 1e-7  # Of the variation. On steeply graded points rounding may stop the fall there.
_DEEPENED = 5.0  # The fall of the residual at the tips that shows what it costs the solution.


@dataclass(frozen=True)
class Assessment:
    """Each unknown's ``error``, if known. It errs high, and a ``likely`` share of it is real.

    A unit of residual at a tip has caused at most the ``pollution``, where that has been seen. The
    ``lasting`` error is that of tips which can go no deeper, and so all later cycles share it.
    """

    indicator: Indicator
    error: Floats | None
    likely: float = _LIKELY_AT_FIRST
    pollution: Floats | float = np.inf
    lasting: Floats | float = 0.0

    def following(self, fine: Refined, indicator: Indicator) -> "Assessment":
        """Return that of the next cycle, whose solution started from this one's."""
        assert fine.moved is not None
        contraction = indicator.norm() / self.indicator.norm()
        left = contraction / max(1 - contraction, np.finfo(float).eps)
        is_raised = indicator.order > self.indicator.order
        fastest = _WITH_A_HIGHER_ORDER if is_raised else _FASTEST_CREDIBLE
        factor = float(np.clip(_SAFETY * left, fastest, _SLOWEST))
        bounds = [factor * fine.moved]
        if self.error is not None:  # Two cycles may agree by chance.
            bounds.append(_BY_CHANCE * min(contraction, 1.0) * self.likely * self.error)
        if not indicator.is_even:
            bounds.append(np.minimum(fine.moved, _GRADED_FLOOR * fine.level.variation(fine.state)))
        pollution = self.pollution
        if self.indicator.at_worst_tip > _DEEPENED * indicator.at_worst_tip:
            pollution = np.minimum(pollution, fine.moved / self.indicator.at_worst_tip)
        lasting = np.zeros_like(fine.moved)
        if np.isfinite(pollution).all():
            lasting += pollution * indicator.at_deepest_tips
            bounds.append(np.minimum(pollution * indicator.at_worst_tip, fine.moved))
        error = np.max([*bounds, lasting], axis=0)
        return Assessment(indicator, error, min(left / factor, 1.0), pollution, lasting)
