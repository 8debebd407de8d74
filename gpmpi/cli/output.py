"""Keeping standard output for what the command prints."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def libraries_on_stderr() -> Iterator[None]:
    """CHOLMOD and PETSc print to standard output, which must hold only the summary."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
