"""The Dask cluster that runs the tasks: on this machine, on SLURM, or one that exists already."""

import logging
import os
import shlex
import signal
import socket
import sys
import time
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask
import psutil
from distributed import Client, LocalCluster

from gpmpi.errors import InputError, suggest
from gpmpi.slurm import Allocation, call, command_line

_PATIENCE = 15.0  # Seconds with neither a worker nor a job that might bring one.
_CHECK_EVERY = _PATIENCE / 3  # Seconds. Each check may ask SLURM's controller, which users share.
_CONNECT_SECONDS = 15
# Jobs a worker with no point finished. After so many, a point is taken not to fit the time limit.
_LIVES = 4
_NO_PAGES: dict[str, list[str]] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores() -> int:
    """Return how many cores this process may use."""
    bound = len(_affinity())
    # SLURM does not always bind a job to those that it gave.
    given = int(os.environ.get("SLURM_CPUS_ON_NODE", bound))
    return min(bound, given)


def _queued(jobs: set[str]) -> bool:
    """Tell whether any of these jobs may still be waiting or running."""
    try:
        listed = call("squeue", "--me", "--all", "--noheader", "--format=%i").split()
    except InputError:  # A busy controller is no reason to give up.
        return True
    return not jobs.isdisjoint(listed)


@dataclass(frozen=True)
class Where:
    """Where ``workers`` jobs of ``ranks`` ranks each run at once.

    That is on an existing ``scheduler``, or in SLURM jobs that each ask for the ``allocation`` and
    connect through ``interface``, or else on this machine. ``dashboard`` is a port on loopback.
    """

    ranks: int
    workers: int | None = None
    scheduler: str | None = None
    allocation: Allocation | None = None
    interface: str | None = None
    dashboard: int | None = None


class Pool(ExitStack):
    """A cluster that starts when it is first needed, and stops on leaving the ``with`` block.

    Those that it starts use TLS, since a scheduler runs any code that it is sent.
    """

    def __init__(self, where: Where, folder: Path) -> None:
        super().__init__()
        self._where = where
        self._folder = folder
        self._jobs: Any = None  # The cluster, if it is on SLURM.
        self._finished = 0
        self._spent: set[str] = set()  # The jobs since a point was last finished.
        self._checked = time.monotonic()
        self._alive = self._checked  # When there was last a worker, or a job to bring one.

    @cached_property
    def client(self) -> Client:
        """The connection to the cluster. Raises InputError if that cannot be had as asked."""
        where = self._where
        if where.scheduler is not None:
            return self._existing(where.scheduler)
        if where.dashboard and not find_spec("bokeh"):
            raise InputError("The dashboard needs Bokeh. Install it, or leave out --dashboard.")
        self.enter_context(dask.config.set({} if where.dashboard else _NO_PAGES))
        # Dask opens this port in any case, so it is on loopback and has no pages.
        pages = {
            "dashboard_address": f"127.0.0.1:{where.dashboard or 0}",
            "dashboard": bool(where.dashboard),
        }
        if where.allocation is None:
            cluster = self._local(pages)
        else:
            cluster = self._on_slurm(where.allocation, pages)
        if where.dashboard:
            port = cluster.scheduler_info["services"]["dashboard"]
            logging.getLogger("gpmpi").info(f"The dashboard is at http://127.0.0.1:{port}/status")
        return self.enter_context(Client(cluster))

    def _existing(self, address: str) -> Client:
        try:
            client = self.enter_context(Client(address, timeout=_CONNECT_SECONDS))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"Cannot reach the scheduler {address}: {error}. Check its address."
            ) from None
        try:
            threads = client.nthreads()
            places = client.run(lambda: (socket.gethostname(), _affinity()))
        except ImportError as error:
            raise InputError(
                f"The workers of {address} cannot run gpmpi: {error}. Install it for them."
            ) from None
        for host in {host for host, _ in places.values()}:
            workers = [worker for worker in threads if places[worker][0] == host]
            wanted = self._where.ranks * sum(threads[worker] for worker in workers)
            available = len({core for worker in workers for core in places[worker][1]})
            if wanted > available:
                raise InputError(
                    f"The workers on {host} would start {wanted} ranks on {available} cores. "
                    "Lower --ranks, or start them with fewer threads."
                )
        return client

    def _local(self, pages: dict[str, Any]) -> LocalCluster:
        ranks = self._where.ranks
        workers = self._where.workers
        wanted = ranks * (workers or 1)
        if wanted > cores():
            raise InputError(
                f"That would start {wanted} ranks on {cores()} cores. Lower --ranks or --workers."
            )
        cluster = LocalCluster(
            n_workers=workers or cores() // ranks,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,
            dashboard_address=pages["dashboard_address"],
            scheduler_kwargs={"dashboard": pages["dashboard"]},
            memory_limit=None,
            silence_logs=logging.CRITICAL,
        )
        return self.enter_context(cluster)

    def _on_slurm(self, allocation: Allocation, pages: dict[str, Any]) -> Any:
        from dask_jobqueue import SLURMCluster
        from dask_jobqueue.slurm import SLURMJob

        # That import makes Ctrl-C look like success.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interface = self._where.interface or ""
        known = psutil.net_if_addrs()
        if interface not in known:
            raise InputError(
                "--slurm needs the --interface on which the nodes reach this one. "
                f"{suggest(interface, known)}"
            )
        options = [*allocation.options, "--job-name=gpmpi-worker", "--output=worker-%j.log"]
        call("sbatch", "--test-only", *options, "--wrap=true")

        class Job(SLURMJob):
            # As arguments, since SBATCH_ACCOUNT and its kin override a script's directives.
            submit_command = shlex.join(command_line("sbatch", *options))
            cancel_command = shlex.join(command_line("scancel"))

        # dask-jobqueue quotes no path, so the jobs start in this folder and find their
        # credentials by a plain name.
        self.enter_context(chdir(self._folder))
        self.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"}))
        cluster = SLURMCluster(
            job_cls=Job,  # type: ignore[arg-type]  # It is annotated as an instance.
            cores=1,
            memory="0B",  # No limit on the worker, which only starts the ranks.
            job_mem="0",
            nanny=False,
            # A worker that is cancelled just as it closes can hang, so it is killed soon after
            # SLURM's signal.
            python=f"exec timeout --kill-after=2 0 {shlex.quote(sys.executable)}",
            # mpiexec's srun would inherit --cpus-per-task, and hold all the ranks of a node to that
            # one core.
            job_directives_skip=["-n 1", "--cpus-per-task", "--mem=", "-t "],
            job_script_prologue=[
                f"{shlex.quote(sys.executable)} -m gpmpi compile",
                "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES=[]",
            ],
            worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
            interface=interface,
            security=True,
            shared_temp_directory=".",
            scheduler_options=pages,
            silence_logs=logging.CRITICAL,
        )
        self._jobs = self.enter_context(cluster)
        cluster.scale(jobs=self._where.workers or 1)
        logging.getLogger("gpmpi").info("Waiting for SLURM to start the workers")
        return cluster

    def tend(self, finished: int) -> None:
        """Replace SLURM jobs that have ended. Call it often, with the number of points finished.

        Raises InputError if the jobs bring no worker, or keep ending with no point finished.
        """
        if self._jobs is None or time.monotonic() < self._checked + _CHECK_EVERY:
            return
        self._checked = time.monotonic()
        # Dask's thread can change the dictionary of workers, so it is copied first.
        ours = {job.job_id for job in list(self._jobs.workers.values())} - {None}
        if finished != self._finished:
            self._finished = finished
            self._spent = set()
        self._spent |= ours
        workers = self._where.workers or 1
        if len(self._spent) > _LIVES * workers:
            raise InputError(
                f"{_LIVES} jobs a worker ended with no point finished. "
                "Raise --time, and run this again to go on."
            )
        self._jobs.scale(jobs=workers)
        if self.client.nthreads() or _queued(ours):
            self._alive = self._checked
        elif self._checked > self._alive + _PATIENCE:
            raise InputError(
                "SLURM's jobs ended before any worker connected. See worker-*.log in "
                f"{self._folder}, and check that the nodes have this --interface."
            )
