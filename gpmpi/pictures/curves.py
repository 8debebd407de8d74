"""Figures against what was varied: of a sweep, and of a search for a kernel."""

import math
from itertools import groupby
from typing import Any

from gpmpi.learning.choice import Learnt
from gpmpi.pictures.canvas import canvas

_LOSSES = {
    "profiled": "Profiled Empirical Bayes",
    "bayes": "Empirical Bayes",
    "kernel-flow": "Kernel Flow",
}


def _abscissae(axes: Any, texts: list[str]) -> list[float]:
    """Place numbers by their size, and anything else in turn."""
    try:
        places = [float(text) for text in texts]
    except ValueError:
        names = list(dict.fromkeys(texts))
        axes.set_xticks(range(len(names)), [name[:24] for name in names], rotation=30, ha="right")
        return [names.index(text) for text in texts]
    if 0 < 8 * min(places) <= max(places):
        axes.set_xscale("log")
    if len(set(places)) <= 10:
        axes.set_xticks(sorted(set(places)))
    return places


def draw_sweep(path: str, varied: list[str], rows: list[dict[str, Any]]) -> None:
    """Draw errors and seconds against the first key that was varied, with a colour for each choice of the others."""
    with canvas(path, 8, 6.5) as figure:
        errors, seconds = figure.subplots(2, sharex=True)
        places = _abscissae(seconds, [row[varied[0]] if varied else "" for row in rows])
        others = [", ".join(f"{key} = {row[key][:16]}" for key in varied[1:]) for row in rows]
        columns = dict.fromkeys(
            key for row in rows for key in row if key.startswith(("error(", "estimate("))
        )
        ordered = sorted(zip(others, places, rows, strict=True), key=lambda each: each[:2])
        for number, (name, group) in enumerate(groupby(ordered, lambda each: each[0])):
            _, x, own = zip(*group, strict=True)
            colour = f"C{number % 10}"
            seconds.plot(
                x, [row.get("seconds", math.nan) for row in own], "o-", color=colour, label=name
            )
            for k, column in enumerate(columns):
                style = "os^vD"[k % 5] + ("-" if column.startswith("error") else ":")
                y, label = [row.get(column) or math.nan for row in own], column * (number == 0)
                errors.plot(x, y, style, color=colour, label=label)
        if failed := [x for x, row in zip(places, rows, strict=True) if row["status"] != "solved"]:
            seconds.plot(failed, [0] * len(failed), "kx", clip_on=False, label="failed")
        errors.set(
            ylabel="RMS error",
            yscale="log" if any(row.get(c) for row in rows for c in columns) else "linear",
        )
        seconds.set(xlabel="".join(varied[:1]), ylabel="seconds", ylim=(0, None))
        for axes in (errors, seconds):
            if 0 < len(axes.get_legend_handles_labels()[0]) <= 12:
                axes.legend(fontsize="small")


def draw_losses(path: str, learnt: Learnt) -> None:
    """Draw every candidate's loss against each key that was searched, and join the least at each value."""
    loss, ranges = (
        learnt.question.loss,
        [each for each in learnt.question.ranges if len(each.values) > 1],
    )
    scored = [trial for trial in learnt.trials if trial.loss(loss) < math.inf]
    flow, least = loss == "kernel-flow", min(trial.loss(loss) for trial in scored)
    heights = [trial.loss(loss) - least * (not flow) for trial in scored]
    with canvas(path, 1 + 4.5 * max(len(ranges), 1), 4.2) as figure:
        for number, each in enumerate(ranges, 1):
            axes = figure.add_subplot(1, len(ranges), number, xlabel=each.path)
            pairs = sorted(zip((trial.values[each.path] for trial in scored), heights, strict=True))
            axes.plot(*zip(*pairs, strict=True), ".", color="0.6")
            axes.plot(
                *zip(
                    *(next(group) for _, group in groupby(pairs, lambda pair: pair[0])), strict=True
                ),
                "o-",
            )
            if dropped := [
                trial.values[each.path] for trial in learnt.trials if trial.loss(loss) == math.inf
            ]:
                top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
                axes.plot(
                    dropped, [1] * len(dropped), "x", color="C3", label="did not converge", **top
                )
            chosen = min(scored, key=lambda trial: trial.loss(loss)).values[each.path]
            axes.axvline(chosen, color="C2", label=f"least, at {chosen:.4g}")
            axes.set_xscale("linear" if each.key == "nu" else "log")
            axes.set_yscale("symlog", linthresh=abs(least) or 1e-6 if flow else 10)
            axes.set(
                ylabel="loss" if flow else "loss above the least", ylim=(min(0, *heights), None)
            )
            axes.legend()
        figure.suptitle(f"{_LOSSES[loss]} on {learnt.question.points:,} points")
