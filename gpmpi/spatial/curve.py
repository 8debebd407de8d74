"""The Hilbert curve, along which neighbours in space are mostly neighbours in memory."""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import jit

_KEY_BITS = 62  # So that a key, even with one more bit before it, is a positive int64.
_AXIS_BITS = 52  # A double's fraction resolves no more.


@jit
def _hilbert(cells: Ints, bits: int) -> Ints:
    """Return each cell's distance along the curve, and overwrite ``cells``.

    Skilling's transform, AIP Conf. Proc. 707 (2004).
    """
    dimension = cells.shape[1]
    keys = np.empty(len(cells), np.int64)
    for i in range(len(cells)):
        key = 0
        for bit in range(bits - 1, -1, -1):
            below = (1 << bit) - 1
            for axis in range(dimension):
                high = (cells[i, axis] >> bit) & 1
                key = (key << 1) | high
                swap = (cells[i, 0] ^ cells[i, axis]) & below & (high - 1)
                cells[i, 0] ^= swap | (below & -high)
                cells[i, axis] ^= swap
        for shift in (1, 2, 4, 8, 16, 32):  # From Gray code to binary.
            key ^= key >> shift
        keys[i] = key
    return keys


@dataclass(frozen=True)
class Curve:
    """The curve through the cube [0, side]^d.

    Keys that share their first k bits fill a box of 2^-k of the cube.
    """

    side: float
    dimension: int

    @property
    def bits(self) -> int:
        """The length of a key."""
        return min(_AXIS_BITS, _KEY_BITS // self.dimension) * self.dimension

    def keys(self, points: Floats) -> Ints:
        """Return each point's distance along the curve. Points outside are moved to the cube."""
        bits = self.bits // self.dimension
        cells = np.clip(points / self.side * 2.0**bits, 0, 2.0**bits - 1)
        return _hilbert(np.ascontiguousarray(cells, np.int64), bits)
