"""The equations that hold at one kind of point, written in the fewest functionals, and their derivatives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sympy import Add, Expr, S, Symbol

from gpmpi.gp.kernels import Functional
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula, separate
from gpmpi.language.symbols import Jet, jets_in, substitute, symbols_in


class Equation(NamedTuple):
    """``residual`` = 0, from the entry ``label`` of the problem file."""

    label: str
    residual: Expr


class Variable(NamedTuple):
    unknown: int
    functional: Functional
    symbol: Symbol


def _terms(slopes: list[Expr]) -> dict[tuple[int, Expr], float]:
    pairs = (
        (row, term.as_coeff_Mul())
        for row, slope in enumerate(slopes)
        for term in Add.make_args(slope)
    )
    return {(row, rest): float(constant) for row, (constant, rest) in pairs if constant != 0}


def _ratio(
    terms: dict[tuple[int, Expr], float], lead: dict[tuple[int, Expr], float]
) -> float | None:
    if not terms or terms.keys() != lead.keys():
        return None
    first, *others = (terms[key] / lead[key] for key in terms)
    return first if all(math.isclose(first, other, rel_tol=1e-14) for other in others) else None


def fewest_functionals(
    residuals: list[Expr], values: Sequence[Jet], dimension: int
) -> tuple[list[Variable], list[Expr]]:
    """Return the functionals that the residuals read, and the residuals in terms of them.

    Derivatives on which every residual depends in a fixed ratio are one functional: -Δu + u³ reads
    u and Δu. The cost of a column grows with the cube of their number. Each value is always one.
    """
    variables, merged = [], {}
    for k, value in enumerate(values):
        variables.append(Variable(k, Functional.value(dimension), value.symbol))
        sums: list[
            tuple[Jet, dict[tuple[int, Expr], float], list[tuple[tuple[int, ...], float]]]
        ] = []
        jets = [jet for jet in jets_in(residuals, [value.field]) if jet != value]
        for jet in sorted(jets, key=lambda jet: (sum(jet.orders), jet.orders), reverse=True):
            terms = _terms(partial(residuals, jet.symbol))
            for _, lead, members in sums:
                if (ratio := _ratio(terms, lead)) is not None:
                    members.append((jet.orders[:dimension], ratio))
                    merged[jet.symbol] = S.Zero
                    break
            else:
                sums.append((jet, terms, [(jet.orders[:dimension], 1.0)]))
        variables += [
            Variable(k, Functional(tuple(members)), jet.symbol) for jet, _, members in sums
        ]
    return variables, substitute(residuals, merged)


class Rule:
    """Equations F(v) = 0 in the ``variables`` v at one point; the first ``conditions`` are from the boundary.

    ``data`` gives the parts that do not depend on v, named ``data_symbols`` and found in the entries
    ``origins``. From those and v, ``residual`` gives F and ``jacobian`` gives ∂F/∂v, row by row. The
    unknown ``constants`` count as the last of v.
    """

    def __init__(
        self,
        conditions: Sequence[Equation],
        interior: Sequence[Equation],
        values: Sequence[Jet],
        constants: Sequence[Symbol],
        dimension: int,
    ) -> None:
        equations, self.conditions = [*conditions, *interior], len(conditions)
        self.labels = [equation.label for equation in equations]
        self.variables, residuals = fewest_functionals(
            [e.residual for e in equations], values, dimension
        )
        self.symbols = [*(variable.symbol for variable in self.variables), *constants]
        moving = set(self.symbols)
        residuals, data = separate(residuals, moving)
        columns = [partial(residuals, symbol) for symbol in self.symbols]
        slopes = [slope for row in zip(*columns, strict=True) for slope in row]
        self.data_symbols, self.data = list(data), Formula(data.values())
        self.residual, self.jacobian = Formula(residuals), Formula(slopes)
        self.origins = [
            next(
                (
                    e.label
                    for e, r in zip(equations, residuals, strict=True)
                    if name in symbols_in([r])
                ),
                "",
            )
            for name in data
        ]
        self.linear = not symbols_in(slopes) & moving
