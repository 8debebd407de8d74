"""Where straight lines meet a boundary of segments (in 2-D) or triangles (in 3-D). Not collective."""

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.compiled import inline, jit
from gpmpi.spatial.curve import Curve
from gpmpi.spatial.tree import STACK, Tree, build_tree, reaches

# Two walls face each other across a gap if their normals are more opposed than this.
FACING = -0.3
_MOST_CROSSINGS = 64


@inline
def _volume(corners: Floats, f: int, j: int, k: int, a: Floats, b: Floats, i: int) -> float:
    """Return the signed volume of the line from a[i] to b[i] with corners j and k of a triangle."""
    volume = 0.0
    for x in range(3):
        y, z = (x + 1) % 3, (x + 2) % 3
        twist = (corners[f, j, y] - a[i, y]) * (corners[f, k, z] - a[i, z])
        volume += (b[i, x] - a[i, x]) * (
            twist - (corners[f, j, z] - a[i, z]) * (corners[f, k, y] - a[i, y])
        )
    return volume


@inline
def _passes(corners: Floats, f: int, a: Floats, b: Floats, i: int, slack: float) -> bool:
    """Tell whether the whole line passes through facet f. Neighbouring facets round their shared edge alike."""
    if a.shape[1] == 2:
        x, y = b[i, 0] - a[i, 0], b[i, 1] - a[i, 1]
        p = (corners[f, 0, 0] - a[i, 0]) * y - (corners[f, 0, 1] - a[i, 1]) * x
        q = r = (corners[f, 1, 1] - a[i, 1]) * x - (corners[f, 1, 0] - a[i, 0]) * y
    else:
        p, q, r = (
            _volume(corners, f, 0, 1, a, b, i),
            _volume(corners, f, 1, 2, a, b, i),
            _volume(corners, f, 2, 0, a, b, i),
        )
    margin = slack * (abs(p) + abs(q) + abs(r))
    return min(p, q, r) > -margin or max(p, q, r) < margin


@inline
def _meets_box(tree: Tree, node: int, a: Floats, b: Floats, i: int) -> bool:
    enter, leave = -0.01, 1.01
    for axis in range(a.shape[1]):
        step = b[i, axis] - a[i, axis] or 1e-300
        near, far = (
            (tree.low[node, axis] - a[i, axis]) / step,
            (tree.high[node, axis] - a[i, axis]) / step,
        )
        enter, leave = max(enter, near if step > 0 else far), min(leave, far if step > 0 else near)
    return enter <= leave


@jit
def _trace(
    tree: Tree, corners: Floats, normals: Floats, a: Floats, b: Floats, slack: float
) -> tuple[Ints, Flags, Floats]:
    """Return how many facets each segment enters and leaves by, and whether it leaves and returns through facing ones.

    For one that leaves and returns, also return the mean normal of the two facets.
    """
    counts = np.zeros((len(a), 2), np.int64)
    blocked = np.zeros(len(a), np.bool_)
    stack, met = np.empty(STACK, np.int64), np.empty(_MOST_CROSSINGS, np.int64)
    outward = np.zeros_like(a)
    at, leaving = np.empty(_MOST_CROSSINGS), np.empty(_MOST_CROSSINGS, np.bool_)
    for i in range(len(a)):
        count, top, stack[0] = 0, 1, 1
        while top:
            top -= 1
            node = stack[top]
            if not _meets_box(tree, node, a, b, i):
                continue
            if node < tree.leaves:
                stack[top], stack[top + 1] = 2 * node, 2 * node + 1
                top += 2
                continue
            for f in range(tree.first[node - tree.leaves], tree.first[node - tree.leaves + 1]):
                height = speed = length = 0.0
                for axis in range(a.shape[1]):
                    height += normals[f, axis] * (corners[f, 0, axis] - a[i, axis])
                    speed += normals[f, axis] * (b[i, axis] - a[i, axis])
                    length += abs(b[i, axis] - a[i, axis])
                if (
                    abs(speed) > slack * length
                    and -slack <= height / speed <= 1 + slack
                    and _passes(corners, f, a, b, i, slack)
                ):
                    k = min(count, _MOST_CROSSINGS - 1)
                    met[k], at[k], leaving[k] = f, height / speed, speed > 0
                    counts[i, 1 if speed > 0 else 0] += 1
                    count += 1
        for j in range(min(count, _MOST_CROSSINGS)):
            for k in range(min(count, _MOST_CROSSINGS)):
                if leaving[j] and not leaving[k] and at[j] <= at[k] + slack:
                    facing = 0.0
                    for axis in range(a.shape[1]):
                        facing += normals[met[j], axis] * normals[met[k], axis]
                        outward[i, axis] = (normals[met[j], axis] + normals[met[k], axis]) / 2
                    blocked[i] |= facing < FACING
    return counts, blocked, outward


@jit
def _near(tree: Tree, points: Floats, squares: Floats) -> Flags:
    stack, found, near = (
        np.empty(STACK, np.int64),
        np.empty(1, np.int64),
        np.empty(len(points), np.bool_),
    )
    for i in range(len(points)):
        near[i] = reaches(tree, points, i, squares[i], stack, found) > 0
    return near


class Facets:
    """``corners`` has shape (facets, d, d), and ``normals`` should point outward."""

    def __init__(self, corners: Floats, normals: Floats) -> None:
        self._origin, dimension = corners.min(axis=(0, 1)), corners.shape[1]
        self._extent = corners.max(axis=(0, 1)) - self._origin
        corners = corners - self._origin
        order = np.argsort(
            Curve(self._extent.max(), dimension).keys(corners.mean(axis=1)), kind="stable"
        )
        self._corners, self._normals, pad = corners[order], normals[order], 1e-6 * self._extent
        low, high = self._corners.min(axis=1) - pad, self._corners.max(axis=1) + pad
        self._tree = build_tree(low, high, np.full(dimension, np.inf), leaf_size=2)

    def _trace(self, a: Floats, b: Floats, slack: float) -> tuple[Ints, Flags, Floats]:
        a, b = np.ascontiguousarray(a - self._origin), np.ascontiguousarray(b - self._origin)
        return _trace(self._tree, self._corners, self._normals, a, b, slack)

    def windings(self, points: Floats) -> Ints:
        """Count exits less entries, on a way out that no drawing's edge is likely to lie along."""
        way = np.array([3.0, 0.0713370421, 0.1319084733])[: points.shape[1]] * self._extent
        beyond = (np.abs(points - self._origin - self._extent / 2) > self._extent).any(axis=1)
        entries, exits = self._trace(points, points + way, 0.0)[0].T
        return np.where(beyond, 0, exits - entries)

    def encloses(self, points: Floats) -> Flags:
        """Tell which points the boundary surrounds an odd number of times, whichever way its facets face."""
        return self.windings(points) % 2 == 1

    def touches(self, points: Floats, margin: Floats) -> Flags:
        """Tell which points meet the boundary within ``margin`` along some axis."""
        steps = (margin * axis for axis in np.eye(points.shape[1]))
        return np.any(
            [self._trace(points - step, points + step, 1e-6)[0] for step in steps], axis=(0, 2)
        )

    def near(self, points: Floats, radius: Floats) -> Flags:
        return _near(self._tree, np.ascontiguousarray(points - self._origin), np.square(radius))

    def blocks(self, a: Floats, b: Floats) -> Flags:
        """A chord of a hollow may pass the mouth of a slit, so a longer one further into the body is tried too."""
        _, blocked, outward = self._trace(a, b, 1e-6)
        chords = np.flatnonzero(outward.any(axis=1) & ~blocked)
        shift = 0.3 * np.linalg.norm((b - a)[chords], axis=1, keepdims=True) * outward[chords]
        beyond = 0.3 * (b - a)[chords]
        blocked[chords] = self._trace(a[chords] - shift - beyond, b[chords] - shift + beyond, 1e-6)[
            1
        ]
        return blocked
