"""Array types, and helpers for ragged rows and repeatable random numbers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Indices = NDArray[np.int32]
type Flags = NDArray[np.bool_]


class SparseRows(NamedTuple):
    """A sparse matrix in the form that compiled loops take (CSR).

    Row i has ``entries[k]`` in ``columns[k]``, for k from ``starts[i]`` up to ``starts[i + 1]``.
    """

    starts: NDArray[np.integer]
    columns: Indices
    entries: Floats

    @property
    def lengths(self) -> NDArray[np.integer]:
        return np.diff(self.starts)


def starts(counts: NDArray[np.integer]) -> Ints:
    """Return the offsets [0, c0, c0 + c1, ...] of rows with these lengths."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def numbering(flags: Flags) -> Indices:
    """Number the true entries from 0, row by row, and give the others -1."""
    numbers = np.cumsum(flags, dtype=np.int32).reshape(flags.shape) - np.int32(1)
    return np.where(flags, numbers, np.int32(-1))


def scramble(identity: Ints, stream: int = 0) -> Ints:
    """Map integers one-to-one to well-mixed 64-bit integers (the SplitMix64 finaliser)."""
    bits = identity.astype(np.uint64) + np.uint64((stream + 1) * 0x9E3779B97F4A7C15 % 2**64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(31))).view(np.int64)


def hashed(rows: Floats) -> Ints:
    """Return a number for the bits of each row. Add 0.0 first, if -0 is to count as 0."""
    codes = np.zeros(len(rows), np.int64)
    for column in np.ascontiguousarray(rows.T):
        codes = scramble(codes ^ column.view(np.int64))
    return codes


def uniform(identity: Ints, stream: int) -> Floats:
    """Return numbers in (0, 1) that depend on identity and stream alone, not on the rank asking."""
    bits = scramble(scramble(identity), stream).view(np.uint64) >> np.uint64(12)
    return (bits.astype(np.float64) + 0.5) * 2.0**-52
