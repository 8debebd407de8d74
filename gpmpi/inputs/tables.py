"""Columns of numbers from CSV files, as people and spreadsheets save them."""

import io
import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError, excerpt

_HEADER_WITHIN = 30  # Lines; titles and notes may come first.
_SEPARATORS = ",;\t"
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_THOUSANDS = r"-?[1-9][0-9]{0,2},[0-9]{3}"


def _plain(name: str) -> str:
    """Return a column's name without regard to case, quotes, underscores or spacing."""
    return re.sub(r"[\s_\"]+", " ", name).strip().casefold()


def _header(file: str, text: str, names: Sequence[str]) -> tuple[int, str]:
    """Return how many lines precede the one that holds all the names, and its separator."""
    lines = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    cells = [{_plain(cell) for cell in re.split(f"[{_SEPARATORS}]", line)} for line in lines]

    def merit(k: int) -> tuple[int, bool]:
        return sum(_plain(name) in cells[k] for name in names), bool(lines[k])

    best = max(range(len(lines)), key=merit)
    missing = [name for name in names if _plain(name) not in cells[best]]
    if missing:
        raise InputError(
            f"{file} has no column {', '.join(map(repr, missing))}: "
            f"line {best + 1} reads {excerpt(lines[best])}. "
            "Name the columns in a header row, separated by commas, semicolons or tabs."
        )
    unquoted = re.sub('"[^"]*"', "", lines[best])
    return best, max(_SEPARATORS, key=unquoted.count)


def _matches(header: list[str], name: str, names: Sequence[str]) -> list[int]:
    """Return the columns of this name, spelt exactly if any is.

    One that is spelt as another of the ``names`` is that one's, so T is never taken for t.
    """
    cells = [cell.strip() for cell in header]
    exact = [k for k, cell in enumerate(cells) if cell == name]
    alike = [
        k for k, cell in enumerate(cells) if _plain(cell) == _plain(name) and cell not in names
    ]
    return exact or alike


def _has_decimal_commas(cells: pandas.Series, separator: str) -> bool:
    """A comma is a decimal sign if no value has a point, unless all might mark thousands."""
    with_commas = cells[cells.str.contains(",")]
    if with_commas.empty:
        return False
    if separator != ";" and with_commas.str.fullmatch(_THOUSANDS).all():
        return False
    return not cells.str.contains(".", regex=False).any()


def _numbers(
    cells: pandas.DataFrame, names: Sequence[str], separator: str, place_of: Callable[[int], str]
) -> Floats:
    flat = pandas.Series(cells.to_numpy().ravel(), dtype=str).str.replace("−", "-")
    if _has_decimal_commas(flat, separator):
        flat = flat.str.replace(",", ".")
    numerals = flat.where(flat.str.fullmatch(_NUMBER), "nan")
    values = numerals.to_numpy(dtype=object).astype(float)
    bad = np.flatnonzero(~np.isfinite(values))
    if len(bad):
        row, column = divmod(int(bad[0]), len(names))
        text = flat[bad[0]]
        cause = f"{excerpt(text)}, which is not a plain finite number" if text else "missing"
        raise InputError(
            f"{place_of(row)}: {names[column]} is {cause}. Write it like 1234.5, or remove the row."
        )
    return values.reshape(-1, len(names))


def _read(file: str, content: bytes, names: Sequence[str]) -> tuple[pandas.DataFrame, int, str]:
    """Return the cells as text from the header on, the lines before it, and the separator."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    skipped, separator = _header(file, text, names)
    # Lines before the header are blanked, and not dropped, so that Pandas's line numbers are true.
    blanked = "\n" * skipped + text.split("\n", skipped)[-1]
    try:
        table = pandas.read_csv(
            io.StringIO(blanked),
            sep=separator,
            skiprows=skipped,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pandas.errors.ParserError as error:
        cause = str(error).split("error: ")[-1].strip()
        raise InputError(
            f"{file} has rows that do not match its header: {cause}. "
            "With decimal commas, separate the columns by semicolons."
        ) from None
    return table.apply(lambda column: column.str.strip()), skipped, separator


class Sheet:
    """A table whose header holds ``names``. Row i came from line ``lines[i]`` of the file.

    Blank rows are passed over; any other fault raises InputError, which gives its line. Names match
    without regard to case, underscores or spacing.
    """

    def __init__(
        self, file: str, content: bytes, names: Sequence[str], is_a_file: bool = True
    ) -> None:
        table, skipped, self._separator = _read(file, content, names)
        self._file = file
        self._names = names
        self._is_a_file = is_a_file
        self._header = table.iloc[0].tolist()
        below_header = table.iloc[1:]
        self._rows = below_header[(below_header != "").any(axis=1)]
        if self._rows.empty:
            raise InputError(f"{file} has no rows below its header. Add some.")
        self.lines: Ints = self._rows.index.to_numpy() + skipped + 1

    def place_of(self, row: int) -> str:
        """Return where a row is: by its line in a file, and else by its number from 0."""
        line = self.lines[row]
        return f"{self._file}, line {line}" if self._is_a_file else f"{self._file}, row {line - 2}"

    def has(self, name: str) -> bool:
        """Tell whether a column has this name."""
        return bool(_matches(self._header, name, self._names))

    def _position(self, name: str) -> int:
        found = _matches(self._header, name, self._names)
        if len(found) > 1:
            raise InputError(
                f"{self._file} has {len(found)} columns named {name!r}, so it is ambiguous. "
                "Give one."
            )
        if not found:
            raise InputError(
                f"{self._file} has no column {name!r}, but {excerpt(', '.join(self._header))}. "
                "Rename one."
            )
        return found[0]

    def words(self, name: str) -> np.ndarray:
        """Return a column as strings, with "" for an empty cell."""
        return self._rows.iloc[:, self._position(name)].to_numpy(dtype=str)

    def numbers(self, names: Sequence[str], rows: Flags | slice = slice(None)) -> Floats:
        """Return these columns, shape (rows, names). Every cell must hold a finite number."""
        columns = [self._position(name) for name in names]
        cells = self._rows.iloc[rows, columns]
        chosen = np.arange(len(self.lines))[rows]
        return _numbers(cells, names, self._separator, lambda row: self.place_of(chosen[row]))
