"""The fields and constants that only observations can give. Not collective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.language.calculus import partial
from gpmpi.language.data import Rows
from gpmpi.language.scope import MOST_ORDER, Scope
from gpmpi.language.symbols import Jet, jets_in, symbols_in
from gpmpi.model.rules import Equation


class Trial(ABC):
    """Data of a forward problem that stand for something sought. A fit changes them in place."""

    axes: list[int]
    order: int = MOST_ORDER
    times: Floats | None = None
    rows: Rows | None = None

    @abstractmethod
    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        """Return, at each point, the derivative of these orders."""


class TrialConstant(Trial):
    def __init__(self, value: float) -> None:
        self.axes = []
        self.value = value

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        return np.full(len(coordinates), self.value)


def trial_fields(scope: Scope) -> list[str]:
    """Return the names of a forward problem's data that stand for sought fields."""
    return [name for name, own in scope.sources.items() if isinstance(own, Trial) and own.axes]


def symbols_of(name: str, expressions: list[Expr]) -> list[Symbol]:
    """Return the symbols by which the expressions read a constant, or a field and its slopes."""
    jets = [jet.symbol for jet in jets_in(expressions, [name])]
    return jets or list(symbols_in(expressions) & {Symbol(name)})


def coupled_to(name: str, expressions: list[Expr]) -> set[str]:
    """Return the names that the slopes in a field or a constant read. It may be among them."""
    slopes = [each for own in symbols_of(name, expressions) for each in partial(expressions, own)]
    return {jet.field if (jet := Jet.of(each)) else each.name for each in symbols_in(slopes)}


def sought_fields(
    equations: Sequence[Equation], unknowns: Sequence[str], dimension: int
) -> tuple[str, ...]:
    """Return the unknowns that are left once each equation has taken one.

    The equations take those that they differentiate most, and a pressure before a coefficient.
    """
    residuals = [equation.residual for equation in equations]

    def claim(name: str) -> tuple[int, int, bool]:
        jets = jets_in(residuals, [name])
        in_time = max((sum(jet.orders[dimension:]) for jet in jets), default=-1)
        in_space = max((sum(jet.orders[:dimension]) for jet in jets), default=-1)
        return in_time, in_space, coupled_to(name, residuals).isdisjoint(unknowns)

    if len(unknowns) <= len(equations):
        return ()
    solved_for = sorted(unknowns, key=claim, reverse=True)[: len(equations)]
    return tuple(name for name in unknowns if name not in solved_for)
