"""gpmpi export"""

from argparse import Namespace
from pathlib import Path

from gpmpi.parallel.collective import Comm
from gpmpi.results.export import export
from gpmpi.results.storage import load


def command(comm: Comm, arguments: Namespace) -> None:
    """Write a result as VTK files. Collective."""
    solution = load(arguments.result, comm)
    written = export(solution, Path(arguments.out), arguments.of or solution.model.unknowns)
    if comm.rank == 0:
        print(f"Wrote {written}")
