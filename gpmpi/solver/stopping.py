"""When Gauss-Newton ends on a steady problem. Nothing here communicates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpmpi.arrays import Floats
from gpmpi.solver.failures import REMEDY, NewtonFailure, OutOfReach
from gpmpi.solver.globalisers import SMALL_STEP
from gpmpi.solver.newton import Stride, stalled

NO_LONGER_SHRINKING = 0.7  # Of the step before.
_ROUNDING_STEP = 1e-5  # Steps below this that stop shrinking are rounding noise.
_TIGHTEST = 1e-12  # The sparse method's errors stop falling about here.
_CRAWL = 0.01  # So little of a step is hardly progress,
_MOST_CRAWLS = 6  # and so many of those in a row do not recover.
_TINY_STEP = 1e-8  # The rate of smaller steps is too noisy to extrapolate with.
_RATE_MARGIN = 10.0  # The next step may shrink so many times less than the last did.


@dataclass(frozen=True)
class Converged:
    """Stop when a step on so many ``points`` is below ``tolerance``, relative to the solution.

    With no tolerance, stop when further steps could not be seen beside the discretisation error.
    A start from a coarser level is off by about that, so the target is ``worthwhile`` times the
    distance travelled, but at most ``loosest``.
    """

    points: int
    tolerance: float | None = None
    max_steps: int = 50
    worthwhile: float = 0.0
    loosest: float = 1e-9

    def _target(self, travelled: float) -> float:
        return self.tolerance or min(max(self.worthwhile * travelled, _TIGHTEST), self.loosest)

    def accuracy(self, strides: Sequence[Stride], scale: float) -> float:
        return scale * self._target(strides[-1].travelled if strides else 0.0)

    def remaining(self, strides: Sequence[Stride]) -> Floats | None:
        *earlier, last = strides
        target = self._target(last.travelled)
        noisy = last.size < _ROUNDING_STEP and NO_LONGER_SHRINKING < last.rate < math.inf
        extrapolates = not noisy and last.size >= _TINY_STEP
        share_left = min(1.0, _RATE_MARGIN * last.rate) if extrapolates else 1.0
        if self.tolerance:
            is_met = last.size <= self.tolerance
        else:
            is_met = noisy or (last.size * share_left <= target and last.size < SMALL_STEP)
        if is_met:
            return last.change * share_left
        if sum(stride.damping < _CRAWL for stride in earlier[-_MOST_CRAWLS:]) == _MOST_CRAWLS:
            raise stalled(self.points, last)
        if last.number < self.max_steps:
            return None
        if last.size < _ROUNDING_STEP:
            raise OutOfReach(
                f"Gauss-Newton did not converge to {target:.1e} in {last.number} "
                f"steps: the last changed the solution by {last.size:.1e}. Raise solver.tolerance, "
                "which rounding may put out of reach, or solver.max_steps."
            )
        raise NewtonFailure(
            f"Gauss-Newton did not converge in {last.number} steps on {self.points:,} points: the "
            f"last was {last.size:.1e} times the solution. {REMEDY} If the steps were shrinking, "
            "raise solver.max_steps."
        )


@dataclass(frozen=True)
class FixedSteps:
    """Stop after exactly so many ``steps``, as the papers do."""

    steps: int

    def accuracy(self, strides: Sequence[Stride], scale: float) -> float:
        return scale * _TIGHTEST

    def remaining(self, strides: Sequence[Stride]) -> Floats | None:
        """It is only a guess, unless the last step ``is_settling``."""
        last = strides[-1]
        if last.number < self.steps:
            return None
        return last.change * (last.rate / (1 - last.rate) if _is_shrinking(last) else 1.0)


def _is_shrinking(stride: Stride) -> bool:
    return stride.rate < 0.5


def is_settling(stride: Stride) -> bool:
    """Tell whether a step is small enough for its size to say how far there is to go."""
    return stride.size < (SMALL_STEP if _is_shrinking(stride) else _ROUNDING_STEP)
