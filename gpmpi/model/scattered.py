"""Interpolating values at scattered points, within the range of the values around. Not collective."""

import numpy as np
from mpi4py import MPI
from scipy.spatial import KDTree

from gpmpi.arrays import Floats, uniform
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field, predict
from gpmpi.model.gridded import Interpolation, on_grid
from gpmpi.spatial.cloud import Metric, Partition

_NU = 3.5  # The least that gives three derivatives.
_NEIGHBOURS = 20  # For each dimension.
_FOLDS = 5
_SMOOTH = 0.01  # Of the range: values that kriging predicts this well, when left out, hold no step.
_NODES_PER_ROW = 16  # Of the grid that stands in for rough values.
_MOST_NODES = 200_000


def _kriging(points: Floats, values: Floats, low: Floats, high: Floats) -> Interpolation:
    dimension = points.shape[1]
    partition = Partition(
        MPI.COMM_SELF, Metric.of_box(low, high, high - low), points, np.arange(len(points))
    )
    kernel = Kernel("matern", tuple(2 * (high - low)), _NU)
    centred = partition.move(values - values.mean())[:, None]
    field = Field(kernel, (Functional.value(dimension),), centred, _NEIGHBOURS * dimension)

    def at(where: Floats, orders: tuple[int, ...]) -> Floats:
        found = predict(partition.cloud, [field], [(Functional.derivative(orders),)], where)[0][
            :, 0
        ]
        return found if any(orders) else found + values.mean()

    return at


def _smooth(points: Floats, values: Floats, low: Floats, high: Floats) -> bool:
    """Tell whether the other rows predict each row closely, and never with a sign that no row has."""
    fold = np.argsort(uniform(np.arange(len(points)), 0)) % _FOLDS
    predicted = np.empty(len(points))
    for k in np.unique(fold):
        others = _kriging(points[fold != k], values[fold != k], low, high)
        predicted[fold == k] = others(points[fold == k], (0,) * points.shape[1])
    one_sign = values.min() > 0 or values.max() < 0
    if one_sign and (predicted * values <= 0).any():
        return False
    return bool(
        np.abs(predicted - values).max() <= _SMOOTH * np.ptp(values) + 1e-12 * np.abs(values).max()
    )


def on_points(points: Floats, values: Floats, low: Floats, high: Floats) -> Interpolation:
    """Interpolate over the box from ``low`` to ``high``.

    Kriging overshoots on rough values. Those are kriged onto a fine grid, and kept there within their nearest rows.
    """
    dimension = points.shape[1]
    first = points.min(axis=0)
    last = points.max(axis=0)
    kriging = _kriging(points, values, first, last)
    if _smooth(points, values, first, last):
        return kriging
    side = max(int(min(_NODES_PER_ROW * len(points), _MOST_NODES) ** (1 / dimension)), 2)
    lines = []
    for column, start, end in zip(
        points.T, np.minimum(low, first), np.maximum(high, last), strict=True
    ):
        # Half of the nodes follow the rows, and half are spread evenly.
        marks = np.unique([start, *column, end])
        weights = np.linspace(0, 1, len(marks)) + (marks - start) / (end - start)
        lines.append(np.interp(np.linspace(0, 2, side), weights, marks))
    nodes = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, dimension)
    corners = min(2 * dimension + 1, len(points))
    around = values[KDTree(points / (last - first)).query(nodes / (last - first), corners)[1]]
    kept = np.clip(kriging(nodes, (0,) * dimension), around.min(axis=1), around.max(axis=1))
    return on_grid(lines, kept.reshape([side] * dimension), low, high)
