"""gpmpi plot"""

import json
from argparse import Namespace
from pathlib import Path

from gpmpi.parallel.collective import Comm
from gpmpi.pictures.result import draw_result
from gpmpi.storage import load


def command(comm: Comm, arguments: Namespace) -> None:
    solution, out = load(arguments.result, comm), arguments.out or str(Path(arguments.result).with_suffix(".png"))
    draw_result(solution, out)
    if comm.rank == 0:
        print(json.dumps(solution.summary) if arguments.json else f"Wrote {out}")
