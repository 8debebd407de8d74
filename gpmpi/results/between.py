"""Interpolation in time between the snapshots of a stepped run. Not collective."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import InputError

_KNOTS = 6  # Snapshots for each time. The polynomial through them is as accurate as the steps.
_FEWEST = 4
_CROWDED = 0.45  # Of the interval round a time. A knot so near to another would magnify its error.
_TIME_MATCH = 1e-7  # Of the run: what counts as a saved time, since users type fewer digits.


class Blend(NamedTuple):
    """Row i is the sum over k of ``weights[i, k]`` times the snapshot ``knots[i, k]``."""

    knots: Ints
    weights: Floats


def _around(times: Floats, interval: int) -> list[int]:
    """Return the knots for the times in one interval, taking one from each side in turn."""
    least = _CROWDED * (times[interval + 1] - times[interval])
    sides = [[interval], [interval + 1]]
    while sum(map(len, sides)) < _KNOTS:
        earlier = np.searchsorted(times, times[sides[0][-1]] - least) - 1
        later = np.searchsorted(times, times[sides[1][-1]] + least)
        options = [(len(sides[k]), k, int(at)) for k, at in enumerate((earlier, later))]
        possible = [option for option in options if 0 <= option[2] < len(times)]
        if not possible:
            break
        _, side, knot = min(possible)
        sides[side].append(knot)
    return sides[0] + sides[1]


def _lagrange(knots: Floats, asked: Floats) -> Floats:
    others = ~np.eye(len(knots), dtype=bool)
    gaps = np.where(others, knots[:, None] - knots, 1.0)
    return np.prod((asked[:, None, None] - knots) / gaps, axis=2, where=others)


def _refusal(time: float, saved: Floats, pieces: Sequence[Sequence[float]]) -> InputError:
    nearest = saved[np.argmin(np.abs(saved - time))]
    if not 0 <= time <= saved[-1]:
        return InputError(
            f"t = {time:g} is outside the run, which reached t = {saved[-1]:.10g}. Ask for a time "
            "within it."
        )
    until = max((last for first, last in pieces if first < last < time), default=0)
    kept = f"Steps were kept until t = {until:.3g}. " if until else ""
    return InputError(
        f"t = {time:g} was not saved, and too few steps near it were kept to interpolate. {kept}"
        f"The nearest saved time is {nearest:.10g}. Ask for that, or run again with "
        "time.save_every."
    )


def blend(times: Floats, saved: Floats, pieces: Sequence[Sequence[float]], asked: Floats) -> Blend:
    """Return what gives each ``asked`` time from snapshots at these rising ``times``.

    Those that were ``saved`` are among them. The solution is smooth within each of the ``pieces``,
    which are spans of time. Raises InputError for a time that is neither saved nor in one.
    """
    knots = np.zeros((len(asked), _KNOTS), np.int64)
    weights = np.zeros(knots.shape)
    # A time at which the data switch lies between two pieces, and has a snapshot too.
    ends = np.unique(np.concatenate([times[:1], saved, np.ravel(pieces)]))
    nearest = ends[np.searchsorted((ends[1:] + ends[:-1]) / 2, asked)]
    is_saved = np.abs(nearest - asked) <= _TIME_MATCH * saved[-1]
    knots[is_saved, 0] = np.searchsorted(times, nearest[is_saved])
    weights[is_saved, 0] = 1.0

    intervals = np.searchsorted(times, asked) - 1
    for interval in np.unique(intervals[~is_saved]).tolist():
        rows = np.flatnonzero((intervals == interval) & ~is_saved)
        time = float(asked[rows[0]])
        span = next((piece for piece in pieces if piece[0] < time <= piece[1]), None)
        if span is None:
            raise _refusal(time, saved, pieces)
        first, last = np.searchsorted(times, span)
        if last - first + 1 < _FEWEST:
            raise _refusal(time, saved, pieces)
        chosen = first + np.array(_around(times[first : last + 1], interval - first))
        knots[rows, : len(chosen)] = chosen
        weights[rows, : len(chosen)] = _lagrange(times[chosen], asked[rows])
    return Blend(knots, weights)


def linearly(times: Floats, asked: Floats) -> Blend:
    """Return what gives each ``asked`` time from the two nearest ``times``, or the only one."""
    position = np.interp(asked, times, np.arange(len(times)))
    earlier = position.astype(np.int64)
    later = np.minimum(earlier + 1, len(times) - 1)
    share = position - earlier
    return Blend(np.column_stack([earlier, later]), np.column_stack([1 - share, share]))
