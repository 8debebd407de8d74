"""Interpolating values on a grid, within the range of the values around. Not collective.

A spline is accurate on smooth values, and rings at a step or a spike. So it gives only each node's
slope and curvature, and those are limited until the control points of the quintic pieces between
the nodes, and with them the pieces, stay in range. The result has two continuous derivatives. It
passes the values around it only at a crest or trough that the grid resolves, and never changes
sign there.
"""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import BSpline, NdBSpline, PchipInterpolator, make_interp_spline
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from gpmpi.arrays import Flags, Floats

# Of points, shape (points, axes), and the orders of a derivative along each axis.
type Interpolation = Callable[[Floats, tuple[int, ...]], Floats]

_DEGREE = 5
_FEWEST_FOR_QUINTIC = 8  # A quintic needs a few nodes beyond its degree to beat a cubic.

# A node's slope over the secant beside it. Up to here a piece with straight ends is monotone.
_STEEPEST = 2.0

# A crest counts as resolved if the curvatures at this many nodes agree within a factor of two.
_EVIDENCE = 5

_RINGING = 1e-3  # Of a line's range: a spline that needs more correction than this rings,
_RING_REACH = 8  # and over this many nodes its ringing falls by the same factor.
_ROUNDING = 1e-13  # Of the values: a correction below this is none.
_FLUSH = 1e-3  # Of the last interval: a bound this near to the last node needs no node of its own.


def _spline(line: Floats, values: Floats) -> BSpline:
    """Return the spline along the first axis."""
    degree = _DEGREE if len(line) >= _FEWEST_FOR_QUINTIC else min(3, len(line) - 1)
    return make_interp_spline(line, values, degree)


def _sides(between: Floats) -> tuple[Floats, Floats]:
    """Return what lies to the left and to the right of each node, with zeros past the ends."""
    zeros = np.zeros_like(between[:1])
    return np.concatenate([zeros, between]), np.concatenate([between, zeros])


def _bends(gaps: Floats, values: Floats) -> Floats:
    """Return each node's second difference; an end has its neighbour's."""
    if len(values) < 3:
        return np.zeros_like(values)
    inner = 2 * np.diff(np.diff(values, axis=0) / gaps, axis=0) / (gaps[1:] + gaps[:-1])
    return np.concatenate([inner[:1], inner, inner[-1:]])


def _resolved(bends: Floats) -> Flags:
    """Tell at which nodes the bends around have one sign and nearly one size."""
    least = minimum_filter1d(bends, _EVIDENCE, axis=0, mode="nearest")
    most = maximum_filter1d(bends, _EVIDENCE, axis=0, mode="nearest")
    return ((most < 2 * least) | (least > 2 * most)) & (len(bends) >= _EVIDENCE + 2)


def _offsets(gaps: Floats, slopes: Floats, curvatures: Floats) -> list[Floats]:
    """Return each node's three B-spline coefficients less its value, for triple knots."""
    left, right = _sides(gaps)
    pairs = ((-left, -left), (-left, right), (right, right))
    return [
        slopes * (a + b) / _DEGREE + curvatures * a * b / (_DEGREE * (_DEGREE - 1))
        for a, b in pairs
    ]


def _limited(
    gaps: Floats, values: Floats, slopes: Floats, curvatures: Floats
) -> tuple[Floats, Floats]:
    """Return slopes and curvatures that keep the pieces in range, except at resolved crests."""
    rises = np.diff(values, axis=0)
    secants = np.concatenate([rises[:1] / gaps[:1], rises / gaps, rises[-1:] / gaps[-1:]])
    lowest = np.minimum(np.maximum(secants[:-1], secants[1:]), 0.0)
    highest = np.maximum(np.minimum(secants[:-1], secants[1:]), 0.0)
    safe_slopes = np.clip(slopes, _STEEPEST * lowest, _STEEPEST * highest)

    left, right = _sides(rises)
    neighbours = ((-left, -left), (-left, right), (right, right))
    share = np.ones_like(values)
    straight = _offsets(gaps, safe_slopes, np.zeros(()))
    curved = _offsets(gaps, np.zeros(()), curvatures)
    for (a, b), base, added in zip(neighbours, straight, curved, strict=True):
        ceiling = np.maximum(np.maximum(a, b), 0.0)
        floor = np.minimum(np.minimum(a, b), 0.0)
        room = np.where(added > 0, ceiling, floor) - base
        overshoots = np.abs(added) > np.abs(room)
        fitting = np.divide(room, added, out=np.ones_like(room), where=overshoots)
        share = np.minimum(share, fitting)
    safe_curvatures = np.maximum(share, 0.0) * curvatures

    free = _resolved(_bends(gaps, values))
    keeps_sign = [(values + offset) * values > 0 for offset in _offsets(gaps, slopes, curvatures)]
    crossing = ((values - left) * values < 0) | ((values + right) * values < 0)
    free &= np.all(keeps_sign, axis=0) | crossing
    return np.where(free, slopes, safe_slopes), np.where(free, curvatures, safe_curvatures)


def _bounded(line: Floats, values: Floats) -> Floats | None:
    """Return the limited spline's coefficients along the first axis, or None if it needs none."""
    gaps = np.diff(line).reshape(-1, *[1] * (values.ndim - 1))
    spline = _spline(line, values)
    slopes = spline(line, 1)
    curvatures = spline(line, 2)
    offsets = _offsets(gaps, *_limited(gaps, values, slopes, curvatures))
    unlimited = _offsets(gaps, slopes, curvatures)
    correction = np.max([np.abs(a - b) for a, b in zip(offsets, unlimited, strict=True)], axis=0)
    if correction.max() <= _ROUNDING * np.abs(values).max():
        return None
    much_corrected = correction > _RINGING * np.ptp(values, axis=0)
    rings = maximum_filter1d(much_corrected, 2 * _RING_REACH + 1, axis=0)
    if rings.any():
        with np.errstate(all="ignore"):
            slopes = np.where(rings, PchipInterpolator(line, values)(line, 1), slopes)
        # A node that is straight on either side stays so, or a ramp would bow before its corner.
        bends = _bends(gaps, values)
        least = minimum_filter1d(bends, 3, axis=0, mode="nearest")
        most = maximum_filter1d(bends, 3, axis=0, mode="nearest")
        curvatures = np.where(rings, np.maximum(least, 0.0) + np.minimum(most, 0.0), curvatures)
        offsets = _offsets(gaps, *_limited(gaps, values, slopes, curvatures))
    return np.stack([values + offset for offset in offsets], axis=1).reshape(-1, *values.shape[1:])


def _extended(line: Floats, values: Floats, bound: float) -> tuple[Floats, Floats]:
    """Add a node at ``bound`` if the line stops short. Its value goes on as the last two do."""
    beyond = (bound - line[-1]) / (line[-1] - line[-2])
    if beyond < _FLUSH:
        return line, values
    last = values[-1]
    reach = _STEEPEST * beyond * np.abs(last - values[-2])
    added = np.clip(_spline(line, values)(bound), last - reach, last + reach)
    one_sign = (values >= 0).all(axis=0) | (values <= 0).all(axis=0)
    added = np.where(one_sign & (added * values.sum(axis=0) <= 0), last, added)
    return np.append(line, bound), np.concatenate([values, added[None]])


def on_grid(lines: list[Floats], values: Floats, low: Floats, high: Floats) -> Interpolation:
    """Interpolate over the box from ``low`` to ``high``.

    ``values`` has an axis for each of the rising ``lines``, which need two nodes or more. A line
    that stops short of the box is extended to it.
    """
    lines = list(lines)
    for axis in range(len(lines)):
        line, along = _extended(lines[axis], np.moveaxis(values, axis, 0), high[axis])
        line, along = _extended(-line[::-1], along[::-1], -low[axis])
        lines[axis] = -line[::-1]
        values = np.moveaxis(along[::-1], 0, axis)

    # The axes that need a limit come first: their coefficients stay in range, and a plain spline's
    # do not. Limiting one axis changes the values along the others, so each is looked at twice.
    knots: dict[int, Floats] = {}
    for axis in [*range(len(lines)), *range(len(lines))]:
        if axis in knots:
            continue
        bounded = _bounded(lines[axis], np.moveaxis(values, axis, 0))
        if bounded is not None:
            knots[axis] = np.pad(np.repeat(lines[axis], 3), 3, mode="edge")
            values = np.moveaxis(bounded, 0, axis)
    degrees = [_DEGREE] * len(lines)
    for axis in sorted(set(range(len(lines))) - knots.keys()):
        spline = _spline(lines[axis], np.moveaxis(values, axis, 0))
        knots[axis] = spline.t
        degrees[axis] = spline.k
        values = np.moveaxis(spline.c, 0, axis)
    product = NdBSpline(tuple(knots[axis] for axis in range(len(lines))), values, tuple(degrees))
    return lambda points, orders: product(points, nu=orders)
