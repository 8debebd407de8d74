"""What is asked of SLURM, and the script of a job. Nothing that the user wrote can become a command or a directive."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpmpi.errors import InputError, Paused, excerpt

_NAME = r"\w[\w.,:@+/-]{0,200}"
_FORMS = {
    "time": (r"(\d{1,3}-)?\d{1,6}(:\d{1,2}){0,2}", "minutes, or like 2:30:00 or 1-12:00:00"),
    "account": (_NAME, "a name without spaces"),
    "partition": (_NAME, "a name without spaces"),
    "mem": (r"\d{1,9}[KMGT]?", "like 64G"),
}


@dataclass(frozen=True)
class Allocation:
    """The fields are sbatch's options."""

    ntasks: int
    time: str
    nodes: int | None = None
    account: str | None = None
    partition: str | None = None
    mem: str | None = None

    def __post_init__(self) -> None:
        for key, (form, remedy) in _FORMS.items():
            if (value := getattr(self, key)) is not None and not re.fullmatch(form, value, re.ASCII):
                raise InputError(f"Cannot use --{key} {excerpt(value)}. Write it as {remedy}.")
        if not self.seconds:
            raise InputError("--time must be more than zero. Give the job's time limit.")
        if (self.nodes or 1) > self.ntasks:
            raise InputError(f"{self.nodes} nodes need at least as many tasks. Raise --tasks.")

    @property
    def seconds(self) -> int:
        days, dash, rest = self.time.rpartition("-")
        parts = [int(part) for part in rest.split(":")]
        units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))

    @property
    def options(self) -> list[str]:
        return [f"--{key}={value}" for key, value in vars(self).items() if value is not None]


def call(*words: str, text: str = "") -> str:
    """Return what one of SLURM's commands prints."""
    try:
        done = subprocess.run(words, input=text, capture_output=True, text=True, errors="surrogateescape")
    except FileNotFoundError:
        raise InputError(f"{words[0]} is not on PATH. Run this where SLURM is, such as on a login node.") from None
    if done.returncode:
        cause = " ".join(done.stderr.replace(f"{words[0]}: error:", "").split()).rstrip(".")
        raise InputError(f"{words[0]} refused: {cause}. Check the account, the partition and the sizes.")
    return done.stdout.strip()


def job_script(
    name: str,
    allocation: Allocation,
    launcher: Sequence[str],
    gpmpi: Sequence[str],
    run: Sequence[str],
    margin: int | None,
) -> str:
    """Return a script for ``gpmpi run`` in this folder. With a ``margin`` it pauses that long before the time limit."""
    options = [f"--job-name={re.sub(r'[^A-Za-z0-9_.-]', '_', name)[:60]}", *allocation.options]
    options += [] if margin is None else ["--requeue", "--open-mode=append"]
    solve = f'{shlex.join(launcher)} -n "$SLURM_NTASKS" {shlex.join([*gpmpi, "run", *run])}'
    lines = ["#!/bin/bash", *(f"#SBATCH {option}" for option in options), "set -euo pipefail", ""]
    lines += [
        f"cd {shlex.quote(str(Path.cwd()))}",
        f"{shlex.join([*gpmpi, 'compile'])}  # Once, and not on every rank.",
    ]
    if margin is None:
        return "\n".join([*lines, solve, ""])
    lines += [
        'end=$(SLURM_TIME_FORMAT=%s squeue --noheader --job "$SLURM_JOB_ID" --format %e)',
        "status=0",
        f"{solve} \\",
        f"    --pause-after=$((end - $(date +%s) - {margin})) ${{SLURM_RESTART_COUNT:+--resume}} || status=$?",
        f'if ((status == {Paused.status})); then scontrol requeue "$SLURM_JOB_ID"; else exit "$status"; fi',
    ]
    return "\n".join([*lines, ""])
