"""The SymPy objects that expressions are made of, beyond SymPy's own."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol


class Jet(NamedTuple):
    """A derivative of a named field, with its order in each coordinate.

    On an interface a field has a ``twin`` for each further zone that meets there.
    """

    field: str
    orders: tuple[int, ...]
    twin: int = 0

    @property
    def symbol(self) -> Symbol:
        """The symbol that stands for it, which SymPy takes to be independent of all others."""
        return Symbol(f"∂{self.field}:{','.join(map(str, self.orders))}" + "'" * self.twin)

    @classmethod
    def of(cls, symbol: Symbol) -> "Jet | None":
        """Return the jet that a symbol stands for, or None if it is another kind of symbol."""
        if not symbol.name.startswith("∂"):
            return None
        field, orders = symbol.name[1:].rstrip("'").split(":")
        return cls(field, tuple(map(int, orders.split(","))), symbol.name.count("'"))

    def along(self, axis: int) -> "Jet":
        """Return its derivative along one more axis."""
        orders = list(self.orders)
        orders[axis] += 1
        return self._replace(orders=tuple(orders))


def normal(axis: int, side: int = 0) -> Symbol:
    """Return a component of the outward normal; a corner has one normal for each side."""
    return Symbol(f"normal:{side}:{axis}")


def region_symbol(name: str) -> Symbol:
    """Return the symbol that is 1 in a region and 0 outside it."""
    return Symbol(f"region:{name}")


class Reduction(NamedTuple):
    """One number made of a field: the integral, mean, maximum or minimum ``of`` it, or its value.

    The first four are over a ``part`` of the boundary, an interface, a region or else the domain.
    The ``kind`` "at" has a ``place``.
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

    @classmethod
    def eval(cls, condition: Expr) -> Expr | None:
        truth = truth_of(condition)
        return None if truth is None else settled(not truth)


class Both(Condition):
    """All its arguments are true."""

    @classmethod
    def eval(cls, *conditions: Expr) -> Expr | None:
        if any(truth_of(each) is False for each in conditions):
            return settled(False)
        undecided = [each for each in conditions if truth_of(each) is None]
        if len(undecided) < 2:
            return undecided[0] if undecided else settled(True)
        return None if len(undecided) == len(conditions) else cls(*undecided)


def settled(truth: bool) -> Expr:
    """Return a condition that always holds, or one that never does."""
    return Positive(sympy.Integer(truth))


def truth_of(condition: Expr) -> bool | None:
    """Tell whether a condition holds, if it compares mere numbers."""
    if isinstance(condition, Positive) and condition.args[0].is_Number:
        return bool(condition.args[0] > 0)
    return None


class Where(sympy.Function):
    """Where(condition, a, b) is a where the condition holds and b elsewhere."""

    @classmethod
    def eval(cls, condition: Expr, a: Expr, b: Expr) -> Expr | None:
        truth = truth_of(condition)
        if truth is not None:
            return a if truth else b
        return a if a == b else None


FIRST = "first:"  # In place of the names of an interface's two regions.
SECOND = "second:"


class Side(sympy.Function):
    """Side(e, region) is the value of e on one side of an interface."""


class Delta(sympy.Function):
    """A unit source where all its arguments vanish."""


class exp(sympy.Function):
    """SymPy's own would split exp(3000 - 10*t) into two factors, which overflow and underflow."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return self


class exp1(sympy.Function):
    """The exponential integral E₁, which is the well function."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return -exp(-self.args[0]) / self.args[0]


class peak(exp):
    """The exponential in a Gaussian that stands for a delta."""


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


def on_twins(roots: Iterable[Expr], fields: Iterable[str], twins: dict[int, int]) -> list[Expr]:
    """Let the expressions read other twins of the ``fields``, as mapped."""
    roots = list(roots)
    moved = [jet for jet in jets_in(roots, fields) if jet.twin in twins]
    return substitute(roots, {j.symbol: j._replace(twin=twins[j.twin]).symbol for j in moved})


def substitute(roots: Iterable[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    """Replace subexpressions, visiting shared ones once."""
    roots = list(roots)
    done = dict(replacements)
    for node in nodes(roots):
        if node not in done:
            arguments = tuple(done[argument] for argument in node.args)
            done[node] = node if arguments == node.args else node.func(*arguments)
    return [done[root] for root in roots]
