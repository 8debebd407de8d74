"""What a worker does: one command, one window of one run, or a look at a finished window."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distributed import get_worker

from gpmpi.errors import ConvergenceError, InputError, Paused

type Outcome = dict[str, Any]  # "status" is solved, paused or failed; with "summary", "kept" or "reason".


class JobDied(Exception):
    """The job ended for no fault of the problem, so it is worth trying again."""


@dataclass(frozen=True)
class Launcher:
    """``words`` start ``ranks`` ranks: on the worker's own machine, unless they may ``spread`` over its SLURM job."""

    words: tuple[str, ...]
    ranks: int
    spread: bool = False


@dataclass(frozen=True)
class Point:
    """One job: gpmpi with these ``arguments``, whose files go in ``folder``. A run pauses at the times ``stops``."""

    title: str
    arguments: tuple[str, ...]
    folder: Path
    launcher: Launcher
    stops: tuple[float, ...] = ()


def _cancelled() -> bool:
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _launch(launcher: Launcher, log: Path, *words: str | Path) -> tuple[int, str]:
    """Run a gpmpi command as an MPI job, and return its status and its output."""
    inherited = ("PMI_", "PMIX_", "HYDRA_", "OMPI_COMM_", *["SLURM_"] * (not launcher.spread))
    environment = {key: value for key, value in os.environ.items() if not key.startswith(inherited)}
    if not shutil.which(launcher.words[0]):
        raise JobDied(f"{launcher.words[0]} is not on the worker's PATH. Add it, or give --launcher.")
    job = [*launcher.words, "-n", str(launcher.ranks), sys.executable, "-m", "gpmpi", *map(str, words)]
    log.parent.mkdir(parents=True, exist_ok=True)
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


def _outcome(status: int, output: str, log: Path) -> Outcome:
    if status == 0:
        return {"status": "solved", "summary": json.loads(output)}
    if status in (InputError.status, ConvergenceError.status):
        reasons = re.findall(r"^error: (.*)", log.read_text(errors="replace"), re.MULTILINE)
        return {"status": "failed", "code": status, "reason": reasons[-1] if reasons else f"See {log}."}
    raise JobDied(f"Its job ended with status {status}; see {log}.")


def run_once(point: Point) -> Outcome:
    return _outcome(*_launch(point.launcher, log := point.folder / "log.txt", *point.arguments), log)


def run_window(point: Point, number: int, until: float | None, before: Outcome | None) -> Outcome:
    """Go on from the last checkpoint to ``until``, or else to the end."""
    if before is not None and before["status"] != "paused":
        return before
    result, log = point.folder / "result.h5", point.folder / "log.txt"
    options = [f"--out={result}", "--resume", "--json", *[f"--until={until!r}"] * (until is not None)]
    status, output = _launch(point.launcher, log, *point.arguments, *options)
    if status == Paused.status and until is not None:
        (kept := point.folder / f"window-{number}.h5").unlink(missing_ok=True)
        kept.hardlink_to(point.folder / "result.h5.run" / "checkpoint.h5")  # The next window replaces that.
        return {"status": "paused", "kept": str(kept)}
    return _outcome(status, output, log) | ({} if status else {"kept": str(result)})


def look_at(point: Point, outcome: Outcome) -> dict[str, Any] | None:
    """Draw what a window reached, and return its summary."""
    if "kept" not in outcome:
        return None
    launcher, log = replace(point.launcher, ranks=1), point.folder / "log.txt"
    return _outcome(*_launch(launcher, log, "plot", outcome["kept"], "--json"), log).get("summary")
