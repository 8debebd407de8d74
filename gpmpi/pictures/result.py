"""A result: each unknown, with its error, uncertainty and observations where it has them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together
from gpmpi.pictures.canvas import canvas, check_name
from gpmpi.pictures.readings import Compared, compared, draw_against_the_fit, draw_misses, noise_of
from gpmpi.pictures.views import View, choose_views
from gpmpi.results.quantities import Quantity, quantities
from gpmpi.results.solution import Solution

_COLOURS = {"value": "viridis", "error": "RdBu_r", "std": "magma"}
_MOST_ELONGATED = 10  # A map is stretched beyond this ratio of its sides, or it would be a sliver.
_MOST_IN_ONE_ROW = 3  # So few panels go side by side, even those of different expressions.
_LONGEST_TITLE = 60
_LONGEST_HEADING = 120

# In square points. Observations share a total area, within bounds on each, so that many of them do
# not hide the map.
_MARKED_AREA = 3000
_MARKER_AREAS = (1, 36)

# In inches. A map's height follows the shape of its domain, within bounds.
_PANEL_WIDTH = 5.0
_PANEL_HEIGHT = 3.6
_MAP_HEIGHTS = (1.6, 4.5)
_LABELS_HEIGHT = 0.8

type _Panel = tuple[int, Quantity]  # The number of a view, and what is shown in it.


def _on_grid(solution: Solution, of: Sequence[str], view: View) -> list[Quantity]:
    """Return arrays of the view's shape, on rank 0, with NaN outside the domain. Collective."""
    points = view.points
    evaluated = solution.model.contains(points) & (solution.comm.rank == 0)
    first_axis = list(view.lines).index(view.free[0])
    result = []
    for quantity in quantities(solution, of, points[evaluated]):
        values = np.full(len(points), np.nan)
        values[evaluated] = np.where(np.isfinite(quantity.values), quantity.values, np.nan)
        grid = values.reshape([len(line) for line in view.lines.values()])
        grid = np.moveaxis(grid, first_axis, 0).reshape(view.shape)
        result.append(quantity._replace(values=grid))
    return result


def _curves(
    axes: Any, solution: Solution, view: View, shown: Quantity, spread: Floats | None
) -> None:
    """Draw a curve for each time, in a band of two deviations if their ``spread`` is given."""
    line = view.lines[view.free[0]]
    for k, column in enumerate(shown.values.T):
        time = f"t = {view.lines['t'][k]:.4g}" if len(view.free) > 1 else None
        (curve,) = axes.plot(line, column, label=time)
        if spread is not None:
            band = column - 2 * spread[:, k], column + 2 * spread[:, k]
            label = "±2 std" if k == 0 else ""
            colour = curve.get_color()
            axes.fill_between(line, *band, color=colour, alpha=0.25, linewidth=0, label=label)
    if shown.kind != "value":
        return
    for number, seen in enumerate(solution.model.observations):
        if seen.coordinates.shape[1] == 1 and seen.of.strip() == shown.of:
            x = seen.coordinates[:, 0]
            bars = 2 * noise_of(solution, number)
            axes.errorbar(x, seen.values, bars, fmt="k.", linewidth=0.6, label=seen.title)
    _, labels = axes.get_legend_handles_labels()
    if any(labels):
        axes.legend(fontsize="small")


def _mark_observations(axes: Any, model: Model, view: View, shown: Quantity, mesh: Any) -> None:
    """Mark those that involve what is shown, in the ``mesh``'s colours if they are readings of it.

    All of them bear on a deviation.
    """
    names = [symbol.name for symbol in model.scope.coordinates]
    if not set(model.region.names) <= set(view.free):  # A slice would show readings that it lacks.
        return
    for seen in model.observations:
        involved = (seen.of.strip(), *(jet.field for jet in seen.jets))
        if shown.kind == "std" or shown.of in involved:
            is_read = shown.kind == "value" and shown.of == involved[0] and len(names) == 2
            fill = {"c": seen.values, "cmap": mesh.cmap, "norm": mesh.norm}
            area = float(np.clip(_MARKED_AREA / len(seen.values), *_MARKER_AREAS))
            x, y = (seen.coordinates[:, names.index(name)] for name in view.free)
            edges = {"edgecolors": "black", "linewidths": 0.02 * area}
            axes.scatter(x, y, s=area, **edges, **(fill if is_read else {"color": "white"}))


def _map(axes: Any, model: Model, view: View, shown: Quantity, limits: tuple[float, float]) -> None:
    x, y = (view.lines[name] for name in view.free)
    low, high = limits
    colours = _COLOURS[shown.kind]
    mesh = axes.pcolormesh(x, y, shown.values.T, cmap=colours, vmin=low, vmax=high, rasterized=True)
    axes.figure.colorbar(mesh, cax=axes.inset_axes([1.03, 0, 0.04, 1]))
    if shown.kind != "error":
        _mark_observations(axes, model, view, shown, mesh)
    same_units = "t" not in view.free and (model.region.unit == 1).all()
    true_shape = same_units and 1 / _MOST_ELONGATED < np.ptp(x) / np.ptp(y) < _MOST_ELONGATED
    axes.set(
        ylabel=view.free[1],
        aspect="equal" if true_shape else "auto",
        facecolor="0.85" if shown.kind == "error" else "white",  # An error of zero is white.
    )


def _limits(panels: Sequence[Quantity]) -> tuple[float, float]:
    """Return one scale of colours for all views of a quantity. An error's is centred on zero."""
    values = np.concatenate([panel.values.ravel() for panel in panels])
    low, high = (np.nanmin(values), np.nanmax(values)) if np.isfinite(values).any() else (0.0, 0.0)
    if panels[0].kind == "error":
        largest = max(-low, high)
        return -largest, largest
    return low, high


def _arranged(of: Sequence[str], frames: list[list[Quantity]]) -> list[list[_Panel]]:
    """Return the rows of panels, given a frame of quantities for each view.

    With one view, each expression has a row. With several, each quantity has one, and each view a
    column.
    """
    if len(frames) > 1:
        return [list(enumerate(panels)) for panels in zip(*frames, strict=True)]
    (frame,) = frames
    if len(frame) <= _MOST_IN_ONE_ROW:
        return [[(0, shown) for shown in frame]]
    return [[(0, shown) for shown in frame if shown.of == text] for text in of]


def _panel_height(views: list[View]) -> float:
    view = views[-1]
    # Three views can be slices along different axes, which have no one shape.
    if view.curves or "t" in view.free or len(views) == 3:
        return _PANEL_HEIGHT
    across, up = (np.ptp(view.lines[name]) for name in view.free)
    return float(np.clip(_PANEL_HEIGHT * up / across, *_MAP_HEIGHTS))


def _spread(frame: list[Quantity], shown: Quantity) -> Floats | None:
    """Return the deviations that belong with a value, if there are any."""
    if shown.kind != "value":
        return None
    return next((each.values for each in frame if each.of == shown.of and each.kind == "std"), None)


def _heading(solution: Solution) -> str:
    if solution.partial:
        return f"Partial result: {solution.partial}"
    parameters = solution.summary["parameters"].items()
    found = [f"{name} = {each['value']:.6g} ± {each['std']:.2g}" for name, each in parameters]
    return ", ".join(found)[:_LONGEST_HEADING]


def _draw(
    path: str,
    solution: Solution,
    of: Sequence[str],
    views: list[View],
    frames: list[list[Quantity]],
    tables: list[Compared],
) -> None:
    rows = _arranged(of, frames)
    columns = max(*map(len, rows), 2 if tables else 1)
    count = len(rows) + len(tables)
    limits = {panels[0].title: _limits(panels) for panels in zip(*frames, strict=True)}
    height = (_panel_height(views) + _LABELS_HEIGHT) * count
    with canvas(path, _PANEL_WIDTH * columns, height) as figure:
        for r, row in enumerate(rows):
            for c, (number, shown) in enumerate(row):
                view = views[number]
                title = shown.title[:_LONGEST_TITLE]
                if view.held:
                    title += f" at {view.held}"
                place = count, columns, r * columns + c + 1
                axes = figure.add_subplot(*place, title=title, xlabel=view.free[0])
                if view.curves:
                    _curves(axes, solution, view, shown, _spread(frames[number], shown))
                else:
                    _map(axes, solution.model, view, shown, limits[shown.title])
        for r, table in enumerate(tables, len(rows)):
            title = f"{table.observed.of} in {table.observed.title}"[-_LONGEST_TITLE:]
            beside = figure.add_subplot(count, columns, r * columns + 1, title=title)
            draw_against_the_fit(beside, table)
            misses = figure.add_subplot(count, columns, r * columns + 2, title="misses")
            draw_misses(misses, table, is_stepped=bool(solution.times))
        heading = _heading(solution)
        if heading:
            figure.suptitle(heading)


def draw_result(solution: Solution, path: str, of: Sequence[str], at: dict[str, float]) -> None:
    """Draw the expressions ``of``, with some coordinates held ``at`` values. Collective.

    Raises InputError if the path, an expression or a held coordinate is unfit.
    """
    check_name(path)
    views = choose_views(solution, at)
    of = list(dict.fromkeys(of))
    frames = [_on_grid(solution, of, view) for view in views]
    tables = compared(solution)
    with together(solution.comm):
        if solution.comm.rank == 0:
            _draw(path, solution, of, views, frames, tables)
