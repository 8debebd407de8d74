"""Diagonally implicit Runge-Kutta schemes.

Each step's first stage is the last stage of the step before, so that constraints hold.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpmpi.arrays import Floats


@dataclass(frozen=True)
class Scheme:
    """A Butcher table, with an estimate of a step's error.

    With k_j the slope at stage j, stage i is y + Δt Σ_j ``table[i, j]`` k_j. The error is
    Δt Σ_j ``error[j]`` k_j, and goes as Δt to the power ``error_order``.
    """

    table: Floats
    error: Floats
    error_order: int

    @cached_property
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
# The L-stable SDIRK of order four of Hairer and Wanner (Solving Ordinary Differential Equations II,
# table IV.6.5), which reads no slope at the start. Its stages have the same matrix as those above.
_WITHOUT_A_SLOPE = _lower(
    [0.0],
    [0.0, 1 / 4],
    [0.0, 1 / 2, 1 / 4],
    [0.0, 17 / 50, -1 / 25, 1 / 4],
    [0.0, 371 / 1360, -137 / 2720, 15 / 544, 1 / 4],
    [0.0, 25 / 24, -49 / 48, 125 / 16, -85 / 12, 1 / 4],
)
_ITS_THIRD = [0.0, 59 / 48, -17 / 96, 225 / 32, -85 / 12, 0.0]

SCHEMES = {
    "opening": Scheme(_WITHOUT_A_SLOPE, _WITHOUT_A_SLOPE[-1] - _ITS_THIRD, 4),
    "esdirk4": Scheme(_FOURTH, _FOURTH[-1] - _THIRD, 4),
    # It has no embedded partner: its error comes from the slopes of two steps.
    "crank-nicolson": Scheme(_lower([0.0], [1 / 2, 1 / 2]), np.empty(0), 3),
}
