"""The failures that gpmpi reports. Each message gives a cause and a remedy."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

_MOST_LISTED = 16  # Names in a suggestion, so that a message stays short.


class GpmpiError(Exception):
    """A failure that every rank raises together; ``status`` is the command's exit status.

    ``solution`` is the Solution that a solve had reached by then, if any.
    """

    status = 1
    solution: Any = None


class InputError(GpmpiError):
    """The problem, a file or an argument cannot be used as given."""

    status = 2


class ConvergenceError(GpmpiError):
    """No trustworthy solution was found."""

    status = 3


class Singular(ConvergenceError):
    """Even the sturdiest solver failed on a linearisation. It might not on another."""


class Paused(GpmpiError):
    """A time-dependent run stopped when asked to, and can be resumed."""

    status = 75  # EX_TEMPFAIL


@contextmanager
def explained(action: str, path: str | os.PathLike[str], remedy: str) -> Iterator[None]:
    """Turn an OSError in the block into the InputError "Cannot <action> <path>: cause. remedy".

    One without an error number, as HDF5 raises, is put down to a damaged file.
    """
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "it is damaged or cut short"
        raise InputError(f"Cannot {action} {path}: {cause}. {remedy}") from None


@contextmanager
def carrying(solution: Any) -> Iterator[None]:
    """Let a failure in the block hand this solution to the caller."""
    try:
        yield
    except GpmpiError as error:
        error.solution = solution
        raise


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known word nearest to ``word``, or else lists them."""
    by_case = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_case, n=1)
    if close:
        return f"Did you mean '{by_case[close[0]]}'?"
    names = list(by_case.values())
    if len(names) > _MOST_LISTED:
        names = [*names[:_MOST_LISTED], "..."]
    return f"Choose from: {', '.join(names)}."


def excerpt(text: str, limit: int = 70) -> str:
    """Return the user's text quoted on one short line."""
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")
