"""Moving the points toward steep parts of the solution."""

from collections.abc import Callable

import numpy as np

from gpmpi.arrays import Floats, uniform
from gpmpi.geometry.region import Region
from gpmpi.gp.kernels import Functional
from gpmpi.gp.prediction import Field, predict
from gpmpi.parallel.collective import largest, mean, total
from gpmpi.solver.collocation import Collocation

_STALE = 2.0  # Times the spacing that is wanted.
_MARKS = 4000
_CELLS = {1: 1 << 17, 2: 512, 3: 64}  # Along each axis, in the table of spacings.
_GRADING = {1: 60.0, 2: 10.0, 3: 6.0}  # Spacings over which the spacing may double.


def wanted_spacing(level: Collocation, fields: list[Field]) -> Floats:
    """Return rows of coordinates and a spacing, at a sample of the points, the same on every rank. Collective.

    The density follows the slope relative to its mean, a little less than in proportion.
    """
    cloud, comm, d = level.cloud, level.comm, level.model.dimension
    gradient = tuple(Functional.derivative(tuple(axis)) for axis in np.eye(d, dtype=int).tolist())
    slopes = predict(cloud, fields, [gradient] * len(fields), cloud.coordinates)
    steepness = sum(
        np.linalg.norm(s * cloud.metric.unit, axis=1) / f.kernel.amplitude
        for s, f in zip(slopes, fields, strict=True)
    )
    volumes = level.pitch**d
    weighted, volume = total(comm, np.array([np.sum(volumes * steepness), volumes.sum()]))
    density = (1 + steepness * volume / max(weighted, 1e-300)) ** 0.8
    drawn = uniform(cloud.start + np.arange(len(cloud)), 0) * cloud.count < _MARKS
    drawn |= density == largest(comm, density)
    return np.concatenate(
        comm.allgather(np.column_stack([cloud.coordinates, density ** (-1 / d)])[drawn])
    )


def density_from(region: Region, count: int, marks: Floats) -> Callable[[Floats], Floats]:
    """Return a density that gives the marked spacings, relative to 1, and changes slowly between them."""
    from scipy.ndimage import gaussian_filter, map_coordinates

    d, extent = len(region.names), region.high - region.low
    cells, modes = _CELLS[d], ["wrap" if periodic else "nearest" for periodic in region.periodic]
    table = np.ones((cells,) * d)
    where = np.minimum((marks[:, :-1] - region.low) / extent * cells, cells - 1).astype(np.int64)
    np.minimum.at(table, tuple(where.T), marks[:, -1])
    for axis, periodic in enumerate(region.periodic):
        lines = np.moveaxis(table, axis, -1)
        wide = np.concatenate([lines] * 3, axis=-1) if periodic else lines
        ramp = np.arange(wide.shape[-1]) * (count / 2) ** (1 / d) / cells / _GRADING[d]
        ahead = np.minimum.accumulate(wide - ramp, axis=-1) + ramp
        behind = np.minimum.accumulate((wide + ramp)[..., ::-1], axis=-1)[..., ::-1] - ramp
        lines[:] = np.minimum(ahead, behind)[..., cells * periodic : cells * (1 + periodic)]
    table = gaussian_filter(np.log(table), 2.0, mode=modes)

    def density(points: Floats) -> Floats:
        return np.exp(
            -d
            * map_coordinates(
                table, ((points - region.low) / extent * cells - 0.5).T, order=1, mode="nearest"
            )
        )

    return density


def worth_moving(level: Collocation, density: Callable[[Floats], Floats]) -> bool:
    """Tell whether the points are too far apart somewhere. Each move costs some accuracy. Collective."""
    wanted = density(level.cloud.coordinates) * level.pitch**level.model.dimension
    return largest(level.comm, wanted) > _STALE**level.model.dimension * mean(level.comm, wanted)
