"""The files that a problem names."""

import os
from collections.abc import Callable
from pathlib import Path

from gpmpi.errors import InputError, explained

MOST_BYTES = 2_000_000_000  # A file is held in memory whole, and is stored with the result.


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return a file's content. Raises InputError if it cannot be read or is too large."""
    with explained("read", path, "Check the path."):
        if Path(path).stat().st_size > MOST_BYTES:
            raise InputError(
                f"{path} is larger than the limit of 2 GB for an input file. Coarsen it."
            )
        return Path(path).read_bytes()


class Attachments:
    """Reads files by their names in the problem, relative to ``folder``. Not collective.

    It keeps their ``contents``, to be stored with the result. A name that is among them is not read
    again.
    """

    def __init__(self, folder: Path, contents: dict[str, bytes] | None = None) -> None:
        self._folder = folder
        self.contents = dict(contents or {})

    def __call__(self, name: str) -> bytes:
        if name not in self.contents:
            self.contents[name] = read_bytes(self._folder / name)
        return self.contents[name]

    def derived(self, name: str, convert: Callable[[str, bytes], bytes]) -> bytes:
        """Return a file in another format. That is kept too, so a result opens without the tool."""
        key = f"{name} (converted)"
        if key not in self.contents:
            self.contents[key] = convert(name, self(name))
        return self.contents[key]
