"""gpmpi init"""

import shlex
from argparse import Namespace
from importlib.resources import files
from pathlib import Path
from typing import Any

from gpmpi.errors import InputError


def command(comm: Any, arguments: Namespace) -> None:
    """Write a problem file to start from, unless one has that name."""
    has_suffix = arguments.name.lower().endswith(".toml")
    path = Path(arguments.name if has_suffix else f"{arguments.name}.toml")
    try:
        with path.open("xb") as file:
            file.write(files("gpmpi.cli").joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path} exists, so it is kept. Choose another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None
    problem = shlex.quote(str(path))
    result = shlex.quote(f"{path.stem}.h5")
    print(f"Wrote {path}. Next:\n  gpmpi run {problem}\n  gpmpi plot {result}")
