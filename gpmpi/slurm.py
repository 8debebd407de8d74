"""What is asked of SLURM, and the script of a job.

Nothing that the user wrote can become a command or a directive.
"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpmpi.errors import InputError, Paused, excerpt
from gpmpi.parallel.launch import is_rank_variable

_NAME = r"\w[\w.,:@+/-]{0,200}"
_LONGEST_JOB_NAME = 60
# For each option, a pattern for its value and how to describe that.
_FORMS = {
    "time": (r"(\d{1,3}-)?\d{1,6}(:\d{1,2}){0,2}", "minutes, or like 2:30:00 or 1-12:00:00"),
    "account": (_NAME, "a name without spaces"),
    "partition": (_NAME, "a name without spaces"),
    "mem": (r"\d{1,9}[KMGT]?", "like 64G"),
}

# For srun. A rank that dies leaves the others waiting for ever, so they are killed this many
# seconds after it. Killing them at once would put the signal's status in the place of their own,
# and a paused run would not be requeued.
STEP_DEFAULTS = {"SLURM_WAIT": "60", "SLURM_KILL_BAD_EXIT": "0"}

# These hide jobs from squeue and scancel. sbatch's make it block, run several copies that write the
# same files, start the job without this environment, or keep the job's errors out of its log.
_MISLEADING = re.compile(r"SQUEUE_\w+|SCANCEL_\w+|SBATCH_(WAIT|ARRAY_INX|EXPORT|ERROR)")
# Within a job, all SLURM_ variables but these describe that job, and would mislead one that is
# submitted from it.
_SETTINGS = (
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTERS",
    "SLURM_JWT",
    "SLURM_MPI_TYPE",
    *STEP_DEFAULTS,
)


@dataclass(frozen=True)
class Allocation:
    """What a job asks for. The fields are sbatch's options; one that is unfit raises InputError."""

    ntasks: int
    time: str
    nodes: int | None = None
    account: str | None = None
    partition: str | None = None
    mem: str | None = None

    def __post_init__(self) -> None:
        for key, (form, remedy) in _FORMS.items():
            value = getattr(self, key)
            if value is not None and not re.fullmatch(form, value, re.ASCII):
                raise InputError(f"Cannot use --{key} {excerpt(value)}. Write it as {remedy}.")
        if not self.seconds:
            raise InputError("--time must be more than zero. Give the job's time limit.")
        if (self.nodes or 1) > self.ntasks:
            raise InputError(f"{self.nodes} nodes need at least as many tasks. Raise --tasks.")

    @property
    def seconds(self) -> int:
        """The time limit. SLURM reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
        days, dash, rest = self.time.rpartition("-")
        parts = [int(part) for part in rest.split(":")]
        starts_with_hours = bool(dash) or len(parts) == 3
        units = (3600, 60, 1) if starts_with_hours else (60, 1)
        within_day = sum(part * unit for part, unit in zip(parts, units, strict=False))
        return 86400 * int(days or 0) + within_day

    @property
    def options(self) -> list[str]:
        """The fields that are set, as sbatch's arguments."""
        return [f"--{key}={value}" for key, value in vars(self).items() if value is not None]


def _misleads(name: str) -> bool:
    of_this_job = (
        "SLURM_JOB_ID" in os.environ and name.startswith("SLURM_") and name not in _SETTINGS
    )
    return of_this_job or is_rank_variable(name) or bool(_MISLEADING.fullmatch(name))


def command_line(*words: str) -> list[str]:
    """Return what runs one of SLURM's commands without the variables that would mislead it.

    Raises InputError if the command is not on PATH.
    """
    if not shutil.which(words[0]):
        raise InputError(
            f"{words[0]} is not on PATH. Run this where SLURM is, such as on a login node."
        )
    line = ["env"]
    for name in filter(_misleads, os.environ):
        line += ["-u", name]
    return [*line, *words]


def call(*words: str, text: str = "") -> str:
    """Run one of SLURM's commands with ``text`` as its input, and return what it prints.

    Raises InputError if it fails.
    """
    done = subprocess.run(
        command_line(*words), input=text, capture_output=True, text=True, errors="surrogateescape"
    )
    if done.returncode:
        complaint = done.stderr.replace(f"{words[0]}: error:", "")
        cause = " ".join(complaint.split()).rstrip(".")
        raise InputError(
            f"{words[0]} refused: {cause}. Check the account, the partition and the sizes."
        )
    return done.stdout.strip()


def job_options(name: str, allocation: Allocation, requeued: bool) -> list[str]:
    """Return sbatch's options.

    Give them as arguments too: SBATCH_ACCOUNT and its kin override only a script's.
    """
    plain_name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_LONGEST_JOB_NAME]
    options = [f"--job-name={plain_name}", *allocation.options, "--output=slurm-%j.out"]
    if requeued:
        options += ["--requeue", "--open-mode=append"]
    return options


def job_script(
    options: Sequence[str],
    launcher: Sequence[str],
    gpmpi: Sequence[str],
    run: Sequence[str],
    margin: int | None,
) -> str:
    """Return a batch script for ``gpmpi run`` in the current folder.

    ``launcher`` and ``gpmpi`` are the words of those commands, and ``run`` the arguments. With a
    ``margin``, the run pauses so many seconds before the time limit, and the job requeues itself.
    """
    solve = f'{shlex.join(launcher)} -n "$SLURM_NTASKS" {shlex.join([*gpmpi, "run", *run])}'
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in options),
        "set -euo pipefail",
        "",
        "# If a rank dies, srun ends the others after this wait.",
        *(f"export {name}=${{{name}:-{value}}}" for name, value in STEP_DEFAULTS.items()),
        f"cd {shlex.quote(str(Path.cwd()))}",
        f"{shlex.join([*gpmpi, 'compile'])}  # Once, and not on every rank.",
    ]
    if margin is None:
        return "\n".join([*lines, solve, ""])
    lines += [
        'unset "${!SQUEUE_@}"  # They can hide this job from squeue.',
        'end=$(SLURM_TIME_FORMAT=%s squeue --noheader --job "$SLURM_JOB_ID" --format %e)',
        "if [[ ! $end =~ ^[0-9]+$ ]]; then",
        """    echo "error: squeue gives '$end' as this job's end. """
        """Submit it again, with a time limit." >&2""",
        f"    exit {InputError.status}",
        "fi",
        "status=0",
        f"{solve} \\",
        f"    --pause-after=$((end - $(date +%s) - {margin})) ${{SLURM_RESTART_COUNT:+--resume}} "
        "|| status=$?",
        f'if ((status == {Paused.status})); then scontrol requeue "$SLURM_JOB_ID"; '
        'else exit "$status"; fi',
    ]
    return "\n".join([*lines, ""])
