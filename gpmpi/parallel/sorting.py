"""Sorting across ranks by sample sort. No rank holds more than about its share."""

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Ints, uniform
from gpmpi.parallel.collective import Comm, Route, offsets

# A share that is cut from n samples is off by about 1 / sqrt(n), which is a tenth here.
_SAMPLES_PER_RANK = 128


def _places(major: NDArray[np.number], minor: Ints) -> Ints:
    places = np.empty(len(major), np.int64)
    places[np.lexsort((minor, major))] = np.arange(len(major))
    return places


def _sorting_ranks(comm: Comm, major: NDArray[np.number], minor: Ints) -> Ints:
    """Return the rank that sorts each item, by cuts at the quantiles of a random sample."""
    count = comm.allreduce(len(major))
    drawn = uniform(minor, 0) * count < _SAMPLES_PER_RANK * comm.size
    majors, minors = zip(*comm.allgather((major[drawn], minor[drawn])), strict=True)
    sample_major = np.concatenate(majors)
    sample_minor = np.concatenate(minors)
    order = np.lexsort((sample_minor, sample_major))
    quantiles = np.arange(1, comm.size) * len(order) // comm.size
    cuts = order[quantiles] if len(order) else order
    cuts_then_items = _places(
        np.concatenate([sample_major[cuts], major]), np.concatenate([sample_minor[cuts], minor])
    )
    return np.searchsorted(cuts_then_items[: len(cuts)], cuts_then_items[len(cuts) :])


def sorted_places(comm: Comm, major: NDArray[np.number], minor: Ints) -> Ints:
    """Return each local item's place among all ranks' items. Collective.

    They are sorted by ``major`` and then by ``minor``, which must be unique.
    """
    if comm.size == 1:
        return _places(major, minor)
    route = Route(comm, _sorting_ranks(comm, major, minor))
    places = _places(route.send(major), route.send(minor))
    first = offsets(comm, len(places))[comm.rank]
    return route.answer(first + places)
