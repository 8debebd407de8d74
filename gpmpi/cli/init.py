"""gpmpi init"""

import shlex
from argparse import Namespace
from importlib.resources import files
from pathlib import Path
from typing import Any

from gpmpi.errors import InputError


def command(comm: Any, arguments: Namespace) -> None:
    path = Path(
        arguments.name if arguments.name.lower().endswith(".toml") else f"{arguments.name}.toml"
    )
    try:
        with path.open("xb") as file:
            file.write(files("gpmpi.cli").joinpath("starter.toml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path} exists, so it is kept. Choose another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None
    print(
        f"Wrote {path}. Next:\n  gpmpi run {shlex.quote(str(path))}\n  gpmpi plot {shlex.quote(f'{path.stem}.h5')}"
    )
