"""Data that is given by values: a Python function, an array, or a table in a file. Not collective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.region import Files, Region
from gpmpi.geometry.sequences import kronecker
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field, predict
from gpmpi.inputs.problem import Tabulated
from gpmpi.language.scope import Source
from gpmpi.spatial.cloud import Metric, Partition

_HIGHEST_ORDER = 3


@dataclass
class _Function:
    name: str
    function: Callable[..., Any] | None
    order: int = 0

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        if self.function is None:
            raise InputError(f"'{self.name}' was given in Python and is not stored with the result. Leave it out.")
        values = np.asarray(self.function(*coordinates.T))
        if values.shape not in ((), (len(coordinates),)) or values.dtype.kind not in "biuf":
            raise InputError(
                f"The function '{self.name}' returned {values.dtype} of shape {values.shape} for "
                f"{len(coordinates)} points. It must return one real number for each."
            )
        return np.broadcast_to(values.astype(float), len(coordinates))


@dataclass
class _Interpolant:
    """``at`` interpolates over the coordinates ``axes``; the data is constant along the others."""

    axes: list[int]
    at: Callable[[Floats, tuple[int, ...]], Floats]
    order: int = _HIGHEST_ORDER

    def __call__(self, coordinates: Floats, orders: tuple[int, ...]) -> Floats:
        own = tuple(orders[axis] for axis in self.axes)
        return self.at(coordinates[:, self.axes], own) if sum(own) == sum(orders) else np.zeros(len(coordinates))


def _spline(lines: list[Floats], values: Floats) -> Callable[[Floats, tuple[int, ...]], Floats]:
    from scipy.interpolate import NdBSpline, make_interp_spline

    knots, degrees = [], [min(5 if len(line) > 7 else 3, len(line) - 1) for line in lines]
    for axis, (line, degree) in enumerate(zip(lines, degrees, strict=True)):
        spline = make_interp_spline(line, values, degree, axis=axis)
        knots.append(spline.t)
        values = np.moveaxis(spline.c, 0, axis)
    spline = NdBSpline(tuple(knots), values, tuple(degrees))
    return lambda points, orders: spline(points, nu=orders)


def _kriging(points: Floats, values: Floats) -> Callable[[Floats, tuple[int, ...]], Floats]:
    low, high, dimension = points.min(axis=0), points.max(axis=0), points.shape[1]
    partition = Partition(MPI.COMM_SELF, Metric.of_box(low, high, high - low), points, np.arange(len(points)))
    kernel = Kernel("matern", tuple(2 * (high - low)), _HIGHEST_ORDER + 0.5)
    field = Field(
        kernel, (Functional.value(dimension),), partition.move(values - values.mean())[:, None], 20 * dimension
    )

    def at(where: Floats, orders: tuple[int, ...]) -> Floats:
        found = predict(partition.cloud, [field], [(Functional.derivative(orders),)], where)[0][:, 0]
        return found + values.mean() * (sum(orders) == 0)

    return at


def _check_cover(file: str, points: Floats, region: Region, axes: list[int]) -> None:
    """Refuse a table that leaves part of the domain far, by its own spacing, from any row."""
    from scipy.spatial import KDTree

    extent = region.high - region.low
    probes = region.low + kronecker(np.arange(4000), len(extent)) * extent
    probes = probes[region.contains(probes)]
    tree = KDTree(points / extent[axes])
    distance, closest = tree.query(probes[:, axes] / extent[axes])
    spacing = tree.query(tree.data[closest], [min(8 * len(axes), tree.n)])[0][:, 0]
    outside = np.maximum(points.min(axis=0) - probes[:, axes], probes[:, axes] - points.max(axis=0)) / extent[axes]
    for k in np.flatnonzero((distance > 3 * spacing) | (outside.max(axis=1) > np.minimum(spacing, 0.15)))[:1]:
        raise InputError(
            f"{file} does not cover the domain: it has no rows near {region.describe(probes[k])}. "
            "Extend it, and check that its units are the domain's."
        )


def _table(keys: Tabulated, region: Region, files: Files) -> _Interpolant:
    from gpmpi.inputs.tables import Sheet

    names = keys.coordinates or region.names
    if not set(names) <= set(region.names):
        raise InputError(f"The coordinates of the table {keys.file} must be among {', '.join(region.names)}.")
    sheet, axes = Sheet(keys.file, files(keys.file), [*names, keys.column]), [region.names.index(n) for n in names]
    rows, first = np.unique(sheet.numbers([*names, keys.column]), axis=0, return_index=True)
    points, values = rows[:, :-1].copy(), rows[:, -1]
    for k in np.flatnonzero((points[1:] == points[:-1]).all(axis=1))[:1]:
        one, other = sorted(sheet.lines[first[k : k + 2]])
        raise InputError(f"{keys.file}, lines {one} and {other}: one point has two values of {keys.column}. Keep one.")
    lines = [np.unique(column) for column in points.T]
    if min(map(len, lines)) < 2:
        raise InputError(f"{keys.file} does not vary in every coordinate. List those that it does in coordinates.")
    _check_cover(keys.file, points, region, axes)
    if np.prod([len(line) for line in lines], dtype=float) == len(points):
        return _Interpolant(axes, _spline(lines, values.reshape([len(line) for line in lines])))
    return _Interpolant(axes, _kriging(points, values))


def make_source(name: str, value: Any, region: Region, files: Files) -> Source:
    """An array holds values on an even grid over the domain's bounding box, ends included."""
    if isinstance(value, Tabulated):
        return _table(value, region, files)
    if not isinstance(value, np.ndarray):
        return _Function(name, value)
    if value.ndim != len(region.names) or min(value.shape) < 2 or not np.isfinite(value).all():
        raise InputError(f"The array '{name}' must be finite, with an axis for each of {', '.join(region.names)}.")
    lines = [np.linspace(*ends) for ends in zip(region.low, region.high, value.shape, strict=True)]
    return _Interpolant(list(range(value.ndim)), _spline(lines, value.astype(float)))
