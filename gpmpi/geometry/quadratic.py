"""Segments and triangles whose sides are parabolas. Not collective.

``corners`` has shape (n, d, d). Side j runs from corner j to the next, and a segment has just one.
Its *bulge* leads from its middle to the parabola's, so ``bulges`` has shape (n, sides, d). A point
on a facet is given by the ``shares`` of the corners in it, shape (n, d).
"""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.geometry.facets import TINY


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
