"""Writing rows as CSV in which users' text stays text."""

import csv
from pathlib import Path
from typing import Any

from gpmpi.errors import InputError


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    try:
        float(cell)
    except ValueError:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return cell


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([_inert(cell) for cell in line] for line in lines)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Close it, or choose another --out.") from None
