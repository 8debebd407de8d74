"""Noisy measurements of an expression, read from a table. Not collective."""

from collections.abc import Sequence

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.region import Files, Region
from gpmpi.inputs.problem import Observations
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import jets_in


class Observed:
    """``formula`` gives the expression, then its slopes in ``jets`` and in the ``constants``."""

    def __init__(
        self,
        keys: Observations,
        of: Expr,
        unknowns: Sequence[str],
        constants: list[Symbol],
        region: Region,
        files: Files,
    ) -> None:
        from gpmpi.inputs.tables import Sheet

        names = [*region.names, keys.column, *([keys.noise] if isinstance(keys.noise, str) else [])]
        sheet, d = Sheet(keys.file, files(keys.file), names), len(region.names)
        table = sheet.numbers(names)
        self.file, self.coordinates, self.values = keys.file, table[:, :d].copy(), table[:, d]
        self.of = keys.of
        self.noise: Floats = (
            table[:, -1] if isinstance(keys.noise, str) else np.full(len(table), keys.noise)
        )
        for row in np.flatnonzero(~region.contains(self.coordinates))[:1]:
            where = region.describe(self.coordinates[row])
            raise InputError(
                f"{keys.file}, line {sheet.lines[row]}: {where} is outside the domain. Correct or remove it."
            )
        for row in np.flatnonzero(self.noise <= 0)[:1]:
            raise InputError(
                f"{keys.file}, line {sheet.lines[row]}: {keys.noise} must be a positive standard deviation."
            )
        self.jets = [jet for name in unknowns for jet in jets_in([of], [name])]
        self.symbols = [*(jet.symbol for jet in self.jets), *constants]
        self.formula = Formula([of, *(partial([of], symbol)[0] for symbol in self.symbols)])
