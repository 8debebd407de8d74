"""Points on a box: a lattice, plain or jittered, or random points inside an even boundary.

A point follows from its number and the seed alone, so each rank makes only its own share.
"""

import math
from collections.abc import Callable

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sequences import random_fractions
from gpmpi.geometry.shapes import Share
from gpmpi.inputs.problem import Points

JITTER = 0.15  # In lattice steps, either way.
_BISECTIONS = 64  # Enough to bring the two lengths together to the last digit.


def _steps(extent: Floats, size: Callable[[Ints], float], wanted: int, least: int) -> Ints:
    """Return the steps along each axis, of nearly one length, whose ``size`` is nearest wanted."""

    def of_length(length: float) -> Ints:
        return np.maximum(least, extent / length).astype(np.int64)

    long = float(extent.max())
    short = long / (wanted + 2)
    for _ in range(_BISECTIONS):
        middle = math.sqrt(short) * math.sqrt(long)
        if size(of_length(middle)) > wanted:
            short = middle
        else:
            long = middle
    # Several axes may gain a step at the same length, so they are given it one at a time.
    trials = [of_length(long)]
    for axis in np.flatnonzero(of_length(short) > trials[0]):
        steps = trials[-1].copy()
        steps[axis] += 1
        trials.append(steps)
    return min(trials, key=lambda steps: abs(size(steps) - wanted))


def _lattices(extent: Floats, closed: Ints, points: Points) -> tuple[Ints, Ints]:
    """Return the steps along each axis of the lattices on the boundary and inside.

    ``closed`` is 1 for an axis that has ends, and 0 for a periodic one.
    """

    def all_nodes(steps: Ints) -> float:
        return float(np.prod(steps + closed, dtype=float))

    def inner_nodes(steps: Ints) -> float:
        return float(np.prod(steps - closed, dtype=float))

    def boundary_nodes(steps: Ints) -> float:
        return all_nodes(steps) - inner_nodes(steps)

    rim = _steps(extent, all_nodes, points.even, least=2)
    if points.boundary is None:
        return rim, rim
    if len(extent) > 1 and closed.any():
        rim = _steps(extent, boundary_nodes, points.boundary, least=1)
    return rim, _steps(extent, inner_nodes, points.even - int(boundary_nodes(rim)), least=2)


def _nodes(share: Share, first: Ints, sizes: Ints, start: int) -> tuple[Ints, Ints]:
    """Return this rank's share of a block of lattice nodes, and their numbers from ``start``."""
    mine = share(math.prod(sizes.tolist()))
    numbers = np.arange(mine.start, mine.stop)
    nodes = first + np.column_stack(np.unravel_index(numbers, np.maximum(sizes, 1)))
    return nodes, start + numbers


def _on_faces(coordinates: Floats, identity: Ints, at_low: Flags, at_high: Flags) -> Samples:
    """Give points a side for each axis that they are at an end of, as far as there is room."""
    samples = Samples.inside(coordinates, identity)
    at_an_end = at_low | at_high
    sides = np.cumsum(at_an_end, axis=1) - 1
    point, axis = np.nonzero(at_an_end & (sides < samples.parts.shape[1]))
    side = sides[point, axis]
    is_high = at_high[point, axis]
    samples.parts[point, side] = 2 * axis + is_high
    samples.normals[point, side, axis] = np.where(is_high, 1.0, -1.0)
    return samples


def box_points(
    share: Share, low: Floats, high: Floats, unit: Floats, periodic: Flags, points: Points
) -> Samples:
    """Return a share of about ``points.even`` points, evenly spaced in ``unit``. Not collective.

    Parts 2a and 2a + 1 are the ends of axis a. A ``periodic`` axis has no ends.
    """
    dimension = len(low)
    extent = high - low
    closed = (~periodic).astype(np.int64)
    rim, core = _lattices(extent / unit, closed, points)

    pieces = []
    start = 0
    for axis in np.flatnonzero(closed):
        done = closed * (np.arange(dimension) < axis)  # Those faces hold the shared edges.
        sizes = rim + closed - 2 * done
        sizes[axis] = 1
        for end in (0, rim[axis]):
            first = done.copy()
            first[axis] = end
            nodes, identity = _nodes(share, first, sizes, start)
            at_low = (nodes == 0) & ~periodic
            at_high = nodes == rim
            coordinates = np.where(at_high, high, low + extent * nodes / rim)
            pieces.append(_on_faces(coordinates, identity, at_low, at_high))
            start += math.prod(sizes.tolist())

    if points.layout == "random":
        mine = share(max(1, points.even - start))
        identity = start + np.arange(mine.start, mine.stop)
        fractions = random_fractions(identity, dimension, points.seed)
    else:
        nodes, identity = _nodes(share, closed, core - closed, start)
        jitter: Floats | float = 0.0
        if points.layout in ("even", None):
            jitter = JITTER * (2 * random_fractions(identity, dimension, points.seed) - 1)
        fractions = (nodes + jitter) / core % 1.0
    return Samples.joined([*pieces, Samples.inside(low + extent * fractions, identity)])
