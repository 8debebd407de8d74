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
    solution = load(arguments.result, comm)
    names, of = solution.coordinate_names, arguments.of or solution.model.unknowns
    with together(comm):
        points, lines = np.empty((0, len(names))), np.empty(0, np.int64)
        if comm.rank == 0:
            sheet = Sheet(arguments.points, read_bytes(arguments.points), names)
            points, lines = sheet.numbers(names), sheet.lines
    try:
        values = solution.evaluate(points, of)
    except OutsideDomain as error:
        line = comm.bcast(lines[error.args[0]] if comm.rank == 0 else None)
        raise InputError(f"{arguments.points}, line {line}: {error}") from None
    if arguments.std:
        values, of = (
            np.hstack([values, solution.evaluate(points, of, std=True)]),
            [*of, *(f"std({e})" for e in of)],
        )
    with together(comm):
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            raise InputError(
                f"{arguments.points}, line {lines[row]}: {excerpt(of[column])} is not finite there. "
                "Remove the point, or guard the expression with where()."
            )
    if comm.rank == 0:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(inert, [*names, *of]))
        writer.writerows(np.hstack([points, values]).tolist())
