"""A sweep's table and its plot."""

from pathlib import Path
from typing import Any

from gpmpi.pictures.curves import draw_sweep
from gpmpi.results.sheets import write_rows
from gpmpi.sweep.tasks import Outcome, Point


def _figures(summary: dict[str, Any]) -> dict[str, Any]:
    figures = {key: summary[key] for key in ("points", "time", "newton_steps") if key in summary}
    figures |= {f"estimate({name})": value for name, value in summary["error_estimate"].items()}
    figures |= {f"error({name})": error["rms"] for name, error in summary.get("errors", {}).items()}
    figures |= {
        f"{key}({name})": x
        for name, each in summary["parameters"].items()
        for key, x in each.items()
    }
    figures |= {
        f"learnt({path})": value
        for path, value in summary.get("learning", {}).get("values", {}).items()
    }
    return figures | {"seconds": summary["seconds"]["solve"]}


def report(
    folder: Path, varied: list[dict[str, str]], points: list[Point], outcomes: list[Outcome]
) -> None:
    """Write sweep.csv and sweep.png, and for a run in windows its windows.csv. ``varied`` has each point's values."""
    rows = []
    for values, point, outcome in zip(varied, points, outcomes, strict=True):
        figures = _figures(outcome["summary"]) if "summary" in outcome else {}
        ending = {"folder": point.folder.name, "reason": outcome.get("reason", "")}
        rows.append(values | {"status": outcome["status"]} | figures | ending)
        if outcome.get("windows"):
            write_rows(
                point.folder / "windows.csv", [_figures(summary) for summary in outcome["windows"]]
            )
    write_rows(folder / "sweep.csv", rows)
    draw_sweep(str(folder / "sweep.png"), list(varied[0]), rows)
