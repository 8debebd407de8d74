"""The outputs of a stepped run against time."""

import math

from gpmpi.arrays import Floats
from gpmpi.pictures.canvas import canvas

_MOST_PANELS = 12
_IN_A_COLUMN = 4


def draw_history(path: str, history: dict[str, Floats]) -> None:
    """Draw a panel for each output in ``Solution.history``, with a band for its error."""
    titles = list(history)[1::2][:_MOST_PANELS]
    columns = math.ceil(len(titles) / _IN_A_COLUMN)
    rows = math.ceil(len(titles) / columns)
    times = history["t"]
    with canvas(path, 2 + 5 * columns, 1 + 2 * rows) as figure:
        for number, title in enumerate(titles, 1):
            axes = figure.add_subplot(rows, columns, number, ylabel=title)
            values, errors = history[title], history[f"error({title})"]
            axes.plot(times, values)
            axes.set_ylim(axes.get_ylim())  # A large early error must not flatten the curve.
            axes.fill_between(times, values - errors, values + errors, alpha=0.25, linewidth=0)
            axes.grid(alpha=0.3)
            axes.set_xlabel("t" if number > len(titles) - columns else "")
