"""Interpolating scattered values, within the range of the values around. Not collective."""

import numpy as np
from mpi4py import MPI
from scipy.spatial import KDTree

from gpmpi.arrays import Floats, uniform
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field, predict
from gpmpi.model.gridded import Interpolation, on_grid
from gpmpi.spatial.cloud import Metric, Partition

_NU = 3.5  # The least that gives three derivatives.
_LENGTHSCALE = 2.0  # In sides of the rows' box: long, so that a trend carries across gaps.
_NEIGHBOURS = 20  # For each dimension.
_FOLDS = 5  # Of the cross-validation, each of which is predicted from the other 80 %.
_SMOOTH = 0.01  # Of the range: values that kriging predicts this well, when left out, hold no step.
_ROUNDING = 1e-12  # Of the values, so that a constant table counts as smooth.
_NODES_PER_ROW = 16  # Of the grid that stands in for rough values.
_MOST_NODES = 200_000  # Each is one local regression, so this bounds the time to read a table.


def _kriging(points: Floats, values: Floats, low: Floats, high: Floats) -> Interpolation:
    dimension = points.shape[1]
    metric = Metric.of_box(low, high, high - low)
    partition = Partition(MPI.COMM_SELF, metric, points, np.arange(len(points)))
    kernel = Kernel("matern", tuple(_LENGTHSCALE * (high - low)), _NU)
    centred = partition.move(values - values.mean())[:, None]
    field = Field(kernel, (Functional.value(dimension),), centred, _NEIGHBOURS * dimension)

    def at(where: Floats, orders: tuple[int, ...]) -> Floats:
        wanted = (Functional.derivative(orders),)
        found = predict(partition.cloud, [field], [wanted], where)[0][:, 0]
        return found if any(orders) else found + values.mean()

    return at


def _smooth(points: Floats, values: Floats, low: Floats, high: Floats) -> bool:
    """Tell whether the others predict each row closely, and never with a sign that no row has."""
    fold = np.argsort(uniform(np.arange(len(points)), 0)) % _FOLDS
    predicted = np.empty(len(points))
    for k in np.unique(fold):
        others = _kriging(points[fold != k], values[fold != k], low, high)
        predicted[fold == k] = others(points[fold == k], (0,) * points.shape[1])
    one_sign = values.min() > 0 or values.max() < 0
    if one_sign and (predicted * values <= 0).any():
        return False
    allowed = _SMOOTH * np.ptp(values) + _ROUNDING * np.abs(values).max()
    return bool(np.abs(predicted - values).max() <= allowed)


def _grid_line(places: Floats, start: float, end: float, count: int) -> Floats:
    """Return ``count`` nodes, of which half follow the rows' ``places`` and half are even."""
    marks = np.unique([start, *places, end])
    weights = np.linspace(0, 1, len(marks)) + (marks - start) / (end - start)
    return np.interp(np.linspace(0, 2, count), weights, marks)


def on_points(points: Floats, values: Floats, low: Floats, high: Floats) -> Interpolation:
    """Interpolate ``values`` at ``points``, shape (rows, axes), over the box ``low`` to ``high``.

    Smooth values are kriged. Kriging overshoots on rough ones, so those are kriged onto a fine
    grid, and kept there within the values of their nearest rows.
    """
    dimension = points.shape[1]
    first = points.min(axis=0)
    last = points.max(axis=0)
    kriging = _kriging(points, values, first, last)
    if _smooth(points, values, first, last):
        return kriging

    count = min(_NODES_PER_ROW * len(points), _MOST_NODES)
    side = max(int(count ** (1 / dimension)), 2)
    starts = np.minimum(low, first)
    ends = np.maximum(high, last)
    lines = [_grid_line(points[:, k], starts[k], ends[k], side) for k in range(dimension)]
    nodes = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, dimension)

    neighbours = min(2 * dimension + 1, len(points))
    extent = last - first
    _, nearest = KDTree(points / extent).query(nodes / extent, neighbours)
    around = values[nearest]
    kept = np.clip(kriging(nodes, (0,) * dimension), around.min(axis=1), around.max(axis=1))
    return on_grid(lines, kept.reshape([side] * dimension), low, high)
