"""The commands and their options."""

import argparse
import math
from typing import NoReturn

from gpmpi import __version__
from gpmpi.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError("it must be a whole number, from 1 to 999999999")
    return int(text)


def _problem(command: argparse.ArgumentParser, what: str = "the problem file") -> None:
    command.add_argument("file", metavar="FILE", help=what)
    command.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key, as in points.count=40000",
    )


def _solving(command: argparse.ArgumentParser) -> None:
    _problem(command)
    command.add_argument(
        "--out", metavar="RESULT.h5", help="default: the file's name with .h5, in this folder"
    )
    command.add_argument("--guess", metavar="EARLIER.h5", help="start from this result")
    command.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint, if there is one"
    )


def _subject(command: argparse.ArgumentParser) -> None:
    _problem(command, "a problem file, or with --column a table of scattered data")
    command.add_argument("--column", metavar="NAME", help="the table's values")
    command.add_argument(
        "--coordinates",
        metavar="X,Y",
        help="its coordinates; default: those of x, y, z, t that it has",
    )


def _allocation(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("for each SLURM job")
    group.add_argument("--nodes", type=_count)
    group.add_argument("--time", default="1:00:00", help="the limit; default: 1:00:00")
    group.add_argument("--account")
    group.add_argument("--partition")
    group.add_argument("--mem", help="on each node, such as 64G")
    command.add_argument(
        "--launcher", metavar="COMMAND", help="such as 'srun --mpi=pmi2'; default: mpiexec"
    )


def _pool(command: argparse.ArgumentParser, name: str) -> None:
    command.add_argument("--out", metavar="FOLDER", help=f"default: the file's name with -{name}")
    command.add_argument("--ranks", type=_count, default=1, help="for each run")
    command.add_argument(
        "--workers", type=_count, help="runs at once; default: as the cores allow, or 1 on SLURM"
    )
    command.add_argument(
        "--dashboard", type=_count, metavar="PORT", help="serve Dask's dashboard on loopback"
    )
    place = command.add_mutually_exclusive_group()
    place.add_argument(
        "--scheduler", metavar="ADDRESS", help="of a running Dask cluster, in place of a local one"
    )
    place.add_argument("--slurm", action="store_true", help="submit a SLURM job for each worker")
    command.add_argument(
        "--interface", metavar="NAME", help="with --slurm, the network to listen on, such as ib0"
    )
    _allocation(command)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="gpmpi", description="Solve nonlinear PDEs by Gaussian-process collocation.")
    top.add_argument("--version", action="version", version=f"gpmpi {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    def on_result(name: str, purpose: str) -> argparse.ArgumentParser:
        (command := add(name, purpose)).add_argument(
            "result", metavar="RESULT.h5", help="what gpmpi run wrote"
        )
        return command

    add("init", "write a problem file to start from").add_argument(
        "name", metavar="NAME", help="for NAME.toml"
    )
    _problem(check := add("check", "validate a problem without solving it"))
    check.add_argument(
        "--plot", metavar="PICTURE.png", help="draw the points by boundary part, with normals"
    )
    _solving(run := add("run", "solve a problem, alone or under mpiexec"))
    run.add_argument("--json", action="store_true", help="print the summary as JSON")
    run.add_argument(
        "--until", type=float, default=math.inf, metavar="TIME", help="pause once past this time"
    )
    run.add_argument(
        "--pause-after",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="or after this wall time",
    )
    evaluate = on_result("eval", "print the solution at points, or its outputs, as CSV")
    evaluate.add_argument(
        "points",
        nargs="?",
        metavar="POINTS.csv",
        help="a table with a column for each coordinate; without it, outputs are printed",
    )
    plot = on_result("plot", "draw a result")
    plot.add_argument("--out", metavar="PICTURE.png", help="default: the result's name with .png")
    plot.add_argument("--json", action="store_true", help="also print the result's summary as JSON")
    plot.add_argument(
        "--at",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="hold a coordinate, as in t=0.5",
    )
    export = on_result("export", "write a result for ParaView")
    export.add_argument(
        "out", metavar="OUT.vtu", help="several saved times also give OUT.pvd, which lists them"
    )
    for command in (evaluate, plot, export):
        command.add_argument(
            "--of", action="append", metavar="EXPR", help="what to show; default: each unknown"
        )
    evaluate.add_argument("--std", action="store_true", help="add posterior standard deviations")
    _problem(
        sweep := add(
            "sweep",
            "run a problem for several values of its keys, or in windows of time, with Dask",
        )
    )
    sweep.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=V1,V2",
        help="several give all combinations",
    )
    sweep.add_argument(
        "--windows", type=_count, default=1, help="tasks for each time-dependent run"
    )
    _pool(sweep, "sweep")
    _subject(
        learn := add(
            "learn", "choose a kernel by Empirical Bayes or Kernel Flow, and plot the loss"
        )
    )
    learn.add_argument("--json", action="store_true", help="print what was learnt as JSON")
    _pool(learn, "learn")
    _subject(loss := add("loss", "print one kernel's losses as JSON"))
    loss.add_argument(
        "--ranges", action="store_true", help="print what gpmpi learn would search instead"
    )
    loss.add_argument("--batch", action="store_true", help=argparse.SUPPRESS)
    # For a sweep's tasks. Standard output would not do, since launchers add banners and labels.
    top.set_defaults(print_to=None)
    for command in (run, plot, loss):
        command.add_argument("--print-to", help=argparse.SUPPRESS)
    _solving(submit := add("submit", "run a problem as a SLURM job"))
    submit.add_argument("--tasks", type=_count, help="ranks in all; default: one on each node")
    _allocation(submit)
    submit.add_argument(
        "--margin",
        type=_count,
        metavar="SECONDS",
        help="how long before the limit a stepped run pauses",
    )
    submit.add_argument(
        "--dry-run", action="store_true", help="print the script, and submit nothing"
    )
    add("compile", "compile gpmpi's loops for this machine, once, before many ranks need them")
    return top
