"""gpmpi loss"""

import json
import math
from argparse import Namespace
from dataclasses import asdict

from gpmpi.errors import InputError
from gpmpi.inputs.files import read_bytes
from gpmpi.inputs.problem import Tuning
from gpmpi.inputs.problem_file import overridden, read_problem
from gpmpi.inputs.tables import Sheet
from gpmpi.learning.api import in_full
from gpmpi.learning.choice import Subject
from gpmpi.learning.scattered import Scattered
from gpmpi.parallel.collective import Comm, share, together


def _scattered(comm: Comm, arguments: Namespace, searching: bool) -> Scattered:
    with together(comm):
        keys = Tuning(**overridden({}, arguments.set))
        names = []
        if arguments.coordinates:
            names = [name.strip() for name in arguments.coordinates.split(",")]
        sheet = Sheet(arguments.file, read_bytes(arguments.file), [*names, arguments.column])
        if not names:
            names = [
                name for name in "xyzt" if sheet.has(name) and name != arguments.column.lower()
            ]
        if not names:
            raise InputError(
                f"{arguments.file} has no column x, y, z or t. "
                "Name its coordinates with --coordinates."
            )
        table = sheet.numbers([*names, arguments.column])[share(comm, len(sheet.lines))]
    return Scattered(comm, table[:, :-1], table[:, -1], names, keys.opened() if searching else keys)


def read_subject(comm: Comm, arguments: Namespace, searching: bool) -> Subject:
    """Return the table of values, or else the problem, whose kernel is judged. Collective.

    When ``searching``, the lengthscale is to be learnt if nothing else is.
    """
    if arguments.column:
        return _scattered(comm, arguments, searching)
    with together(comm):
        problem = read_problem(arguments.file, arguments.set)
    return in_full(comm, problem.opened() if searching else problem)


def command(comm: Comm, arguments: Namespace) -> None:
    """Print as JSON the losses of one kernel, or else the ranges of a search. Collective."""
    subject = read_subject(comm, arguments, arguments.ranges)
    if arguments.ranges:
        found = asdict(subject.question)
    else:
        found = asdict(subject.trial({}))
        del found["values"]
        losses = found["losses"].items()
        found["losses"] = {name: value for name, value in losses if math.isfinite(value)}
    if comm.rank == 0:
        print(json.dumps(found))
