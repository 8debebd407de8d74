"""gpmpi eval"""

import csv
import sys
from argparse import Namespace

import numpy as np

from gpmpi.errors import InputError, excerpt
from gpmpi.inputs.files import read_bytes
from gpmpi.inputs.tables import Sheet
from gpmpi.parallel.collective import Comm, together
from gpmpi.results.sheets import inert
from gpmpi.results.solution import OutsideDomain
from gpmpi.results.storage import load


def command(comm: Comm, arguments: Namespace) -> None:
    """Print a CSV table of expressions at a file's points, which rank 0 reads. Collective."""
    solution = load(arguments.result, comm)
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
    if arguments.std:
        values = np.hstack([values, solution.evaluate(points, of, std=True)])
        of = [*of, *(f"std({text})" for text in of)]
    with together(comm):
        not_finite = np.argwhere(~np.isfinite(values))
        if len(not_finite):
            row, column = not_finite[0]
            raise InputError(
                f"{arguments.points}, line {lines[row]}: {excerpt(of[column])} is not finite "
                "there. Remove the point, or guard the expression with where()."
            )
    if comm.rank == 0:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(inert, [*names, *of]))
        writer.writerows(np.hstack([points, values]).tolist())
