"""The boundary of where a function is positive, by marching simplices on a grid. Not collective."""

import itertools
from collections.abc import Callable

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.cells import grid
from gpmpi.geometry.polyhedra import Polyhedron, intervals, is_proper, spans, turned

_BISECTIONS = 44
_RIM = 1e-3  # Of the grid's extent: how far beyond it the boundary is closed.

# By dimension and by how many of a simplex's corners are inside, which come first: the facets in
# it, each as the edges that its own corners lie on.
_CUTS = {
    2: {1: [[(0, 1), (0, 2)]], 2: [[(0, 2), (1, 2)]]},
    3: {
        1: [[(0, 1), (0, 2), (0, 3)]],
        2: [[(0, 2), (0, 3), (1, 3)], [(0, 2), (1, 3), (1, 2)]],
        3: [[(0, 3), (1, 3), (2, 3)]],
    },
}

type Test = Callable[[Floats], np.ndarray]  # It tells which points are inside.


def _crossed_simplices(is_inside: np.ndarray) -> Ints:
    """Return the nodes of the simplices that the boundary crosses, as Freudenthal cuts a grid."""
    dimension = is_inside.ndim
    numbers = np.arange(is_inside.size).reshape(is_inside.shape)
    strides = np.array(numbers.strides) // numbers.itemsize
    origins = numbers[(slice(-1),) * dimension].ravel()
    flags = is_inside.ravel()
    corners = grid([np.arange(2)] * dimension) @ strides
    counts = sum(flags[origins + corner].astype(np.int8) for corner in corners)
    origins = origins[(counts > 0) & (counts < len(corners))]
    walks = [np.append(0, np.cumsum(steps)) for steps in itertools.permutations(strides)]
    return (origins[:, None, None] + np.array(walks)).reshape(-1, dimension + 1)


def _facets(is_inside: np.ndarray) -> Ints:
    """Return each facet's corners as the grid's nodes on either side: shape (facets, d, 2)."""
    if is_inside.ndim == 1:
        before = np.flatnonzero(np.diff(is_inside))
        return np.column_stack([before + ~is_inside[before], before + is_inside[before]])[:, None]
    simplices = _crossed_simplices(is_inside)
    flags = is_inside.ravel()[simplices]
    simplices = np.take_along_axis(simplices, np.argsort(~flags, axis=1, kind="stable"), axis=1)
    counts = flags.sum(axis=1)
    cuts = _CUTS[is_inside.ndim].items()
    return np.concatenate([simplices[counts == n][:, edges] for n, each in cuts for edges in each])


def contour(test: Test, lines: list[Floats]) -> Polyhedron:
    """Return the boundary of the points that pass a test, on a grid with these rising ``lines``.

    It is closed just beyond the grid. Its other vertices are on the true boundary, up to rounding.
    """
    rims = [_RIM * np.ptp(line) for line in lines]
    wider = [
        np.r_[line[0] - rim, line, line[-1] + rim] for line, rim in zip(lines, rims, strict=True)
    ]
    is_inside = np.pad(test(grid(lines)).reshape([len(line) for line in lines]), 1)
    nodes = grid(wider)
    facets = _facets(is_inside)
    keys, cells = np.unique(facets[..., 0] * len(nodes) + facets[..., 1], return_inverse=True)
    inner, outer = (nodes[each] for each in np.divmod(keys, len(nodes)))
    if len(lines) > 1:
        halfway = ((inner + outer) / 2)[cells]
        cells = turned(cells, (spans(halfway) * (outer - inner)[cells[:, 0]]).sum(axis=1) < 0)
    for _ in range(_BISECTIONS):
        middle = (inner + outer) / 2
        passes = test(middle)[:, None]
        inner = np.where(passes, middle, inner)
        outer = np.where(passes, outer, middle)
    if len(lines) == 1:
        return intervals(np.sort(inner, axis=0), np.zeros(len(inner), np.int64))
    return Polyhedron.of(inner, cells[is_proper(cells)])
