"""Data given by values: a Python function, an array, or a table in a file. Not collective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.region import Region
from gpmpi.geometry.sequences import kronecker
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.problem import Tabulated
from gpmpi.language.data import Rows, Source
from gpmpi.model.rows import GridRows, ScatteredRows
from gpmpi.model.sought import Trial

if TYPE_CHECKING:
    from gpmpi.model.gridded import Interpolation

_HIGHEST_ORDER = 3  # Of the derivatives that an interpolant gives.
_TIME_ROUNDING = 1e-6  # Of the run: by so much a table's last digit may leave it short of the end.

# A table covers the domain if each of some probes has a row near it. Its spacing there is the
# distance from that row to several others, so that a close pair does not make it seem fine.
_PROBES = 4000
_SPACING_ROWS = 8  # For each axis.
_WIDEST_GAP = 3.0  # In spacings.
_WIDEST_MARGIN = 0.15  # Of the domain's side: the most that is extrapolated, whatever the spacing.


@dataclass
class _Function:
    """A Python function of the coordinates. It has no derivatives."""

    name: str
    function: Callable[..., Any]
    axes: list[int]
    order: int = 0
    times: Floats | None = None
    rows: Rows | None = None

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        values = np.asarray(self.function(*coordinates.T))
        if values.shape not in ((), (len(coordinates),)) or values.dtype.kind not in "biuf":
            raise InputError(
                f"The function '{self.name}' returned {values.dtype} of shape {values.shape} for "
                f"{len(coordinates)} points. It must return one real number for each."
            )
        return np.broadcast_to(values.astype(float), len(coordinates))


@dataclass
class _Absent:
    """What a stored result names and does not hold. Its equations can be read, not evaluated."""

    name: str
    axes: list[int]
    order: int = _HIGHEST_ORDER
    times: Floats | None = None
    rows: Rows | None = None

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        raise InputError(
            f"'{self.name}' was given in Python and is not stored with the result. Leave it out."
        )


@dataclass
class _Interpolant:
    """``at`` interpolates over the coordinates ``axes``; the data is constant along others."""

    at: "Interpolation"
    axes: list[int]
    order: int = _HIGHEST_ORDER
    times: Floats | None = None
    rows: Rows | None = None

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        return self.at(coordinates[:, self.axes], tuple(orders[axis] for axis in self.axes))


def _check_cover(file: str, points: Floats, region: Region, axes: list[int]) -> None:
    """Refuse a table that leaves part of the domain far, by its own spacing, from any row."""
    from scipy.spatial import KDTree

    extent = region.high - region.low
    probes = region.low + kronecker(np.arange(_PROBES), len(extent)) * extent
    probes = probes[region.contains(probes)]
    projected = probes[:, axes]
    tree = KDTree(points / extent[axes])
    distance, closest = tree.query(projected / extent[axes])
    rank = min(_SPACING_ROWS * len(axes), tree.n)
    spacing = tree.query(tree.data[closest], [rank])[0][:, 0]
    beyond = np.maximum(points.min(axis=0) - projected, projected - points.max(axis=0))
    margin = (beyond / extent[axes]).max(axis=1)
    bare = (distance > _WIDEST_GAP * spacing) | (margin > np.minimum(spacing, _WIDEST_MARGIN))
    if bare.any():
        where = region.describe(probes[bare][0])
        raise InputError(
            f"{file} does not cover the domain: it has no rows near {where}. "
            "Extend it, and check that its units are the domain's."
        )


def _check_times(file: str, times: Floats, end: float) -> None:
    if times[0] > _TIME_ROUNDING * end or times[-1] < (1 - _TIME_ROUNDING) * end:
        raise InputError(
            f"{file} does not cover the run: it goes from t = {times[0]:g} to {times[-1]:g}, and "
            f"the run from 0 to {end:g}. Add rows, and check that its unit of time is the "
            "problem's."
        )


def _coordinate_names(keys: Tabulated, content: bytes, region: Region, stepped: bool) -> list[str]:
    """Return those given. Else those of space, and t too if nothing else tells the rows apart."""
    from gpmpi.inputs.tables import Sheet

    known = [*region.names, "t"] if stepped else region.names
    if keys.coordinates:
        if not set(keys.coordinates) <= set(known):
            raise InputError(
                f"The coordinates of the table {keys.file} must be among {', '.join(known)}."
            )
        return keys.coordinates
    if not stepped:
        return region.names
    sheet = Sheet(keys.file, content, [keys.column])
    if not sheet.has("t"):
        return region.names
    if not any(map(sheet.has, region.names)):
        return ["t"]
    places = Sheet(keys.file, content, region.names).numbers(region.names)
    places_repeat = len(np.unique(places, axis=0)) < len(sheet.lines)
    if places_repeat and len(set(sheet.words("t"))) > 1:
        return known
    return region.names


def _rows(keys: Tabulated, content: bytes, names: list[str]) -> tuple[Floats, Floats]:
    """Return the distinct points, sorted, and their values."""
    from gpmpi.inputs.tables import Sheet

    sheet = Sheet(keys.file, content, [*names, keys.column])
    rows, first = np.unique(sheet.numbers([*names, keys.column]), axis=0, return_index=True)
    points = rows[:, :-1].copy()
    repeated = np.flatnonzero((points[1:] == points[:-1]).all(axis=1))
    if len(repeated):
        one, other = sorted(sheet.lines[first[repeated[0] : repeated[0] + 2]])
        raise InputError(
            f"{keys.file}, lines {one} and {other}: one point has two values of {keys.column}. "
            "Keep one or, for a jump, move one a little."
        )
    return points, rows[:, -1]


def _table(keys: Tabulated, region: Region, files: Attachments, end: float | None) -> _Interpolant:
    from gpmpi.model.gridded import on_grid
    from gpmpi.model.scattered import on_points

    names = _coordinate_names(keys, files(keys.file), region, end is not None)
    axes = [[*region.names, "t"].index(name) for name in names]
    points, values = _rows(keys, files(keys.file), names)
    lines = [np.unique(column) for column in points.T]
    if min(map(len, lines)) < 2:
        raise InputError(
            f"{keys.file} does not vary in every coordinate. "
            "List those that it does in coordinates."
        )
    in_space = [k for k, axis in enumerate(axes) if axis < len(region.names)]
    if in_space:
        places = np.unique(points[:, in_space], axis=0)
        _check_cover(keys.file, places, region, [axes[k] for k in in_space])
    times = None
    if end is not None and "t" in names:
        times = lines[names.index("t")]
        _check_times(keys.file, times, end)
    low = np.append(region.low, 0.0)[axes]
    high = np.append(region.high, end or 0.0)[axes]
    shape = [len(line) for line in lines]
    if np.prod(shape, dtype=float) == len(points):
        grid = values.reshape(shape)
        at = on_grid(lines, grid, low, high)
        rows: Rows = GridRows(lines, grid)
    else:
        at = on_points(points, values, low, high)
        rows = ScatteredRows(points, values)
    return _Interpolant(at, axes, times=times, rows=rows if times is None else None)


def _array(name: str, values: np.ndarray, region: Region) -> _Interpolant:
    """An array holds values on an even grid over the outer shape's box, ends included."""
    from gpmpi.model.gridded import on_grid

    real = values.dtype.kind in "biuf" and np.isfinite(values).all()
    if values.ndim != len(region.names) or min(values.shape) < 2 or not real:
        raise InputError(
            f"The array '{name}' must be finite, with an axis for each of "
            f"{', '.join(region.names)}."
        )
    lines = [np.linspace(*ends) for ends in zip(region.low, region.high, values.shape, strict=True)]
    rows = GridRows(lines, values.astype(float))
    at = on_grid(lines, rows.values, region.low, region.high)
    return _Interpolant(at, list(range(values.ndim)), rows=rows)


def make_source(
    name: str, value: Any, region: Region, files: Attachments, end: float | None
) -> Source:
    """Return the source for an entry of [define] that is a table, an array or a function.

    A ``value`` of None is a function that was not stored with its result. ``end`` is the last time,
    if the problem is stepped. Raises InputError for an array of the wrong shape, and for a table
    that is faulty or does not cover the domain and the run.
    """
    if isinstance(value, Trial):
        return value
    if isinstance(value, Tabulated):
        return _table(value, region, files, end)
    if isinstance(value, np.ndarray):
        return _array(name, value, region.without_holes())
    coordinates = region.names if end is None else [*region.names, "t"]
    axes = list(range(len(coordinates)))
    return _Absent(name, axes) if value is None else _Function(name, value, axes)
