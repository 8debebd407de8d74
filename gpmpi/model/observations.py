"""Noisy measurements of an expression, read from a table. Not collective."""

from dataclasses import dataclass

import numpy as np
from sympy import Expr, Symbol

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

_FIRST_NOISE = 0.1  # Of the readings' spread: where the search for a noise starts.
_FEWEST_TO_LEARN = 5  # Readings. With fewer, a noise is not known to a factor of two.
_TIME_ROUNDING = 1e-9  # Of the run.


@dataclass(frozen=True, eq=False)
class Observed:
    """One table of [[observations]]. Every rank has all its rows, in arrays that are read-only."""

    title: str  # Its file, or else its place in the problem.
    of: str  # The expression that was measured, as the problem gives it.
    expression: Expr
    coordinates: Floats  # A row for each reading. A time that is stepped comes last.
    values: Floats
    noise: Floats  # Each row's standard deviation, or a first guess if it ``is_learnt``.
    is_learnt: bool
    jets: tuple[Jet, ...]  # What the expression reads of the unknowns.
    symbols: tuple[Symbol, ...]  # Those of the jets, then the parameters.
    formula: Formula  # The expression, then its slope in each symbol.

    @property
    def typical_noise(self) -> float:
        return float(np.sqrt(np.mean(self.noise**2)))


def _content(keys: Observations, files: Attachments) -> bytes:
    """Columns from Python are read as a file is, so that they meet the same checks."""
    if keys.file is not None:
        return files(keys.file)
    import pandas

    return pandas.DataFrame(keys.data).to_csv(index=False).encode()


def _first_noise(title: str, values: Floats) -> float:
    if len(values) < _FEWEST_TO_LEARN or not np.ptp(values):
        raise InputError(
            f"The noise of {title} cannot be learnt: that takes at least {_FEWEST_TO_LEARN} "
            "readings, which are not all equal. Give it as a number."
        )
    return _FIRST_NOISE * float(values.std())


def _read_rows(
    title: str, keys: Observations, region: Region, end: float | None, files: Attachments
) -> tuple[Floats, Floats, Floats]:
    """Return the table's coordinates, values and noise. ``end`` is that of a stepped run."""
    from gpmpi.inputs.tables import Sheet

    axes = [*region.names, *([] if end is None else ["t"])]
    names = [*axes, keys.column or keys.of]
    has_noise_column = isinstance(keys.noise, str) and keys.noise != "learn"
    if has_noise_column:
        names.append(str(keys.noise))
    sheet = Sheet(title, _content(keys, files), names, is_a_file=keys.file is not None)
    table = sheet.numbers(names)
    coordinates = table[:, : len(axes)].copy()
    values = table[:, len(axes)]
    if has_noise_column:
        noise = table[:, -1]
    elif keys.noise == "learn":
        noise = np.full(len(table), _first_noise(title, values))
    else:
        noise = np.full(len(table), keys.noise)

    def place_of(row: np.intp) -> str:
        return sheet.place_of(int(row))

    places = coordinates[:, : len(region.names)]
    is_outside = ~region.contains(places)
    if is_outside.any():
        row = is_outside.argmax()
        raise InputError(
            f"{place_of(row)}: {region.describe(places[row])} is outside the domain. "
            "Correct or remove it."
        )
    if end is not None:
        times = coordinates[:, -1]
        is_outside = (times < 0) | (times > end * (1 + _TIME_ROUNDING))
        if is_outside.any():
            row = is_outside.argmax()
            raise InputError(
                f"{place_of(row)}: t = {times[row]:g} is outside the run, which goes from 0 to "
                f"{end:g}. Raise time.end, or remove the row."
            )
        np.minimum(times, end, out=times)
    if (noise <= 0).any():
        raise InputError(
            f"{place_of(np.argmax(noise <= 0))}: {keys.noise} must be a positive standard "
            "deviation."
        )
    for array in (coordinates, values, noise):
        array.flags.writeable = False
    return coordinates, values, noise


def read_observations(
    problem: Problem, scope: Scope, region: Region, files: Attachments
) -> tuple[Observed, ...]:
    """Return the problem's tables of observations.

    Raises InputError for a bad table or expression, and for parameters, or samples of a stepped
    problem, without observations.
    """
    if problem.time and problem.solver.samples and not problem.observations:
        raise InputError(
            "Without observations, samples need the space-time form. "
            "Make t a coordinate in place of [time]."
        )
    if problem.parameters and not problem.observations:
        raise InputError(
            "[parameters] are found from [[observations]], and there are none. "
            "Add some, or use [define]."
        )
    parameters = [Symbol(name) for name in problem.parameters]
    end = problem.time.end if problem.time else None
    tables = []
    for number, keys in enumerate(problem.observations, 1):
        label = f"observations[{number}].of"
        measured = scope.expression(label, keys.of)
        refuse_normals(label, keys.of, [measured])
        jets = tuple(jet for name in problem.unknowns for jet in jets_in([measured], [name]))
        if not jets and symbols_in([measured]).isdisjoint(parameters):
            raise InputError(f"{label} involves no unknown or parameter. Correct it.")
        if any(any(jet.orders[len(region.names) :]) for jet in jets):
            raise InputError(
                f"{label} takes a time derivative. Name it as another unknown, with an equation "
                "that defines it."
            )
        title = keys.file or f"observations[{number}]"
        if sum(each.file == title for each in problem.observations) > 1:
            title += f" ({keys.column or keys.of})"
        rows = _read_rows(title, keys, region, end, files)
        symbols = (*(jet.symbol for jet in jets), *parameters)
        formula = Formula([measured, *(partial([measured], symbol)[0] for symbol in symbols)])
        is_learnt = keys.noise == "learn"
        tables.append(Observed(title, keys.of, measured, *rows, is_learnt, jets, symbols, formula))
    return tuple(tables)
