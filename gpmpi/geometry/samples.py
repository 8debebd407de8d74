"""Collocation points with what is known of the boundary at each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Floats, Indices, Ints


class Samples(NamedTuple):
    """Points in d dimensions, each with a unique ``identity``.

    A point lies on the boundary parts ``parts[i]``, padded with -1: none inside, one on a face and
    several at an edge or corner. ``normals[i, k]`` is the outward normal that goes with ``parts[i,
    k]``. The shapes are (n, d), (n,), (n, sides) and (n, sides, d), with min(d, 3) sides. The
    normals point out of the point's entry of ``zones``.
    """

    coordinates: Floats
    identity: Ints
    parts: Indices
    normals: Floats
    zones: Indices

    @classmethod
    def inside(cls, coordinates: Floats, identity: Ints, zones: Indices | int = 0) -> "Samples":
        """Return points that lie on no part."""
        count, dimension = coordinates.shape
        sides = min(dimension, 3)
        return cls(
            coordinates,
            identity,
            np.full((count, sides), -1, np.int32),
            np.zeros((count, sides, dimension)),
            np.full(count, zones, np.int32),
        )

    @classmethod
    def joined(cls, pieces: list["Samples"]) -> "Samples":
        """Return the points of one piece after another."""
        return cls(*(np.concatenate(column) for column in zip(*pieces, strict=True)))

    def map(self, function: Callable[[NDArray[Any]], NDArray[Any]]) -> "Samples":
        """Apply a function of rows, such as a move between ranks, to each of the arrays."""
        return Samples(*(function(np.asarray(column)) for column in self))

    def subset(self, keep: NDArray[Any]) -> "Samples":
        """Return a copy of the points that a mask or a list of rows selects."""
        return self.map(lambda column: column[keep])

    def tidied(self) -> "Samples":
        """Move each point's sides to the front, in place, after some have been set to -1."""
        gap_before_side = (self.parts[:, :-1] < 0) & (self.parts[:, 1:] >= 0)
        untidy = np.flatnonzero(gap_before_side.any(axis=1))
        order = np.argsort(self.parts[untidy] < 0, axis=1, kind="stable")
        self.parts[untidy] = self.parts[untidy[:, None], order]
        self.normals[untidy] = self.normals[untidy[:, None], order]
        return self
