"""Peaks in a table or an array that fall between the points. Collective."""

import numpy as np
from mpi4py import MPI

from gpmpi.errors import InputError
from gpmpi.language.symbols import jets_in
from gpmpi.parallel.collective import largest, share, together, total
from gpmpi.solver.level import Level

_MOST_MISSED = 0.05  # Of a source's integral. The solution would be wrong by about as much.
_CREST = 0.1  # Of the range at the points: a smooth crest between them rises less above it.


def _missed(level: Level, name: str) -> float:
    model = level.model
    comm = level.comm
    source = model.scope.sources[name]
    if source.rows is None:
        return 0.0
    with together(comm):
        seen = source(model.at_time(level.cloud.coordinates), model.value(name).orders)
    low = -largest(comm, -seen)
    high = largest(comm, seen)
    places, values, volumes = source.rows.part(share(comm, source.rows.count))
    beyond = np.abs(values - np.clip(values, low, high))
    beyond[beyond <= _CREST * (high - low)] = 0.0
    if largest(comm, beyond) <= 0:
        return 0.0
    inside = (
        (places >= model.region.low[source.axes]) & (places <= model.region.high[source.axes])
    ).all(axis=1)
    if len(source.axes) == model.dimension:
        inside &= model.contains(places[:, np.argsort(source.axes)])
    missed, whole = total(comm, np.stack([beyond, np.abs(values)]) @ (volumes * inside))
    if missed > _MOST_MISSED * whole:
        peaks = beyond * inside
        own = (peaks.max(), places[peaks.argmax()].tolist()) if len(peaks) else (0.0, [])
        place = zip(source.axes, comm.allreduce(own, MPI.MAX)[1], strict=True)
        where = ", ".join(f"{model.region.names[axis]} = {x:.4g}" for axis, x in place)
        raise InputError(
            f"The data '{name}' jumps to a peak near {where}, between the points, which would miss "
            f"{missed / whole:.0%} of its integral. Add points there with points.density, "
            "or widen the peak."
        )
    return float(missed / whole) if missed else 0.0


def missed_share(level: Level) -> float:
    """Return the largest share of a source's integral in peaks that no point comes near.

    Raise if it is large. Coefficients that are differentiated have a test of their own.
    """
    scope = level.model.scope
    read = jets_in([equation.residual for equation in level.model.equations], scope.sources)
    differentiated = {jet.field for jet in read if any(jet.orders)}
    return max(
        (_missed(level, jet.field) for jet in read if jet.field not in differentiated), default=0.0
    )
