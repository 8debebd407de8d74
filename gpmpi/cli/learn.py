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


def _with_dask(arguments: Namespace, folder: Path) -> Learnt:
    """Each candidate is a job of gpmpi loss."""
    from gpmpi.sweep.graph import complete, single
    from gpmpi.sweep.tasks import Point

    file, table = (
        Path(arguments.file).absolute(),
        {key: getattr(arguments, key) for key in ("column", "coordinates")},
    )
    common = [
        *(f"--{key}={value}" for key, value in table.items() if value),
        *(f"--set={s}" for s in arguments.set),
    ]
    source = digest(
        common,
        [read_bytes(file)] if arguments.column else contents(read_problem(file, arguments.set)),
    )
    pool, launcher = make_pool(arguments, folder)

    def point(title: str, *options: str) -> Point:
        return Point(
            title,
            ("loss", str(file), *common, *options),
            folder / digest([source, *options], []),
            launcher,
        )

    def evaluate(batch: list[Values]) -> list[Trial]:
        points = [
            point(
                described(values),
                *(f"--set=kernel.{path}={value!r}" for path, value in values.items()),
                f"--set=learning.points={question.points}",
            )
            for values in batch
        ]
        outcomes = zip(batch, complete(pool, points, single), strict=True)
        return [
            Trial(values, **outcome.get("summary", {"reason": outcome.get("reason")}))
            for values, outcome in outcomes
        ]

    with pool:
        (first,) = complete(pool, [point("the ranges", "--ranges")], single)
        if "summary" not in first:
            raise (InputError if first.get("code") == InputError.status else ConvergenceError)(
                first["reason"]
            )
        question = Question(
            **first["summary"] | {"ranges": [Range(**each) for each in first["summary"]["ranges"]]}
        )
        learnt = Learnt.of(question, evaluate)
    logging.getLogger("gpmpi").info(
        "\n".join([str(learnt), *(f"note: {note}" for note in learnt.notes)])
    )
    return learnt


def _report(learnt: Learnt, folder: Path, as_json: bool) -> None:
    rows = [trial.values | trial.losses | {"reason": trial.reason} for trial in learnt.trials]
    write_rows(
        folder / "learn.csv", sorted(rows, key=lambda row: [row[path] for path in learnt.values])
    )
    draw_losses(str(folder / "learn.png"), learnt)
    logging.getLogger("gpmpi").info(f"Wrote {folder / 'learn.csv'} and learn.png")
    print(
        json.dumps(learnt.summary | {"kernel": learnt.kernel})
        if as_json
        else as_toml("kernel", learnt.kernel)
    )


def command(comm: Any, arguments: Namespace) -> None:
    """Under mpiexec the job's own ranks try the candidates in turn."""
    name = arguments.out or f"{Path(arguments.file).stem}-learn"
    if not arguments.column and Path(arguments.file).suffix.lower() in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"{arguments.file} is a table. Name the column of its values with --column."
        )
    if comm.size == 1:
        return _report(_with_dask(arguments, folder := make_folder(name)), folder, arguments.json)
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
