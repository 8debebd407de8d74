"""Differentiation that visits each shared subexpression once, and gives up on runaway growth."""

from collections.abc import Callable

from sympy import Add, Expr, Mul, S, Symbol, log

from gpmpi.errors import InputError
from gpmpi.language.symbols import Condition, Where

MOST_STEPS = 60_000  # Terms that differentiation may make. Each order can multiply their number.


class Budget:
    """The terms that some derivations may still make between them."""

    def __init__(self) -> None:
        self._left = MOST_STEPS

    def spend(self, terms: int) -> None:
        """Count so many terms, and raise InputError once there are too many."""
        self._left -= terms
        if self._left < 0:
            raise InputError(
                f"its derivatives are too large: they pass the limit of {MOST_STEPS:,} terms. "
                "Simplify it."
            )


class Derivation:
    """The derivative whose value on each symbol is ``rule(symbol)``. Call it on an expression.

    A ``Where`` is differentiated branch by branch, so callers must rule out jumps. Raises
    InputError when the ``budget``, which is its own unless one is given, runs out.
    """

    def __init__(self, rule: Callable[[Symbol], Expr], budget: Budget | None = None) -> None:
        self._rule = rule
        self._budget = budget or Budget()
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expression: Expr) -> Expr:
        if expression not in self._done:
            self._done[expression] = self._derive(expression)
        return self._done[expression]

    def _derive(self, node: Expr) -> Expr:
        if node.is_Symbol:
            return self._rule(node)
        if not node.args or isinstance(node, Condition):
            return S.Zero
        slopes = list(map(self, node.args))
        moving = [(k, slope) for k, slope in enumerate(slopes) if slope is not S.Zero]
        # Each term of the product rule repeats all the factors.
        self._budget.spend(len(moving) * (len(node.args) if node.is_Mul else 1))
        if not moving or node.is_Add:
            return Add(*(slope for _, slope in moving))
        if isinstance(node, Where):
            return Where(node.args[0], slopes[1], slopes[2])
        if node.is_Mul:
            return Add(*(Mul(*node.args[:k], slope, *node.args[k + 1 :]) for k, slope in moving))
        return Add(*(slope * _by_argument(node, k) for k, slope in moving))


def _by_argument(node: Expr, k: int) -> Expr:
    """Return the derivative of a power or a function with respect to its argument k."""
    if not node.is_Pow:
        return node.fdiff(k + 1)
    base, exponent = node.args
    return exponent * base ** (exponent - 1) if k == 0 else node * log(base)


def partial(expressions: list[Expr], symbol: Symbol) -> list[Expr]:
    """Return the derivatives with respect to one symbol, all others held fixed."""
    derive = Derivation(lambda other: S.One if other == symbol else S.Zero)
    return [derive(expression) for expression in expressions]
