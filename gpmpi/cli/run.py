"""gpmpi run"""

import json
import time
from argparse import Namespace
from pathlib import Path

from gpmpi.parallel.collective import Comm, together
from gpmpi.parallel.resources import peak_memory_mb
from gpmpi.problem_file import read_problem
from gpmpi.progress import logger
from gpmpi.solver.driver import solve
from gpmpi.storage import check_target, save


def command(comm: Comm, arguments: Namespace) -> None:
    with together(comm):
        problem = read_problem(arguments.file, arguments.set)
    out = arguments.out or f"{Path(arguments.file).stem}.h5"
    check_target(comm, out)
    solution = solve(problem, comm)
    began = time.perf_counter()
    save(solution, out)
    solution.summary["seconds"]["write"] = time.perf_counter() - began
    solution.summary["peak_memory_mb"] = comm.allgather(peak_memory_mb())
    if comm.rank == 0:
        report = f"{solution}\nWrote {out}"
        if arguments.json:
            logger.info(report)
        print(json.dumps(solution.summary) if arguments.json else report)
