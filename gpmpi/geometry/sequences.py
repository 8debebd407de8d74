"""Point sequences of which every beginning is evenly spread."""

import numpy as np

from gpmpi.arrays import Floats, Ints


def kronecker(numbers: Ints, dimension: int, seed: int = 0) -> Floats:
    """Return frac(n α) in the unit cube, with α the powers of the root of x^(d+1) = x + 1."""
    root = 2.0
    for _ in range(60):
        root = (1 + root) ** (1 / (dimension + 1))
    steps = (root ** -np.arange(1.0, dimension + 1) * 2.0**64).astype(np.uint64)
    turns = (numbers + 1 + 7919 * (seed % 2**40)).astype(np.uint64)[:, None] * steps
    return (turns >> np.uint64(11)).astype(np.float64) * 2.0**-53
