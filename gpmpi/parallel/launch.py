"""What the launcher says of this job, and starting MPI and PETSc. Importing this starts neither."""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpmpi.errors import InputError

if TYPE_CHECKING:
    from gpmpi.parallel.collective import Comm

# The innermost launcher comes first: mpiexec within a SLURM job starts its helpers with srun.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
# Open MPI's, and that of MPICH and its kin.
_SET_BY_MPIEXEC = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")


def is_rank_variable(name: str) -> bool:
    """Say whether this variable ties a process to one MPI job, and so must not reach another."""
    is_setting = name.startswith("PMIX_MCA_")
    return name.startswith(("PMI_", "PMIX_", "OMPI_COMM_")) and not is_setting


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _typed_in_a_step() -> bool:
    """Say whether this was started at the prompt of ``srun --pty bash``.

    It is then one process, whatever the step's size. SLURM's variables cannot tell, since all that
    the shell starts inherits them. But the tasks of another srun have no terminal, and only an
    interactive shell puts a command in a process group apart from the session's.
    """
    if "SLURM_PTY_PORT" not in os.environ or any(name in os.environ for name in _SET_BY_MPIEXEC):
        return False
    return _has_terminal() and os.getpgrp() != os.getsid(0)


def launched() -> tuple[int, int]:
    """Return this process's place among those that were started together, and their number."""
    if _typed_in_a_step():
        return 0, 1
    for size, rank in _LAUNCHERS:
        if os.environ.get(size, "").isdecimal():
            return int(os.environ.get(rank, "0")), int(os.environ[size])
    return 0, 1


@cache
def _unlink_shared_memory() -> None:
    """Remove the name of the memory that MPICH's ranks share, and have open once MPI has started.

    MPICH 5 removes it only on a clean exit, and derives it from SLURM's job and step, which a
    requeued job repeats. That job would take the old messages in it for new ones, and fail or hang
    as it starts.
    """
    with suppress(OSError):
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        for name in re.findall(r"/dev/shm/mpich_shm_\w+$", mapped, re.MULTILINE):
            Path(name).unlink(missing_ok=True)


def world(comm: "Comm | None" = None) -> "Comm":
    """Start MPI, and return ``comm``, or else the world.

    Raises:
        InputError: The world is wanted, and MPI sees only one of the processes that were started.
    """
    if _typed_in_a_step():  # Or MPI would wait for the step's other tasks.
        for name in filter(is_rank_variable, list(os.environ)):
            del os.environ[name]
    mpi = import_module("mpi4py.MPI")
    _unlink_shared_memory()
    if comm is not None:
        return comm
    _, started = launched()
    if mpi.COMM_WORLD.size == 1 and started > 1:
        raise InputError(
            f"{started} processes were started, but MPI sees each one alone, so each would solve "
            "the whole problem and write the same file. "
            f"Use srun --mpi=pmi2 (or pmix), or the mpiexec of {mpi.get_vendor()[0]}."
        )
    return mpi.COMM_WORLD


def start_petsc(comm: "Comm | None" = None) -> Any:
    """Return the module ``petsc4py.PETSc``, starting PETSc and MPI if they are not running.

    Starting is collective over ``comm`` (by default the world), which becomes PETSc's own world.
    """
    # Each call of init adds a collective step at exit, so ranks that made more calls would hang.
    if "petsc4py.PETSc" not in sys.modules:
        # PETSc would answer SIGTERM, SIGPIPE and their like with a crash report, in place of the
        # program's own handlers.
        import_module("petsc4py").init(["gpmpi", "-no_signal_handler"], comm=comm)
    return import_module("petsc4py.PETSc")
