"""Figures against what was varied: of a sweep, and of a search for a kernel."""

import math
from itertools import groupby
from typing import Any

from gpmpi.learning.choice import Learnt
from gpmpi.learning.search import Range
from gpmpi.pictures.canvas import canvas

_LOSSES = {
    "profiled": "Profiled Empirical Bayes",
    "bayes": "Empirical Bayes",
    "kernel-flow": "Kernel Flow",
}

_LOGARITHMIC_FROM = 8  # The ratio of the largest value to the least: three doublings.
# Beyond these, labels would crowd the figure.
_MOST_TICKS = 10
_MOST_LEGEND_ENTRIES = 12
_LONGEST_TICK = 24
_LONGEST_SETTING = 16
_MARKERS = "os^vD"

# A loss's axis is linear up to a threshold and logarithmic beyond, so that it shows both the
# minimum and the far worse candidates. Kernel Flow's threshold is its least value, if not 0.
_BAYES_LINEAR_UP_TO = 10
_FLOW_LINEAR_UP_TO = 1e-6


def _abscissae(axes: Any, texts: list[str]) -> list[float]:
    """Place numbers by their size, and anything else in turn."""
    try:
        places = [float(text) for text in texts]
    except ValueError:
        names = list(dict.fromkeys(texts))
        labels = [name[:_LONGEST_TICK] for name in names]
        axes.set_xticks(range(len(names)), labels, rotation=30, ha="right")
        return [names.index(text) for text in texts]
    if 0 < _LOGARITHMIC_FROM * min(places) <= max(places):
        axes.set_xscale("log")
    if len(set(places)) <= _MOST_TICKS:
        axes.set_xticks(sorted(set(places)))
    return places


def _settings(row: dict[str, Any], keys: list[str]) -> str:
    return ", ".join(f"{key} = {row[key][:_LONGEST_SETTING]}" for key in keys)


def draw_sweep(path: str, varied: list[str], rows: list[dict[str, Any]]) -> None:
    """Draw the errors and seconds of a sweep's table against the first key that was ``varied``.

    Each choice of the other keys has a colour. Estimates are dotted, and true errors solid.
    """
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if key.startswith(("error(", "estimate("))]
    with canvas(path, 8, 6.5) as figure:
        errors, seconds = figure.subplots(2, sharex=True)
        places = _abscissae(seconds, [row[varied[0]] if varied else "" for row in rows])
        names = [_settings(row, varied[1:]) for row in rows]
        ordered = sorted(zip(names, places, rows, strict=True), key=lambda each: each[:2])
        for number, (name, group) in enumerate(groupby(ordered, lambda each: each[0])):
            _, x, own_rows = zip(*group, strict=True)
            colour = f"C{number % 10}"
            times = [row.get("seconds", math.nan) for row in own_rows]
            seconds.plot(x, times, "o-", color=colour, label=name)
            for k, column in enumerate(columns):
                marker = _MARKERS[k % len(_MARKERS)]
                line = "-" if column.startswith("error") else ":"
                y = [row.get(column) or math.nan for row in own_rows]
                errors.plot(x, y, marker + line, color=colour, label=column if number == 0 else "")
        failed = [x for x, row in zip(places, rows, strict=True) if row["status"] != "solved"]
        if failed:
            seconds.plot(failed, [0] * len(failed), "kx", clip_on=False, label="failed")
        has_errors = any(row.get(column) for row in rows for column in columns)
        errors.set(ylabel="RMS error", yscale="log" if has_errors else "linear")
        seconds.set(xlabel=varied[0] if varied else "", ylabel="seconds", ylim=(0, None))
        for axes in (errors, seconds):
            entries, _ = axes.get_legend_handles_labels()
            if 0 < len(entries) <= _MOST_LEGEND_ENTRIES:
                axes.legend(fontsize="small")


def _losses_along(axes: Any, learnt: Learnt, searched: Range) -> None:
    """Draw every candidate's loss against one key, and join the least at each of its values."""
    loss = learnt.question.loss
    scored = [trial for trial in learnt.trials if trial.loss(loss) < math.inf]
    best = min(scored, key=lambda trial: trial.loss(loss))
    least = best.loss(loss)
    if loss == "kernel-flow":
        baseline = 0.0
        label = "loss"
        linear_up_to = abs(least) or _FLOW_LINEAR_UP_TO
    else:
        baseline = least
        label = "loss above the least"
        linear_up_to = _BAYES_LINEAR_UP_TO

    pairs = sorted((trial.values[searched.path], trial.loss(loss) - baseline) for trial in scored)
    lowest = [next(group) for _, group in groupby(pairs, lambda pair: pair[0])]
    axes.plot(*zip(*pairs, strict=True), ".", color="0.6")
    axes.plot(*zip(*lowest, strict=True), "o-")
    failed = [each.values[searched.path] for each in learnt.trials if each.loss(loss) == math.inf]
    if failed:
        on_top_edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        heights = [1] * len(failed)
        axes.plot(failed, heights, "x", color="C3", label="did not converge", **on_top_edge)
    chosen = best.values[searched.path]
    axes.axvline(chosen, color="C2", label=f"least, at {chosen:.4g}")
    axes.set_xscale("linear" if searched.key == "nu" else "log")
    axes.set_yscale("symlog", linthresh=linear_up_to)
    axes.set(ylabel=label, ylim=(min(0, least - baseline), None))
    axes.legend()


def draw_losses(path: str, learnt: Learnt) -> None:
    """Draw the candidates' losses, in a panel for each key that was searched."""
    question = learnt.question
    ranges = [each for each in question.ranges if len(each.values) > 1]
    with canvas(path, 1 + 4.5 * max(len(ranges), 1), 4.2) as figure:
        for number, searched in enumerate(ranges, 1):
            axes = figure.add_subplot(1, len(ranges), number, xlabel=searched.path)
            _losses_along(axes, learnt, searched)
        figure.suptitle(f"{_LOSSES[question.loss]} on {question.points:,} points")
