"""Writing rows as CSV in which users' text stays text."""

import csv
from pathlib import Path
from typing import Any

from gpmpi.errors import explained


def inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    try:
        float(cell)
    except ValueError:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return cell


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a CSV file with a column for each key that any row has, in order of appearance."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    remedy = "Close it, or choose another --out."
    with explained("write", path, remedy), path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([inert(cell) for cell in line] for line in lines)
