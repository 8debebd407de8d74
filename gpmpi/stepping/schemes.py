"""Diagonally implicit Runge-Kutta schemes.

Each step's first stage is the last stage of the step before, so that constraints hold.
"""

from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats


class Scheme(NamedTuple):
    """A Butcher table, with an estimate of a step's error.

    With k_j the slope at stage j, stage i is y + Δt Σ_j ``table[i, j]`` k_j. The error is
    Δt Σ_j ``error[j]`` k_j, and goes as Δt to the power ``error_order``.
    """

    table: Floats
    error: Floats
    error_order: int

    @property
    def shares(self) -> Floats:
        """The time of each stage, as a share of the step."""
        return self.table.sum(axis=1)


def _lower(*rows: list[float]) -> Floats:
    """Return the lower triangular matrix with these rows."""
    return np.array([row + [0.0] * (len(rows) - len(row)) for row in rows])


# ESDIRK4(3)6L[2]SA of Kennedy and Carpenter (Appl. Numer. Math. 44, 2003): L-stable, order four.
_FOURTH = _lower(
    [0.0],
    [1 / 4, 1 / 4],
    [8611 / 62500, -1743 / 31250, 1 / 4],
    [5012029 / 34652500, -654441 / 2922500, 174375 / 388108, 1 / 4],
    [
        15267082809 / 155376265600,
        -71443401 / 120774400,
        730878875 / 902184768,
        2285395 / 8070912,
        1 / 4,
    ],
    [82889 / 524892, 0.0, 15625 / 83664, 69875 / 102672, -2260 / 8211, 1 / 4],
)
# The weights of its embedded partner, of order three.
_THIRD = [
    4586570599 / 29645900160,
    0,
    178811875 / 945068544,
    814220225 / 1159782912,
    -3700637 / 11593932,
    61727 / 225920,
]

SCHEMES = {
    "esdirk4": Scheme(_FOURTH, _FOURTH[-1] - _THIRD, 4),
    # It has no embedded partner: its error comes from the slopes of two steps.
    "crank-nicolson": Scheme(_lower([0.0], [1 / 2, 1 / 2]), np.empty(0), 3),
}
