"""Saving a figure."""

from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure

from gpmpi.errors import InputError


@contextmanager
def canvas(path: str, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure, sized in inches, that is saved on leaving. Users' names in it stay plain text."""
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        if path.rpartition(".")[2].lower() not in ("png", "pdf", "svg", "jpg", "jpeg"):
            raise InputError(f"Cannot draw to {path}. End its name with .png, .pdf, .svg or .jpg.")
        yield figure
        try:
            figure.savefig(path, dpi=130)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
