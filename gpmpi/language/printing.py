"""Expressions written back in the language of the problem file."""

from collections.abc import Sequence
from typing import Any

from sympy import Expr, Symbol
from sympy.printing.str import StrPrinter

from gpmpi.language.formula import separate
from gpmpi.language.symbols import Jet, jets_in, nodes, substitute

_LONGEST_DATA = 12  # Distinct terms in data that is written out.


def derivative_text(jet: Jet, coordinates: Sequence[str]) -> str:
    steps = [
        name if order == 1 else f"{name}, {order}"
        for name, order in zip(coordinates, jet.orders, strict=False)
        if order
    ]
    return f"diff({jet.field}, {', '.join(steps)})" if steps else jet.field


class _Printer(StrPrinter):
    def __init__(self, coordinates: Sequence[str]) -> None:
        super().__init__()
        self._coordinates = coordinates

    def _print_Symbol(self, symbol: Any) -> str:
        if symbol.name.startswith("normal:"):
            return f"dn({self._coordinates[int(symbol.name.split(':')[-1])]})"
        if symbol.name.startswith("source:"):
            return "(a constant that should vanish)"
        return (
            derivative_text(jet, self._coordinates) if (jet := Jet.of(symbol)) else str(symbol.name)
        )

    def _print_Float(self, number: Any) -> str:
        return f"{float(number):.6g}"

    def _print_Where(self, node: Any) -> str:
        return f"where({self.stringify(node.args, ', ')})"

    def _print_Positive(self, node: Any) -> str:
        return f"{self._print(node.args[0])} > 0"

    def _print_Negation(self, node: Any) -> str:
        return f"not ({self._print(node.args[0])})"

    def _print_Both(self, node: Any) -> str:
        return self.stringify(node.args, " and ")


def equation_text(residual: Expr, unknowns: Sequence[str], coordinates: Sequence[str]) -> str:
    """Return "... = 0", with long data shown as data(x, y), and cut off if it is still long."""
    (short,), data = separate([residual], {jet.symbol for jet in jets_in([residual], unknowns)})
    label = f"({', '.join(coordinates)})"
    shown = {
        name: value
        if sum(1 for _ in nodes([value])) <= _LONGEST_DATA
        else Symbol(f"data{k}{label}")
        for k, (name, value) in enumerate(data.items(), 1)
    }
    (short,) = substitute([short], shown)
    if (terms := sum(1 for _ in nodes([short]))) > 150:
        return f"(an expression of {terms:,} terms) = 0"
    return _Printer(coordinates).doprint(short).replace("**", "^") + " = 0"
