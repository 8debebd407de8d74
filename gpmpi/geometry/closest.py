"""The facet that is nearest to a point, in a tree of segments or triangles. Not collective."""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import inline, jit
from gpmpi.spatial.tree import STACK, Tree, box_separation


@inline
def _to_side(corners: Floats, f: int, j: int, points: Floats, i: int) -> float:
    """Return the squared distance from points[i] to the side of facet f that starts at corner j."""
    k = (j + 1) % corners.shape[1]
    along = length = 0.0
    for axis in range(points.shape[1]):
        side = corners[f, k, axis] - corners[f, j, axis]
        along += side * (points[i, axis] - corners[f, j, axis])
        length += side * side
    share = min(max(along / length, 0.0), 1.0) if length > 0 else 0.0
    square = 0.0
    for axis in range(points.shape[1]):
        side = corners[f, k, axis] - corners[f, j, axis]
        square += (points[i, axis] - corners[f, j, axis] - share * side) ** 2
    return square


@inline
def _to_interior(corners: Floats, f: int, points: Floats, i: int) -> float:
    """Return the squared height of points[i] over triangle f, or infinity if it is beside it."""
    aa = ab = bb = pa = pb = 0.0
    for axis in range(3):
        a = corners[f, 1, axis] - corners[f, 0, axis]
        b = corners[f, 2, axis] - corners[f, 0, axis]
        p = points[i, axis] - corners[f, 0, axis]
        aa += a * a
        ab += a * b
        bb += b * b
        pa += p * a
        pb += p * b
    determinant = aa * bb - ab * ab
    s = pa * bb - pb * ab
    t = pb * aa - pa * ab
    if determinant <= 0 or s < 0 or t < 0 or s + t > determinant:
        return np.inf
    square = 0.0
    for axis in range(3):
        a = corners[f, 1, axis] - corners[f, 0, axis]
        b = corners[f, 2, axis] - corners[f, 0, axis]
        square += (points[i, axis] - corners[f, 0, axis] - (s * a + t * b) / determinant) ** 2
    return square


@inline
def _to_facet(corners: Floats, f: int, points: Floats, i: int) -> float:
    square = _to_side(corners, f, 0, points, i)
    if corners.shape[1] == 2:
        return square
    square = min(square, _to_side(corners, f, 1, points, i), _to_side(corners, f, 2, points, i))
    return min(square, _to_interior(corners, f, points, i))


@jit
def closest_facets(
    tree: Tree, corners: Floats, labels: Ints, points: Floats, wanted: Ints, bound: float
) -> Ints:
    """Do as ``Facets.closest`` does, within the squared distance ``bound``."""
    found = np.full(len(points), -1)
    stack = np.empty(STACK, np.int64)
    for i in range(len(points)):
        least = bound
        stack[0] = 1
        top = 1
        while top:
            top -= 1
            node = stack[top]
            if box_separation(tree.low, tree.high, node, points, i, tree.period) >= least:
                continue
            if node < tree.leaves:
                left = box_separation(tree.low, tree.high, 2 * node, points, i, tree.period)
                right = box_separation(tree.low, tree.high, 2 * node + 1, points, i, tree.period)
                stack[top] = 2 * node + (left <= right)  # The nearer child goes on top.
                stack[top + 1] = 2 * node + (left > right)
                top += 2
                continue
            for f in range(tree.first[node - tree.leaves], tree.first[node - tree.leaves + 1]):
                if wanted[i] < 0 or wanted[i] == labels[f]:
                    square = _to_facet(corners, f, points, i)
                    if square < least:
                        least = square
                        found[i] = f
    return found
