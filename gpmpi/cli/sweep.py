"""gpmpi sweep"""

import itertools
import math
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpmpi.cli.pool import make_pool
from gpmpi.errors import ConvergenceError, InputError, excerpt
from gpmpi.inputs.problem_file import read_problem
from gpmpi.sweep.folders import contents, digest, make_folder
from gpmpi.sweep.graph import chain, complete
from gpmpi.sweep.table import report
from gpmpi.sweep.tasks import Launcher, Point

MOST_POINTS = 10_000


def _choices(option: str) -> list[str]:
    """Split KEY=V1,V2 into settings, at the commas that no bracket or quote encloses."""
    key, equals, text = option.partition("=")
    if not equals or not text.strip(", "):
        raise InputError(
            f"Cannot use --vary {excerpt(option)}. Write it like points.count=1000,4000."
        )
    values = [""]
    for piece in text.split(","):
        values[-1] += piece
        still_open = (
            sum(map(values[-1].count, "([{")) > sum(map(values[-1].count, ")]}"))
            or values[-1].count('"') % 2
        )
        values[-1:] = [values[-1] + ","] if still_open else [values[-1], ""]
    return list(dict.fromkeys(f"{key.strip()}={value.strip()}" for value in values if value))


def _point(
    arguments: Namespace, folder: Path, launcher: Launcher, chosen: tuple[str, ...]
) -> Point:
    file, settings, inputs, stops = (
        Path(arguments.file).absolute(),
        [*arguments.set, *chosen],
        list[bytes](),
        list[float](),
    )
    with suppress(InputError):  # Its run will say why.
        inputs = contents(problem := read_problem(file, settings))
        stops = [
            problem.time.end * k / arguments.windows
            for k in range(1, arguments.windows)
            if problem.time
        ]
    words = "run", str(file), *(f"--set={setting}" for setting in settings)
    return Point(
        " ".join(chosen) or file.name,
        words,
        folder / digest(settings, inputs),
        launcher,
        tuple(stops),
    )


def command(comm: Any, arguments: Namespace) -> None:
    axes = [_choices(option) for option in arguments.vary]
    if math.prod(map(len, axes)) * arguments.windows > MOST_POINTS:
        raise InputError(
            f"The sweep has more than the limit of {MOST_POINTS:,} points and windows. Vary less."
        )
    read_problem(arguments.file, [*arguments.set, *(axis[0] for axis in axes)])
    folder, combinations = (
        make_folder(arguments.out or f"{Path(arguments.file).stem}-sweep"),
        list(itertools.product(*axes)),
    )
    pool, launcher = make_pool(arguments, folder)
    points = [_point(arguments, folder, launcher, chosen) for chosen in combinations]
    with pool:
        outcomes = complete(pool, points, chain)
    report(
        folder,
        [dict(setting.split("=", 1) for setting in chosen) for chosen in combinations],
        points,
        outcomes,
    )
    if not (solved := sum(outcome["status"] == "solved" for outcome in outcomes)):
        raise ConvergenceError(f"No point was solved. The reasons are in {folder / 'sweep.csv'}.")
    print(f"Solved {solved} of {len(points)} points. Wrote {folder / 'sweep.csv'} and sweep.png")
