"""Saving a figure."""

from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure

from gpmpi.errors import InputError, explained

_DOTS_PER_INCH = 130


def check_name(path: str) -> None:
    """Raise InputError unless the path ends as a picture's does."""
    if path.rpartition(".")[2].lower() not in ("png", "pdf", "svg", "jpg", "jpeg"):
        raise InputError(f"Cannot draw to {path}. End its name with .png, .pdf, .svg or .jpg.")


@contextmanager
def canvas(path: str, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure, sized in inches, that is saved on leaving. Names in it stay plain text."""
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        check_name(path)
        yield figure
        for axes in figure.axes:
            for axis in (axes.xaxis, axes.yaxis):
                # The usual labels of these scales are written as mathematics.
                if axis.get_scale() in ("log", "symlog"):
                    axis.set_major_formatter("{x:g}")
                    axis.set_minor_formatter("")
        with explained("write", path, "Choose another path."):
            figure.savefig(path, dpi=_DOTS_PER_INCH, bbox_inches="tight")
