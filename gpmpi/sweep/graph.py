"""The graph of a sweep: for each point a chain of windows, and beside it the looks at those that are done."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from distributed import Client, Future, KilledWorker, wait

from gpmpi.sweep.cluster import Pool
from gpmpi.sweep.tasks import JobDied, Outcome, Point, look_at, run_once, run_window

_RETRIES = 2


def single(client: Client, point: Point) -> Future:
    return client.submit(run_once, point, retries=_RETRIES, pure=False)


def chain(client: Client, point: Point) -> Future:
    """Solve, pausing at each of the point's ``stops``."""
    windows: list[Future] = []
    for number, until in enumerate([*point.stops, None], 1):
        before = windows[-1] if windows else None
        windows.append(
            client.submit(run_window, point, number, until, before, retries=_RETRIES, pure=False)
        )
    looked = windows if point.stops else []
    looks = [
        client.submit(look_at, point, window, retries=_RETRIES, priority=-1, pure=False)
        for window in looked
    ]
    return client.submit(
        lambda outcome, seen: outcome | {"windows": [each for each in seen if each]},
        windows[-1],
        looks,
    )


def finished(point: Point) -> Outcome | None:
    """Return the outcome that an earlier sweep recorded for this point, if it was solved and its result is there."""
    record = point.folder / "outcome.json"
    outcome = json.loads(record.read_text()) if record.exists() else {}
    kept = "kept" not in outcome or (point.folder / "result.h5").exists()
    return outcome if outcome.get("status") == "solved" and kept else None


def _record(point: Point, future: Future) -> Outcome:
    try:
        outcome = future.result()
    except (JobDied, KilledWorker) as error:
        outcome = {"status": "failed", "reason": str(error)}
    point.folder.mkdir(parents=True, exist_ok=True)
    (scratch := point.folder / "outcome.part").write_text(json.dumps(outcome))
    scratch.replace(scratch.with_suffix(".json"))
    return dict(outcome)


def complete(
    pool: Pool, points: Sequence[Point], submit: Callable[[Client, Point], Future]
) -> list[Outcome]:
    """Run the points that are not finished. One that fails is recorded, and the rest go on."""
    outcomes, log = (
        {point: outcome for point in points if (outcome := finished(point))},
        logging.getLogger("gpmpi"),
    )
    if outcomes:
        log.info(f"{len(points)} points, of which {len(outcomes)} are already solved")
    running = {
        submit(pool.client, point): point
        for point in dict.fromkeys(points)
        if point not in outcomes
    }
    while running:
        pool.tend(len(outcomes))
        with suppress(TimeoutError):
            wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
        for future in [each for each in running if each.done()]:
            point = running.pop(future)
            outcomes[point] = _record(point, future)
            log.info(
                f"[{len(outcomes)}/{len(points)}] {point.title}: {outcomes[point].get('reason', 'done')}"
            )
    return [outcomes[point] for point in points]
