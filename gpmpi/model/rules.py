"""The equations that hold at one kind of point, in the fewest functionals, and their slopes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sympy import Add, Expr, S, Symbol

from gpmpi.gp.kernels import Functional
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula, separate
from gpmpi.language.symbols import Jet, jets_in, substitute, symbols_in

_SAME_RATIO = 1e-14  # Ratios that differ by less were meant to be equal, and were rounded.

# The terms of some slopes: the number that multiplies each expression, in each equation.
type _Terms = dict[tuple[int, Expr], float]


class Equation(NamedTuple):
    """``residual`` = 0, from the entry ``label`` of the problem file."""

    label: str
    residual: Expr


class Variable(NamedTuple):
    """A functional of one unknown, which the residuals call ``symbol``, at one ``twin``."""

    unknown: int
    functional: Functional
    symbol: Symbol
    twin: int


class _Sum(NamedTuple):
    """Derivatives that enter every residual in fixed ratios to the first of them."""

    first: Jet
    terms: _Terms
    members: list[tuple[tuple[int, ...], float]]


def _terms(slopes: list[Expr]) -> _Terms:
    terms = {}
    for row, slope in enumerate(slopes):
        for term in Add.make_args(slope):
            number, rest = term.as_coeff_Mul()
            if number != 0:
                terms[row, rest] = float(number)
    return terms


def _ratio(terms: _Terms, lead: _Terms) -> float | None:
    if not terms or terms.keys() != lead.keys():
        return None
    first, *others = (terms[key] / lead[key] for key in terms)
    fixed = all(math.isclose(first, other, rel_tol=_SAME_RATIO) for other in others)
    return first if fixed else None


def fewest_functionals(
    residuals: list[Expr], values: Mapping[Jet, int], dimension: int
) -> tuple[list[Variable], list[Expr]]:
    """Return the functionals that the residuals read, and the residuals in terms of them.

    Derivatives on which every residual depends in a fixed ratio are one functional: -Δu + u³ reads
    u and Δu. Each of the ``values``, given with its unknown's number, is always one.
    They come in their order in z.
    """
    variables = []
    merged = {}
    for value, k in values.items():
        sums: list[_Sum] = []
        jets = [j for j in jets_in(residuals, [value.field]) if j.twin == value.twin and j != value]
        for jet in sorted(jets, key=lambda jet: (sum(jet.orders), jet.orders), reverse=True):
            terms = _terms(partial(residuals, jet.symbol))
            for earlier in sums:
                ratio = _ratio(terms, earlier.terms)
                if ratio is not None:
                    earlier.members.append((jet.orders[:dimension], ratio))
                    merged[jet.symbol] = S.Zero
                    break
            else:
                sums.append(_Sum(jet, terms, [(jet.orders[:dimension], 1.0)]))
        variables.append(Variable(k, Functional.value(dimension), value.symbol, value.twin))
        derivatives = [
            Variable(k, Functional(tuple(s.members)), s.first.symbol, value.twin) for s in sums
        ]
        variables += sorted(derivatives, key=lambda each: each.functional.rank)
    return variables, substitute(residuals, merged)


class Rule:
    """Equations F(v) = 0 in the ``variables`` v at one place, with a twin in each of the ``zones``.

    The first ``conditions`` of them are from the boundary or an interface. ``data`` gives the parts
    that do not depend on v, which are named ``data_symbols`` and were found in the entries
    ``origins``. From those, v and the unknown constants, ``residual`` gives F. ``tangent`` gives
    for each equation in turn F, its slopes in v, and its slopes in the constants. The data that the
    slopes read are the ``coefficients``. ``expressions`` has F with its data left in.
    """

    def __init__(
        self,
        conditions: Sequence[Equation],
        interior: Sequence[Equation],
        values: Mapping[Jet, int],
        constants: Sequence[Symbol],
        dimension: int,
        zones: tuple[int, ...] = (0,),
    ) -> None:
        self.zones = zones
        equations = [*conditions, *interior]
        self.conditions = len(conditions)
        self.labels = [equation.label for equation in equations]
        residuals = [equation.residual for equation in equations]
        self.variables, residuals = fewest_functionals(residuals, values, dimension)
        self.symbols = [variable.symbol for variable in self.variables]
        self.expressions = residuals

        moving = [*self.symbols, *constants]
        residuals, data = separate(residuals, set(moving))
        self.data_symbols = list(data)
        self.data_expressions = list(data.values())
        self.data = Formula(data.values())
        label_of = {
            symbol: label
            for label, residual in zip(self.labels[::-1], residuals[::-1], strict=True)
            for symbol in symbols_in([residual])
        }
        self.origins = [label_of.get(name, "") for name in data]

        self.residual = Formula(residuals)
        slopes = [partial(residuals, symbol) for symbol in moving]
        self.tangent = Formula(each for row in zip(residuals, *slopes, strict=True) for each in row)
        in_slopes = symbols_in(slope for column in slopes for slope in column)
        self.linear = not in_slopes & set(moving)
        self.coefficients = [datum for name, datum in data.items() if name in in_slopes]
