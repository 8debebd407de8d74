"""The graph of a sweep: for each point a chain of windows, and a look at each that is done."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from distributed import Client, Future, KilledWorker, wait

from gpmpi.sweep.cluster import Pool
from gpmpi.sweep.tasks import JobDied, Outcome, Point, look_at, run_once, run_window

_RETRIES = 2  # For jobs that die. A problem that fails is an outcome, and is not tried again.


def single(client: Client, point: Point) -> Future:
    """Submit a point as one job, and return the future of its outcome."""
    return client.submit(run_once, point, retries=_RETRIES, pure=False)


def chain(client: Client, point: Point) -> Future:
    """Submit a solve that pauses at the point's ``stops``, and return the future of its outcome.

    If there are stops, each window is drawn, and the outcome lists their summaries as ``windows``.
    """
    windows: list[Future] = []
    for number, until in enumerate([*point.stops, None], 1):
        before = windows[-1] if windows else None
        window = client.submit(
            run_window, point, number, until, before, retries=_RETRIES, pure=False
        )
        windows.append(window)
    looks = []
    if point.stops:
        # Their low priority lets the next window go first.
        looks = [
            client.submit(look_at, point, window, retries=_RETRIES, priority=-1, pure=False)
            for window in windows
        ]
    return client.submit(
        lambda outcome, seen: outcome | {"windows": [each for each in seen if each]},
        windows[-1],
        looks,
    )


def finished(point: Point) -> Outcome | None:
    """Return what an earlier sweep recorded, if it solved this point and the result is there."""
    record = point.folder / "outcome.json"
    outcome = json.loads(record.read_text()) if record.exists() else {}
    result_is_lost = "kept" in outcome and not (point.folder / "result.h5").exists()
    if outcome.get("status") != "solved" or result_is_lost:
        return None
    return outcome


def _record(point: Point, future: Future) -> Outcome:
    try:
        outcome = future.result()
    except (JobDied, KilledWorker) as error:
        outcome = {"status": "failed", "reason": str(error)}
    point.folder.mkdir(parents=True, exist_ok=True)
    scratch = point.folder / "outcome.part"
    scratch.write_text(json.dumps(outcome))
    scratch.replace(scratch.with_suffix(".json"))
    return dict(outcome)


def complete(
    pool: Pool, points: Sequence[Point], submit: Callable[[Client, Point], Future]
) -> list[Outcome]:
    """Run the points that are not finished, and return an outcome for each of ``points``.

    ``submit`` is ``single`` or ``chain``. A point that fails is recorded, and the rest go on.
    """
    log = logging.getLogger("gpmpi")
    recorded = {point: finished(point) for point in points}
    outcomes = {point: outcome for point, outcome in recorded.items() if outcome}
    if outcomes:
        log.info(f"{len(points)} points, of which {len(outcomes)} are already solved")
    running = {submit(pool.client, point): point for point in recorded if point not in outcomes}
    while running:
        pool.tend(len(outcomes))
        with suppress(TimeoutError):
            wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
        for future in [each for each in running if each.done()]:
            point = running.pop(future)
            outcomes[point] = _record(point, future)
            ending = outcomes[point].get("reason", "done")
            log.info(f"[{len(outcomes)}/{len(points)}] {point.title}: {ending}")
    return [outcomes[point] for point in points]
