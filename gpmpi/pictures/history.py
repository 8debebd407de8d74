"""The outputs of a stepped run against time."""

import math

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.pictures.canvas import canvas

_MOST_PANELS = 12
_IN_A_COLUMN = 4
_EARLY = 0.01  # Of the run.
_SPIKE = 3.0  # Times the largest value after that.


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
            # Neither a flux that is infinite at the start nor an early error may flatten the curve.
            is_early = times < _EARLY * times[-1]
            is_spike = np.abs(values) > _SPIKE * np.nanmax(np.abs(values[~is_early]), initial=0)
            axes.plot(times[~is_spike], values[~is_spike], "C0")
            axes.set_ylim(axes.get_ylim())
            axes.plot(times, values, "C0")
            axes.fill_between(times, values - errors, values + errors, alpha=0.25, linewidth=0)
            axes.grid(alpha=0.3)
            axes.set_xlabel("t" if number > len(titles) - columns else "")
