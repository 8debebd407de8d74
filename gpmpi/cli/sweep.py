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

# The options multiply, so a slip could otherwise ask for more jobs and folders than was meant.
MOST_POINTS = 10_000


def _is_open(text: str) -> bool:
    """Tell whether text ends inside a bracket or a quote."""
    opened = sum(map(text.count, "([{"))
    closed = sum(map(text.count, ")]}"))
    return opened > closed or text.count('"') % 2 == 1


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
        if _is_open(values[-1]):
            values[-1] += ","
        else:
            values.append("")
    return list(dict.fromkeys(f"{key.strip()}={value.strip()}" for value in values if value))


def _point(
    arguments: Namespace, folder: Path, launcher: Launcher, chosen: tuple[str, ...]
) -> Point:
    """Return the run with the settings ``chosen``, one from each --vary."""
    file = Path(arguments.file).absolute()
    settings = [*arguments.set, *chosen]
    inputs: list[bytes] = []
    stops: tuple[float, ...] = ()
    with suppress(InputError):  # Its run will say why.
        problem = read_problem(file, settings)
        inputs = contents(problem)
        if problem.time:
            windows = arguments.windows
            stops = tuple(problem.time.end * k / windows for k in range(1, windows))
    title = " ".join(chosen) or file.name
    words = "run", str(file), *(f"--set={setting}" for setting in settings)
    return Point(title, words, folder / digest(settings, inputs), launcher, stops)


def command(comm: Any, arguments: Namespace) -> None:
    """Run every combination of the varied keys, and write their table and plot."""
    axes = [_choices(option) for option in arguments.vary]
    if math.prod(map(len, axes)) * arguments.windows > MOST_POINTS:
        raise InputError(
            f"The sweep has more than the limit of {MOST_POINTS:,} points and windows. Vary less."
        )
    # A mistake in the file or in a key is reported before any job starts.
    read_problem(arguments.file, [*arguments.set, *(axis[0] for axis in axes)])
    folder = make_folder(arguments.out or f"{Path(arguments.file).stem}-sweep")
    combinations = list(itertools.product(*axes))
    pool, launcher = make_pool(arguments, folder)
    points = [_point(arguments, folder, launcher, chosen) for chosen in combinations]
    with pool:
        outcomes = complete(pool, points, chain)
    varied = [dict(setting.split("=", 1) for setting in chosen) for chosen in combinations]
    report(folder, varied, points, outcomes)
    solved = sum(outcome["status"] == "solved" for outcome in outcomes)
    if not solved:
        raise ConvergenceError(f"No point was solved. The reasons are in {folder / 'sweep.csv'}.")
    print(f"Solved {solved} of {len(points)} points. Wrote {folder / 'sweep.csv'} and sweep.png")
