"""A result: each unknown, with its error, its uncertainty and its observations where it has them. Collective."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together
from gpmpi.pictures.canvas import canvas, check_name
from gpmpi.pictures.views import View, choose_views
from gpmpi.results.quantities import Quantity, quantities
from gpmpi.results.solution import Solution


def _on_grid(solution: Solution, of: Sequence[str], view: View) -> list[Quantity]:
    """Return arrays over the view's free coordinates, on rank 0, with NaN outside the domain."""
    points, result = view.points, []
    inside = solution.model.contains(points) & (solution.comm.rank == 0)
    for quantity in quantities(solution, of, points[inside]):
        values = np.full(len(points), np.nan)
        values[inside] = np.where(np.isfinite(quantity.values), quantity.values, np.nan)
        grid = values.reshape([len(line) for line in view.lines.values()])
        first = np.moveaxis(grid, list(view.lines).index(view.free[0]), 0)
        result.append(quantity._replace(values=first.reshape(view.shape)))
    return result


def _curves(axes: Any, model: Model, view: View, shown: Quantity, spread: Floats | None) -> None:
    line = view.lines[view.free[0]]
    for k, column in enumerate(shown.values.T):
        (curve,) = axes.plot(
            line, column, label=f"t = {view.lines['t'][k]:.4g}" if len(view.free) > 1 else None
        )
        if spread is not None:
            band = column - 2 * spread[:, k], column + 2 * spread[:, k]
            axes.fill_between(
                line,
                *band,
                color=curve.get_color(),
                alpha=0.25,
                linewidth=0,
                label="±2 std" * (k == 0),
            )
    for seen in model.observations if shown.kind == "value" and model.dimension == 1 else ():
        if seen.of.strip() == shown.of:
            axes.errorbar(
                seen.coordinates[:, 0],
                seen.values,
                2 * seen.noise,
                fmt="k.",
                linewidth=0.6,
                label=seen.file,
            )
    if shown.kind == "value" and any(axes.get_legend_handles_labels()[1]):
        axes.legend(fontsize="small")


def _map(axes: Any, model: Model, view: View, shown: Quantity, limits: tuple[float, float]) -> None:
    colours, region = (
        {"value": "viridis", "error": "RdBu_r", "std": "magma"}[shown.kind],
        model.region,
    )
    lines = (view.lines[name] for name in view.free)
    mesh = axes.pcolormesh(
        *lines, shown.values.T, cmap=colours, vmin=limits[0], vmax=limits[1], rasterized=True
    )
    axes.figure.colorbar(mesh, cax=axes.inset_axes([1.03, 0, 0.04, 1]))
    for seen in model.observations if shown.kind != "error" and model.dimension == 2 else ():
        if shown.kind == "std" or shown.of in (seen.of.strip(), *(jet.field for jet in seen.jets)):
            size = float(np.clip(1500 / len(seen.values), 1, 14))
            axes.scatter(
                *seen.coordinates.T,
                s=size,
                color="white",
                edgecolors="black",
                linewidths=0.03 * size,
            )
    width, height = (float(np.ptp(view.lines[name])) for name in view.free)
    true_shape = "t" not in view.free and (region.unit == 1).all() and 0.1 < width / height < 10
    axes.set(
        ylabel=view.free[1],
        aspect="equal" if true_shape else "auto",
        facecolor="white" if shown.kind != "error" else "0.85",
    )


def _limits(panels: list[Quantity]) -> tuple[float, float]:
    """One scale of colours for all the views of a quantity; an error's has zero in the middle."""
    values = np.concatenate([panel.values.ravel() for panel in panels])
    low, high = (np.nanmin(values), np.nanmax(values)) if np.isfinite(values).any() else (0.0, 0.0)
    return (-max(-low, high), max(-low, high)) if panels[0].kind == "error" else (low, high)


def _draw(
    path: str,
    solution: Solution,
    of: Sequence[str],
    views: list[View],
    frames: list[list[Quantity]],
) -> None:
    """With one view, each expression has a row. With several, each quantity has one, and each view a column."""
    by_quantity = [list(panels) for panels in zip(*frames, strict=True)]
    rows = [list(zip(views, panels, strict=True)) for panels in by_quantity]
    if len(views) == 1:
        rows = [[(views[0], panel) for panel in frames[0] if panel.of == text] for text in of]
        rows = [[pair for row in rows for pair in row]] if len(frames[0]) <= 3 else rows
    limits, columns = (
        {panels[0].title: _limits(panels) for panels in by_quantity},
        max(map(len, rows)),
    )
    across, up = (np.ptp(views[-1].lines[name]) for name in (views[-1].free * 2)[:2])
    height = (
        3.6
        if views[-1].curves or "t" in views[-1].free or len(views) == 3
        else np.clip(3.6 * up / across, 1.6, 4.5)
    )
    with canvas(path, 5.0 * columns, (height + 0.8) * len(rows)) as figure:
        for r, row in enumerate(rows):
            for c, (view, shown) in enumerate(row):
                title = shown.title[:60] + f" at {view.held}" * bool(view.held)
                axes = figure.add_subplot(
                    len(rows), columns, r * columns + c + 1, title=title, xlabel=view.free[0]
                )
                if not view.curves:
                    _map(axes, solution.model, view, shown, limits[shown.title])
                    continue
                frame = next(
                    frame for each, frame in zip(views, frames, strict=True) if each is view
                )
                spreads = [
                    each.values
                    for each in frame
                    if (each.of, each.kind, shown.kind) == (shown.of, "std", "value")
                ]
                _curves(axes, solution.model, view, shown, spreads[0] if spreads else None)
        found = solution.summary["parameters"].items()
        constants = ", ".join(
            f"{name} = {each['value']:.6g} ± {each['std']:.2g}" for name, each in found
        )
        if (
            heading := f"Partial result: {solution.partial}"
            if solution.partial
            else constants[:120]
        ):
            figure.suptitle(heading)


def draw_result(solution: Solution, path: str, of: Sequence[str], at: dict[str, float]) -> None:
    check_name(path)
    views, of = choose_views(solution, at), list(dict.fromkeys(of))
    frames = [_on_grid(solution, of, view) for view in views]
    with together(solution.comm):
        if solution.comm.rank == 0:
            _draw(path, solution, of, views, frames)
