"""What the launcher says of this job. Importing this does not start MPI."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from gpmpi.errors import InputError

if TYPE_CHECKING:
    from gpmpi.parallel.collective import Comm

# The innermost launcher comes first: mpiexec within a SLURM job starts its helpers with srun.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def launched() -> tuple[int, int]:
    """Return this process's place among those that were started together, and their number."""
    for size, rank in _LAUNCHERS:
        # A shell from `srun --pty` is one process, however many tasks its step has.
        if os.environ.get(size, "").isdecimal() and not (size.startswith("SLURM") and "SLURM_PTY_PORT" in os.environ):
            return int(os.environ.get(rank, "0")), int(os.environ[size])
    return 0, 1


def world(comm: "Comm | None" = None) -> "Comm":
    """Return ``comm``, or else the world, once it is certain that the world holds all that were started."""
    if comm is not None:
        return comm
    mpi = import_module("mpi4py.MPI")
    if mpi.COMM_WORLD.size == 1 < (started := launched()[1]):
        raise InputError(
            f"{started} processes were started, but MPI sees each one alone, so each would solve the whole problem "
            f"and write the same file. Use srun --mpi=pmi2 (or pmix), or the mpiexec of {mpi.get_vendor()[0]}."
        )
    return mpi.COMM_WORLD
