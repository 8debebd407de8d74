"""Noisy measurements of an expression, read from a table. Not collective."""

from dataclasses import dataclass

import numpy as np
from sympy import Symbol

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.region import Region
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.problem import Observations, Problem
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Jet, jets_in, symbols_in
from gpmpi.model.checks import refuse_normals


@dataclass(frozen=True, eq=False)
class Observed:
    """One table of [[observations]]. Every rank has all its rows, in arrays that are read-only."""

    file: str
    of: str  # The expression that was measured, as the problem gives it.
    coordinates: Floats  # Shape (rows, dimension).
    values: Floats
    noise: Floats  # Each row's standard deviation.
    jets: tuple[Jet, ...]  # What the expression reads of the unknowns.
    symbols: tuple[Symbol, ...]  # Those of the jets, then the parameters.
    formula: Formula  # The expression, then its slope in each symbol.


def _read_rows(
    keys: Observations, region: Region, files: Attachments
) -> tuple[Floats, Floats, Floats]:
    """Return the table's coordinates, values and noise."""
    from gpmpi.inputs.tables import Sheet

    names = [*region.names, keys.column]
    if isinstance(keys.noise, str):
        names.append(keys.noise)
    sheet = Sheet(keys.file, files(keys.file), names)
    table = sheet.numbers(names)
    dimension = len(region.names)
    coordinates = table[:, :dimension].copy()
    values = table[:, dimension]
    noise = table[:, -1] if isinstance(keys.noise, str) else np.full(len(table), keys.noise)

    outside = ~region.contains(coordinates)
    if outside.any():
        row = int(np.argmax(outside))
        raise InputError(
            f"{keys.file}, line {sheet.lines[row]}: {region.describe(coordinates[row])} is outside "
            "the domain. Correct or remove it."
        )
    if (noise <= 0).any():
        row = int(np.argmax(noise <= 0))
        raise InputError(
            f"{keys.file}, line {sheet.lines[row]}: {keys.noise} must be a positive standard "
            "deviation."
        )
    for array in (coordinates, values, noise):
        array.flags.writeable = False
    return coordinates, values, noise


def read_observations(
    problem: Problem, scope: Scope, region: Region, files: Attachments
) -> tuple[Observed, ...]:
    """Return the problem's tables of observations.

    Raises InputError for a bad table or expression, for parameters without observations, and for
    observations or samples in a problem that is stepped in time.
    """
    if problem.time and (problem.observations or problem.solver.samples):
        raise InputError(
            "Observations and samples need the space-time form. "
            "Make t a coordinate in place of [time]."
        )
    if problem.parameters and not problem.observations:
        raise InputError(
            "[parameters] are found from [[observations]], and there are none. "
            "Add some, or use [define]."
        )
    parameters = [Symbol(name) for name in problem.parameters]
    tables = []
    for number, keys in enumerate(problem.observations, 1):
        label = f"observations[{number}].of"
        measured = scope.expression(label, keys.of)
        refuse_normals(label, keys.of, [measured])
        jets = tuple(jet for name in problem.unknowns for jet in jets_in([measured], [name]))
        if not jets and symbols_in([measured]).isdisjoint(parameters):
            raise InputError(f"{label} involves no unknown or parameter. Correct it.")
        coordinates, values, noise = _read_rows(keys, region, files)
        symbols = (*(jet.symbol for jet in jets), *parameters)
        slopes = [partial([measured], symbol)[0] for symbol in symbols]
        formula = Formula([measured, *slopes])
        observed = Observed(keys.file, keys.of, coordinates, values, noise, jets, symbols, formula)
        tables.append(observed)
    return tuple(tables)
