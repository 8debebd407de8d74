"""Putting a stored or an earlier moment on a level's points. All is collective."""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field, Interpolation
from gpmpi.parallel.collective import anywhere
from gpmpi.refinement.indicator import Averaging
from gpmpi.results.snapshot import Snapshot
from gpmpi.solver.level import Level
from gpmpi.stepping.means import Means
from gpmpi.stepping.moment import Clock, Moment

_SAME_PLACE = 1e-9  # Other processors may round the points otherwise.


def value_fields(kernels: list[Kernel], columns: Floats, reach: int) -> list[Field]:
    """Return a field for each column of values."""
    value = (Functional.value(len(kernels[0].lengthscale)),)
    return [
        Field(kernel, value, column[:, None].copy(), reach)
        for kernel, column in zip(kernels, columns.T, strict=True)
    ]


def stored_arrays(moment: Moment) -> Floats:
    """Return the arrays that a snapshot keeps beside its fields."""
    return np.hstack([moment.values, moment.slopes, moment.earlier, moment.rates])


def with_means(level: Level, means: Means, columns: Floats, wanted: Floats) -> Floats:
    """Return the columns with the ``wanted`` mean in each zone.

    They change where they vary most from point to point, since that is where something was lost.
    """
    around = Averaging(level)
    shapes = around.means(np.square(columns - around.means(columns)))
    sizes = means(shapes)
    amounts = (wanted - means(columns)) / np.where(sizes > 0, sizes, np.inf)
    # What is all but even has lost nothing, and the means differ only by their own errors.
    change = shapes * amounts[level.cloud.own_zones]
    return columns + change.clip(-np.sqrt(shapes), np.sqrt(shapes))


def carried(
    level: Level, means: tuple[Means, Means], old: Snapshot, clock: Clock, constants: Floats
) -> Moment:
    """Return the moment of a snapshot on the level's points, with the integrals that it had.

    The ``means`` are those on the old points and on the new.
    """
    assert old.state is not None and level.model.evolution is not None
    cloud = level.cloud
    count = len(level.model.evolution.levels)
    columns = np.ascontiguousarray(old.state[:, : 3 * count])
    smoothest = max(old.fields, key=lambda field: field.kernel.nu)
    onto = Interpolation(
        old.cloud, cloud.coordinates, cloud.zones, smoothest.kernel, smoothest.neighbours
    )
    old_means, new_means = means
    columns = with_means(level, new_means, onto(columns)[:, 0], old_means(columns))
    state = level.predicted(old.cloud, old.fields, constants)
    values, slopes, earlier = map(np.ascontiguousarray, np.split(columns, 3, axis=1))
    return Moment(clock, state, values, slopes, earlier, np.zeros_like(state.values))


def restored(level: Level, stored: Snapshot, clock: Clock, constants: Floats) -> Moment | None:
    """Return the moment that a snapshot holds, if it has the same points as the level."""
    assert stored.state is not None and level.model.evolution is not None
    cloud = level.cloud
    if stored.cloud.count != cloud.count:
        return None
    ghosts = stored.cloud.ghosts(cloud.start + np.arange(len(cloud)))

    def fetched(rows: Floats) -> Floats:
        return ghosts.extend(rows)[ghosts.sites]

    same = np.allclose(fetched(stored.cloud.points), cloud.points, rtol=_SAME_PLACE, atol=0)
    if anywhere(level.comm, not same):
        return None

    # A snapshot leaves out the derivatives that were not measured.
    predicted = level.predicted(stored.cloud, stored.fields)
    tables = []
    for k, field in enumerate(stored.fields):
        table = level.layout.table(predicted.entries, k)
        known = dict(zip(field.functionals, fetched(field.values).T, strict=True))
        for column, functional in zip(table.T, level.layout.functionals[k], strict=True):
            if functional in known:
                np.copyto(column, known[functional], where=np.isfinite(known[functional]))
        tables.append(table)
    state = level.state(level.layout.entries(tables), constants)
    cuts = len(level.model.evolution.levels) * np.arange(1, 4)
    arrays = np.split(fetched(stored.state), cuts, axis=1)
    return Moment(clock, state, *map(np.ascontiguousarray, arrays))
