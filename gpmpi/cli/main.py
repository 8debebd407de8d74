"""The command line: its arguments, and how it reports and ends."""

import argparse
import io
import logging
import math
import os
import sys
import traceback
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NoReturn

from gpmpi import __version__
from gpmpi.errors import GpmpiError, InputError, Paused


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("it must be a whole number, at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gpmpi", description="Solve nonlinear PDEs by Gaussian-process collocation.")
    parser.add_argument("--version", action="version", version=f"gpmpi {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def on_problem(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("file", metavar="FILE", help="the problem file")
        command.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key, as in points.count=40000"
        )
        return command

    def on_result(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("result", metavar="RESULT.h5", help="what gpmpi run wrote")
        return command

    run = on_problem("run", "solve a problem, alone or under mpiexec")
    run.add_argument("--out", metavar="RESULT.h5", help="default: the file's name with .h5, in this folder")
    run.add_argument("--json", action="store_true", help="print the summary as JSON")
    run.add_argument("--resume", action="store_true", help="go on from the last checkpoint, if there is one")
    run.add_argument("--until", type=float, default=math.inf, metavar="TIME", help="pause once past this time")
    check = on_problem("check", "validate a problem without solving it")
    check.add_argument("--plot", metavar="PICTURE.png", help="draw the points by boundary part, with normals")
    evaluate = on_result("eval", "print the solution at points, as CSV")
    evaluate.add_argument("points", metavar="POINTS.csv", help="a table with a column for each coordinate")
    evaluate.add_argument("--of", action="append", metavar="EXPR", help="what to evaluate; default: each unknown")
    evaluate.add_argument("--std", action="store_true", help="add posterior standard deviations")
    plot = on_result("plot", "draw a result")
    plot.add_argument("--out", metavar="PICTURE.png", help="default: the result's name with .png")
    plot.add_argument("--json", action="store_true", help="also print the result's summary as JSON")
    sweep = on_problem("sweep", "run a problem for several values of its keys, or in windows of time, with Dask")
    sweep.add_argument(
        "--vary", action="append", default=[], metavar="KEY=V1,V2", help="several give every combination"
    )
    sweep.add_argument("--out", metavar="FOLDER", help="default: the file's name with -sweep")
    sweep.add_argument("--ranks", type=_count, default=1, help="for each run")
    sweep.add_argument("--windows", type=_count, default=1, help="tasks for each time-dependent run")
    sweep.add_argument("--workers", type=_count, help="runs at once; default: as many as the cores allow")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="of a running Dask cluster, in place of a local one")
    return parser


def _announce_compiling() -> None:
    from numba.core import event

    class Announcer(event.Listener):
        said = False

        def on_start(self, _: Any) -> None:
            if not self.said:
                self.said = True
                logging.getLogger("gpmpi").info("Compiling for this machine; later runs will not need to.")

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


def _abort(comm: Any, message: str, status: int) -> NoReturn:
    """End every rank, after a failure that the others cannot know of."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    if comm.size > 1:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # MPI's own report would bury ours.
        comm.Abort(status)
    sys.exit(status)


def main() -> NoReturn:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may hold what the locale cannot.
    # A sweep only starts MPI jobs. Starting MPI here too would open a port for nothing.
    comm = SimpleNamespace(rank=0, size=1) if sys.argv[1:2] == ["sweep"] else import_module("mpi4py.MPI").COMM_WORLD
    try:
        arguments = _parser().parse_args()
        if comm.rank == 0:
            logging.getLogger("gpmpi").addHandler(logging.StreamHandler())
            logging.getLogger("gpmpi").setLevel(logging.INFO)
            _announce_compiling()
        import_module(f"gpmpi.cli.{arguments.command}").command(comm, arguments)
        sys.stdout.flush()
    except GpmpiError as error:
        if comm.rank == 0:
            print(error if isinstance(error, Paused) else f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(error.status)
    except BrokenPipeError:  # As in `gpmpi eval ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        _abort(comm, "Interrupted. Any earlier result is unchanged.", 130)
    except MemoryError:
        _abort(comm, f"Rank {comm.rank} ran out of memory. Use fewer points or more nodes.", 2)
    except Exception as error:
        traceback.print_exc()
        _abort(comm, f"Rank {comm.rank} failed unexpectedly with {error!r}. Please report it, with the above.", 1)
    sys.exit(0)
