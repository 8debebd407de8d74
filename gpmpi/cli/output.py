"""Keeping standard output for what the command prints."""

import ctypes
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from gpmpi.errors import explained


def discard(descriptor: int) -> None:
    """Send all that is later written to this file descriptor to nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def standard_output_reserved() -> Iterator[None]:
    """Let only ``sys.stdout`` reach standard output, and only within the block.

    This lasts until the process ends. UCX, PETSc and MUMPS print to file descriptor 1, which is led
    to standard error. Colorama, which Numba starts, prints at exit if it sees a terminal, as Open
    MPI's ranks do. A caller that has replaced ``sys.stdout`` keeps its own arrangement.
    """
    original = sys.__stdout__
    if original is None or sys.stdout is not original or sys.__stderr__ is None:
        yield
        return
    original.flush()
    # Names may hold what the locale cannot.
    reserved = os.fdopen(
        os.dup(original.fileno()), "w", encoding=original.encoding, errors="backslashreplace"
    )
    sys.stdout = reserved
    # If these differ, petsc4py sends PETSc's text to sys.stdout.
    sys.__stdout__ = reserved  # type: ignore[misc]
    os.dup2(sys.__stderr__.fileno(), original.fileno())
    try:
        yield
    finally:
        with suppress(OSError):  # Only a command that has failed has anything left to flush.
            reserved.flush()
        discard(reserved.fileno())


def print_last(message: str) -> None:
    """Print to standard error, after all that libraries still hold in C's buffers."""
    ctypes.CDLL(None).fflush(None)
    print(message, file=sys.stderr, flush=True)


@contextmanager
def printing_to(path: str | None) -> Iterator[None]:
    """Send what the command prints to this file, if one is given."""
    if path is None:
        yield
        return
    with redirect_stdout(io.StringIO()) as printed:
        yield
    with explained("write", path, "Check the folder and its quota."):
        Path(path).write_text(printed.getvalue(), encoding="utf-8")
