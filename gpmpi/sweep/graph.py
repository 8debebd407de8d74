"""The graph of a sweep: for each point a chain of windows, and beside it the looks at those that are done."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from distributed import Client, KilledWorker, as_completed

from gpmpi.sweep.tasks import JobDied, Outcome, Point, look_at, run_window

_RETRIES = 2


def _chain(client: Client, point: Point, stops: Sequence[float]) -> Any:
    windows: list[Any] = []
    for number, until in enumerate([*stops, None], 1):
        before = windows[-1] if windows else None
        windows.append(client.submit(run_window, point, number, until, before, retries=_RETRIES, pure=False))
    looks = [client.submit(look_at, window, retries=_RETRIES, priority=-1, pure=False) for window in windows if stops]
    return client.submit(
        lambda outcome, seen: outcome | {"windows": [each for each in seen if each]}, windows[-1], looks
    )


def finished(point: Point) -> Outcome | None:
    """Return the outcome that an earlier sweep recorded for this point, if it was solved."""
    record = point.folder / "outcome.json"
    outcome = json.loads(record.read_text()) if record.exists() else {}
    return outcome if outcome.get("status") == "solved" and (point.folder / "result.h5").exists() else None


def run_points(client: Client, points: list[Point], stops: list[list[float]]) -> list[Outcome]:
    """Run each point, pausing at its ``stops``. One that fails is recorded, and the rest go on."""
    outcomes: dict[int, Outcome] = {}
    futures = {_chain(client, point, own): k for k, (point, own) in enumerate(zip(points, stops, strict=True))}
    for future in as_completed(futures):
        k = futures[future]
        try:
            outcomes[k] = future.result()
        except (JobDied, KilledWorker) as error:
            outcomes[k] = {"status": "failed", "reason": str(error)}
        points[k].folder.mkdir(parents=True, exist_ok=True)
        (scratch := points[k].folder / "outcome.part").write_text(json.dumps(outcomes[k]))
        scratch.replace(scratch.with_suffix(".json"))
        what = outcomes[k].get("reason", "solved")
        logging.getLogger("gpmpi").info(f"[{len(outcomes)}/{len(points)}] {' '.join(points[k].settings)}: {what}")
    return [outcomes[k] for k in range(len(points))]
