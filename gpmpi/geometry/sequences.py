"""Points in the unit cube that follow from their numbers alone, whichever rank asks."""

import numpy as np

from gpmpi.arrays import Floats, Ints, uniform

_ROOT_ITERATIONS = 60  # Each at least halves the error, and a double has 53 bits.
_SEED_STRIDE = 7919  # How much further along the sequence each seed starts.
_SEEDS = 2**40  # Seeds wrap here, so that the start fits in 64 bits.


def kronecker(numbers: Ints, dimension: int, seed: int = 0) -> Floats:
    """Return frac(n α), shape (numbers, dimension), of which every beginning is evenly spread.

    α holds the powers 1/φ, ..., 1/φ^d of the root φ of x^(d+1) = x + 1. Fractions are kept as
    64-bit integers, whose overflow drops the whole part exactly however large n is.
    """
    root = 2.0
    for _ in range(_ROOT_ITERATIONS):
        root = (1 + root) ** (1 / (dimension + 1))
    steps = (root ** -np.arange(1.0, dimension + 1) * 2.0**64).astype(np.uint64)
    places = (numbers + 1 + _SEED_STRIDE * (seed % _SEEDS)).astype(np.uint64)
    leading_bits = (places[:, None] * steps) >> np.uint64(64 - 53)
    return leading_bits.astype(np.float64) * 2.0**-53


def random_fractions(numbers: Ints, dimension: int, seed: int) -> Floats:
    """Return independent uniform points, shape (numbers, dimension)."""
    return np.column_stack([uniform(numbers, dimension * seed + axis) for axis in range(dimension)])
