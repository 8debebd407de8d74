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


def allocation(arguments: Namespace, tasks: int) -> Allocation:
    return Allocation(
        tasks,
        arguments.time,
        arguments.nodes,
        arguments.account,
        arguments.partition,
        arguments.mem,
    )


def launcher_words(arguments: Namespace) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(arguments.launcher or "")) or ("mpiexec",)
    except ValueError:
        raise InputError(
            f"--launcher {excerpt(arguments.launcher)} has an open quote. Close it."
        ) from None


def make_pool(arguments: Namespace, folder: Path) -> "tuple[Pool, Launcher]":
    from gpmpi.sweep.cluster import Pool, Where
    from gpmpi.sweep.tasks import Launcher

    for option in () if arguments.slurm else ("interface", "nodes", "account", "partition", "mem"):
        if getattr(arguments, option):
            raise InputError(f"--{option} is for workers on SLURM. Add --slurm, or leave it out.")
    if (arguments.dashboard or 0) > 65535:
        raise InputError("--dashboard takes a port, which is at most 65535. Give one such as 8787.")
    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # So that workers' jobs are cancelled then too.
    jobs = allocation(arguments, arguments.ranks) if arguments.slurm else None
    where = Where(
        arguments.ranks,
        arguments.workers,
        arguments.scheduler,
        jobs,
        arguments.interface,
        arguments.dashboard,
    )
    return Pool(where, folder), Launcher(
        launcher_words(arguments), arguments.ranks, bool(jobs or arguments.launcher)
    )
