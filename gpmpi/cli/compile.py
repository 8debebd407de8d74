"""gpmpi compile"""

from argparse import Namespace
from typing import Any

import numpy as np
from mpi4py import MPI

from gpmpi.driver import solve
from gpmpi.inputs.problem import Box, Problem
from gpmpi.parallel.collective import Comm
from gpmpi.progress import logger
from gpmpi.sparse_factor import SparseFactor


def _exercise() -> None:
    """Call every compiled loop. They depend on neither the equation nor the dimension, so small problems do."""
    keys: dict[str, Any] = {
        "unknowns": "u",
        "equations": "-lap(u) = 1",
        "boundary": {"default": "u = 0"},
    }
    square = Box(
        x=(0, 1), y=(0, 1), holes={"hole": {"polygon": [[0.4, 0.4], [0.6, 0.4], [0.5, 0.6]]}}
    )
    solve(
        Problem(**keys, domain=square), MPI.COMM_SELF, points=1200, solver={"linear": "multigrid"}
    )
    solve(
        Problem(**keys, domain=Box(x=(0, 1))), MPI.COMM_SELF, points=20, solver={"method": "dense"}
    )
    SparseFactor(np.eye(3), nu=1.5, lengthscale=1, comm=MPI.COMM_SELF).sample()


def command(comm: Comm, arguments: Namespace) -> None:
    if comm.rank == 0:
        logger.addFilter(quiet := lambda record: record.getMessage().startswith("Compiling"))
        _exercise()
        logger.removeFilter(quiet)
