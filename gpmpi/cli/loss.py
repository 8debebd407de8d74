"""gpmpi loss"""

import json
import math
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from gpmpi.errors import ConvergenceError, InputError
from gpmpi.inputs.files import read_bytes
from gpmpi.inputs.problem import Tuning
from gpmpi.inputs.problem_file import overridden, read_problem
from gpmpi.inputs.tables import Sheet
from gpmpi.learning.api import in_full
from gpmpi.learning.choice import Learnt, Subject
from gpmpi.learning.scattered import Scattered
from gpmpi.learning.search import Trial, Values
from gpmpi.parallel.collective import Comm, anywhere, share, together

_A_START = 2.0  # Seconds: about what a job takes before it tries its candidate.
_LONGEST_BATCH = 60.0  # Seconds, which an interrupted search would lose.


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


class _TooSlow(Exception):
    pass


def _quick_trials(comm: Comm, subject: Subject) -> list[Trial]:
    """Begin the search, and go on while a job for each candidate would be slower. Collective."""
    trials: list[Trial] = []
    began = time.monotonic()

    def one(values: Values) -> Trial:
        seconds = time.monotonic() - began
        if anywhere(comm, seconds > min(_A_START * (len(trials) + 1), _LONGEST_BATCH)):
            raise _TooSlow
        trials.append(subject.trial(values))
        return trials[-1]

    with suppress(_TooSlow, ConvergenceError):
        Learnt.of(subject.question, lambda batch: list(map(one, batch)))
    return trials


def _as_keys(trial: Trial) -> dict[str, Any]:
    """JSON has no infinity."""
    losses = {name: value for name, value in trial.losses.items() if math.isfinite(value)}
    return asdict(trial) | {"losses": losses}


def command(comm: Comm, arguments: Namespace) -> None:
    """Print as JSON the losses of one kernel, or else the ranges of a search. Collective."""
    subject = read_subject(comm, arguments, arguments.ranges)
    if arguments.ranges:
        found = asdict(subject.question)
        if arguments.batch:
            found["trials"] = [_as_keys(trial) for trial in _quick_trials(comm, subject)]
    else:
        found = _as_keys(subject.trial({}))
        del found["values"]
    if comm.rank == 0:
        print(json.dumps(found))
