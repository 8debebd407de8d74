"""gpmpi sweep"""

import hashlib
import itertools
import json
import logging
import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from gpmpi.errors import ConvergenceError, InputError, excerpt
from gpmpi.files import read_bytes
from gpmpi.problem_file import read_problem
from gpmpi.sweep.cluster import connect
from gpmpi.sweep.graph import finished, run_points
from gpmpi.sweep.table import report
from gpmpi.sweep.tasks import Point

MOST_POINTS = 10_000


def _choices(option: str) -> list[str]:
    """Split KEY=V1,V2 into settings, at the commas that no bracket or quote encloses."""
    key, equals, text = option.partition("=")
    if not equals or not text:
        raise InputError(f"Cannot use --vary {excerpt(option)}. Write it like points.count=1000,4000.")
    values = [""]
    for piece in text.split(","):
        values[-1] += piece
        still_open = sum(map(values[-1].count, "([{")) > sum(map(values[-1].count, ")]}")) or values[-1].count('"') % 2
        values[-1:] = [values[-1] + ","] if still_open else [values[-1], ""]
    return list(dict.fromkeys(f"{key.strip()}={value.strip()}" for value in values if value))


def _files(table: Any) -> list[str]:
    """Return the names of the files that a problem's keys mention."""
    if isinstance(table, list):
        return [name for item in table for name in _files(item)]
    if not isinstance(table, dict):
        return []
    own = [table["file"]] if isinstance(table.get("file"), str) else []
    return own + [name for value in table.values() for name in _files(value)]


def _point(arguments: Namespace, folder: Path, settings: tuple[str, ...]) -> tuple[Point, list[float]]:
    """Name a point's folder after all that it depends on, so that a changed problem never finds an old result."""
    file, digest = Path(arguments.file).absolute(), hashlib.sha256(json.dumps(settings).encode())
    try:
        keys = read_problem(file, settings).as_keys("json")
        digest.update(json.dumps(keys).encode())
        for name in _files(keys):
            digest.update(read_bytes(file.parent / name))
    except InputError:  # Its run will say why.
        keys = {}
    ends = [keys["time"]["end"]] if "time" in keys else []
    stops = [end * k / arguments.windows for end in ends for k in range(1, arguments.windows)]
    return Point(file, settings, folder / digest.hexdigest()[:12], arguments.ranks), stops


def command(comm: Any, arguments: Namespace) -> None:
    if int(os.environ.get("PMI_SIZE", "1")) > 1:
        raise InputError("gpmpi sweep starts its own MPI jobs. Run it without mpiexec, and give --ranks.")
    axes = [_choices(option) for option in arguments.vary]
    if math.prod(map(len, axes)) * arguments.windows > MOST_POINTS:
        raise InputError(f"The sweep has more than the limit of {MOST_POINTS:,} points and windows. Vary less.")
    read_problem(arguments.file, [*arguments.set, *(axis[0] for axis in axes)])
    folder = Path(arguments.out or f"{Path(arguments.file).stem}-sweep").absolute()
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from None
    planned = [_point(arguments, folder, (*arguments.set, *chosen)) for chosen in itertools.product(*axes)]
    points = [point for point, _ in planned]
    outcomes = {point: outcome for point in points if (outcome := finished(point))}
    logging.getLogger("gpmpi").info(f"{len(points)} points, of which {len(outcomes)} are already solved")
    if left := [(point, stops) for point, stops in planned if point not in outcomes]:
        with connect(arguments.ranks, arguments.workers, arguments.scheduler) as client:
            found = run_points(client, [point for point, _ in left], [stops for _, stops in left])
        outcomes |= {point: outcome for (point, _), outcome in zip(left, found, strict=True)}
    report(folder, [axis[0].partition("=")[0] for axis in axes], points, [outcomes[point] for point in points])
    solved = sum(outcome["status"] == "solved" for outcome in outcomes.values())
    if not solved:
        raise ConvergenceError(f"No point was solved. The reasons are in {folder / 'sweep.csv'}.")
    print(f"Solved {solved} of {len(points)} points. Wrote {folder / 'sweep.csv'} and sweep.png")
