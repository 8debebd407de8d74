"""A point's folder is named after all that it depends on.

So a changed problem never finds an old result.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpmpi.errors import explained
from gpmpi.inputs.files import read_bytes
from gpmpi.inputs.problem import Problem

_NAME_DIGITS = 12  # 48 bits: two of 10,000 points share a name with a chance below 10⁻⁶.


def make_folder(name: str) -> Path:
    """Return the folder's absolute path, and make it if need be. Its parent must exist."""
    with explained("make the folder", name, "Choose another --out."):
        folder = Path(name).absolute()
        folder.mkdir(exist_ok=True)
    return folder


def _files(table: Any) -> list[str]:
    """Return the names of the files that a problem's keys mention."""
    if isinstance(table, list):
        return [name for item in table for name in _files(item)]
    if not isinstance(table, dict):
        return []
    own = [table["file"]] if isinstance(table.get("file"), str) else []
    return own + [name for value in table.values() for name in _files(value)]


def contents(problem: Problem) -> list[bytes]:
    """Return what a problem's result depends on: its keys, and each file that they name."""
    keys = problem.as_keys("json")
    return [
        json.dumps(keys).encode(),
        *(read_bytes(problem.folder / name) for name in _files(keys)),
    ]


def digest(words: Iterable[str], inputs: Iterable[bytes]) -> str:
    """Return a folder's name, as a hash of a command's ``words`` and its ``inputs``."""
    result = hashlib.sha256(json.dumps(list(words)).encode())
    for content in inputs:
        result.update(content)
    return result.hexdigest()[:_NAME_DIGITS]
