"""The Dask cluster that runs the tasks."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import dask
from distributed import Client, LocalCluster

from gpmpi.errors import InputError

# An open scheduler runs anyone's code, and its web pages need not be served at all.
_QUIET: dict[str, list[str]] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}


@contextmanager
def connect(ranks: int, workers: int | None, scheduler: str | None) -> Iterator[Client]:
    """Yield a client of the given scheduler, or of a cluster on loopback with TLS and temporary credentials."""
    with ExitStack() as stack:
        if scheduler is not None:
            try:
                client = stack.enter_context(Client(scheduler, timeout=15))
            except (OSError, ValueError) as error:
                raise InputError(f"Cannot reach the scheduler {scheduler}: {error}. Check its address.") from None
            yield client
            return
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if ranks * (workers or 1) > cores:
            raise InputError(
                f"That would start {ranks * (workers or 1)} ranks on {cores} cores. Lower --ranks or --workers."
            )
        stack.enter_context(dask.config.set(_QUIET))
        cluster = LocalCluster(
            n_workers=workers or cores // ranks,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=None,
            silence_logs=logging.CRITICAL,
        )
        yield stack.enter_context(Client(stack.enter_context(cluster)))
