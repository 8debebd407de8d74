"""Segments and triangles whose sides are parabolas. Not collective.

``corners`` has shape (n, d, d). Side j runs from corner j to the next, and a segment has just one.
Its *bulge* leads from its middle to the parabola's, so ``bulges`` has shape (n, sides, d). A point
on a facet is given by the ``shares`` of the corners in it, shape (n, d).
"""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import inline, jit
from gpmpi.geometry.facets import TINY

_STEPS = 4  # Toward the nearest point of a facet. Each gains the square of its angle, at least.
_BEYOND = 0.5  # Of a facet: how far past its sides it is followed.


def side_count(dimension: int) -> int:
    return 1 if dimension == 2 else 3


def middles(corners: Floats) -> Floats:
    """Return the middle of each straight side."""
    return ((corners + np.roll(corners, -1, axis=1)) / 2)[:, : side_count(corners.shape[1])]


def along(tangents: Floats, ways: Floats) -> Floats:
    """Return the multiples of one or two ``tangents`` whose sum comes nearest to each way."""
    products = np.einsum("nkd,nd->nk", tangents, ways)
    squares = np.square(tangents).sum(axis=2)
    if tangents.shape[1] == 1:
        return products / squares.clip(TINY)
    mixed = (tangents[:, 0] * tangents[:, 1]).sum(axis=1, keepdims=True)
    determinants = np.square(np.cross(tangents[:, 0], tangents[:, 1])).sum(axis=1, keepdims=True)
    return (products * squares[:, ::-1] - products[:, ::-1] * mixed) / determinants.clip(TINY)


def barycentric(corners: Floats, points: Floats) -> Floats:
    """Return the shares that give the foot of each point on its flat facet's plane."""
    others = along(corners[:, 1:] - corners[:, :1], points - corners[:, 0])
    return np.column_stack([1 - others.sum(axis=1), others])


def bulged(bulges: Floats, shares: Floats) -> Floats:
    """Return the way from points on flat facets to their images on the curved ones."""
    weights = 4 * shares * np.roll(shares, -1, axis=1)
    return np.einsum("ns,nsd->nd", weights[:, : bulges.shape[1]], bulges)


def tangents_at(corners: Floats, bulges: Floats, shares: Floats) -> Floats:
    """Return a curved facet's slopes in the shares of all corners but the first: (n, d - 1, d)."""
    slopes = corners.copy()
    for side in range(bulges.shape[1]):
        end = (side + 1) % corners.shape[1]
        slopes[:, side] += 4 * shares[:, end, None] * bulges[:, side]
        slopes[:, end] += 4 * shares[:, side, None] * bulges[:, side]
    return slopes[:, 1:] - slopes[:, :1]


@inline
def _step(corners: Floats, bulges: Floats, point: Floats, shares: Floats, curved: bool) -> None:
    """Take one Gauss-Newton step with the ``shares``, on the curved facet or the flat one."""
    dimension = len(point)
    aa = ab = bb = a_miss = b_miss = 0.0  # Products of the tangents a and b, and of what is missed.
    for k in range(dimension):
        a = corners[1, k] - corners[0, k]
        b = corners[2, k] - corners[0, k] if dimension == 3 else 0.0
        miss = point[k] - corners[0, k] - shares[1] * a - shares[2] * b
        if curved:
            miss -= 4 * shares[0] * shares[1] * bulges[0, k]
            a += 4 * (shares[0] - shares[1]) * bulges[0, k]
        if curved and dimension == 3:
            miss -= 4 * shares[2] * (shares[1] * bulges[1, k] + shares[0] * bulges[2, k])
            a += 4 * shares[2] * (bulges[1, k] - bulges[2, k])
            b += 4 * shares[1] * (bulges[1, k] - bulges[0, k])
            b += 4 * (shares[0] - shares[2]) * bulges[2, k]
        aa += a * a
        ab += a * b
        bb += b * b
        a_miss += a * miss
        b_miss += b * miss
    bb = bb if dimension == 3 else 1.0
    determinant = max(aa * bb - ab * ab, TINY)
    shares[1] += (a_miss * bb - b_miss * ab) / determinant
    shares[2] += (b_miss * aa - a_miss * ab) / determinant
    shares[0] = 1 - shares[1] - shares[2]


@jit
def nearest_shares(corners: Floats, bulges: Floats, points: Floats, facets: Ints) -> Floats:
    """Return where on its entry of the curved ``facets`` each point is nearest."""
    found = np.zeros((len(points), 3))
    for i, f in enumerate(facets):
        shares = found[i]
        _step(corners[f], bulges[f], points[i], shares, False)
        for _ in range(_STEPS):
            for k in range(3):
                shares[k] = min(max(shares[k], -_BEYOND), 1 + _BEYOND)
            shares /= shares.sum()
            _step(corners[f], bulges[f], points[i], shares, True)
    return found[:, : points.shape[1]]
