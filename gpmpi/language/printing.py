"""Expressions written back in the language of the problem file."""

from collections.abc import Sequence
from typing import Any

from sympy import Expr, Symbol
from sympy.printing.str import StrPrinter

from gpmpi.language.formula import separate
from gpmpi.language.symbols import Jet, jets_in, nodes, substitute

_LONGEST_DATA = 12  # Distinct terms in data that is written out.
_LONGEST_EQUATION = 150  # Distinct terms. Printing repeats shared ones, so more could fill pages.


def _terms(expression: Expr) -> int:
    return sum(1 for _ in nodes([expression]))


def derivative_text(jet: Jet, coordinates: Sequence[str]) -> str:
    """Return a jet as it would be typed, such as "u" or "diff(u, x, 2, y)"."""
    steps = [
        name if order == 1 else f"{name}, {order}"
        for name, order in zip(coordinates, jet.orders, strict=False)
        if order
    ]
    name = jet.field + "'" * jet.twin
    return f"diff({name}, {', '.join(steps)})" if steps else name


class _Printer(StrPrinter):
    def __init__(self, coordinates: Sequence[str]) -> None:
        super().__init__()
        self._coordinates = coordinates

    def _print_Symbol(self, symbol: Any) -> str:
        if symbol.name.startswith("normal:"):
            axis = int(symbol.name.split(":")[-1])
            return f"dn({self._coordinates[axis]})"
        if symbol.name.startswith("source:"):
            return "(a constant that should vanish)"
        jet = Jet.of(symbol)
        return derivative_text(jet, self._coordinates) if jet else str(symbol.name)

    def _print_Float(self, number: Any) -> str:
        return f"{float(number):.6g}"

    def _print_Where(self, node: Any) -> str:
        return f"where({self.stringify(node.args, ', ')})"

    def _print_Positive(self, node: Any) -> str:
        if node.args[0].is_Symbol and node.args[0].name.startswith("region:"):
            return str(node.args[0].name.removeprefix("region:"))
        return f"{self._print(node.args[0])} > 0"

    def _print_Negation(self, node: Any) -> str:
        return f"not ({self._print(node.args[0])})"

    def _print_Both(self, node: Any) -> str:
        return self.stringify(node.args, " and ")


def equation_text(residual: Expr, unknowns: Sequence[str], coordinates: Sequence[str]) -> str:
    """Return "... = 0", with long data shown as data1(x, y), or only its size if still long."""
    variables = {jet.symbol for jet in jets_in([residual], unknowns)}
    (short,), data = separate([residual], variables)
    arguments = ", ".join(coordinates)
    shown = {
        name: value if _terms(value) <= _LONGEST_DATA else Symbol(f"data{k}({arguments})")
        for k, (name, value) in enumerate(data.items(), 1)
    }
    (short,) = substitute([short], shown)
    terms = _terms(short)
    if terms > _LONGEST_EQUATION:
        return f"(an expression of {terms:,} terms) = 0"
    return _Printer(coordinates).doprint(short).replace("**", "^") + " = 0"
