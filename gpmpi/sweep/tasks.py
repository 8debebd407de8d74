"""What a worker does: one command, one window of one run, or a look at a finished window."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distributed import get_worker

from gpmpi.errors import ConvergenceError, InputError, Paused
from gpmpi.parallel.launch import is_rank_variable
from gpmpi.slurm import STEP_DEFAULTS

# Its "status" is solved, paused or failed. It may have the command's "summary", the path of the
# result that was "kept", or the "reason" and exit "code" of a failure.
type Outcome = dict[str, Any]

# Each job would otherwise bind its ranks to the first cores, so that all workers shared those.
_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",  # Open MPI 4
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # Open MPI 5
    "I_MPI_PIN": "off",
    "MV2_ENABLE_AFFINITY": "0",
}
# Open MPI refuses more ranks than physical cores, where the pool has counted hardware threads.
_ON_THREADS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# With these, mpiexec starts its ranks through srun. SLURM sets the last two for its jobs from
# version 23.11.
_SPREADING = ("SLURM_", "HYDRA_", "I_MPI_HYDRA_BOOTSTRAP")
_WATCH_SECONDS = 0.2  # Between looks at whether the task was cancelled.
# A launcher may put the rank's label first, such as "0: " or "[0] ".
_ERROR_LINE = re.compile(r"^(?:\S*\d\S* )?error: (.*)", re.MULTILINE)


class JobDied(Exception):
    """The job ended for no fault of the problem, so it is worth trying again."""


@dataclass(frozen=True)
class Launcher:
    """The ``words`` that start a job of ``ranks`` ranks.

    These stay on the worker's own machine, unless they may ``spread`` over its SLURM job.
    """

    words: tuple[str, ...]
    ranks: int
    spread: bool = False


@dataclass(frozen=True)
class Point:
    """One job: gpmpi with these ``arguments``, whose files go in ``folder``.

    A run pauses at the times ``stops``.
    """

    title: str
    arguments: tuple[str, ...]
    folder: Path
    launcher: Launcher
    stops: tuple[float, ...] = ()


def _cancelled() -> bool:
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _environment(launcher: Launcher) -> dict[str, str]:
    """Return the environment for a job. What the user has set outranks the defaults."""
    inherited = {name: value for name, value in os.environ.items() if not is_rank_variable(name)}
    if launcher.spread:
        return _UNBOUND | _ON_THREADS | STEP_DEFAULTS | inherited
    local = {name: value for name, value in inherited.items() if not name.startswith(_SPREADING)}
    return _UNBOUND | _ON_THREADS | local


def _guarded(job: list[str], environment: dict[str, str], log: Path) -> int:
    """Run a job that cannot outlive this task, and return its status."""
    command = [sys.executable, "-m", "gpmpi.sweep.guard", *job]
    read, write = os.pipe()
    with log.open("a") as said, open(read) as lifeline, open(write, "w"):
        guard = subprocess.Popen(
            command, stdin=lifeline, stdout=said, stderr=said, env=environment, process_group=0
        )
        while not _cancelled():
            with suppress(subprocess.TimeoutExpired):
                return guard.wait(_WATCH_SECONDS)
    guard.wait()
    raise JobDied("It was cancelled.")


def _launch(launcher: Launcher, log: Path, *words: str | Path) -> tuple[int, str]:
    """Run a gpmpi command as an MPI job, and return its status and what it printed.

    All else goes to the log.
    """
    if not shutil.which(launcher.words[0]):
        raise JobDied(
            f"{launcher.words[0]} is not on the worker's PATH. Add it, or give --launcher."
        )
    log.parent.mkdir(parents=True, exist_ok=True)
    printed = log.with_name(f"printed-{uuid.uuid4().hex}.json")  # A point's tasks can run at once.
    gpmpi = [sys.executable, "-m", "gpmpi", *map(str, words), f"--print-to={printed}"]
    job = [*launcher.words, "-n", str(launcher.ranks), *gpmpi]
    try:
        status = _guarded(job, _environment(launcher), log)
        return status, printed.read_text(encoding="utf-8") if printed.exists() else ""
    finally:
        printed.unlink(missing_ok=True)


def _keep(checkpoint: Path, kept: Path) -> None:
    """Keep a checkpoint under another name, since the next window replaces it."""
    kept.unlink(missing_ok=True)
    try:
        kept.hardlink_to(checkpoint)
    except OSError:
        # Some file systems have no hard links, and BeeGFS before 7.4 has none between folders.
        try:
            shutil.copyfile(checkpoint, kept)
        except OSError as error:
            raise JobDied(
                f"Cannot write {kept}: {error.strerror}. Make room, and run the sweep again."
            ) from None


def _outcome(status: int, output: str, log: Path) -> Outcome:
    """Return how a job ended. Raise JobDied if that was not gpmpi's own doing."""
    if status == 0 and not output:
        raise JobDied(f"Its launcher reported success, but gpmpi did not finish; see {log}.")
    if status == 0:
        return {"status": "solved", "summary": json.loads(output)}
    if status in (InputError.status, ConvergenceError.status):
        reasons = _ERROR_LINE.findall(log.read_text(errors="replace"))
        reason = reasons[-1] if reasons else f"See {log}."
        return {"status": "failed", "code": status, "reason": reason}
    raise JobDied(f"Its job ended with status {status}; see {log}.")


def run_once(point: Point) -> Outcome:
    """Run the point's command, which must print JSON."""
    log = point.folder / "log.txt"
    status, output = _launch(point.launcher, log, *point.arguments)
    return _outcome(status, output, log)


def run_window(point: Point, number: int, until: float | None, before: Outcome | None) -> Outcome:
    """Go on from the last checkpoint to the time ``until``, or else to the end.

    If the window ``before`` did not pause, the run is over, and its outcome is passed on.
    """
    if before is not None and before["status"] != "paused":
        return before
    result = point.folder / "result.h5"
    log = point.folder / "log.txt"
    options = [f"--out={result}", "--resume", "--json"]
    if until is not None:
        options.append(f"--until={until!r}")
    status, output = _launch(point.launcher, log, *point.arguments, *options)
    if status == Paused.status and until is not None:
        kept = point.folder / f"window-{number}.h5"
        _keep(point.folder / "result.h5.run" / "checkpoint.h5", kept)
        return {"status": "paused", "kept": str(kept)}
    outcome = _outcome(status, output, log)
    if status == 0:
        outcome["kept"] = str(result)
    return outcome


def look_at(point: Point, outcome: Outcome) -> dict[str, Any] | None:
    """Draw what a window reached, and return its summary."""
    if "kept" not in outcome:
        return None
    launcher = replace(point.launcher, ranks=1)
    log = point.folder / "log.txt"
    status, output = _launch(launcher, log, "plot", outcome["kept"], "--json")
    return _outcome(status, output, log).get("summary")
