"""Where straight lines meet a boundary of segments (2-D) or triangles (3-D). Not collective."""

from functools import cached_property

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.compiled import inline, jit
from gpmpi.geometry.closest import closest_facets
from gpmpi.spatial.curve import Curve
from gpmpi.spatial.tree import STACK, Tree, build_tree, reaches

# Two walls face each other across a gap if their normals are more opposed than this.
FACING = -0.3
TINY = 1e-300  # Stands for zero in a divisor.
_MOST_CROSSINGS = 64  # Remembered for one segment. Any more are still counted.
_MOST_COMPARED = 10_000  # Facets, each with each, which then takes a tenth of a second.
_SLACK = 1e-6  # Relative: a segment that ends on a facet, or grazes its edge, still meets it.
_OVERSHOOT = 0.01  # Of a segment, at each end: well beyond the slack, so the tree loses no facet.
_CHORD_SHIFT = 0.3  # Of a chord: how far into the body, and beyond each end, a second one is tried.
# In extents: a ray that leaves the bounds, and that no drawing's edge is likely to lie along.
_WAY_OUT = (3.0, 0.0713370421, 0.1319084733)


@inline
def _volume(corners: Floats, f: int, j: int, k: int, a: Floats, b: Floats, i: int) -> float:
    """Return the signed volume of the line from a[i] to b[i] with corners j and k of triangle f."""
    volume = 0.0
    for x in range(3):
        y = (x + 1) % 3
        z = (x + 2) % 3
        forward = (corners[f, j, y] - a[i, y]) * (corners[f, k, z] - a[i, z])
        backward = (corners[f, j, z] - a[i, z]) * (corners[f, k, y] - a[i, y])
        volume += (b[i, x] - a[i, x]) * (forward - backward)
    return volume


@inline
def _passes(corners: Floats, f: int, a: Floats, b: Floats, i: int, slack: float) -> bool:
    """Tell whether the whole line passes through facet f: whether p, q and r have one sign.

    Neighbouring facets round their shared edge alike, so no line slips between them.
    """
    if a.shape[1] == 2:
        x = b[i, 0] - a[i, 0]
        y = b[i, 1] - a[i, 1]
        p = (corners[f, 0, 0] - a[i, 0]) * y - (corners[f, 0, 1] - a[i, 1]) * x
        q = (corners[f, 1, 1] - a[i, 1]) * x - (corners[f, 1, 0] - a[i, 0]) * y
        r = q
    else:
        p = _volume(corners, f, 0, 1, a, b, i)
        q = _volume(corners, f, 1, 2, a, b, i)
        r = _volume(corners, f, 2, 0, a, b, i)
    margin = slack * (abs(p) + abs(q) + abs(r))
    return min(p, q, r) > -margin or max(p, q, r) < margin


@inline
def _meets_box(tree: Tree, node: int, a: Floats, b: Floats, i: int) -> bool:
    """Tell whether the segment from a[i] to b[i] meets a node's box, clipping it to each slab."""
    enter = -_OVERSHOOT
    leave = 1 + _OVERSHOOT
    for axis in range(a.shape[1]):
        step = b[i, axis] - a[i, axis] or TINY
        at_low = (tree.low[node, axis] - a[i, axis]) / step
        at_high = (tree.high[node, axis] - a[i, axis]) / step
        enter = max(enter, at_low if step > 0 else at_high)
        leave = min(leave, at_high if step > 0 else at_low)
    return enter <= leave


@jit
def _trace(
    tree: Tree, corners: Floats, normals: Floats, a: Floats, b: Floats, slack: float
) -> tuple[Ints, Flags, Floats]:
    """Follow each segment from a[i] to b[i] through the facets.

    Return how many it enters and leaves by, shape (n, 2); whether it leaves and returns through
    facing ones; and, if it leaves and returns at all, the mean normal of the two facets.
    """
    counts = np.zeros((len(a), 2), np.int64)
    blocked = np.zeros(len(a), np.bool_)
    outward = np.zeros_like(a)
    stack = np.empty(STACK, np.int64)
    # For each crossing of one segment: the facet, how far along it is, and which way it goes.
    met = np.empty(_MOST_CROSSINGS, np.int64)
    at = np.empty(_MOST_CROSSINGS)
    leaving = np.empty(_MOST_CROSSINGS, np.bool_)
    for i in range(len(a)):
        count = 0
        stack[0] = 1
        top = 1
        while top:
            top -= 1
            node = stack[top]
            if not _meets_box(tree, node, a, b, i):
                continue
            if node < tree.leaves:
                stack[top] = 2 * node
                stack[top + 1] = 2 * node + 1
                top += 2
                continue
            leaf = node - tree.leaves
            for f in range(tree.first[leaf], tree.first[leaf + 1]):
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
                    met[k] = f
                    at[k] = height / speed
                    leaving[k] = speed > 0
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
    """Tell which balls, of these squared radii, reach a leaf of the tree."""
    stack = np.empty(STACK, np.int64)
    found = np.empty(1, np.int64)
    near = np.empty(len(points), np.bool_)
    for i in range(len(points)):
        near[i] = reaches(tree, points, i, squares[i], stack, found) > 0
    return near


@inline
def _is_in_front(corners: Floats, normals: Floats, f: int, g: int, slack: float) -> bool:
    """Tell whether some corner of facet g is on the plane of facet f, or before it."""
    for corner in range(corners.shape[1]):
        height = 0.0
        for axis in range(corners.shape[2]):
            height += normals[f, axis] * (corners[g, corner, axis] - corners[f, 0, axis])
        if height > -slack:
            return True
    return False


@jit
def _narrowest(corners: Floats, normals: Floats, low: Floats, high: Floats, slack: float) -> float:
    """Return a lower bound on the distance between two facets that face each other."""
    least = np.inf
    for f in range(len(corners)):
        for g in range(f):
            facing = square = 0.0
            for axis in range(corners.shape[2]):
                facing += normals[f, axis] * normals[g, axis]
                square += max(low[f, axis] - high[g, axis], low[g, axis] - high[f, axis], 0.0) ** 2
            if (
                facing < FACING
                and square < least
                and _is_in_front(corners, normals, f, g, slack)
                and _is_in_front(corners, normals, g, f, slack)
            ):
                least = square
    return np.sqrt(least)


class Facets:
    """A tree of facets to trace segments through, which serves as a shape's ``Walls``.

    ``corners`` has shape (facets, d, d), and the ``normals``, (facets, d), should point outward.
    """

    def __init__(self, corners: Floats, normals: Floats) -> None:
        dimension = corners.shape[1]
        self._origin = corners.min(axis=(0, 1))
        self._extent = corners.max(axis=(0, 1)) - self._origin
        corners = corners - self._origin
        keys = Curve(self._extent.max(), dimension).keys(corners.mean(axis=1))
        order = np.argsort(keys, kind="stable")
        self._order = order
        self._corners = corners[order]
        self._normals = normals[order]
        pad = _SLACK * self._extent
        low = self._corners.min(axis=1) - pad
        high = self._corners.max(axis=1) + pad
        self._tree = build_tree(low, high, np.full(dimension, np.inf), leaf_size=2)

    def _trace(self, a: Floats, b: Floats, slack: float) -> tuple[Ints, Flags, Floats]:
        a = np.ascontiguousarray(a - self._origin)
        b = np.ascontiguousarray(b - self._origin)
        return _trace(self._tree, self._corners, self._normals, a, b, slack)

    @cached_property
    def narrowest(self) -> float:
        """No gap is narrower. It is infinite if no two facets face each other."""
        corners = self._corners
        if len(corners) > _MOST_COMPARED:
            return 0.0
        slack = _SLACK * float(self._extent.min())
        return _narrowest(corners, self._normals, corners.min(axis=1), corners.max(axis=1), slack)

    def windings(self, points: Floats) -> Ints:
        """Return how often the boundary winds around each point: exits less entries on a ray."""
        way = np.array(_WAY_OUT[: points.shape[1]]) * self._extent
        beyond = (np.abs(points - self._origin - self._extent / 2) > self._extent).any(axis=1)
        counts, _, _ = self._trace(points, points + way, 0.0)
        entries, exits = counts.T
        return np.where(beyond, 0, exits - entries)

    def encloses(self, points: Floats) -> Flags:
        """Tell which points are surrounded an odd number of times, whichever way facets face."""
        return self.windings(points) % 2 == 1

    def touches(self, points: Floats, margin: Floats) -> Flags:
        """Tell which points meet the boundary within ``margin`` along some axis."""
        touching = np.zeros(len(points), bool)
        for direction in np.eye(points.shape[1]):
            step = margin * direction
            counts, _, _ = self._trace(points - step, points + step, _SLACK)
            touching |= counts.any(axis=1)
        return touching

    def reach(self, points: Floats, radius: Floats) -> Flags:
        """Tell at least which balls, of these centres and radii, reach a facet."""
        points = np.ascontiguousarray(points - self._origin)
        return _near(self._tree, points, np.square(radius))

    def near(self, points: Floats, radius: Floats) -> Flags:
        """Tell at least which balls could hold a segment that is blocked."""
        is_wide = 2 * (1 + 2 * _CHORD_SHIFT) * radius >= self.narrowest
        is_wide[is_wide] = self.reach(points[is_wide], radius[is_wide])
        return is_wide

    def closest(self, points: Floats, labels: Ints, wanted: Ints, reach: float) -> Ints:
        """Return the nearest facet within ``reach`` that has each point's ``wanted`` label, or -1.

        Any will do for a point that wants the label -1.
        """
        points = np.ascontiguousarray(points - self._origin)
        found = closest_facets(
            self._tree, self._corners, labels[self._order], points, wanted, reach**2
        )
        return np.where(found >= 0, self._order[found], -1)

    def blocks(self, a: Floats, b: Floats) -> Flags:
        """Tell which segments from a[i] to b[i] leave and return through facing facets.

        A chord of a hollow may pass the mouth of a slit, so a longer one further into the body is
        tried too.
        """
        is_long = (1 + 2 * _CHORD_SHIFT) * np.linalg.norm(b - a, axis=1) >= self.narrowest
        is_long[is_long] = self._jump(a[is_long], b[is_long])
        return is_long

    def _jump(self, a: Floats, b: Floats) -> Flags:
        _, blocked, outward = self._trace(a, b, _SLACK)
        chords = np.flatnonzero(outward.any(axis=1) & ~blocked)
        steps = (b - a)[chords]
        shift = _CHORD_SHIFT * np.linalg.norm(steps, axis=1, keepdims=True) * outward[chords]
        beyond = _CHORD_SHIFT * steps
        _, deeper, _ = self._trace(a[chords] - shift - beyond, b[chords] - shift + beyond, _SLACK)
        blocked[chords] = deeper
        return blocked
