"""Moving the points toward steep parts of the solution."""

import numpy as np

from gpmpi.arrays import Floats, uniform
from gpmpi.geometry.region import Region
from gpmpi.gp.kernels import Functional
from gpmpi.gp.prediction import Field, predict
from gpmpi.parallel.collective import largest, mean, total
from gpmpi.solver.grading import Density
from gpmpi.solver.level import Level

_STALE = 2.0  # Times the spacing that is wanted.
_MARKS = 4000  # Points whose wanted spacing every rank gets, and checkpoints keep.
_FOLLOWING = 0.8  # The power of the slope that the density follows, which leaves flat parts some.
_CELLS = {1: 1 << 17, 2: 512, 3: 64}  # Along each axis, in the table of spacings.
_GRADING = {1: 60.0, 2: 10.0, 3: 6.0}  # Spacings over which the spacing may double.
_BLUR = 2.0  # Cells, so that the density has no kinks.


def wanted_spacing(level: Level, fields: list[Field]) -> Floats:
    """Return *marks*: rows of coordinates and a spacing, the same on every rank. Collective.

    The density follows the slope, relative to its mean.
    """
    cloud = level.cloud
    dimension = level.model.dimension
    axes = np.eye(dimension, dtype=int).tolist()
    gradient = tuple(Functional.derivative(tuple(axis)) for axis in axes)
    slopes = predict(cloud, fields, [gradient] * len(fields), cloud.coordinates, zones=cloud.zones)
    steepness = sum(
        np.linalg.norm(slope * cloud.metric.unit, axis=1) / field.kernel.amplitude
        for slope, field in zip(slopes, fields, strict=True)
    )
    volumes = level.grading.pitch**dimension
    weighted, volume = total(level.comm, np.array([np.sum(volumes * steepness), volumes.sum()]))
    density = (1 + steepness * volume / (weighted or 1.0)) ** _FOLLOWING
    drawn = uniform(cloud.start + np.arange(len(cloud)), 0) * cloud.count < _MARKS
    drawn |= density == largest(level.comm, density)
    marks = np.column_stack([cloud.coordinates, density ** (-1 / dimension)])[drawn]
    return np.concatenate(level.comm.allgather(marks))


def _limit_slopes(lines: Floats, slope: float, periodic: bool) -> None:
    """Lower the values, in place, until none rises by more than ``slope`` along the last axis."""
    cells = lines.shape[-1]
    wide = np.concatenate([lines] * 3, axis=-1) if periodic else lines
    ramp = slope * np.arange(wide.shape[-1])
    ahead = np.minimum.accumulate(wide - ramp, axis=-1) + ramp
    behind = np.minimum.accumulate((wide + ramp)[..., ::-1], axis=-1)[..., ::-1] - ramp
    first = cells if periodic else 0
    lines[:] = np.minimum(ahead, behind)[..., first : first + cells]


def density_from(region: Region, count: int, marks: Floats) -> Density:
    """Return a density that gives the marked spacings, and changes slowly between them."""
    from scipy.ndimage import gaussian_filter, map_coordinates

    dimension = len(region.names)
    cells = _CELLS[dimension]

    def in_cells(points: Floats) -> Floats:
        return (points - region.low) / (region.high - region.low) * cells

    table = np.ones((cells,) * dimension)
    where = np.minimum(in_cells(marks[:, :-1]), cells - 1).astype(np.int64)
    np.minimum.at(table, tuple(where.T), marks[:, -1])
    spacings_a_side = (count / 2) ** (1 / dimension)  # The flat parts get about half the points.
    for axis, periodic in enumerate(region.periodic):
        slope = spacings_a_side / cells / _GRADING[dimension]
        _limit_slopes(np.moveaxis(table, axis, -1), slope, bool(periodic))
    modes = ["wrap" if periodic else "nearest" for periodic in region.periodic]
    logarithms = gaussian_filter(np.log(table), _BLUR, mode=modes)

    def density(points: Floats) -> Floats:
        found = map_coordinates(logarithms, (in_cells(points) - 0.5).T, order=1, mode="nearest")
        return np.exp(-dimension * found)

    return density


def worth_moving(level: Level, density: Density) -> bool:
    """Tell whether the points are too far apart somewhere. A move costs accuracy. Collective."""
    dimension = level.model.dimension
    wanted = density(level.cloud.coordinates) * level.grading.pitch**dimension
    return largest(level.comm, wanted) > _STALE**dimension * mean(level.comm, wanted)
