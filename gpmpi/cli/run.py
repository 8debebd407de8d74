"""gpmpi run"""

import json
import signal
import time
from argparse import Namespace
from pathlib import Path

import psutil

from gpmpi.arrays import Floats
from gpmpi.driver import solve
from gpmpi.inputs.problem_file import read_problem
from gpmpi.parallel.collective import Comm, together
from gpmpi.progress import logger
from gpmpi.results.sheets import write_rows

_INTERNAL = ("clock", "fingerprints", "parameter_samples", "pieces")


def _watch_for_warnings() -> list[int]:
    """Return a list that SLURM's warnings will be added to."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: received.append(number))
    return received


def _write_history(out: Path, history: dict[str, Floats]) -> list[str]:
    """Write the outputs at every step as a table and a plot beside the result. Return the paths."""
    from gpmpi.pictures.history import draw_history

    table, plot = (out.with_suffix(f".outputs.{suffix}") for suffix in ("csv", "png"))
    rows = zip(*(column.tolist() for column in history.values()), strict=True)
    write_rows(table, [dict(zip(history, row, strict=True)) for row in rows])
    draw_history(str(plot), history)
    return [str(table), str(plot)]


def command(comm: Comm, arguments: Namespace) -> None:
    """Solve the problem, write its result and print its summary. Collective."""
    with together(comm):
        problem = read_problem(arguments.file, arguments.set)
    out = arguments.out or f"{Path(arguments.file).stem}.h5"
    received = _watch_for_warnings() if problem.time and not problem.observations else []
    deadline = psutil.Process().create_time() + arguments.pause_after

    def interrupted() -> bool:
        return bool(received) or time.time() > deadline

    solution = solve(
        problem,
        comm,
        out=out,
        guess=arguments.guess,
        resume=arguments.resume,
        until=arguments.until,
        interrupted=interrupted,
    )
    written = [str(out)]
    if history := solution.history:
        with together(comm):
            written += _write_history(Path(out), history) if comm.rank == 0 else []
    if comm.rank == 0:
        report = f"{solution}\nWrote {', '.join(written)}"
        if arguments.json:
            logger.info(report)
        figures = {key: value for key, value in solution.summary.items() if key not in _INTERNAL}
        print(json.dumps(figures) if arguments.json else report)
