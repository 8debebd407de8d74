"""The files that a problem names."""

import os
from pathlib import Path

from gpmpi.errors import InputError, explained

MOST_BYTES = 2_000_000_000


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    with explained("read", path, "Check the path."):
        if Path(path).stat().st_size > MOST_BYTES:
            raise InputError(
                f"{path} is larger than the limit of 2 GB for an input file. Coarsen it."
            )
        return Path(path).read_bytes()


class Attachments:
    """Reads files by their names in the problem, and keeps their ``contents`` to be stored with the result."""

    def __init__(self, folder: Path, contents: dict[str, bytes] | None = None) -> None:
        self._folder, self.contents = folder, dict(contents or {})

    def __call__(self, name: str) -> bytes:
        if name not in self.contents:
            self.contents[name] = read_bytes(self._folder / name)
        return self.contents[name]
