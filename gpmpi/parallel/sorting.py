"""Sorting across ranks by sample sort. No rank holds more than about its share."""

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Ints, uniform
from gpmpi.parallel.collective import Comm, Route, offsets

_SAMPLES_PER_RANK = 128


def _places(major: NDArray[np.number], minor: Ints) -> Ints:
    places = np.empty(len(major), np.int64)
    places[np.lexsort((minor, major))] = np.arange(len(major))
    return places


def sorted_places(comm: Comm, major: NDArray[np.number], minor: Ints) -> Ints:
    """Return each local item's place among all ranks' items, sorted by ``major`` and then ``minor``.

    ``minor`` must be unique. Collective.
    """
    if comm.size == 1:
        return _places(major, minor)
    count = comm.allreduce(len(major))
    drawn = uniform(minor, 0) * count < _SAMPLES_PER_RANK * comm.size
    samples = comm.allgather((major[drawn], minor[drawn]))
    some_major, some_minor = (np.concatenate(column) for column in zip(*samples, strict=True))
    order = np.lexsort((some_minor, some_major))
    cuts = order[np.arange(1, comm.size) * len(order) // comm.size] if len(order) else order
    places = _places(
        np.concatenate([some_major[cuts], major]), np.concatenate([some_minor[cuts], minor])
    )
    route = Route(comm, np.searchsorted(places[: len(cuts)], places[len(cuts) :]))
    places = _places(route.send(major), route.send(minor))
    return route.answer(places + offsets(comm, len(places))[comm.rank])
