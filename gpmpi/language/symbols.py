"""The SymPy objects that expressions are made of, beyond SymPy's own."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol


class Jet(NamedTuple):
    """A derivative of a named field, with its order in each coordinate."""

    field: str
    orders: tuple[int, ...]

    @property
    def symbol(self) -> Symbol:
        """The symbol that stands for it, which SymPy takes to be independent of all others."""
        return Symbol(f"∂{self.field}:{','.join(map(str, self.orders))}")

    @classmethod
    def of(cls, symbol: Symbol) -> "Jet | None":
        """Return the jet that a symbol stands for, or None if it is another kind of symbol."""
        if not symbol.name.startswith("∂"):
            return None
        field, orders = symbol.name[1:].split(":")
        return cls(field, tuple(map(int, orders.split(","))))

    def along(self, axis: int) -> "Jet":
        """Return its derivative along one more axis."""
        orders = list(self.orders)
        orders[axis] += 1
        return Jet(self.field, tuple(orders))


def normal(axis: int, side: int = 0) -> Symbol:
    """Return a component of the outward normal; a corner has one normal for each side."""
    return Symbol(f"normal:{side}:{axis}")


class Reduction(NamedTuple):
    """One number made of a field: the integral, mean, maximum or minimum ``of`` it, or its value.

    The first four are over a ``part`` of the boundary, or else the domain. The ``kind`` "at" has a
    ``place``.
    """

    kind: str
    of: Expr
    part: str | None = None
    place: tuple[float, ...] = ()


class Condition(sympy.Function):
    """Something true or false. SymPy's own relations would try, slowly, to decide it."""


class Positive(Condition):
    """g > 0."""


class Negation(Condition):
    """Its argument is false."""


class Both(Condition):
    """All its arguments are true."""


class Where(sympy.Function):
    """Where(condition, a, b) is a where the condition holds and b elsewhere."""

    @classmethod
    def eval(cls, condition: Expr, a: Expr, b: Expr) -> Expr | None:
        if isinstance(condition, Positive) and condition.args[0].is_Number:
            return a if condition.args[0] > 0 else b
        return a if a == b else None


class exp(sympy.Function):
    """SymPy's own would split exp(3000 - 10*t) into two factors, which overflow and underflow."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return self


def nodes(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Yield each distinct subexpression once, after its arguments."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, ready = pending.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending.extend((argument, False) for argument in node.args)


def symbols_in(roots: Iterable[Expr]) -> set[Symbol]:
    """Return the symbols that the expressions read, visiting shared subexpressions once."""
    return {node for node in nodes(roots) if node.is_Symbol}


def jets_in(roots: Iterable[Expr], fields: Iterable[str]) -> list[Jet]:
    """Return, sorted, the derivatives of ``fields`` that the expressions read."""
    names = set(fields)
    jets = map(Jet.of, symbols_in(roots))
    return sorted(jet for jet in jets if jet and jet.field in names)


def substitute(roots: Iterable[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    """Replace subexpressions, visiting shared ones once."""
    roots = list(roots)
    done = dict(replacements)
    for node in nodes(roots):
        if node not in done:
            arguments = tuple(done[argument] for argument in node.args)
            done[node] = node if arguments == node.args else node.func(*arguments)
    return [done[root] for root in roots]
