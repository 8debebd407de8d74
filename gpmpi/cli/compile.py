"""gpmpi compile"""

import logging
from argparse import Namespace
from typing import Any

import numpy as np
from mpi4py import MPI
from scipy.sparse import csr_array

from gpmpi.driver import solve
from gpmpi.inputs.problem import Problem
from gpmpi.inputs.shapes import Box
from gpmpi.linear.products import times
from gpmpi.parallel.collective import Comm
from gpmpi.progress import logger
from gpmpi.sparse_factor import SparseFactor


def _exercise() -> None:
    """Call every compiled loop. None depends on the equation or the dimension."""
    alone = MPI.COMM_SELF
    keys: dict[str, Any] = {"unknowns": "u", "boundary": {"default": "u = 0"}}
    hole = {"polygon": [[0.4, 0.4], [0.6, 0.4], [0.5, 0.6]]}
    square = Box(x=(0, 1), y=(0, 1), holes={"hole": hole})
    folded = Problem(**keys, equations=["-lap(u) + u*diff(u, x) = 1"], domain=square)
    solve(folded, alone, points=1200, solver={"linear": "multigrid"})
    line = Problem(**keys, equations=["-lap(u) = 1"], domain=Box(x=(0, 1)))
    solve(line, alone, points=20, solver={"method": "dense"})
    times(csr_array(np.eye(2)), np.eye(2))
    SparseFactor(np.eye(3), nu=1.5, lengthscale=1, comm=alone).sample()


def _is_about_compiling(record: logging.LogRecord) -> bool:
    return record.getMessage().startswith("Compiling")


def command(comm: Comm, arguments: Namespace) -> None:
    """Fill Numba's cache, from rank 0."""
    if comm.rank == 0:
        logger.addFilter(_is_about_compiling)
        _exercise()
        logger.removeFilter(_is_about_compiling)
