"""The time derivatives in a problem with [time], and its initial conditions. Not collective.

In an implicit stage each derivative is ``RATE`` times the distance from a known past: with y₀ = u and
y₁ = ∂u/∂t, the slope of y_j is RATE · (y_j - past_j). That leaves equations in space alone.
"""

from collections.abc import Sequence

import numpy as np
from sympy import Expr, S, Symbol

from gpmpi.errors import InputError
from gpmpi.language.calculus import partial
from gpmpi.language.scope import Scope, reading
from gpmpi.language.symbols import Jet, jets_in, substitute

RATE = Symbol("rate:")


def past(level: int) -> Symbol:
    return Symbol(f"past:{level}")


def _named(unknown: str, order: int) -> str:
    return f"diff({unknown}, t)" if order else unknown


class Evolution:
    """The state has a column for each of ``levels``: an unknown's number, and how often it is differentiated."""

    def __init__(self, scope: Scope, residuals: list[Expr], initial: Sequence[str]) -> None:
        self._scope, jets = scope, jets_in(residuals, scope.unknowns)
        for jet in jets:
            if jet.orders[-1] > 2 or (jet.orders[-1] and any(jet.orders[:-1])):
                raise InputError(
                    f"[time] takes first and second time derivatives of unknowns alone, and {jet.field} has a higher "
                    "or a mixed one. Name the inner derivative as another unknown, with an equation that defines it."
                )
        self.orders = [
            max(jet.orders[-1] for jet in jets if jet.field == name) for name in scope.unknowns
        ]
        self.evolving = np.array(self.orders) > 0  # Which unknowns have a time derivative.
        self.levels = [(k, j) for k, order in enumerate(self.orders) for j in range(order)]
        if not self.levels:
            raise InputError(
                "No equation has a time derivative such as diff(u, t). Add one, or remove [time]."
            )
        self.initial: dict[Jet, Expr] = {}
        for text in initial:
            for residual in scope.equations("time.initial", text):
                with reading("time.initial", text):
                    self._read_initial(residual)
        for k, j in self.levels:
            if self.jet(k, j) not in self.initial:
                name = _named(scope.unknowns[k], j)
                raise InputError(f'time.initial does not give {name}. Add "{name} = ...".')

    def jet(self, unknown: int, order: int) -> Jet:
        return Jet(
            self._scope.unknowns[unknown], (0,) * (len(self._scope.coordinates) - 1) + (order,)
        )

    def _read_initial(self, residual: Expr) -> None:
        jets = jets_in([residual], self._scope.unknowns)
        allowed = [
            self.jet(k, j) for k, order in enumerate(self.orders) for j in range(max(order, 1))
        ]
        slope = partial([residual], jets[0].symbol)[0] if len(jets) == 1 else S.Zero
        if (
            slope == 0
            or jets[0] not in allowed
            or jets[0] in self.initial
            or jets_in([slope], self._scope.unknowns)
        ):
            names = ", ".join(_named(jet.field, jet.orders[-1]) for jet in allowed)
            raise InputError(f"it must give one of {names}, once, in terms of the coordinates.")
        self.initial[jets[0]] = -substitute([residual], {jets[0].symbol: S.Zero})[0] / slope

    def implicit(self, residual: Expr) -> Expr:
        """Return the residual of a stage."""
        slopes: dict[Expr, Expr] = {}
        for level, (k, j) in enumerate(self.levels):
            own = self.jet(k, j).symbol
            slopes[self.jet(k, j + 1).symbol] = RATE * (slopes.get(own, own) - past(level))
        return substitute([residual], slopes)[0]
