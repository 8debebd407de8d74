"""A sweep's table and its plot."""

import csv
from pathlib import Path
from typing import Any

from gpmpi.pictures.canvas import canvas
from gpmpi.sweep.tasks import Outcome, Point


def _figures(summary: dict[str, Any]) -> dict[str, Any]:
    figures = {key: summary[key] for key in ("points", "time", "newton_steps") if key in summary}
    figures |= {f"estimate({name})": value for name, value in summary["error_estimate"].items()}
    figures |= {f"error({name})": error["rms"] for name, error in summary.get("errors", {}).items()}
    return figures | {"seconds": summary["seconds"]["solve"]}


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    try:
        float(cell)
    except ValueError:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return cell


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [_inert(cell) for cell in line] for line in [columns, *([row.get(c, "") for c in columns] for row in rows)]
        )


def _draw(path: Path, varied: list[str], rows: list[dict[str, Any]]) -> None:
    with canvas(str(path), max(7, 0.4 * len(rows)), 6) as figure:
        errors, seconds = figure.subplots(2, sharex=True)
        for column in dict.fromkeys(key for row in rows for key in row if key.startswith(("error(", "estimate("))):
            errors.semilogy([row.get(column) or None for row in rows], "o", label=column)
            errors.legend()
        seconds.bar(range(len(rows)), [row.get("seconds", 0) for row in rows])
        labels = [
            ", ".join(row[key][:16] for key in varied) + " (failed)" * (row["status"] != "solved") for row in rows
        ]
        seconds.set_xticks(range(len(rows)), labels, rotation=45, ha="right")
        errors.set(ylabel="RMS error")
        seconds.set(xlabel=", ".join(varied), ylabel="seconds")


def report(folder: Path, varied: list[str], points: list[Point], outcomes: list[Outcome]) -> None:
    """Write sweep.csv and sweep.png, and for a run in windows its windows.csv."""
    rows = []
    for point, outcome in zip(points, outcomes, strict=True):
        settings = dict(setting.split("=", 1) for setting in point.settings)
        figures = _figures(outcome["summary"]) if "summary" in outcome else {}
        ending = {"folder": point.folder.name, "reason": outcome.get("reason", "")}
        rows.append({key: settings[key] for key in varied} | {"status": outcome["status"]} | figures | ending)
        if outcome.get("windows"):
            _write(point.folder / "windows.csv", [_figures(summary) for summary in outcome["windows"]])
    _write(folder / "sweep.csv", rows)
    _draw(folder / "sweep.png", varied, rows)
