"""A sweep's table and its plot."""

from pathlib import Path
from typing import Any

import numpy as np

from gpmpi.pictures.curves import draw_sweep
from gpmpi.results.sheets import write_rows
from gpmpi.sweep.tasks import Outcome, Point


def _figures(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a run's summary as a row of the table."""
    figures = {key: summary[key] for key in ("points", "time", "newton_steps") if key in summary}
    for name, estimate in summary["error_estimate"].items():
        figures[f"estimate({name})"] = estimate
    for name, error in summary.get("errors", {}).items():
        figures[f"error({name})"] = error["rms"]
    for name, parameter in summary["parameters"].items():
        for statistic, value in parameter.items():
            figures[f"{statistic}({name})"] = value
    for name, output in summary.get("outputs", {}).items():
        for key, title in (("value", "output"), ("error", "output_error")):
            for index, figure in np.ndenumerate(np.array(output[key], float)):
                component = f"[{', '.join(str(k + 1) for k in index)}]" if index else ""
                figures[f"{title}({name}{component})"] = float(figure)
    for path, value in summary.get("learning", {}).get("values", {}).items():
        figures[f"learnt({path})"] = value
    return figures | {"seconds": summary["seconds"]["solve"]}


def report(
    folder: Path, varied: list[dict[str, str]], points: list[Point], outcomes: list[Outcome]
) -> None:
    """Write sweep.csv and sweep.png, and for each run in windows its windows.csv.

    ``varied`` has, for each point, its value of each key that was varied.
    """
    rows = []
    for values, point, outcome in zip(varied, points, outcomes, strict=True):
        figures = _figures(outcome["summary"]) if "summary" in outcome else {}
        ending = {"folder": point.folder.name, "reason": outcome.get("reason", "")}
        rows.append(values | {"status": outcome["status"]} | figures | ending)
        if outcome.get("windows"):
            windows = [_figures(summary) for summary in outcome["windows"]]
            write_rows(point.folder / "windows.csv", windows)
    write_rows(folder / "sweep.csv", rows)
    draw_sweep(str(folder / "sweep.png"), list(varied[0]), rows)
