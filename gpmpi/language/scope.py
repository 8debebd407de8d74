"""What names and operators mean in one problem: syntax trees to SymPy expressions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

import numpy as np
from sympy import Add, Expr, S, Symbol

from gpmpi.arrays import Floats
from gpmpi.errors import InputError, excerpt, suggest
from gpmpi.language import algebra
from gpmpi.language.algebra import Value, add, each, multiply, number, power, scalar
from gpmpi.language.calculus import MOST_STEPS, Derivation
from gpmpi.language.formula import FUNCTIONS, Formula, Values
from gpmpi.language.parser import Node, parse_equation, parse_expression
from gpmpi.language.symbols import Both, Jet, Negation, Positive, Where, jets_in, nodes, normal

MOST_TERMS = (
    100_000  # In an expression with its definitions written out; and in all the text of a problem.
)
MOST_DEPTH = 100  # Likewise written out.
MOST_ORDER = 8


class Rows(Protocol):
    """The values that a source was given at, over its axes."""

    @property
    def count(self) -> int: ...

    def part(self, rows: slice) -> tuple[Floats, Floats, Floats]:
        """Return their places, values and volumes, the last up to a factor."""


class Source(Protocol):
    """Data that is given by values and not by a formula."""

    axes: list[int]  # The coordinates that it may depend on.
    order: int  # Of its highest derivatives.
    times: Floats | None  # Those of its rows, if it is a table in a time that is stepped.
    rows: Rows | None  # If it is a table or an array over space alone.

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats: ...


@contextmanager
def reading(label: str, text: str) -> Iterator[None]:
    """Say which expression an error is in."""
    place = f"In {label} ({excerpt(text)})" if text else f"In {label}"
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except RecursionError:
        raise InputError(f"{place}: it is nested too deeply. Simplify it.") from None


def _negated(value: Value) -> Value:
    return multiply(S.NegativeOne, value)


def _absolute(value: Value) -> Expr:
    return Where(Positive(scalar(value)), value, -value)


class Scope:
    """The coordinates, unknowns, constants and definitions of a problem.

    ``rounding`` maps each coordinate to the error that ``==`` forgives in it. A coordinate named t is
    time: grad, div, lap and hess leave it out. ``differentiated`` collects (expression, axis, origin)
    for each derivative of something with branches, which must not jump along that axis, and ``fluxes``
    likewise for each derivative of something made of unknowns.
    """

    def __init__(
        self,
        rounding: Mapping[str, float],
        unknowns: Sequence[str],
        constants: Sequence[str] = (),
        definitions: Mapping[str, str] | None = None,
        sources: Mapping[str, Source] | None = None,
        stepped: bool = False,
    ) -> None:
        self.coordinates = [Symbol(name) for name in rounding]
        self.unknowns, self.sources = tuple(unknowns), dict(sources or {})
        self._rounding = list(rounding.values())
        self._space = [axis for axis, name in enumerate(rounding) if name != "t"] or [0]
        self._across = range(
            len(rounding) - stepped
        )  # When t is stepped, the boundary has no normal in it.
        self.renew()
        self._names: dict[str, Value] = {
            "pi": number(math.pi),
            **{s.name: s for s in self.coordinates},
        }
        self._sizes: dict[str, tuple[int, int]] = {}
        self._origin, self._text_left = "", MOST_TERMS
        self._functions = self._builtins()
        definitions = definitions or {}
        for name in (*unknowns, *self.sources, *constants, *definitions):
            if name in self._names or name in ("and", "or") or not name.isidentifier():
                raise InputError(
                    f"{excerpt(name)} cannot name an unknown or a definition: it is not a single word, "
                    "or it already names a coordinate, an unknown or a built-in. Rename it."
                )
            self._names[name] = (
                Symbol(name) if name in constants else Jet(name, (0,) * len(rounding)).symbol
            )
        self._names.setdefault("normal", tuple(normal(axis) for axis in self._space))
        self._define(definitions)

    def renew(self) -> None:
        """Forget the derivatives taken so far, so that the limit on their size counts only what is read next."""
        budget = [MOST_STEPS]
        self._along = [
            Derivation(partial(self._slope, axis), budget) for axis in range(len(self.coordinates))
        ]
        self.differentiated: list[tuple[Expr, int, str]] = []
        self.fluxes: list[tuple[Expr, int, str]] = []

    def _define(self, definitions: Mapping[str, str]) -> None:
        trees = {}
        for name, text in definitions.items():
            with reading(f"define.{name}", text):
                trees[name] = self._counted(parse_expression(text))
        needs = {
            name: sorted(
                {node.text for node in tree.walk() if node.kind == "name" and node.text in trees}
            )
            for name, tree in trees.items()
        }
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            circle = excerpt(" -> ".join(reversed(error.args[1])))
            raise InputError(
                f"The definitions {circle} go round in a circle. Give one a value."
            ) from None
        for (
            name
        ) in order:  # Sizes first, so that runaway definitions are refused before any algebra.
            with reading(f"define.{name}", definitions[name]):
                self._sizes[name] = self._size(trees[name])
        for name in order:
            with reading(f"define.{name}", definitions[name]):
                self._origin = f"define.{name}"
                self._names[name] = self._build(trees[name])

    def _counted(self, tree: Node) -> Node:
        self._text_left -= sum(1 for _ in tree.walk())
        if self._text_left < 0:
            raise InputError(
                f"the problem's expressions pass the limit of {MOST_TERMS:,} terms. Shorten them."
            )
        return tree

    def _size(self, node: Node) -> tuple[int, int]:
        """Return the number of terms and the depth with all definitions written out."""
        if node.kind == "name":
            return self._sizes.get(node.text, (1, 1))
        below = [self._size(child) for child in node.children]
        terms, depth = (
            1 + sum(size for size, _ in below),
            1 + max((deep for _, deep in below), default=0),
        )
        if terms > MOST_TERMS or depth > MOST_DEPTH:
            raise InputError(
                "with its definitions written out it is too large: the limits are "
                f"{MOST_TERMS:,} terms and {MOST_DEPTH} levels of nesting. Simplify it."
            )
        return terms, depth

    def _read(
        self, label: str, text: str, parse: Callable[[str], Node], finish: Callable[[Value], Value]
    ) -> Value:
        with reading(label, text):
            tree, self._origin = parse(text), label
            self._size(tree)
            return finish(self._build(tree))

    def expression(self, label: str, text: str) -> Expr:
        """Return the scalar that ``text`` stands for; ``label`` says where it is from."""
        return self._read(label, text, parse_expression, scalar)

    def condition(self, label: str, text: str) -> Expr:
        return self._read(label, text, parse_expression, algebra.condition)

    def equations(self, label: str, text: str) -> list[Expr]:
        """Return left - right, for each component."""
        return self._read(
            label, text, lambda text: self._counted(parse_equation(text)), algebra.entries
        )

    def _build(self, node: Node) -> Value:
        if node.kind == "number":
            return number(float(node.text))
        if node.kind == "name":
            if node.text in self._names:
                return self._names[node.text]
            hint = (
                f"It is a function: write {node.text}(...)." if node.text in self._functions else ""
            )
            raise InputError(
                f"unknown name {excerpt(node.text)}. {hint or suggest(node.text, self._names)}"
            )
        name = node.text or node.kind
        if name not in self._functions:
            hint = f"Write a product as {name}*(...)." if name in self._names else ""
            raise InputError(
                f"unknown function {excerpt(name)}. {hint or suggest(name, self._functions)}"
            )
        function, least, most = self._functions[name]
        if not least <= len(node.children) <= most:
            wanted = str(least) if least == most else f"at least {least}"
            raise InputError(
                f"{name}() takes {wanted} argument{'s' * (least > 1)}, not {len(node.children)}."
            )
        return function(*map(self._build, node.children))

    def _builtins(self) -> dict[str, tuple[Callable[..., Value], int, float]]:
        """Return each function and operator, with its least and most arguments."""
        one: dict[str, Callable[..., Value]] = {
            **{name: partial(algebra.elementary, name) for name in FUNCTIONS},
            **{
                f"arc{name}": partial(algebra.elementary, f"a{name}")
                for name in ("sin", "cos", "tan")
            },
            "ln": partial(algebra.elementary, "log"),
            "log10": lambda a: multiply(algebra.elementary("log", a), number(1 / math.log(10))),
            "erfc": lambda a: 1 - algebra.elementary("erf", a),
            "sqrt": lambda a: power(a, number(0.5)),
            "abs": _absolute,
            "sign": lambda a: Where(
                Positive(scalar(a)), S.One, Where(Positive(-a), S.NegativeOne, S.Zero)
            ),
            "grad": self._gradient,
            "div": self._divergence,
            "lap": lambda a: self._divergence(self._gradient(a)),
            "hess": lambda a: self._gradient(self._gradient(scalar(a))),
            "dn": lambda a: add(
                *(multiply(normal(k), self.derivative(a, k)) for k in self._across)
            ),
            "det": algebra.determinant,
            "trace": algebra.trace,
            "transpose": algebra.transpose,
            "-": _negated,
            "/": lambda a: power(a, S.NegativeOne),
        }
        two: dict[str, Callable[..., Value]] = {
            "atan2": partial(algebra.elementary, "atan2"),
            "dot": algebra.dot,
            "^": power,
            "=": lambda a, b: add(a, _negated(b)),
            "<": lambda a, b: Positive(scalar(b) - scalar(a)),
            ">": lambda a, b: Positive(scalar(a) - scalar(b)),
            "<=": lambda a, b: Negation(Positive(scalar(a) - scalar(b))),
            ">=": lambda a, b: Negation(Positive(scalar(b) - scalar(a))),
            "==": lambda a, b: self._equal(scalar(a) - scalar(b)),
        }
        return {
            **{name: (function, 1, 1) for name, function in one.items()},
            **{name: (function, 2, 2) for name, function in two.items()},
            "where": (algebra.where, 3, 3),
            "diff": (self._diff, 2, math.inf),
            "max": (lambda *items: reduce(algebra.larger, items), 2, MOST_ORDER),
            "min": (
                lambda *items: -reduce(algebra.larger, (-scalar(item) for item in items)),
                2,
                MOST_ORDER,
            ),
            "vector": (algebra.vector, 1, math.inf),
            "+": (add, 1, math.inf),
            "*": (multiply, 1, math.inf),
            "and": (lambda *tests: Both(*map(algebra.condition, tests)), 1, math.inf),
            "or": (algebra.either, 1, math.inf),
        }

    def _equal(self, gap: Expr) -> Expr:
        slopes = (
            _absolute(along(gap)) * error
            for along, error in zip(self._along, self._rounding, strict=True)
        )
        return Negation(Positive(_absolute(gap) - Add(*slopes)))

    def _slope(self, axis: int, symbol: Symbol) -> Expr:
        if symbol.name.startswith("normal:"):
            raise InputError(
                "dn() and the normal cannot be differentiated. Write the derivatives out with diff()."
            )
        if not (jet := Jet.of(symbol)):
            return S.One if symbol == self.coordinates[axis] else S.Zero
        if jet.field in self.sources and sum(jet.orders) >= (
            order := self.sources[jet.field].order
        ):
            limit = f"more than {order} times" if order else "as a Python function"
            raise InputError(
                f"'{jet.field}' is given by values, and cannot be differentiated {limit}. "
                "Give it as an expression, or give its derivatives as further definitions."
            )
        if sum(jet.orders) >= MOST_ORDER:
            raise InputError(f"it has a derivative of order above the limit of {MOST_ORDER}.")
        return jet.along(axis).symbol

    def derivative(self, value: Value, axis: int) -> Value:
        for entry in algebra.entries(value):
            if any(isinstance(node, Where) for node in nodes([entry])):
                self.differentiated.append((entry, axis, self._origin))
            if entry.args and jets_in([entry], self.unknowns):
                self.fluxes.append((entry, axis, self._origin))
        return each(self._along[axis], value)

    def derivatives(self, expression: Expr, orders: Sequence[int]) -> Expr:
        """Differentiate branch by branch, for uses in which a jump does no harm."""
        for along, order in zip(self._along, orders, strict=False):
            for _ in range(order):
                expression = along(expression)
        return expression

    def explicit_slope(self, expression: Expr, axis: int) -> Expr:
        """Differentiate with the unknowns held constant."""
        held = {jet.symbol for jet in jets_in([expression], self.unknowns)}
        return Derivation(lambda symbol: S.Zero if symbol in held else self._slope(axis, symbol))(
            expression
        )

    def _diff(self, value: Value, *variables: Value) -> Value:
        axes: list[int] = []
        for before, variable in zip((None, *variables), variables, strict=False):
            count = float(variable) if scalar(variable).is_Number else 0.0
            if variable in self.coordinates:
                axes.append(self.coordinates.index(variable))
            elif before in self.coordinates and count.is_integer() and count >= 1:
                axes += axes[-1:] * (min(int(count), MOST_ORDER + 1) - 1)
            else:
                names = ", ".join(symbol.name for symbol in self.coordinates)
                raise InputError(
                    f"diff() takes coordinates ({names}), each with an optional order: diff(u, x, 2)."
                )
        if len(axes) > MOST_ORDER:
            raise InputError(f"it has a derivative of order above the limit of {MOST_ORDER}.")
        return reduce(self.derivative, axes, value)

    def _gradient(self, value: Value) -> Value:
        if isinstance(value, tuple):
            return algebra.vector(*map(self._gradient, value))
        return tuple(self.derivative(value, axis) for axis in self._space)

    def _divergence(self, value: Value) -> Value:
        if algebra.shape(value)[-1:] != (len(self._space),):
            raise InputError(
                f"div() needs a vector of {len(self._space)}, and got {algebra.describe(value)}."
            )
        if isinstance(value[0], tuple):
            return tuple(map(self._divergence, value))
        return add(
            *(self.derivative(entry, axis) for entry, axis in zip(value, self._space, strict=True))
        )

    def evaluate(
        self, formula: Formula, coordinates: Floats, given: Values | None = None
    ) -> Floats:
        """Return the formula at the points. Symbols other than coordinates and sources must be ``given``."""
        values = {
            **dict(zip(self.coordinates, np.ascontiguousarray(coordinates.T), strict=False)),
            **(given or {}),
        }
        for symbol in formula.symbols.keys() - values.keys():
            if (jet := Jet.of(symbol)) and jet.field in self.sources:
                values[symbol] = self.sources[jet.field](coordinates, jet.orders)
        return formula(values, len(coordinates))
