"""Diffusion whose coefficient depends on the solution, in a stepped problem. Not collective.

Such a coefficient may vanish, as it does ahead of a front that enters a dry body. The least
overshoot would then make it negative, and diffusion backward in time magnifies anything. So a stage
takes its magnitude, and at a front adds what it changes by over a share of the spacing.
"""

from collections.abc import Sequence

from sympy import Add, Expr, Float, Symbol

from gpmpi.language.calculus import partial
from gpmpi.language.symbols import Jet, Positive, Where, jets_in

BLUR = Symbol("blur:")  # A length, which is 0 unless the points cannot resolve a front.
_LEAST = Float(1e-200)  # So that the root has a slope where all else is 0.


def _terms(residual: Expr, unknowns: Sequence[str]) -> dict[Jet, tuple[Expr, Expr]]:
    """Return each second derivative that diffuses, with its coefficient and that of the rate."""
    jets = jets_in([residual], unknowns)
    rates = [jet for jet in jets if jet.orders[-1]]
    # On an interface each twin's equation reads that twin alone.
    if len(rates) != 1 or sum(rates[0].orders) != 1 or any(sum(jet.orders) > 2 for jet in jets):
        return {}
    # Another unknown may stand for a curvature, and so make it of fourth order too.
    if any(sum(jet.orders) == 2 and jet.field != rates[0].field for jet in jets):
        return {}
    (capacity,) = partial([residual], rates[0].symbol)
    terms = {}
    for jet in jets:
        if jet.field == rates[0].field and 2 in jet.orders:
            (coefficient,) = partial([residual], jet.symbol)
            read = jets_in([coefficient, capacity], unknowns)
            if not any(any(each.orders) for each in read):
                terms[jet] = (coefficient, capacity)
    return terms


def diffusivities(residual: Expr, unknowns: Sequence[str]) -> dict[Expr, bool]:
    """Return the coefficients, positive where they diffuse, and whether each reads an unknown."""
    terms = _terms(residual, unknowns).values()
    signed = {Where(Positive(-capacity), own, -own): own for own, capacity in terms}
    return {each: bool(jets_in([own], unknowns)) for each, own in signed.items()}


def _squared_slope(coefficient: Expr, unknowns: Sequence[str], dimension: int) -> Expr:
    """Return |∇c|², as far as the unknowns make the coefficient c vary."""
    read = jets_in([coefficient], unknowns)
    slopes = {jet: partial([coefficient], jet.symbol)[0] for jet in read}
    gradient = [
        Add(*(slope * jet.along(axis).symbol for jet, slope in slopes.items()))
        for axis in range(dimension)
    ]
    return Add(*(component**2 for component in gradient))


def forward_only(residual: Expr, unknowns: Sequence[str]) -> Expr:
    """Return the residual with each such coefficient c as √(c² + |BLUR ∇c|²), of the right sign."""
    changes = []
    for jet, (coefficient, capacity) in _terms(residual, unknowns).items():
        if not jets_in([coefficient], unknowns):
            continue
        blurred = BLUR**2 * _squared_slope(coefficient, unknowns, len(jet.orders) - 1)
        size = (coefficient**2 + blurred + _LEAST) ** Float(0.5)
        changes.append((Where(Positive(-capacity), size, -size) - coefficient) * jet.symbol)
    return Add(residual, *changes)
