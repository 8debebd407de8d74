"""gpmpi run"""

import ctypes
import json
import os
import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpmpi.driver import solve
from gpmpi.parallel.collective import Comm, together
from gpmpi.problem_file import read_problem
from gpmpi.progress import logger


def _watch_for_warnings() -> list[int]:
    """Return a list that SLURM's warnings will be added to."""
    import gpmpi.parallel.matrices  # noqa: F401  # PETSc sets its own handlers when it starts.

    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: received.append(number))
    return received


@contextmanager
def _libraries_on_stderr() -> Iterator[None]:
    """CHOLMOD and PETSc print to standard output, which must hold only the summary."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def command(comm: Comm, arguments: Namespace) -> None:
    with together(comm):
        problem = read_problem(arguments.file, arguments.set)
    out, received = arguments.out or f"{Path(arguments.file).stem}.h5", _watch_for_warnings() if problem.time else []
    with _libraries_on_stderr():
        solution = solve(
            problem, comm, out=out, resume=arguments.resume, until=arguments.until, interrupted=lambda: bool(received)
        )
    if comm.rank == 0:
        report = f"{solution}\nWrote {out}"
        if arguments.json:
            logger.info(report)
        print(
            json.dumps({k: v for k, v in solution.summary.items() if k not in ("clock", "parameter_samples")})
            if arguments.json
            else report
        )
