"""Fewer nodes that integrate the same polynomials. Not collective.

A rule that follows many facets has far more nodes than a field needs, and each costs a stencil. So
the nodes of each cube are replaced by approximate Fekete points among them, whose weights keep the
moments (Sommariva and Vianello, Numer. Funct. Anal. Optim. 2015).
"""

import numpy as np
from numpy.polynomial import legendre
from scipy.linalg import qr, solve_triangular

from gpmpi.arrays import Floats, Ints, hashed, uniform
from gpmpi.geometry.cells import powers_up_to

_DEGREE = 6
_WIDEST = 5.0  # Spacings, for a cube. A wave of 30 is then integrated to about 1e-8.
_CANDIDATES = 3  # Times the polynomials: the nodes that are chosen among.
_DEPENDENT = 1e-7  # Of the first pivot. On a surface, many polynomials are combinations of others.
_OFF_ROUND = 0.137  # Of a cube, so that no face at a round number lies between two cubes.


def cubes_around(points: Floats, spacing: Floats) -> Floats:
    """Return the middle of each point's cube, in a grid that is halved to suit the spacing."""
    sides = np.exp2(np.floor(np.log2(_WIDEST * spacing)))[:, None]
    return (np.floor(points / sides + _OFF_ROUND) + 0.5 - _OFF_ROUND) * sides


def _basis(points: Floats, powers: Ints) -> Floats:
    """Return Legendre's polynomials on a cube around the points, shape (powers, points)."""
    low, high = points.min(axis=0), points.max(axis=0)
    scaled = (2 * points - low - high) / (high - low).max()
    along = legendre.legvander(scaled.T, _DEGREE).swapaxes(1, 2)
    return np.prod([rows[own] for rows, own in zip(along, powers.T, strict=True)], axis=0)


def _fewer(points: Floats, weights: Floats, powers: Ints) -> tuple[Ints, Floats]:
    basis = _basis(points, powers)
    # Each is a candidate with a chance that goes by its weight.
    turns = -np.log(uniform(np.arange(len(weights)), 0)) / np.abs(weights)
    candidates = np.argsort(turns)[: _CANDIDATES * len(powers)]
    q, r, order = qr(basis[:, candidates], mode="economic", pivoting=True, check_finite=False)
    rank = int((np.abs(r.diagonal()) > _DEPENDENT * abs(r[0, 0])).sum())
    moments = q[:, :rank].T @ (basis @ weights)
    return candidates[order[:rank]], solve_triangular(r[:rank, :rank], moments)


def compressed(points: Floats, weights: Floats, groups: Ints, most: int) -> tuple[Ints, Floats]:
    """Return the rows that stay, and their weights.

    Integrands must be smooth in each group. One of at ``most`` so many nodes keeps them all.
    """
    powers = powers_up_to(_DEGREE, points.shape[1])
    order = np.lexsort((hashed(points + 0.0), groups))  # Whichever ranks they came from.
    found = []
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        if len(rows) > most:
            kept, own = _fewer(points[rows], weights[rows], powers)
            found.append((rows[kept], own))
        else:
            found.append((rows, weights[rows]))
    kept, weights = (np.concatenate(column) for column in zip(*found, strict=True))
    return kept, weights
