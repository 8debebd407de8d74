"""Points on a box: a lattice, plain or jittered, or random points inside an even boundary.

A point follows from its number and the seed alone, so each rank makes only its own share.
"""

import math
from collections.abc import Callable

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints, uniform
from gpmpi.geometry.samples import Samples
from gpmpi.inputs.problem import Points
from gpmpi.parallel.collective import Comm, share

JITTER = 0.15  # In lattice steps, either way.


def _steps(extent: Floats, size: Callable[[Ints], float], wanted: int, least: int) -> Ints:
    """Return the steps along each axis, of nearly one length, for which ``size`` is nearest to ``wanted``."""

    def of_length(length: float) -> Ints:
        return np.maximum(least, extent / length).astype(np.int64)

    short, long = float(extent.max()) / (wanted + 2), float(extent.max())
    for _ in range(64):
        middle = math.sqrt(short) * math.sqrt(long)
        short, long = (middle, long) if size(of_length(middle)) > wanted else (short, middle)
    trials = [of_length(long)]
    for axis in np.flatnonzero(of_length(short) > trials[0]):
        trials.append(trials[-1] + (np.arange(len(extent)) == axis))
    return min(trials, key=lambda steps: abs(size(steps) - wanted))


def _nodes(comm: Comm, first: Ints, sizes: Ints, start: int) -> tuple[Ints, Ints]:
    """Return this rank's share of a block of lattice nodes, and their numbers from ``start``."""
    part = share(comm, math.prod(sizes.tolist()))
    numbers = np.arange(part.start, part.stop)
    return first + np.column_stack(np.unravel_index(numbers, np.maximum(sizes, 1))), start + numbers


def _on_faces(coordinates: Floats, identity: Ints, at_low: Flags, at_high: Flags) -> Samples:
    samples = Samples.inside(coordinates, identity)
    side = np.cumsum(at_low | at_high, axis=1) - 1
    point, axis = np.nonzero((at_low | at_high) & (side < samples.parts.shape[1]))
    samples.parts[point, side[point, axis]] = 2 * axis + at_high[point, axis]
    samples.normals[point, side[point, axis], axis] = np.where(at_high[point, axis], 1.0, -1.0)
    return samples


def box_points(
    comm: Comm, low: Floats, high: Floats, unit: Floats, periodic: Flags, points: Points
) -> Samples:
    """Return this rank's share of the points. Parts 2a and 2a + 1 are the ends of axis a. Not collective."""
    extent, closed = high - low, (~periodic).astype(np.int64)

    def whole(steps: Ints) -> float:
        return float(np.prod(steps + closed, dtype=float))

    def inner(steps: Ints) -> float:
        return float(np.prod(steps - closed, dtype=float))

    rim = core = _steps(extent / unit, whole, points.count, 2)
    if points.boundary is not None:
        if len(extent) > 1 and closed.any():
            rim = _steps(
                extent / unit, lambda steps: whole(steps) - inner(steps), points.boundary, 1
            )
        core = _steps(extent / unit, inner, points.count - int(whole(rim) - inner(rim)), 2)

    pieces, start = [], 0
    for axis in np.flatnonzero(closed):
        for end in (0, rim[axis]):
            done = closed * (np.arange(len(extent)) < axis)  # Those faces hold the shared edges.
            first, sizes = done.copy(), rim + closed - 2 * done
            first[axis], sizes[axis] = end, 1
            nodes, identity = _nodes(comm, first, sizes, start)
            coordinates = np.where(nodes == rim, high, low + extent * nodes / rim)
            pieces.append(_on_faces(coordinates, identity, (nodes == 0) & ~periodic, nodes == rim))
            start += math.prod(sizes.tolist())

    sizes = core - closed
    if points.layout == "random":
        sizes = np.array([max(1, points.count - start)] + [1] * (len(extent) - 1))
    nodes, identity = _nodes(comm, closed, sizes, start)
    chance = np.column_stack(
        [uniform(identity, len(extent) * points.seed + axis) for axis in range(len(extent))]
    )
    jitter = JITTER * (2 * chance - 1) if points.layout == "even" else 0.0
    fraction = chance if points.layout == "random" else (nodes + jitter) / core % 1.0
    return Samples.joined([*pieces, Samples.inside(low + extent * fraction, identity)])
