"""The axes of cylindrical and spherical coordinates, where terms are infinite. Not collective.

An equation cannot be imposed there. What its most singular terms ask of a smooth solution can: in
u'' + u'/r = f that is u' = 0, and in u'' + u'/r - u/r² = f it is u = 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sympy import Add, Expr, Float, S

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.boundary import Boundary, Selector
from gpmpi.geometry.region import Region
from gpmpi.geometry.sequences import kronecker
from gpmpi.language.algebra import number
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Jet, jets_in, substitute, symbols_in
from gpmpi.model.equations import Equations
from gpmpi.model.rules import Equation

_NEAR = np.array([1e-9, 1e-10])  # Of the domain: the distances at which coefficients are compared.
_ALONG = 7  # Places on the plane.
_ORDINARY = 0.73  # For the unknowns that a coefficient reads.


class Axis(NamedTuple):
    """The plane at which one ``coordinate`` has its least or greatest value, the ``place``.

    ``inward`` is the way across the domain from there.
    """

    coordinate: int
    place: float
    inward: float

    def holds(self, region: Region, points: Floats) -> Flags:
        return np.abs(points[..., self.coordinate] - self.place) <= region.rounding[self.coordinate]

    def _powers(self, scope: Scope, region: Region, terms: list[Expr]) -> Floats:
        """Return the power of the distance by which each term grows. A term that is 0 has -inf."""
        dimension = len(region.names)
        along = region.low + kronecker(1 + np.arange(_ALONG), dimension) * (
            region.high - region.low
        )
        points = np.tile(along, (2, 1))
        points[:, self.coordinate] = np.repeat(self.place + _NEAR * self.inward, _ALONG)
        formula = Formula(terms)
        others = formula.symbols.keys() - set(scope.coordinates[:dimension])
        table = scope.evaluate(formula, points, dict.fromkeys(others, _ORDINARY))
        far, near = np.abs(np.nan_to_num(table)).reshape(2, _ALONG, -1).max(axis=1)
        with np.errstate(all="ignore"):
            return np.where(near > 0, np.round(2 * np.log10(near / far)) / 2, -np.inf)

    def _slopes(self, scope: Scope, residual: Expr) -> dict[Jet, Expr]:
        slopes = {j: partial([residual], j.symbol)[0] for j in jets_in([residual], scope.unknowns)}
        return slopes if scope.coordinates[self.coordinate] in symbols_in(slopes.values()) else {}

    def has_pole(self, scope: Scope, region: Region, residual: Expr) -> bool:
        """Tell whether a coefficient of the residual is infinite on the plane."""
        return self.is_infinite(scope, region, list(self._slopes(scope, residual).values()))

    def weight(self, scope: Scope, region: Region, residual: Expr) -> Expr:
        """Return the power of the distance that makes the residual's coefficients finite."""
        slopes = list(self._slopes(scope, residual).values())
        power = self._powers(scope, region, slopes).max() if slopes else 0.0
        return (scope.coordinates[self.coordinate] - number(self.place)) ** math.ceil(max(power, 0))

    def is_infinite(self, scope: Scope, region: Region, terms: list[Expr]) -> bool:
        return bool(terms and self._powers(scope, region, terms).max() > 0)

    def regularity(self, scope: Scope, region: Region, residual: Expr) -> Expr | None:
        """Return the condition for a smooth solution, if this is an axis of the equation.

        It is so too if the equation has been multiplied through, as in (r u')' = r f.
        """
        slopes = self._slopes(scope, residual)
        if not slopes:
            return None
        (data,) = substitute([residual], {jet.symbol: S.Zero for jet in slopes})
        terms = [*slopes.values(), data]
        powers = self._powers(scope, region, terms)
        top = powers[:-1].max()
        by_jet = dict(zip(slopes, powers, strict=False))
        leading = [jet for jet, power in by_jet.items() if power == top]
        first = leading[0]
        is_slope = len(leading) == 1 and first.orders[self.coordinate] == sum(first.orders) == 1
        if top <= 0 and not (is_slope and by_jet.get(first.along(self.coordinate)) == top - 1):
            return None
        if len(leading) == 1 and powers[-1] < top:
            return first.symbol
        distance = _NEAR[-1] * self.inward
        parts = [slopes[jet] * jet.symbol for jet in leading] + [data] * bool(powers[-1] >= top)
        there = {scope.coordinates[self.coordinate]: Float(self.place + distance)}
        return Float(abs(distance) ** top) * substitute([Add(*parts)], there)[0]

    def parts(self, region: Region, selectors: Sequence[Selector]) -> list[int]:
        """Return the parts of the boundary that lie wholly in the plane."""
        if region.is_cloud:
            return []
        boundary = Boundary(region, selectors)
        parts = boundary.samples(boundary.cells.centres, boundary.cells.tags).parts[:, 0]
        is_on = self.holds(region, boundary.cells.corners).all(axis=1)
        return sorted(set(parts[is_on].tolist()) - {-1, *parts[~is_on].tolist()})


def find_axes(scope: Scope, region: Region, equations: Equations) -> dict[Axis, Equations]:
    """Return each axis of the equations, with the conditions that hold on it by default."""
    found = {}
    for k in np.flatnonzero(~region.periodic).tolist():
        low, high = float(region.low[k]), float(region.high[k])
        for axis in (Axis(k, low, high - low), Axis(k, high, low - high)):
            conditions = [axis.regularity(scope, region, residual) for _, residual in equations]
            distinct = dict.fromkeys(each for each in conditions if each is not None)
            if distinct and region.names[k] != "t":
                label = f"the axis {region.names[k]} = {axis.place:g}"
                found[axis] = tuple(Equation(label, residual) for residual in distinct)
    return found
