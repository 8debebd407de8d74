"""Each equation as div(flux) + source = 0, where it can be so written. Not collective.

The flux is taken as the user wrote it, so that it matches the boundary conditions: div(sigma) has
the flux sigma, though other tensors have the same divergence.
"""

from typing import NamedTuple

from sympy import Add, Expr, Mul, S, Symbol

from gpmpi.errors import InputError
from gpmpi.language.calculus import partial
from gpmpi.language.symbols import Where, jets_in, nodes, substitute, symbols_in
from gpmpi.language.unexpanded import Unexpanded
from gpmpi.model.equations import merged
from gpmpi.model.model import Model
from gpmpi.model.rules import Equation


class Law(NamedTuple):
    """Equation number ``row`` as div(``flux``) + ``source`` = 0, with first derivatives at most."""

    row: int
    flux: tuple[Expr, ...]
    source: Expr


def _order(model: Model, expression: Expr) -> int:
    return model.order([Equation("", expression)])


def _is_smooth(model: Model, factor: Expr) -> bool:
    """Tell whether a factor can be moved inside a derivative by the product rule."""
    sources = model.scope.sources
    has_branches = any(isinstance(node, Where) for node in nodes([factor]))
    rough_data = any(sum(j.orders) >= sources[j.field].order for j in jets_in([factor], sources))
    return not (has_branches or rough_data)


def _law(model: Model, scope: Unexpanded, row: int, residual: Expr) -> Law | None:
    present = sorted(symbols_in([residual]) & scope.standing.keys(), key=str)
    factors = {symbol: partial([residual], symbol)[0] for symbol in present}
    second = [symbol for symbol in present if _order(model, scope.standing[symbol].of) > 0]
    if any(symbols_in([factors[symbol]]) & scope.standing.keys() for symbol in second):
        return None  # The highest derivatives are multiplied by others.

    divisor = S.One
    if not all(_is_smooth(model, factors[symbol]) for symbol in second):
        divisor = factors[second[0]]
        factors = {symbol: factor / divisor for symbol, factor in factors.items()}
    moved = [symbol for symbol in present if symbol in second or factors[symbol].is_Number]
    if not moved or not all(_is_smooth(model, factors[symbol]) for symbol in moved):
        return None

    flux: list[list[Expr]] = [[] for _ in range(model.dimension)]
    cleared: dict[Expr, Expr] = dict.fromkeys(moved, S.Zero)
    source = [scope.expanded(substitute([residual], cleared)[0]) / divisor]
    for symbol in moved:
        of, axis = scope.standing[symbol]
        flux[axis].append(factors[symbol] * of)
        orders = [int(other == axis) for other in range(model.dimension)]
        source.append(-of * scope.derivatives(factors[symbol], orders))
    return Law(row, tuple(Add(*terms) for terms in flux), Add(*source))


def conservation_laws(model: Model) -> list[Law]:
    """Return the laws of the equations, of first or second order, that have a flux."""
    scope = Unexpanded(model.scope, bare=True)
    sources: set[Symbol] = set(model.constants[len(model.problem.parameters) :])
    laws = []
    for number, (equation, row) in enumerate(zip(model.equations, model.rows, strict=True)):
        if model.order([equation]) > 2:
            continue
        added = Add(*(symbols_in([equation.residual]) & sources))
        # Near an axis the stencils' errors would be divided by the distance, were it not for this.
        weight = Mul(*(a.weight(model.scope, model.region, equation.residual) for a in model.axes))
        written = [
            weight * (s.written(scope, model.region) + s.sign * s.added + added) for s in row
        ]
        try:
            parts = [_law(model, scope, number, residual) for residual in written]
        except InputError:  # The product rule would pass the limit on the size of derivatives.
            continue
        by_statement = [(law.source, *law.flux) for law in parts if law is not None]
        if len(by_statement) == len(row):
            columns = zip(*by_statement, strict=True)
            source, *flux = (merged(model.materials, row, terms) for terms in columns)
            if max(_order(model, term) for term in (source, *flux)) < 2:
                laws.append(Law(number, tuple(flux), source))
    return laws
