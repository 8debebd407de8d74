"""gpmpi plot"""

import json
from argparse import Namespace
from pathlib import Path

from gpmpi.errors import InputError, excerpt
from gpmpi.parallel.collective import Comm
from gpmpi.pictures.result import draw_result
from gpmpi.results.storage import load


def _held(option: str) -> tuple[str, float]:
    name, _, value = option.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise InputError(f"Cannot use --at {excerpt(option)}. Write it like z=0.5.") from None


def command(comm: Comm, arguments: Namespace) -> None:
    """Draw a result, by default to a PNG file beside it. Collective."""
    solution = load(arguments.result, comm)
    out = arguments.out or str(Path(arguments.result).with_suffix(".png"))
    held = dict(map(_held, arguments.at))
    draw_result(solution, out, arguments.of or solution.model.unknowns, held)
    if comm.rank != 0:
        return
    if arguments.json:
        print(json.dumps(solution.summary | {"partial": solution.partial}))
    else:
        print(f"Wrote {out}")
