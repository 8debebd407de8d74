"""Point, line and surface sources. Not collective.

With one argument, ``delta`` lies on a surface, or at a point of a line. That is an interface at
which the flux jumps, and is exact. With more, it has a potential (``potentials.py``), or else is a
Gaussian so narrow that only the solution within a few of its widths can tell.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from sympy import Add, Expr, Mul, S, Symbol

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.cells import grid
from gpmpi.geometry.region import Region
from gpmpi.geometry.sequences import kronecker
from gpmpi.language.algebra import number
from gpmpi.language.calculus import partial
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Delta, nodes, peak, substitute, symbols_in

# By the number of arguments: a Gaussian's deviation, as a share of the domain's shortest side. Each
# halving costs 200 points in the plane, and 1,000 in space.
_WIDTHS = {1: 3e-4, 2: 3e-4, 3: 1e-2}
_DIRECTIONS = 500  # In an octant, to find how much of a source on the boundary is in the domain.


class Sheet(NamedTuple):
    """A source of this ``strength`` times delta(``gap``)."""

    gap: Expr
    strength: Expr


class PointSource(NamedTuple):
    """One of this ``strength`` at a ``place``, and the ``gaussian`` that may stand for its delta.

    The ``weight`` makes up for the share of it that is outside the domain, and for its arguments'
    scales.
    """

    place: Floats
    strength: Expr
    weight: float
    gaussian: Expr


class Sources(NamedTuple):
    """A ``residual`` without its ``sheets`` and ``points``."""

    residual: Expr
    sheets: list[Sheet]
    points: list[PointSource]


def _merged(residual: Expr) -> Expr:
    """Write a product of deltas as one."""
    products = {}
    for node in nodes([residual]):
        deltas = [factor for factor in node.args if isinstance(factor, Delta)]
        if node.is_Mul and len(deltas) > 1:
            others = (factor for factor in node.args if factor not in deltas)
            products[node] = Mul(*others, Delta(*(gap for delta in deltas for gap in delta.args)))
    return substitute([residual], products)[0]


def _share_inside(region: Region, place: Floats, width: float) -> float:
    dimension = len(place)
    directions = ndtri((1 + kronecker(1 + np.arange(_DIRECTIONS), dimension)) / 2)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    around = (grid([np.array([-1.0, 1.0])] * dimension)[:, None] * directions).reshape(
        -1, dimension
    )
    return float(region.contains(place + width * around).mean())


def _source(scope: Scope, region: Region, gaps: Sequence[Expr], strength: Expr) -> PointSource:
    """Return it, with no place if it has fewer arguments than there are coordinates."""
    coordinates = scope.coordinates[: len(region.names)]
    slopes = [partial(list(gaps), symbol) for symbol in coordinates]
    if symbols_in(slope for column in slopes for slope in column) or len(gaps) > max(_WIDTHS):
        raise InputError("a point source needs arguments like those of delta(x - 0.4, y).")
    matrix = np.array(slopes, float).T
    if np.linalg.matrix_rank(matrix) < len(gaps):
        raise InputError("the arguments of delta() must read different coordinates.")
    width = max(_WIDTHS[len(gaps)] * float((region.high - region.low).min()), region.grain)
    share = 1.0
    place = np.empty(0)
    if len(gaps) == len(coordinates):
        offsets = np.array(substitute(gaps, dict.fromkeys(coordinates, S.Zero)), float)
        place = np.linalg.solve(matrix, -offsets)
        if not region.contains(place[None])[0]:
            raise InputError(f"the source at {region.describe(place)} is outside the domain.")
        share = _share_inside(region, place, width)
    # In coordinates along which the arguments are at right angles, it is round.
    across = np.linalg.inv(np.linalg.cholesky(matrix @ matrix.T))
    distances = [
        Add(*(number(each) * gap for each, gap in zip(row, gaps, strict=True))) for row in across
    ]
    weight = float(np.linalg.det(across)) / share
    height = weight / (math.sqrt(2 * math.pi) * width) ** len(gaps)
    exponent = number(-0.5 / width**2) * Add(*(distance**2 for distance in distances))
    return PointSource(place, strength, weight, number(height) * peak(exponent))


def without_deltas(
    scope: Scope, region: Region, residual: Expr, on_boundary: bool = False
) -> Sources:
    """Take a residual apart. Sources along lines, and on the boundary, become Gaussians.

    Raises InputError for a source that moves, or that the residual is not linear in.
    """
    residual = _merged(residual)
    deltas = {
        node: Symbol(f"delta:{k}")
        for k, node in enumerate(nodes([residual]))
        if isinstance(node, Delta)
    }
    if not deltas:
        return Sources(residual, [], [])
    (named,) = substitute([residual], dict(deltas))
    sheets = []
    points = []
    standing: dict[Expr, Expr] = {}
    for delta, symbol in deltas.items():
        if not scope.is_in_space(delta) or not symbols_in([delta]):
            raise InputError(
                "delta() takes the coordinates of space, at a place that is fixed and known. For a "
                "pulse use where() on the time, and for a source that moves a narrow Gaussian."
            )
        (strength,) = partial([named], symbol)
        if symbols_in([strength]) & set(deltas.values()):
            raise InputError("delta() must be a factor of a term, and not inside a function.")
        if on_boundary and len(delta.args) >= len(region.names):
            raise InputError("on the boundary, delta() takes only the coordinates along it.")
        standing[symbol] = S.Zero
        if len(delta.args) == 1 and not on_boundary:
            sheets.append(Sheet(delta.args[0], strength))
        elif len((source := _source(scope, region, delta.args, strength)).place):
            points.append(source)
        else:
            standing[symbol] = source.gaussian
    return Sources(substitute([named], standing)[0], sheets, points)
