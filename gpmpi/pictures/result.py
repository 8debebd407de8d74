"""A result: each unknown, and beside it the error where the truth is known. Collective."""

from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.language.formula import Formula
from gpmpi.parallel.collective import together
from gpmpi.pictures.canvas import canvas
from gpmpi.solution import Solution

_MOST_CURVES = 8


def _on_grid(solution: Solution, lines: list[Floats], time: float | None) -> list[tuple[str, Floats]]:
    """Return titled arrays over the grid, on rank 0, with NaN outside the domain."""
    model, shape = solution.model, [len(line) for line in lines]
    grid = model.at_time(np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(lines)), time)
    inside = model.contains(grid) & (solution.comm.rank == 0)
    values = np.full((len(grid), len(model.unknowns) + len(model.exact)), np.nan)
    values[inside, : len(model.unknowns)] = solution.evaluate(grid[inside], model.unknowns)
    with together(solution.comm):
        truths = model.scope.evaluate(Formula(model.exact.values()), grid[inside])
    for column, (name, truth) in enumerate(zip(model.exact, truths.T, strict=True), len(model.unknowns)):
        error = values[inside, k := model.unknowns.index(name)] - truth
        values[inside, column] = error - (error.mean() if k in model.floating and len(error) else 0.0)
    titles = [*model.unknowns, *(f"error in {name}" for name in model.exact)]
    return [(title, column.reshape(shape[:2])) for title, column in zip(titles, values.T, strict=True)]


def _map(axes: Any, solution: Solution, lines: list[Floats], title: str, values: Floats) -> None:
    region, reach = solution.model.region, np.nanmax(np.abs(values), initial=0.0)
    style = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} if title.startswith("error in ") else {}
    axes.figure.colorbar(axes.pcolormesh(*lines[:2], values.T, rasterized=True, **style))
    axes.set(ylabel=region.names[1], aspect="equal" if "t" not in region.names and (region.unit == 1).all() else "auto")


def draw_result(solution: Solution, path: str) -> None:
    """Draw curves in 1-D, one for each of a few saved times; else a map at the last, through the middle."""
    region, dimension = solution.model.region, solution.model.dimension
    counts = [3000] if dimension == 1 else [240, 240]
    lines = [np.linspace(low, high, n) for low, high, n in zip(region.low, region.high, counts, strict=False)]
    lines += [np.array([middle]) for middle in (region.low + region.high)[2:] / 2]
    saved: list[float | None] = [*solution.times] or [None]
    times = saved[:: -len(saved) // _MOST_CURVES][::-1] if dimension == 1 else saved[-1:]
    frames = [_on_grid(solution, lines, time) for time in times]
    with together(solution.comm):
        if solution.comm.rank:
            return
        columns = min(len(frames[0]), max(2, len(solution.model.unknowns)), 4)
        rows = -(-len(frames[0]) // columns)
        with canvas(path, 5.2 * columns, 4.2 * rows) as figure:
            for k, (title, values) in enumerate(frames[0]):
                axes = figure.add_subplot(rows, columns, k + 1, title=title, xlabel=region.names[0])
                if dimension > 1:
                    _map(axes, solution, lines, title, values)
                    continue
                for time, frame in zip(times, frames, strict=True):
                    axes.plot(lines[0], frame[k][1], label=f"t = {time or 0:.4g}")
                if solution.times:
                    axes.legend()
            held = [f"{name} = {line[0]:.4g}" for name, line in zip(region.names[2:], lines[2:], strict=True)]
            figure.suptitle(", ".join(held + [f"t = {times[0] or 0:.4g}"] * (dimension > 1 and bool(solution.times))))
