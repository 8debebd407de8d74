"""gpmpi eval"""

import csv
import sys
from argparse import Namespace

import numpy as np

from gpmpi.errors import InputError, excerpt
from gpmpi.inputs.files import read_bytes
from gpmpi.inputs.tables import Sheet
from gpmpi.parallel.collective import Comm, together
from gpmpi.results.outputs import flattened
from gpmpi.results.sheets import inert
from gpmpi.results.solution import OutsideDomain, Solution
from gpmpi.results.storage import load


def _print_outputs(solution: Solution, arguments: Namespace) -> None:
    """Print those that are asked for, or else the stored ones."""
    if arguments.std:
        raise InputError("--std needs a table of points. Each output comes with its error anyway.")
    outputs = solution.summary.get("outputs", {})
    if arguments.of:
        outputs = {text: solution.output(text)._asdict() for text in arguments.of}
    if not outputs:
        raise InputError(
            f"{arguments.result} has no [outputs]. Give a table of points, or an output such as "
            f"--of 'mean({solution.model.unknowns[0]})'."
        )
    if solution.comm.rank == 0:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(["output", "value", "error"])
        for title, output in flattened(solution.model, outputs).items():
            writer.writerow([inert(title), *output])


def command(comm: Comm, arguments: Namespace) -> None:
    """Print a CSV table of outputs, or of expressions at a file's points. Collective."""
    solution = load(arguments.result, comm)
    if arguments.points is None:
        _print_outputs(solution, arguments)
    else:
        _print_values(solution, arguments)


def _print_values(solution: Solution, arguments: Namespace) -> None:
    comm = solution.comm
    names = solution.coordinate_names
    of = arguments.of or solution.model.unknowns
    points = np.empty((0, len(names)))
    lines = np.empty(0, np.int64)
    with together(comm):
        if comm.rank == 0:
            sheet = Sheet(arguments.points, read_bytes(arguments.points), names)
            points = sheet.numbers(names)
            lines = sheet.lines
    try:
        values = solution.evaluate(points, of)
    except OutsideDomain as error:
        line = comm.bcast(lines[error.args[0]] if comm.rank == 0 else None)
        raise InputError(f"{arguments.points}, line {line}: {error}") from None
    titles = [title for text in of for title in solution.components(text)]
    if arguments.std:
        values = np.hstack([values, solution.evaluate(points, of, std=True)])
        titles += [f"std({title})" for title in titles]
    with together(comm):
        not_finite = np.argwhere(~np.isfinite(values))
        if len(not_finite):
            row, column = not_finite[0]
            raise InputError(
                f"{arguments.points}, line {lines[row]}: {excerpt(titles[column])} is not finite "
                "there. Remove the point, or guard the expression with where()."
            )
    if comm.rank == 0:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(inert, [*names, *titles]))
        writer.writerows(np.hstack([points, values]).tolist())
