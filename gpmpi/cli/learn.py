"""gpmpi learn"""

import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from gpmpi.cli.pool import make_pool
from gpmpi.errors import ConvergenceError, InputError
from gpmpi.inputs.files import read_bytes
from gpmpi.inputs.problem_file import as_toml, read_problem
from gpmpi.learning.choice import Learnt, Question
from gpmpi.learning.search import Range, Trial, Values, described
from gpmpi.pictures.curves import draw_losses
from gpmpi.results.sheets import write_rows
from gpmpi.sweep.folders import contents, digest, make_folder


def _shared_options(arguments: Namespace) -> list[str]:
    """Return the options that every candidate's job is given."""
    options = []
    if arguments.column:
        options.append(f"--column={arguments.column}")
    if arguments.coordinates:
        options.append(f"--coordinates={arguments.coordinates}")
    return options + [f"--set={setting}" for setting in arguments.set]


def _question(outcome: dict[str, Any]) -> Question:
    """Return what a job of ``gpmpi loss --ranges`` found, or raise its error here."""
    if "summary" not in outcome:
        if outcome.get("code") == InputError.status:
            raise InputError(outcome["reason"])
        raise ConvergenceError(outcome["reason"])
    summary = outcome["summary"]
    ranges = [Range(**each) for each in summary["ranges"]]
    return Question(summary["loss"], ranges, summary["points"], summary["rescale"])


def _trial(values: Values, outcome: dict[str, Any]) -> Trial:
    if "summary" in outcome:
        return Trial(values, **outcome["summary"])
    return Trial(values, reason=outcome["reason"])


def _with_dask(arguments: Namespace, folder: Path) -> Learnt:
    """Search with a job of ``gpmpi loss`` for each candidate that the first job has not tried."""
    from gpmpi.sweep.graph import complete, single
    from gpmpi.sweep.tasks import Point

    file = Path(arguments.file).absolute()
    shared = _shared_options(arguments)
    inputs = [read_bytes(file)] if arguments.column else contents(read_problem(file, arguments.set))
    source = digest(shared, inputs)
    pool, launcher = make_pool(arguments, folder)

    def point(title: str, *options: str) -> Point:
        words = "loss", str(file), *shared, *options
        return Point(title, words, folder / digest([source, *options], []), launcher)

    def candidate(values: Values) -> Point:
        settings = [f"--set=kernel.{path}={value!r}" for path, value in values.items()]
        return point(described(values), *settings, f"--set=learning.points={question.points}")

    def evaluate(batch: list[Values]) -> list[Trial]:
        new = [values for values in batch if all(trial.values != values for trial in tried)]
        outcomes = complete(pool, [candidate(values) for values in new], single)
        tried.extend(map(_trial, new, outcomes))
        return [next(trial for trial in tried if trial.values == values) for values in batch]

    with pool:
        (first,) = complete(pool, [point("the ranges", "--ranges", "--batch")], single)
        question = _question(first)
        tried = [Trial(**keys) for keys in first["summary"]["trials"]]
        learnt = Learnt.of(question, evaluate)
    notes = [f"note: {note}" for note in learnt.notes]
    logging.getLogger("gpmpi").info("\n".join([str(learnt), *notes]))
    return learnt


def _report(learnt: Learnt, folder: Path, as_json: bool) -> None:
    rows = [trial.values | trial.losses | {"reason": trial.reason} for trial in learnt.trials]
    rows.sort(key=lambda row: [row[path] for path in learnt.values])
    write_rows(folder / "learn.csv", rows)
    draw_losses(str(folder / "learn.png"), learnt)
    logging.getLogger("gpmpi").info(f"Wrote {folder / 'learn.csv'} and learn.png")
    if as_json:
        print(json.dumps(learnt.summary | {"kernel": learnt.kernel}))
    else:
        print(as_toml("kernel", learnt.kernel))


def command(comm: Any, arguments: Namespace) -> None:
    """Search for a kernel, and print it.

    One process hands the candidates to Dask. Under mpiexec the job's own ranks try them in turn.
    """
    name = arguments.out or f"{Path(arguments.file).stem}-learn"
    if not arguments.column and Path(arguments.file).suffix.lower() in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"{arguments.file} is a table. Name the column of its values with --column."
        )
    if comm.size == 1:
        folder = make_folder(name)
        _report(_with_dask(arguments, folder), folder, arguments.json)
        return

    # These start MPI, which a single process does without.
    from gpmpi.cli.loss import read_subject
    from gpmpi.learning.api import choose
    from gpmpi.parallel.collective import together
    from gpmpi.progress import Progress

    with together(comm):
        folder = make_folder(name)
    learnt = choose(comm, read_subject(comm, arguments, searching=True), Progress(comm.rank))
    with together(comm):
        if comm.rank == 0:
            _report(learnt, folder, arguments.json)
