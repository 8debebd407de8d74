"""Gauss's rule on cells, including those that a seam divides. Not collective."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.cells import Cells, Leaves, grid

# Given points on cells and the cells' tags, it numbers the pieces that they lie in. An integrand is
# smooth within a piece, and may jump at the *seam* between two.
type Pieces = Callable[[Floats, Ints], Ints]

# Gauss's rule with n nodes serves a side of up to entry n - 1, in spacings. On a wave of 30
# spacings each is then right to about 1e-9, and so well within the collocation's own error.
_GAUSS_REACH = np.array([0.003, 0.25, 1.0, 2.2, 3.5, 5.0, 6.5, 8.0])
WIDEST_FOR_GAUSS = float(_GAUSS_REACH[-1])
_MOST_NODES_A_CELL = 2**16  # Which lowers the order above six dimensions.
_PROBES = np.array([1e-9, 0.27, 0.5, 0.73, 1 - 1e-9])  # Along each axis of a cell, to find seams.
_BISECTIONS = 30
_ALONG_A_SEAM = 3  # Nodes,
_ACROSS_A_SEAM = 3  # and on each side.


@cache
def _gauss_rule(orders: tuple[int, ...]) -> tuple[Floats, Floats]:
    rules = [np.polynomial.legendre.leggauss(order) for order in orders]
    nodes = grid([(line + 1) / 2 for line, _ in rules])
    return nodes, grid([weights / 2 for _, weights in rules]).prod(axis=1)


def seams_along(cells: Cells, pieces: Pieces) -> Ints:
    """Return how often a few lines along each axis cross a seam: shape (cells, k)."""
    k = cells.dimension
    found = _pieces_at(cells, grid([_PROBES] * k), pieces).reshape(-1, *[len(_PROBES)] * k)
    changes = [np.diff(found, axis=1 + axis) != 0 for axis in range(k)]
    counts = [each.sum(axis=tuple(range(1, 1 + k))) for each in changes]
    return np.array(counts, np.int64).reshape(k, len(found)).T


def _pieces_at(cells: Cells, fractions: Floats, pieces: Pieces) -> Ints:
    points = cells.at(fractions)
    count, each, dimension = points.shape
    return pieces(points.reshape(-1, dimension), np.repeat(cells.tags, each)).reshape(count, each)


def _crossings(cells: Cells, lines: Floats, axis: int, pieces: Pieces) -> Floats:
    """Return where lines along an axis leave the piece that they start in, or else about 1."""

    def pieces_at(along: Floats) -> Ints:
        across = np.broadcast_to(lines, (*along.shape, lines.shape[1]))
        return _pieces_at(cells, np.insert(across, axis, along, axis=2), pieces)

    shape = (len(cells.tags), len(lines))
    found = np.array([pieces_at(np.full(shape, along)) for along in _PROBES])
    has_left = found != found[0]
    after = np.where(has_left.any(axis=0), has_left.argmax(axis=0), len(_PROBES) - 1)
    low = _PROBES[after - 1]
    high = _PROBES[after]
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        stays = pieces_at(middle) == found[0]
        low = np.where(stays, middle, low)
        high = np.where(stays, high, middle)
    return high


def divided_nodes(cells: Cells, pieces: Pieces) -> tuple[Floats, Floats, Ints]:
    """Do as ``gauss_nodes`` does, for small cells that two pieces divide.

    Lines cross the seam along the axis that meets it most squarely, and each side of each gets a
    rule of its own (after Saye, SIAM J. Sci. Comput. 2015).
    """
    k = cells.dimension
    dimension = cells.corners.shape[2]
    found = [(np.empty((0, dimension)), np.empty(0), cells.tags[:0])]
    steepest = seams_along(cells, pieces).argmax(axis=1) if k else cells.tags[:0]
    for axis in np.unique(steepest).tolist():
        alike = cells.subset(steepest == axis)
        lines, line_weights = _gauss_rule((_ALONG_A_SEAM,) * (k - 1))
        cuts = _crossings(alike, lines, axis, pieces)
        across = np.broadcast_to(lines, (*cuts.shape, k - 1))
        for start, length in ((0.0, cuts), (cuts, 1 - cuts)):
            for (share,), weight in zip(*_gauss_rule((_ACROSS_A_SEAM,)), strict=True):
                fractions = np.insert(across, axis, start + share * length, axis=2)
                weights = alike.stretch(fractions) * line_weights * weight * length
                points = alike.at(fractions).reshape(-1, dimension)
                found.append((points, weights.ravel(), np.repeat(alike.tags, len(lines))))
    nodes, weights, tags = (np.concatenate(column) for column in zip(*found, strict=True))
    return nodes, weights, tags


def gauss_nodes(leaves: Leaves, unit: Floats) -> tuple[Floats, Floats, Ints]:
    """Return nodes, their weights and their cells' tags. A longer side gets a higher order."""
    cells = leaves.cells
    highest = min(len(_GAUSS_REACH), int(_MOST_NODES_A_CELL ** (1 / max(cells.dimension, 1))))
    spacings = cells.sides(unit) / leaves.spacing[:, None]
    orders = np.minimum(1 + np.searchsorted(_GAUSS_REACH, spacings), highest)
    codes = orders @ (highest + 1) ** np.arange(cells.dimension)

    def by_order() -> Iterator[tuple[Floats, Floats, Ints]]:
        yield np.empty((0, len(unit))), np.empty(0), cells.tags[:0]
        for code, example in zip(*np.unique(codes, return_index=True), strict=True):
            alike = cells.subset(codes == code)
            fractions, weights = _gauss_rule(tuple(orders[example].tolist()))
            yield (
                alike.at(fractions).reshape(-1, len(unit)),
                (alike.stretch(fractions) * weights).ravel(),
                np.repeat(alike.tags, len(weights)),
            )

    nodes, weights, tags = (np.concatenate(column) for column in zip(*by_order(), strict=True))
    return nodes, weights, tags
