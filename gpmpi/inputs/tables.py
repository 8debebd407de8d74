"""Columns of numbers from CSV files, as people and spreadsheets save them."""

import io
import re
from collections.abc import Sequence

import numpy as np
import pandas

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError, excerpt

_HEADER_WITHIN = 30  # Lines; titles and notes may come first.
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def _plain(name: str) -> str:
    return re.sub(r"[\s_\"]+", " ", name).strip().casefold()


def _header(file: str, text: str, names: Sequence[str]) -> tuple[int, str]:
    """Return how many lines precede the one that holds all the names, and its separator."""
    lines = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    cells = [{_plain(cell) for cell in re.split("[,;\t]", line)} for line in lines]
    best = max(
        range(len(lines)),
        key=lambda k: (sum(_plain(name) in cells[k] for name in names), bool(lines[k]), -k),
    )
    if missing := [name for name in names if _plain(name) not in cells[best]]:
        raise InputError(
            f"{file} has no column {', '.join(map(repr, missing))}: line {best + 1} reads {excerpt(lines[best])}. "
            "Name the columns in a header row, separated by commas, semicolons or tabs."
        )
    return best, max(",;\t", key=re.sub('"[^"]*"', "", lines[best]).count)


def _position(file: str, header: list[str], name: str) -> int:
    exact = [k for k, cell in enumerate(header) if cell.strip() == name]
    found = exact or [k for k, cell in enumerate(header) if _plain(cell) == _plain(name)]
    if len(found) != 1:
        raise InputError(
            f"{file} has {len(found)} columns named {name!r}{', so it is ambiguous' * bool(found)}. Give one."
        )
    return found[0]


def _numbers(
    file: str, cells: pandas.DataFrame, names: Sequence[str], lines: Ints, separator: str
) -> Floats:
    flat = pandas.Series(cells.to_numpy().ravel(), dtype=str).str.replace("−", "-")
    commas = flat[flat.str.contains(",")]
    # A comma is a decimal sign if no value has a point, unless every one might as well mark thousands.
    thousands = separator != ";" and commas.str.fullmatch(r"-?[1-9][0-9]{0,2},[0-9]{3}").all()
    if len(commas) and not thousands and not flat.str.contains(".", regex=False).any():
        flat = flat.str.replace(",", ".")
    values = flat.where(flat.str.fullmatch(_NUMBER), "nan").to_numpy(dtype=object).astype(float)
    for k in np.flatnonzero(~np.isfinite(values))[:1]:
        row, column = divmod(int(k), len(names))
        cause = f"{excerpt(flat[k])}, which is not a plain finite number" if flat[k] else "missing"
        raise InputError(
            f"{file}, line {lines[row]}: {names[column]} is {cause}. Write it like 1234.5, or remove the row."
        )
    return values.reshape(-1, len(names))


def _read(file: str, content: bytes, names: Sequence[str]) -> tuple[pandas.DataFrame, int, str]:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    skipped, separator = _header(file, text, names)
    try:
        table = pandas.read_csv(
            io.StringIO("\n" * skipped + text.split("\n", skipped)[-1]),
            sep=separator,
            skiprows=skipped,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).apply(lambda column: column.str.strip())
    except pandas.errors.ParserError as error:
        raise InputError(
            f"{file} has rows that do not match its header: {str(error).split('error: ')[-1].strip()}. "
            "With decimal commas, separate the columns by semicolons."
        ) from None
    return table, skipped, separator


class Sheet:
    """A table whose header holds ``names``. Row i came from line ``lines[i]`` of the file.

    Blank rows are passed over; any other fault is an error that gives its line.
    """

    def __init__(self, file: str, content: bytes, names: Sequence[str]) -> None:
        table, skipped, self._separator = _read(file, content, names)
        self._file, self._header = file, table.iloc[0].tolist()
        self._rows = table.iloc[1:][(table.iloc[1:] != "").any(axis=1)]
        if self._rows.empty:
            raise InputError(f"{file} has no rows below its header. Add some.")
        self.lines: Ints = self._rows.index.to_numpy() + skipped + 1

    def has(self, name: str) -> bool:
        return _plain(name) in map(_plain, self._header)

    def words(self, name: str) -> np.ndarray:
        return self._rows.iloc[:, _position(self._file, self._header, name)].to_numpy(dtype=str)

    def numbers(self, names: Sequence[str], rows: Flags | slice = slice(None)) -> Floats:
        cells = self._rows.iloc[rows, [_position(self._file, self._header, name) for name in names]]
        return _numbers(self._file, cells, names, self.lines[rows], self._separator)
