"""Reading a problem from a TOML file."""

import json
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpmpi.errors import InputError, excerpt
from gpmpi.inputs.problem import Problem

MOST_BYTES = 1_000_000  # Data has files of its own, so a larger one is hardly a problem file.


def _toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise tomllib.TOMLDecodeError("its brackets are nested too deeply") from None


def _override(keys: dict[str, Any], setting: str) -> None:
    path, equals, text = setting.partition("=")
    if not equals:
        raise InputError(
            f"The setting {excerpt(setting)} has no '='. Write it like points.count=40000."
        )
    try:
        value = _toml(f"value = {text}")["value"]
    except ValueError:  # A shell strips the quotes from "dense".
        value = text.strip()
    *tables, last = (step.strip() for step in path.split("."))
    for name in tables:
        keys = keys.setdefault(name, {})
        if not isinstance(keys, dict):
            raise InputError(
                f"Cannot apply {excerpt(setting)}, because '{name}' is not a table. Set it whole."
            )
    keys[last] = value
    # These two exclude each other, so setting one replaces the other.
    if tables == ["solver"] and last in ("rho", "neighbours"):
        keys.pop("rho" if last == "neighbours" else "neighbours", None)


def overridden(keys: dict[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """Apply settings such as "points.count=40000" to the keys, in place, and return them.

    A value is read as TOML, or else as text. Raises InputError for a malformed setting.
    """
    for setting in settings:
        _override(keys, setting)
    return keys


def as_toml(name: str, table: dict[str, Any]) -> str:
    """Return a table of numbers, words and tables as it would stand in a problem file."""
    lines = []
    sections = []
    for key, value in table.items():
        if isinstance(value, dict):
            sections.append(as_toml(f"{name}.{_key(key)}", value))
        else:
            lines.append(f"{_key(key)} = {json.dumps(value)}")
    if lines:
        sections.insert(0, "\n".join([f"[{name}]", *lines]))
    return "\n\n".join(sections)


def _key(name: str) -> str:
    return name if name.isascii() else f'"{name}"'


def read_problem(path: str | os.PathLike[str], settings: Iterable[str] = ()) -> Problem:
    """Return the problem in a file, with ``settings`` such as "points.count=40000" applied.

    The files that it names are relative to its folder. Raises InputError if it cannot be read, is
    not TOML, or has a wrong key. Not collective.
    """
    file = Path(path)
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise InputError(
                f"{file} is larger than the limit of 1 MB for a problem file. Shorten it."
            )
        keys = _toml(text)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except ValueError as error:
        raise InputError(
            f"{file} is not valid TOML: {error}. Correct it; text needs straight quotes."
        ) from None
    return Problem(**overridden(keys, settings)).within(file.absolute().parent)
