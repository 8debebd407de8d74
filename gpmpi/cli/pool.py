"""The options that say where jobs run."""

import shlex
import signal
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gpmpi.errors import InputError, excerpt
from gpmpi.slurm import Allocation

if TYPE_CHECKING:
    from gpmpi.sweep.cluster import Pool
    from gpmpi.sweep.tasks import Launcher

_ONLY_FOR_SLURM = ("interface", "nodes", "account", "partition", "mem")
_HIGHEST_PORT = 65535


def allocation(arguments: Namespace, tasks: int) -> Allocation:
    """Return what the options ask of SLURM for a job of so many ``tasks``."""
    return Allocation(
        tasks,
        arguments.time,
        arguments.nodes,
        arguments.account,
        arguments.partition,
        arguments.mem,
    )


def launcher_words(arguments: Namespace) -> tuple[str, ...]:
    """Return the words of --launcher, split as a shell would, or else mpiexec."""
    try:
        return tuple(shlex.split(arguments.launcher or "")) or ("mpiexec",)
    except ValueError:
        raise InputError(
            f"--launcher {excerpt(arguments.launcher)} has an open quote. Close it."
        ) from None


def make_pool(arguments: Namespace, folder: Path) -> "tuple[Pool, Launcher]":
    """Return a pool that has not started yet, and how its workers start jobs.

    Afterwards SIGTERM interrupts this process as Ctrl-C does, so that their jobs are cancelled.
    """
    from gpmpi.sweep.cluster import Pool, Where
    from gpmpi.sweep.tasks import Launcher

    for option in _ONLY_FOR_SLURM:
        if getattr(arguments, option) and not arguments.slurm:
            raise InputError(f"--{option} is for workers on SLURM. Add --slurm, or leave it out.")
    if (arguments.dashboard or 0) > _HIGHEST_PORT:
        raise InputError(
            f"--dashboard takes a port, which is at most {_HIGHEST_PORT}. Give one such as 8787."
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    jobs = allocation(arguments, arguments.ranks) if arguments.slurm else None
    where = Where(
        arguments.ranks,
        arguments.workers,
        arguments.scheduler,
        jobs,
        arguments.interface,
        arguments.dashboard,
    )
    spread = bool(jobs or arguments.launcher)
    return Pool(where, folder), Launcher(launcher_words(arguments), arguments.ranks, spread)
