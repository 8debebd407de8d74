"""What names and operators mean in one problem: syntax trees to SymPy expressions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, Protocol

import numpy as np
from sympy import Add, Expr, S, Symbol

from gpmpi.arrays import Floats
from gpmpi.errors import InputError, excerpt, suggest
from gpmpi.language import algebra
from gpmpi.language.algebra import Value, add, each, multiply, number, power, scalar
from gpmpi.language.calculus import Budget, Derivation
from gpmpi.language.formula import FUNCTIONS, Formula, Values
from gpmpi.language.parser import Node, parse_equation, parse_expression
from gpmpi.language.symbols import (
    Both,
    Jet,
    Negation,
    Positive,
    Reduction,
    Where,
    jets_in,
    nodes,
    normal,
    symbols_in,
)

# In an expression with its definitions written out, which can double it at every line; and in all
# the text of a problem.
MOST_TERMS = 100_000
MOST_DEPTH = 100  # Likewise written out. SymPy recurses through every level.
MOST_ORDER = 8  # Of a derivative.
_MOST_COMPARED = 8  # By max() and min(), where each further argument repeats all before it.
_OVER_A_PART = ("integral", "mean", "maximum", "minimum")
_INSTEAD = {
    **dict.fromkeys(("average", "avg"), "An output's average is mean()."),
    **dict.fromkeys(("integrate", "sum"), "An output's total is integral()."),
    **dict.fromkeys(("norm", "length", "mag"), "A vector's length is sqrt(dot(U, U))."),
}
_USAGE = {
    "max": "The largest value over the domain is maximum().",
    "min": "The least value over the domain is minimum().",
    "at": "Write the point as a list: at(u, [0.1, 0.2]).",
}
_ORDER_TOO_HIGH = f"it has a derivative of order above the limit of {MOST_ORDER}."


class Rows(Protocol):
    """The values that a source was given at, over its axes."""

    @property
    def count(self) -> int:
        """How many there are."""

    def part(self, rows: slice) -> tuple[Floats, Floats, Floats]:
        """Return their places, values and volumes, the last up to a factor."""


class Source(Protocol):
    """Data that is given by values and not by a formula."""

    axes: list[int]  # The coordinates that it may depend on.
    order: int  # Of its highest derivatives.
    times: Floats | None  # Those of its rows, if it is a table in a time that is stepped.
    rows: Rows | None  # If it is a table or an array over space alone.

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        """Return, at each point, the derivative of these orders in the coordinates."""


class _Size(NamedTuple):
    terms: int
    depth: int


class _Builtin(NamedTuple):
    """A function or an operator, with its least and most arguments."""

    function: Callable[..., Value]
    least: int
    most: float


@contextmanager
def reading(label: str, text: str) -> Iterator[None]:
    """Begin any InputError from the block with the expression's ``label`` and ``text``."""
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


def _sign(value: Value) -> Expr:
    is_positive = Positive(scalar(value))
    return Where(is_positive, S.One, Where(Positive(-value), S.NegativeOne, S.Zero))


def _greater(a: Value, b: Value) -> Expr:
    return Positive(scalar(a) - scalar(b))


def _largest(*items: Value) -> Expr:
    return reduce(algebra.larger, items)


def _smallest(*items: Value) -> Expr:
    return -reduce(algebra.larger, (-scalar(item) for item in items))


def _in_order_of_need(trees: dict[str, Node]) -> list[str]:
    """Return the names of the definitions, each after those that it reads."""
    needs = {}
    for name, tree in trees.items():
        read = {node.text for node in tree.walk() if node.kind == "name"}
        needs[name] = sorted(other for other in read if other in trees)
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        circle = excerpt(" -> ".join(reversed(error.args[1])))
        raise InputError(
            f"The definitions {circle} go round in a circle. Give one a value."
        ) from None


class Scope:
    """The coordinates, unknowns, constants and definitions of a problem. Nothing is collective.

    ``rounding`` maps each coordinate to the error that ``==`` forgives in it. A coordinate named t
    is time: grad, div, lap and hess leave it out. If it is ``stepped``, it must come last.

    ``differentiated`` collects (expression, axis, origin) for each derivative of something with
    branches, which must not jump along that axis, and ``fluxes`` likewise for each derivative of
    something made of unknowns.

    ``reductions`` says what the symbol for each integral and its kin stands for, inner ones first.

    Text that cannot be read, here or in a method, raises InputError saying where it is from.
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
        self.unknowns = tuple(unknowns)
        self.sources = dict(sources or {})
        self._rounding = list(rounding.values())
        self._space = [axis for axis, name in enumerate(rounding) if name != "t"] or [0]
        # When t is stepped, the boundary has no normal in it.
        self._across = range(len(rounding) - 1 if stepped else len(rounding))
        self.renew()
        self._names: dict[str, Value] = {"pi": number(math.pi)}
        self._names |= {symbol.name: symbol for symbol in self.coordinates}
        self._sizes: dict[str, _Size] = {}
        self.reductions: dict[Symbol, Reduction] = {}
        self._origin = ""  # The label of the text being read.
        self._text_left = MOST_TERMS
        self._functions = self._builtins()
        definitions = definitions or {}
        for name in (*unknowns, *self.sources, *constants, *definitions):
            if name in self._names or name in ("and", "or") or not name.isidentifier():
                raise InputError(
                    f"{excerpt(name)} cannot name an unknown or a definition: "
                    "it is not a single word, "
                    "or it already names a coordinate, an unknown or a built-in. Rename it."
                )
            if name in constants:
                self._names[name] = Symbol(name)
            else:
                self._names[name] = Jet(name, (0,) * len(rounding)).symbol
        self._names.setdefault("normal", tuple(normal(axis) for axis in self._space))
        self._define(definitions)

    def renew(self) -> None:
        """Forget the derivatives so far, so that their limit counts only what is read next."""
        budget = Budget()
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
        order = _in_order_of_need(trees)
        self._definitions = {name: trees[name] for name in order}
        # Sizes first, so that runaway definitions are refused before any algebra.
        for name in order:
            with reading(f"define.{name}", definitions[name]):
                self._sizes[name] = self._size(trees[name])
        for name in order:
            with reading(f"define.{name}", definitions[name]):
                self._origin = f"define.{name}"
                self._names[name] = self._build(trees[name])

    def _counted(self, tree: Node) -> Node:
        """Return the tree, once its terms are counted towards the limit for the whole problem."""
        self._text_left -= sum(1 for _ in tree.walk())
        if self._text_left < 0:
            raise InputError(
                f"the problem's expressions pass the limit of {MOST_TERMS:,} terms. Shorten them."
            )
        return tree

    def _size(self, node: Node) -> _Size:
        """Return the size with all definitions written out, which must be within the limits."""
        if node.kind == "name":
            return self._sizes.get(node.text, _Size(1, 1))
        below = [self._size(child) for child in node.children]
        terms = 1 + sum(size.terms for size in below)
        depth = 1 + max((size.depth for size in below), default=0)
        if terms > MOST_TERMS or depth > MOST_DEPTH:
            raise InputError(
                "with its definitions written out it is too large: the limits are "
                f"{MOST_TERMS:,} terms and {MOST_DEPTH} levels of nesting. Simplify it."
            )
        return _Size(terms, depth)

    def _read(
        self,
        label: str,
        text: str,
        parse: Callable[[str], Node],
        finish: Callable[[Value], Value],
        reduces: bool = False,
    ) -> Value:
        with reading(label, text):
            tree = parse(text)
            self._origin = label
            self._size(tree)
            value = self._build(tree)
            if not reduces and symbols_in(algebra.entries(value)) & self.reductions.keys():
                raise InputError(
                    "integral(), mean(), maximum(), minimum() and at() give outputs of a solution, "
                    "and cannot stand here. Use them in [outputs]."
                )
            return finish(value)

    def output(self, label: str, text: str, earlier: Mapping[str, Value]) -> Value:
        """Return what ``text`` stands for. It may hold reductions, and name ``earlier`` outputs."""
        names = self._names
        self._names = {**earlier, **names}
        try:
            return self._read(label, text, parse_expression, algebra.numeric, reduces=True)
        finally:
            self._names = names

    def tensor(self, label: str, text: str) -> Value:
        """Return the scalar, vector or matrix that ``text`` stands for."""
        return self._read(label, text, parse_expression, algebra.numeric)

    def expression(self, label: str, text: str) -> Expr:
        """Return the scalar that ``text`` stands for; ``label`` says where it is from."""
        return self._read(label, text, parse_expression, scalar)

    def condition(self, label: str, text: str) -> Expr:
        """Return the condition that ``text`` stands for; ``label`` says where it is from."""
        return self._read(label, text, parse_expression, algebra.condition)

    def equations(self, label: str, text: str) -> list[Expr]:
        """Return left - right for each component of the equation ``text``, row by row."""

        def parse(text: str) -> Node:
            return self._counted(parse_equation(text))

        return self._read(label, text, parse, algebra.entries)

    def _named(self, name: str) -> Value:
        if name in self._names:
            return self._names[name]
        if name in self._functions:
            hint = f"It is a function: write {name}(...)."
        else:
            hint = suggest(name, self._names)
        raise InputError(f"unknown name {excerpt(name)}. {hint}")

    def _function(self, name: str, argument_count: int) -> Callable[..., Value]:
        if name not in self._functions:
            if name in self._names:
                hint = f"Write a product as {name}*(...)."
            else:
                hint = _INSTEAD.get(name.lower()) or suggest(name, self._functions)
            raise InputError(f"unknown function {excerpt(name)}. {hint}")
        function, least, most = self._functions[name]
        if not least <= argument_count <= most:
            bound = least if argument_count < least else most
            side = "" if least == most else "at least " if argument_count < least else "at most "
            noun = "arguments" if bound > 1 else "argument"
            message = f"{name}() takes {side}{bound} {noun}, not {argument_count}."
            raise InputError(f"{message} {_USAGE.get(name, '')}".rstrip())
        return function

    def _build(self, node: Node) -> Value:
        if node.kind == "number":
            return number(float(node.text))
        if node.kind == "name":
            return self._named(node.text)
        function = self._function(node.text or node.kind, len(node.children))
        if node.text in _OVER_A_PART and len(node.children) == 2:
            of, part = node.children
            if part.kind != "name":
                raise InputError(f"{node.text}() takes the name of a part as its second argument.")
            return function(self._build(of), part.text)
        return function(*map(self._build, node.children))

    def _builtins(self) -> dict[str, _Builtin]:
        """Return each function and operator by its name."""
        unary: dict[str, Callable[..., Value]] = {
            **{name: partial(algebra.elementary, name) for name in FUNCTIONS},
            "arcsin": partial(algebra.elementary, "asin"),
            "arccos": partial(algebra.elementary, "acos"),
            "arctan": partial(algebra.elementary, "atan"),
            "ln": partial(algebra.elementary, "log"),
            "log10": lambda a: multiply(algebra.elementary("log", a), number(1 / math.log(10))),
            "erfc": lambda a: 1 - algebra.elementary("erf", a),
            "sqrt": lambda a: power(a, number(0.5)),
            "abs": _absolute,
            "sign": _sign,
            "grad": self._gradient,
            "div": self._divergence,
            "lap": lambda a: self._divergence(self._gradient(a)),
            "hess": lambda a: self._gradient(self._gradient(scalar(a))),
            "dn": self._normal_derivative,
            "det": algebra.determinant,
            "trace": algebra.trace,
            "transpose": algebra.transpose,
            "-": _negated,
            "/": lambda a: power(a, S.NegativeOne),
        }
        binary: dict[str, Callable[..., Value]] = {
            "atan2": partial(algebra.elementary, "atan2"),
            "dot": algebra.dot,
            "^": power,
            "=": lambda a, b: add(a, _negated(b)),
            "<": lambda a, b: _greater(b, a),
            ">": _greater,
            "<=": lambda a, b: Negation(_greater(a, b)),
            ">=": lambda a, b: Negation(_greater(b, a)),
            "==": lambda a, b: self._vanishes(scalar(a) - scalar(b)),
        }
        return {
            **{name: _Builtin(function, 1, 1) for name, function in unary.items()},
            **{name: _Builtin(function, 2, 2) for name, function in binary.items()},
            **{kind: _Builtin(partial(self._reduced, kind), 1, 2) for kind in _OVER_A_PART},
            "at": _Builtin(self._at, 2, 2),
            "[]": _Builtin(self._component, 2, math.inf),
            "where": _Builtin(algebra.where, 3, 3),
            "diff": _Builtin(self._diff, 2, math.inf),
            "max": _Builtin(_largest, 2, _MOST_COMPARED),
            "min": _Builtin(_smallest, 2, _MOST_COMPARED),
            "vector": _Builtin(algebra.vector, 1, math.inf),
            "+": _Builtin(add, 1, math.inf),
            "*": _Builtin(multiply, 1, math.inf),
            "and": _Builtin(lambda *tests: Both(*map(algebra.condition, tests)), 1, math.inf),
            "or": _Builtin(algebra.either, 1, math.inf),
        }

    def _component(self, value: Value, *axes: Value) -> Value:
        along = [self.coordinates[axis] for axis in self._space]
        for axis in axes:
            if axis not in along:
                names = ", ".join(symbol.name for symbol in along)
                raise InputError(
                    f"components go by the coordinates ({names}), as in U[{along[0]}]."
                )
            if algebra.shape(value)[:1] != (len(along),):
                raise InputError(
                    f"{algebra.describe(value)} has no component [{axis}]. Only a vector of "
                    f"{len(along)} or a matrix has."
                )
            value = value[along.index(axis)]
        return value

    def _reduced(
        self, kind: str, value: Value, part: str | None = None, place: tuple[float, ...] = ()
    ) -> Value:
        def named(entry: Expr) -> Symbol:
            reduction = Reduction(kind, entry, part, place)
            known = {each: symbol for symbol, each in self.reductions.items()}
            symbol = known.get(reduction, Symbol(f"reduction:{len(known)}"))
            self.reductions[symbol] = reduction
            return symbol

        return each(named, value)

    def _at(self, value: Value, point: Value) -> Value:
        place = algebra.entries(point)
        if len(place) != len(self._across) or not all(x.is_Number for x in place):
            names = ", ".join(self.coordinates[axis].name for axis in self._across)
            raise InputError(f"at() takes a point with a number for each coordinate: [{names}].")
        return self._reduced("at", value, None, tuple(map(float, place)))

    def _vanishes(self, gap: Expr) -> Expr:
        """Return the condition that rounding in the coordinates could account for the gap."""
        allowances = (
            _absolute(along(gap)) * error
            for along, error in zip(self._along, self._rounding, strict=True)
        )
        return Negation(Positive(_absolute(gap) - Add(*allowances)))

    def _slope(self, axis: int, symbol: Symbol) -> Expr:
        """Return the derivative of one symbol along an axis."""
        if symbol.name.startswith("normal:"):
            raise InputError(
                "dn() and the normal cannot be differentiated. "
                "Write the derivatives out with diff()."
            )
        jet = Jet.of(symbol)
        if jet is None:
            return S.One if symbol == self.coordinates[axis] else S.Zero
        source = self.sources.get(jet.field)
        if source is not None and sum(jet.orders) >= source.order:
            limit = f"more than {source.order} times" if source.order else "as a Python function"
            raise InputError(
                f"'{jet.field}' is given by values, and cannot be differentiated {limit}. "
                "Give it as an expression, or give its derivatives as further definitions."
            )
        if sum(jet.orders) >= MOST_ORDER:
            raise InputError(_ORDER_TOO_HIGH)
        return jet.along(axis).symbol

    def derivative(self, value: Value, axis: int) -> Value:
        """Differentiate each entry along an axis, and note those that must not jump."""
        for entry in algebra.entries(value):
            if any(isinstance(node, Where) for node in nodes([entry])):
                self.differentiated.append((entry, axis, self._origin))
            if entry.args and jets_in([entry], self.unknowns):
                self.fluxes.append((entry, axis, self._origin))
        return each(self._along[axis], value)

    def derivatives(self, expression: Expr, orders: Sequence[int]) -> Expr:
        """Differentiate ``orders[k]`` times along each axis k, where a jump does no harm."""
        for along, order in zip(self._along, orders, strict=False):
            for _ in range(order):
                expression = along(expression)
        return expression

    def explicit_slope(self, expression: Expr, axis: int) -> Expr:
        """Differentiate along an axis with the unknowns held constant."""
        held = {jet.symbol for jet in jets_in([expression], self.unknowns)}

        def rule(symbol: Symbol) -> Expr:
            return S.Zero if symbol in held else self._slope(axis, symbol)

        return Derivation(rule)(expression)

    def _diff(self, value: Value, *variables: Value) -> Value:
        """Differentiate by each coordinate in turn, as often as a number after it says."""
        axes: list[int] = []
        previous = None
        for variable in variables:
            count = float(variable) if scalar(variable).is_Number else 0.0
            if variable in self.coordinates:
                axes.append(self.coordinates.index(variable))
            elif previous in self.coordinates and count.is_integer() and count >= 1:
                order = min(int(count), MOST_ORDER + 1)  # Any more would be refused as well.
                axes += [axes[-1]] * (order - 1)
            else:
                names = ", ".join(symbol.name for symbol in self.coordinates)
                raise InputError(
                    f"diff() takes coordinates ({names}), each with an optional order: "
                    "diff(u, x, 2)."
                )
            previous = variable
        if len(axes) > MOST_ORDER:
            raise InputError(_ORDER_TOO_HIGH)
        return reduce(self.derivative, axes, value)

    def _normal_derivative(self, value: Value) -> Value:
        terms = [multiply(normal(axis), self.derivative(value, axis)) for axis in self._across]
        return add(*terms)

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
        pairs = zip(value, self._space, strict=True)
        return add(*(self.derivative(entry, axis) for entry, axis in pairs))

    def evaluate(
        self, formula: Formula, coordinates: Floats, given: Values | None = None
    ) -> Floats:
        """Return the formula at (n, d) points, shape (n, expressions).

        Symbols other than the first d coordinates and the sources must be ``given``.
        """
        columns = np.ascontiguousarray(coordinates.T)
        values = dict(zip(self.coordinates, columns, strict=False))
        values.update(given or {})
        for symbol in formula.symbols.keys() - values.keys():
            jet = Jet.of(symbol)
            if jet and jet.field in self.sources:
                values[symbol] = self.sources[jet.field](coordinates, jet.orders)
        return formula(values, len(coordinates))
