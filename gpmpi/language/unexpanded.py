"""Equations with their outermost derivatives left standing, as they were written."""

from typing import NamedTuple

from sympy import Expr, Symbol

from gpmpi.language import algebra
from gpmpi.language.algebra import Value, each
from gpmpi.language.parser import parse_equation
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import substitute


class Standing(NamedTuple):
    """The derivative ``of`` something along an ``axis``."""

    of: Expr
    axis: int


class Unexpanded(Scope):
    """Reads what a ``scope`` has read already, with a symbol for each derivative in space.

    Those of smooth data are carried out. ``standing`` says what each symbol is the derivative of.
    That holds no such symbols itself, but its entry in ``written`` does. If it is ``bare``, an
    unknown has no known part.
    """

    def __init__(self, scope: Scope, bare: bool = False) -> None:
        vars(self).update(vars(scope))
        self.standing: dict[Symbol, Standing] = {}
        self.written: dict[Symbol, Expr] = {}
        self._symbols: dict[Standing, Symbol] = {}
        self._functions = self._builtins()
        self._names = dict(self._names)
        self._rename({} if bare else self.known_parts)

    def expanded(self, expression: Expr) -> Expr:
        """Return the expression with its standing derivatives carried out."""
        carried_out = {
            symbol: self._along[axis](of) for symbol, (of, axis) in self.standing.items()
        }
        return substitute([expression], carried_out)[0]

    def derivative(self, value: Value, axis: int) -> Value:
        def left_standing(written: Expr) -> Expr:
            entry = self.expanded(written)
            if axis not in self._across or not self.may_jump([entry]):
                return self._along[axis](entry)
            derivative = Standing(entry, axis)
            symbol = self._symbols.setdefault(derivative, Symbol(f"standing:{len(self._symbols)}"))
            self.standing[symbol] = derivative
            self.written[symbol] = written
            return symbol

        return each(left_standing, value)

    def residuals(self, text: str) -> list[Expr]:
        """Return left - right for each component of an equation, row by row."""
        return algebra.entries(self._build(parse_equation(text)))
