"""What a worker does: one window of one run, or a look at a finished window."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import get_worker

from gpmpi.errors import ConvergenceError, InputError, Paused

type Outcome = dict[str, Any]  # "status" is solved, paused or failed; with "summary", "kept" or "reason".


class JobDied(Exception):
    """The job ended for no fault of the problem, so it is worth trying again."""


@dataclass(frozen=True)
class Point:
    """One run: the problem ``file`` with ``settings``, whose files go in ``folder``."""

    file: Path
    settings: tuple[str, ...]
    folder: Path
    ranks: int


def _cancelled() -> bool:
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _launch(ranks: int, log: Path, *words: str | Path) -> tuple[int, str]:
    """Run a gpmpi command as an MPI job, and return its status and its output."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PMI_", "PMIX_", "HYDRA_"))}
    job = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "gpmpi", *map(str, words)]
    read, write = os.pipe()
    with log.open("a") as errors, open(read) as lifeline, open(write, "w"):
        command = [sys.executable, "-m", "gpmpi.sweep.guard", *job]
        guard = subprocess.Popen(
            command, stdin=lifeline, stdout=subprocess.PIPE, stderr=errors, env=environment, text=True, process_group=0
        )
        while not _cancelled():
            with suppress(subprocess.TimeoutExpired):
                output = guard.communicate(timeout=0.2)[0]
                return guard.returncode, output
    guard.communicate()
    raise JobDied("It was cancelled.")


def run_window(point: Point, number: int, until: float | None, before: Outcome | None) -> Outcome:
    """Go on from the last checkpoint to ``until``, or else to the end."""
    if before is not None and before["status"] != "paused":
        return before
    point.folder.mkdir(parents=True, exist_ok=True)
    result, log = point.folder / "result.h5", point.folder / "log.txt"
    options = [f"--set={setting}" for setting in point.settings] + [f"--until={until!r}"] * (until is not None)
    status, output = _launch(point.ranks, log, "run", point.file, "--out", result, "--resume", "--json", *options)
    if status == 0:
        return {"status": "solved", "summary": json.loads(output), "kept": str(result)}
    if status == Paused.status and until is not None:
        (kept := point.folder / f"window-{number}.h5").unlink(missing_ok=True)
        kept.hardlink_to(point.folder / "result.h5.run" / "checkpoint.h5")  # The next window replaces that.
        return {"status": "paused", "kept": str(kept)}
    if status in (InputError.status, ConvergenceError.status):
        return {"status": "failed", "reason": log.read_text().rpartition("error: ")[2].strip()}
    raise JobDied(f"Its job ended with status {status}; see {log}.")


def look_at(outcome: Outcome) -> dict[str, Any] | None:
    """Draw what a window reached, and return its summary."""
    if "kept" not in outcome:
        return None
    kept = Path(outcome["kept"])
    status, output = _launch(1, kept.with_name("log.txt"), "plot", kept, "--json")
    if status:
        raise JobDied(f"Drawing {kept} ended with status {status}.")
    return dict(json.loads(output))
