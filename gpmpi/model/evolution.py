"""The time derivatives in a problem with [time], and its initial conditions. Not collective.

In an implicit stage each derivative is ``RATE`` times the distance from a known past: with y₀ = u
and y₁ = ∂u/∂t, the slope of y_j is RATE · (y_j - past_j). That leaves equations in space alone.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from sympy import Expr, S, Symbol

from gpmpi.arrays import Flags
from gpmpi.errors import InputError
from gpmpi.language.calculus import partial
from gpmpi.language.definitions import reading
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Jet, jets_in, substitute
from gpmpi.model.rules import Equation

RATE = Symbol("rate:")


def past(level: int, twin: int = 0) -> Symbol:
    """Return the symbol for the past of one column of the state."""
    return Symbol(f"past:{level}:{twin}")


def _in_time(unknown: str, order: int, dimension: int) -> Jet:
    return Jet(unknown, (0,) * dimension + (order,))


def _named(jet: Jet) -> str:
    return f"diff({jet.field}, t)" if jet.orders[-1] else jet.field


@dataclass(frozen=True, eq=False)
class Evolution:
    """How the unknowns move in time, and where they start."""

    unknowns: tuple[str, ...]
    dimension: int  # Of space.
    orders: tuple[int, ...]  # Of each unknown's highest time derivative: 0, 1 or 2.
    initial: Mapping[Jet, Expr]  # For every level, and perhaps for unknowns of order 0.

    @property
    def evolving(self) -> Flags:
        """Which unknowns have a time derivative."""
        return np.array(self.orders) > 0

    @property
    def levels(self) -> tuple[tuple[int, int], ...]:
        """The state's columns: each an unknown's number, and how often it is differentiated."""
        return tuple((k, j) for k, order in enumerate(self.orders) for j in range(order))

    def jet(self, unknown: int, order: int) -> Jet:
        """Return an unknown's time derivative of that order."""
        return _in_time(self.unknowns[unknown], order, self.dimension)

    def implicit(self, residual: Expr) -> Expr:
        """Return the residual of a stage, in ``RATE`` and the pasts."""
        slopes: dict[Expr, Expr] = {}
        for twin in {jet.twin for jet in jets_in([residual], self.unknowns)}:
            for level, (k, j) in enumerate(self.levels):
                own, slope = (self.jet(k, n)._replace(twin=twin).symbol for n in (j, j + 1))
                slopes[slope] = RATE * (slopes.get(own, own) - past(level, twin))
        return substitute([residual], slopes)[0]


def _time_orders(
    equations: Iterable[Equation], unknowns: Sequence[str], states: Sequence[str]
) -> tuple[int, ...]:
    jets = jets_in([equation.residual for equation in equations], states)
    for jet in jets:
        *in_space, in_time = jet.orders
        if in_time > 2 or (in_time and any(in_space)):
            raise InputError(
                "[time] takes first and second time derivatives of unknowns alone, and "
                f"{jet.field} has a higher or a mixed one. Name the inner derivative as another "
                "unknown, with an equation that defines it."
            )
    orders = tuple(
        max((jet.orders[-1] for jet in jets if jet.field == name), default=0) for name in unknowns
    )
    if not any(orders):
        raise InputError(
            "No equation has a time derivative such as diff(u, t). Add one, or remove [time]."
        )
    return orders


def _solved(residual: Expr, unknowns: Sequence[str]) -> tuple[Jet, Expr] | None:
    """Solve residual = 0 for its jet, if it has just one and is linear in that."""
    jets = jets_in([residual], unknowns)
    if len(jets) != 1:
        return None
    (jet,) = jets
    (slope,) = partial([residual], jet.symbol)
    if slope == 0 or jets_in([slope], unknowns):
        return None
    (offset,) = substitute([residual], {jet.symbol: S.Zero})
    return jet, -offset / slope


def _read_initial(scope: Scope, texts: Sequence[str], allowed: list[Jet]) -> Mapping[Jet, Expr]:
    initial: dict[Jet, Expr] = {}
    states = [jet.field for jet in allowed]
    for text in texts:
        for residual in scope.equations("time.initial", text):
            with reading("time.initial", text):
                (residual,) = substitute([residual], {scope.coordinates[-1]: S.Zero})
                jet, value = _solved(residual, list(dict.fromkeys(states))) or (None, None)
                if jet is None or jet not in allowed or jet in initial:
                    names = ", ".join(map(_named, allowed))
                    raise InputError(
                        f"it must give one of {names}, once, in terms of the coordinates."
                    )
                initial[jet] = value
    return MappingProxyType(initial)


def read_evolution(
    scope: Scope, equations: Iterable[Equation], initial: Sequence[str], sought: Sequence[str]
) -> Evolution:
    """Find the time derivatives in the equations and conditions, and read time.initial.

    The fields that are ``sought`` do not change in time. Raises InputError if there is no time
    derivative, or a mixed or third one; and unless ``initial`` gives each column of the state once.
    """
    dimension = len(scope.coordinates) - 1
    states = [name for name in scope.unknowns if name not in sought]
    orders = _time_orders(equations, scope.unknowns, states)
    allowed = [
        _in_time(name, j, dimension)
        for name, order in zip(scope.unknowns, orders, strict=True)
        for j in range(max(order, 1))
        if name in states
    ]
    evolution = Evolution(scope.unknowns, dimension, orders, _read_initial(scope, initial, allowed))
    for level in evolution.levels:
        jet = evolution.jet(*level)
        if jet not in evolution.initial:
            name = _named(jet)
            raise InputError(
                f'time.initial does not give {name}. Add "{name} = ...". To find it from '
                "observations, set it equal to a further unknown."
            )
    return evolution
