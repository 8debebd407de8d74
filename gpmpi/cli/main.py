"""The command line: how it starts, reports and ends."""

import gc
import logging
import os
import sys
import traceback
from argparse import Namespace
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from gpmpi.cli.arguments import parser
from gpmpi.cli.output import discard, print_last, printing_to, standard_output_reserved
from gpmpi.errors import GpmpiError, InputError, Paused
from gpmpi.parallel.launch import launched, world
from gpmpi.parallel.signals import sigterm_deferred

# These start MPI jobs, or none. Starting MPI here too would open a port for nothing, which a login
# node may forbid.
_ONE_PROCESS = ("init", "submit", "sweep")
_WITHOUT_MPI = (*_ONE_PROCESS, "learn")
_INTERRUPTED = 130  # As a shell reports SIGINT.


def _announce_compiling() -> None:
    from numba.core import event

    class Announcer(event.Listener):
        said = False

        def on_start(self, _: Any) -> None:
            if not self.said:
                self.said = True
                logging.getLogger("gpmpi").info(
                    "Compiling for this machine; later runs will not need to."
                )

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


def _abort(comm: Any, message: str, status: int) -> NoReturn:
    """End every rank, after a failure that the others cannot know of."""
    print_last(f"error: {message}")
    if comm.size > 1:
        discard(sys.stderr.fileno())  # MPI's own report would bury ours.
        comm.Abort(status)
    sys.exit(status)


def _notes(error: BaseException) -> str:
    """Return what a run added to an error, about the work that it kept."""
    return "".join(f" {note}" for note in getattr(error, "__notes__", ()))


def _lacks_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError):
        return True
    petsc = sys.modules.get("gpmpi.parallel.petsc")  # Importing it would start MPI.
    return petsc is not None and petsc.is_out_of_memory(error)


def _parse(started: int) -> Namespace:
    """Return the arguments of a command that was started as this many processes."""
    try:
        return parser().parse_args()
    except InputError:
        if started > 1:
            # Open MPI kills all ranks once one has failed. Ending MPI makes them wait until the
            # first has said why.
            import_module("mpi4py.MPI")
        raise


def _import_for_good(name: str) -> ModuleType:
    """Import a module, and hide all that it brings from the garbage collector.

    That saves a quarter of a small run.
    """
    if name not in sys.modules:
        gc.disable()
        try:
            import_module(name)
            gc.freeze()
        finally:
            gc.enable()
    return sys.modules[name]


@standard_output_reserved()
def main() -> NoReturn:
    """Run the command in ``sys.argv``, and exit with its status.

    Rank 0 reports a GpmpiError, which all ranks raise. Any other failure aborts the whole job.
    """
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rank, started = launched()
    comm: Any = SimpleNamespace(rank=rank, size=1)  # Until MPI starts, if it does.
    try:
        arguments = _parse(started)
        if started > 1 and arguments.command in _ONE_PROCESS:
            # Each says so, since it cannot know that the first was given this command.
            comm.rank = 0
            raise InputError(
                f"gpmpi {arguments.command} runs as one process. Start it without mpiexec or srun."
            )
        with sigterm_deferred():  # MPI and BLAS start their threads here.
            if arguments.command not in _WITHOUT_MPI or started > 1:
                comm = world()
            command = _import_for_good(f"gpmpi.cli.{arguments.command}").command
        if comm.rank == 0:
            logging.getLogger("gpmpi").addHandler(logging.StreamHandler())
            logging.getLogger("gpmpi").setLevel(logging.INFO)
            if not isinstance(comm, SimpleNamespace):
                _announce_compiling()
        with printing_to(arguments.print_to if comm.rank == 0 else None):
            command(comm, arguments)
        sys.stdout.flush()
    except GpmpiError as error:
        if comm.rank == 0:
            is_pause = isinstance(error, Paused)
            print_last(str(error) if is_pause else f"error: {error}{_notes(error)}")
        sys.exit(error.status)
    except BrokenPipeError:  # As in `gpmpi eval ... | head`.
        discard(sys.stdout.fileno())
    except KeyboardInterrupt as error:
        _abort(comm, f"Interrupted. Any earlier result is unchanged.{_notes(error)}", _INTERRUPTED)
    except Exception as error:
        if _lacks_memory(error):
            message = f"Rank {comm.rank} ran out of memory. Use fewer points or more nodes."
            _abort(comm, message + _notes(error), InputError.status)
        traceback.print_exc()
        message = f"Rank {comm.rank} failed unexpectedly with {error!r}."
        _abort(comm, f"{message} Please report it, with the above.", 1)
    sys.exit(0)
