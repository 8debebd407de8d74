"""Differentiation that visits each shared subexpression once, and gives up on runaway growth."""

from collections.abc import Callable

from sympy import Add, Expr, Mul, S, Symbol, log

from gpmpi.errors import InputError
from gpmpi.language.symbols import Condition, Where

MOST_STEPS = 60_000


class Derivation:
    """The derivative whose value on each symbol is ``rule(symbol)``.

    A ``Where`` is differentiated branch by branch, so callers must rule out jumps.
    """

    def __init__(self, rule: Callable[[Symbol], Expr], budget: list[int] | None = None) -> None:
        self._rule = rule
        self._budget = [MOST_STEPS] if budget is None else budget
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expression: Expr) -> Expr:
        if expression not in self._done:
            self._done[expression] = self._derive(expression)
        return self._done[expression]

    def _spend(self, steps: int) -> None:
        self._budget[0] -= steps
        if self._budget[0] < 0:
            raise InputError(
                f"its derivatives are too large: they pass the limit of {MOST_STEPS:,} terms. Simplify it."
            )

    def _derive(self, node: Expr) -> Expr:
        if node.is_Symbol:
            return self._rule(node)
        if not node.args or isinstance(node, Condition):
            return S.Zero
        moving = [(k, slope) for k, slope in enumerate(map(self, node.args)) if slope is not S.Zero]
        self._spend(len(moving) * (len(node.args) if node.is_Mul else 1))
        if not moving or node.is_Add:
            return Add(*(slope for _, slope in moving))
        if isinstance(node, Where):
            return Where(node.args[0], self(node.args[1]), self(node.args[2]))
        if node.is_Mul:
            return Add(*(Mul(*node.args[:k], slope, *node.args[k + 1 :]) for k, slope in moving))
        if node.is_Pow:
            base, power = node.args
            return Add(
                *(
                    slope * (node * log(base) if k else power * base ** (power - 1))
                    for k, slope in moving
                )
            )
        return Add(*(slope * node.fdiff(k + 1) for k, slope in moving))


def partial(expressions: list[Expr], symbol: Symbol) -> list[Expr]:
    """Return the derivatives with respect to one symbol, all others held fixed."""
    derive = Derivation(lambda other: S.One if other == symbol else S.Zero)
    return [derive(expression) for expression in expressions]
