"""The search for a kernel: the least of a costly loss on a bounded lattice. No MPI.

A scan picks a valley, since a loss may have several. A descent follows that valley, by steps to
the minimum of a quadratic model within a trust region. It begins and ends with a poll, which tries
a step each way along each axis. A scan or a poll is one batch, whose losses can be computed side
by side. Only ratios of differences in the loss steer the search, so its units do not matter.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Flags, Floats

type Spot = tuple[int, ...]  # A place on each axis.

# The trust region's radius is in strides, and starts at 1.
_LARGEST_RADIUS = 4.0  # Keeps a lucky run of steps from leaping into another valley.
_TRUSTED = 0.1  # Of the gain that the model promised. A step that makes it resets the radius.

# A model's slope needs spots in every direction. Those within _NEAR radii count, which takes in
# the ones from before the radius was halved. Their squared offsets, in radii, must sum to _COVERED.
_NEAR = 2.5
_COVERED = 0.1

_RIDGE = 1e-4  # On the curvatures: just enough to make zero those that no spots determine.

# Shifts of the Hessian, in slope per radius: from nearly Newton's step to a quarter of the radius.
_DAMPINGS = np.geomspace(1e-6, 4, 60)


@dataclass(frozen=True)
class Axis:
    """The places 0 to ``size`` - 1.

    A scan tries every ``stride``-th, and the last. A descent begins with steps of ``stride``, and
    ends when steps of ``precision`` gain nothing.
    """

    size: int
    stride: int = 1
    precision: int = 1


def _quadratic_model(offsets: Floats, rises: Floats, radius: float) -> tuple[Floats, Floats]:
    """Fit rise = g·d + d·Hd/2 at the ``offsets`` d, shape (spots, axes), and return g and H.

    The fit is by weighted least squares. A quadratic's error grows as the cube of the distance, so
    spots beyond the ``radius`` count less by that. So do spots high on a valley's walls, where
    these losses grow exponentially.
    """
    axes = offsets.shape[1]
    scaled = offsets / radius
    distances = np.linalg.norm(scaled, axis=1)
    nearest = np.argsort(distances, kind="stable")[: 2 * axes]
    typical_rise = np.median(np.abs(rises[nearest])) or 1.0
    doubts = np.maximum(distances, 1.0) ** 3 * (1 + np.abs(rises) / typical_rise)

    rows, columns = np.triu_indices(axes)
    products = scaled[:, rows] * scaled[:, columns] * np.where(rows == columns, 0.5, 1.0)
    design = np.column_stack([scaled, products]) / doubts[:, None]
    ridge = _RIDGE * np.eye(design.shape[1])[axes:]
    wanted = np.concatenate([rises / doubts, np.zeros(len(ridge))])
    coefficients = np.linalg.lstsq(np.vstack([design, ridge]), wanted)[0]

    hessian = np.zeros((axes, axes))
    hessian[rows, columns] = hessian[columns, rows] = coefficients[axes:]
    return coefficients[:axes] / radius, hessian / radius**2


def _damped_steps(gradient: Floats, hessian: Floats, free: Flags, radius: float) -> Floats:
    """Return the steps -(H + μI)⁻¹g on the ``free`` axes, a row for each μ, cut to ``radius``."""
    steps = np.zeros((len(_DAMPINGS), len(gradient)))
    slope = np.linalg.norm(gradient[free])
    if slope == 0:
        return steps
    curvatures, directions = np.linalg.eigh(hessian[np.ix_(free, free)])
    convex = curvatures - min(curvatures[0], 0.0)
    damped = convex + _DAMPINGS[:, None] * slope / radius
    steps[:, free] = -(gradient[free] @ directions / damped) @ directions.T
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    return steps * radius / np.maximum(lengths, radius)


class Search:
    """Scans and descents that share their ``losses``, so that no spot is tried twice.

    ``evaluate`` returns the loss at each spot of a batch; one that is not finite counts as
    infinite. It is asked for at most ``budget`` spots in all. A descent does not pursue gains of
    ``tolerance`` or less. The search is deterministic, so ranks that get the same losses ask for
    the same spots.

    >>> search = Search([Axis(100, stride=10)], lambda spots: [(x - 37) ** 2 for (x,) in spots])
    >>> search.descend(search.best(search.line((0,), [0])), [0])
    (37,)
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        evaluate: Callable[[list[Spot]], Sequence[float]],
        budget: int | None = None,
        tolerance: float = 0.0,
    ) -> None:
        self._evaluate = evaluate
        self._budget = budget
        self._tolerance = tolerance
        self._last = np.array([axis.size - 1 for axis in axes], int)
        self._strides = np.array([axis.stride for axis in axes], int)
        self._precisions = np.array([axis.precision for axis in axes], int)
        self.losses: dict[Spot, float] = {}

    def best(self, spots: Iterable[Spot]) -> Spot:
        """Try the new ones among ``spots`` as a batch, and return the first with the least loss."""
        spots = list(dict.fromkeys(spots))
        new = [spot for spot in spots if spot not in self.losses]
        if self._budget is not None:
            new = new[: self._budget - len(self.losses)]
        if new:
            for spot, loss in zip(new, self._evaluate(new), strict=True):
                self.losses[spot] = loss if math.isfinite(loss) else math.inf
        return min(spots, key=lambda spot: self.losses.get(spot, math.inf))

    def line(self, spot: Spot, along: Sequence[int]) -> list[Spot]:
        """Return a scan's spots: the axes ``along`` move together, by the strides of the first."""
        stride = self._strides[along[0]]
        places = range(0, self._last[along[0]] + stride, stride)
        moving = self._flags(along)
        return [self._nearest(np.where(moving, place, spot)) for place in places]

    def descend(self, spot: Spot, along: Sequence[int]) -> Spot:
        """Return a local minimum on the axes ``along``, or the best when the budget is spent."""
        moving = self._flags(along)
        if not moving.any():
            return self.best([spot])
        finest = float(np.min(self._precisions[moving] / self._strides[moving]))
        spot = self.best([spot, *self._stencil(spot, moving, self._strides)])
        radius = 1.0
        loss_at_last_poll = math.inf
        while self._budget is None or len(self.losses) < self._budget:
            before = spot
            proposal, promised = self._proposal(spot, moving, radius)
            spot = self.best([spot, proposal])
            gain = self.losses[before] - self.losses[spot]
            if gain > self._tolerance:
                if gain > _TRUSTED * promised:
                    length = float(np.linalg.norm(np.subtract(spot, before) / self._strides))
                    radius = min(max(2 * length, radius / 2, finest), _LARGEST_RADIUS)
            elif radius > finest:
                radius = max(radius / 2, finest)
                spot = self.best([spot, *self._unexplored(spot, moving, radius)])
            elif self.losses[spot] < loss_at_last_poll - self._tolerance:
                loss_at_last_poll = self.losses[spot]
                stencil = self._stencil(spot, moving, self._precisions)
                spot = self.best([spot, *stencil, *self._corners(spot, moving)])
            else:
                break
        return spot

    def _flags(self, along: Sequence[int]) -> Flags:
        return np.isin(range(len(self._last)), along)

    def _nearest(self, place: Floats) -> Spot:
        return tuple(np.clip(np.rint(place), 0, self._last).astype(int).tolist())

    def _stencil(self, spot: Spot, moving: Flags, lengths: np.ndarray) -> list[Spot]:
        steps = np.diag(lengths)[moving]
        return [self._nearest(spot + sign * step) for step in steps for sign in (-1, 1)]

    def _corners(self, spot: Spot, moving: Flags) -> list[Spot]:
        """Return the diagonal neighbours on those axes that are searched to a single place.

        There a valley that runs aslant may be narrower than the lattice, and rounding would carry
        the model's steps out of it.
        """
        steps = np.eye(len(spot))[moving & (self._precisions == 1)]
        return [
            self._nearest(spot + sign * step + other_sign * other_step)
            for step, other_step in itertools.combinations(steps, 2)
            for sign, other_sign in itertools.product((-1, 1), repeat=2)
        ]

    def _known_around(self, spot: Spot, moving: Flags) -> tuple[Floats, Floats]:
        """Return the offsets in strides, and the rises in loss, of the other scored spots.

        Only those that differ on the ``moving`` axes alone are taken.
        """
        offsets = (np.array(list(self.losses)) - spot) / self._strides
        losses = np.array(list(self.losses.values()))
        usable = np.isfinite(losses) & offsets.any(axis=1) & ~offsets[:, ~moving].any(axis=1)
        return offsets[usable][:, moving], losses[usable] - self.losses[spot]

    def _unexplored(self, spot: Spot, moving: Flags, radius: float) -> list[Spot]:
        """Return a new spot in the direction that the near ones cover least, if it needs one."""
        offsets = self._known_around(spot, moving)[0] / radius
        near = offsets[np.linalg.norm(offsets, axis=1) <= _NEAR]
        coverage, directions = np.linalg.eigh(near.T @ near)
        if coverage[0] >= _COVERED:
            return []
        step = np.zeros(len(spot))
        step[moving] = radius * directions[:, 0] * self._strides[moving]
        for sign in (1, -1):
            candidate = self._nearest(spot + sign * step)
            if candidate not in self.losses:
                return [candidate]
        return []

    def _proposal(self, spot: Spot, moving: Flags, radius: float) -> tuple[Spot, float]:
        """Return the model's best spot within ``radius`` and its promised gain, or stay put."""
        offsets, rises = self._known_around(spot, moving)
        if len(rises) == 0 or self.losses[spot] == math.inf:
            return spot, 0.0
        gradient, hessian = _quadratic_model(offsets, rises, radius)
        here = np.array(spot)[moving]
        last = self._last[moving]
        strides = self._strides[moving]
        at_bound = np.where(gradient > 0, here == 0, here == last)
        ideal = _damped_steps(gradient, hessian, ~at_bound, radius)

        # The model judges each step as it is after rounding to the lattice and its bounds.
        places = np.clip(np.rint(here + ideal * strides), 0, last)
        steps = (places - here) / strides
        gains = -steps @ gradient - np.sum(steps @ hessian * steps, axis=1) / 2
        if not gains.max() > self._tolerance:
            return spot, 0.0
        place = np.array(spot, float)
        place[moving] = places[np.argmax(gains)]
        return self._nearest(place), float(gains.max())
