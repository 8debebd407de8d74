"""Unknowns that appear only differentiated, and so float: any constant may be added to them.

Their equations have a solution only for compatible data. So one equation for each gets an unknown
constant source, which is solved for and should vanish. Not collective.
"""

from collections.abc import Iterable, Sequence

from sympy import Symbol

from gpmpi.language.symbols import jets_in
from gpmpi.model.equations import Equations, spatial_order
from gpmpi.model.rules import Equation


def floating_unknowns(
    equations: Iterable[Equation], unknowns: Sequence[str], dimension: int
) -> list[int]:
    """Return the numbers of the unknowns that the equations read only differentiated in space."""
    jets = jets_in([equation.residual for equation in equations], unknowns)
    anchored = {jet.field for jet in jets if not any(jet.orders[:dimension])}
    return [k for k, name in enumerate(unknowns) if name not in anchored]


def source_of(unknown: str) -> Symbol:
    """Return the symbol of a floating unknown's constant source."""
    return Symbol(f"source:{unknown}")


def _preference(equation: Equation, unknown: str, unknowns: Sequence[str], dimension: int) -> int:
    """Rank an equation as the place for an unknown's source: the higher, the better."""
    order = spatial_order([equation], [unknown], dimension)
    if order > 1:
        return order  # A potential's own equation.
    if any(jet.orders[dimension:] == (1,) for jet in jets_in([equation.residual], unknowns)):
        return -1  # One that a time derivative balances.
    if order < 0:
        return 1  # The constraint that a pressure enforces, in which it does not appear.
    return 0


def with_sources(
    equations: Equations, unknowns: Sequence[str], floating: Iterable[int], dimension: int
) -> Equations:
    """Return the equations with each floating unknown's source added to a different one.

    Among equally good equations, an unknown takes the one with its own number, or else the first.
    """
    result = list(equations)
    open_rows = list(range(len(equations)))
    for k in floating:
        ranks = {
            row: (_preference(equations[row], unknowns[k], unknowns, dimension), row == k)
            for row in open_rows
        }
        row = max(ranks, key=ranks.__getitem__)
        open_rows.remove(row)
        label, residual = equations[row]
        result[row] = Equation(label, residual + source_of(unknowns[k]))
    return tuple(result)
