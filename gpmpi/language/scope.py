"""What names and operators mean in one problem: syntax trees to SymPy expressions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

import numpy as np
from sympy import Add, Expr, S, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError, excerpt, suggest
from gpmpi.language import algebra
from gpmpi.language.algebra import Value, add, each, multiply, number, scalar
from gpmpi.language.builtins import BUILTINS, Builtin, absolute
from gpmpi.language.calculus import Budget, Derivation
from gpmpi.language.data import Source
from gpmpi.language.definitions import Definitions, reading
from gpmpi.language.formula import Formula, Values
from gpmpi.language.parser import Node, parse_equation, parse_expression
from gpmpi.language.symbols import (
    Both,
    Delta,
    Jet,
    Negation,
    Positive,
    Reduction,
    Side,
    Where,
    jets_in,
    nodes,
    normal,
    region_symbol,
    symbols_in,
)

MOST_ORDER = 8  # Of a derivative.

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
_MISPLACED = {
    Reduction: (
        "integral(), mean(), maximum(), minimum() and at() give outputs of a solution, "
        "and cannot stand here. Use them in [outputs]."
    ),
    Side: "jump() and side() have a meaning only on an interface. Use them in [interfaces].",
    Delta: (
        "delta() can stand only in an equation or a boundary condition. "
        "Elsewhere write a narrow peak, such as a Gaussian."
    ),
}
_ORDER_TOO_HIGH = f"it has a derivative of order above the limit of {MOST_ORDER}."


class Scope:
    """The coordinates, unknowns, constants and definitions of a problem. Nothing is collective.

    ``rounding`` maps each coordinate to the error that ``==`` forgives in it. A coordinate named t
    is time: grad, div, lap and hess leave it out. If it is ``stepped``, it must come last.

    ``differentiated`` collects (expression, axis, origin) for each derivative of something with
    branches, which must not jump along that axis, and ``fluxes`` likewise for each derivative of
    something made of unknowns. What is in ``unbroken`` may not even jump at an interface.

    ``reductions`` says what the symbol for each integral and its kin stands for, inner ones first.
    The name of each of the ``regions`` is a condition. To evaluate one, its test must be put into
    the attribute of that name.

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
        regions: Sequence[str] = (),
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
        self.known_parts: Mapping[str, Expr] = {}
        self.regions: dict[str, Callable[[Floats], Flags]] = {}
        self.reductions: dict[Symbol, Reduction] = {}
        self._origin = ""  # The label of the text being read.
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
        for name in regions:
            self._names.setdefault(name, Positive(region_symbol(name)))
        self._in_space = {*(self.coordinates[k] for k in self._space), *map(region_symbol, regions)}
        self._definitions = Definitions(definitions)
        for name, tree in self._definitions.trees.items():
            with reading(f"define.{name}", definitions[name]):
                self._origin = f"define.{name}"
                self._names[name] = self._build(tree)

    def renew(self) -> None:
        """Forget the derivatives so far, so that their limit counts only what is read next."""
        budget = Budget()
        self._along = [
            Derivation(partial(self._slope, axis), budget) for axis in range(len(self.coordinates))
        ]
        self.differentiated: list[tuple[Expr, int, str]] = []
        self.unbroken: list[tuple[Expr, int, str]] = []
        self.fluxes: list[tuple[Expr, int, str]] = []

    def _rename(self, known_parts: Mapping[str, Expr]) -> None:
        """Let each unknown's name stand for its field plus its known part, in definitions too."""
        for name in self.unknowns:
            field = Jet(name, (0,) * len(self.coordinates)).symbol
            self._names[name] = field + known_parts.get(name, S.Zero)
        for name, tree in self._definitions.trees.items():
            self._names[name] = self._build(tree)

    def may_jump(self, expressions: list[Expr]) -> bool:
        """Tell whether they read an unknown, or have a branch that depends on the place."""
        tests = [node.args[0] for node in nodes(expressions) if isinstance(node, Where)]
        return bool(jets_in(expressions, self.unknowns) or symbols_in(tests) & self._in_space)

    def take_out(self, known_parts: Mapping[str, Expr]) -> None:
        """From now on, let the fields be what is left of the unknowns without these parts."""
        self.known_parts = known_parts
        if known_parts:
            self._rename(known_parts)

    def _read(
        self,
        label: str,
        text: str,
        parse: Callable[[str], Node],
        finish: Callable[[Value], Value],
        allowed: Iterable[type] = (),
    ) -> Value:
        with reading(label, text):
            tree = parse(text)
            self._origin = label
            self._definitions.size(tree)
            value = self._build(tree)
            read = list(nodes(algebra.entries(value)))
            kinds = {Reduction if node in self.reductions else type(node) for node in read}
            for kind, message in _MISPLACED.items():
                if kind in kinds and kind not in allowed:
                    raise InputError(message)
            return finish(value)

    def output(self, label: str, text: str, earlier: Mapping[str, Value]) -> Value:
        """Return what ``text`` stands for. It may hold reductions, and name ``earlier`` outputs."""
        names = self._names
        self._names = {**earlier, **names}
        try:
            return self._read(label, text, parse_expression, algebra.numeric, (Reduction, Side))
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

    def equations(self, label: str, text: str, allowed: Iterable[type] = ()) -> list[Expr]:
        """Return left - right for each component of the equation ``text``, row by row.

        It may hold a ``Side`` or a ``Delta`` only if that is ``allowed``.
        """

        def parse(text: str) -> Node:
            return self._definitions.counted(parse_equation(text))

        return self._read(label, text, parse, algebra.entries, allowed)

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
        if node.text in (*_OVER_A_PART, "side") and len(node.children) == 2:
            of, part = node.children
            if part.kind != "name":
                noun = "region" if node.text == "side" else "part"
                raise InputError(
                    f"{node.text}() takes the name of a {noun} as its second argument."
                )
            return function(self._build(of), part.text)
        return function(*map(self._build, node.children))

    def _builtins(self) -> dict[str, Builtin]:
        """Return each function and operator by its name."""
        return BUILTINS | {
            **{kind: Builtin(partial(self._reduced, kind), 1, 2) for kind in _OVER_A_PART},
            "at": Builtin(self._at, 2, 2),
            "grad": Builtin(self._gradient, 1, 1),
            "div": Builtin(self._divergence, 1, 1),
            "lap": Builtin(lambda a: self._divergence(self._gradient(a)), 1, 1),
            "hess": Builtin(lambda a: self._gradient(self._gradient(scalar(a))), 1, 1),
            "dn": Builtin(self._normal_derivative, 1, 1),
            "diff": Builtin(self._diff, 2, math.inf),
            "delta": Builtin(lambda *gaps: Delta(*map(scalar, gaps)), 1, len(self._space)),
            "[]": Builtin(self._component, 2, math.inf),
            "==": Builtin(lambda a, b: self._vanishes(scalar(a) - scalar(b)), 2, 2),
            "and": Builtin(self._both, 1, math.inf),
            "or": Builtin(self._either, 1, math.inf),
        }

    def is_in_space(self, expression: Expr) -> bool:
        """Tell whether an expression reads nothing but regions and the coordinates of space."""
        return symbols_in([expression]) <= self._in_space

    def _both(self, *values: Value) -> Expr:
        """Keep the tests of place together, since they make a shape: a heater that switches on."""
        tests = [algebra.condition(value) for value in values]
        places = [test for test in tests if self.is_in_space(test)]
        if 1 < len(places) < len(tests):
            return Both(Both(*places), *(test for test in tests if test not in places))
        return Both(*tests)

    def _either(self, *values: Value) -> Expr:
        return Negation(self._both(*(Negation(algebra.condition(value)) for value in values)))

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
            absolute(along(gap)) * error
            for along, error in zip(self._along, self._rounding, strict=True)
        )
        return Negation(Positive(absolute(gap) - Add(*allowances)))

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
        if source is not None and axis not in source.axes:
            return S.Zero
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
            kinds = set(map(type, nodes([entry])))
            if kinds & {Side, Delta}:
                raise InputError(
                    "jump(), side() and delta() cannot be differentiated. Write jump(dn(u)) and "
                    "not dn(jump(u)), and a dipole as two sources."
                )
            if Where in kinds:
                self.differentiated.append((entry, axis, self._origin))
            if entry.args and jets_in([entry], self.unknowns) and not self.known_parts:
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
        for name, holds in self.regions.items():
            if region_symbol(name) in formula.symbols:
                values[region_symbol(name)] = holds(coordinates[:, : len(self._across)]) * 1.0
        return formula(values, len(coordinates))
