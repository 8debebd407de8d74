"""The readings of all tables in one array, which a reduced fit aims at. Not collective."""

import math
from collections.abc import Sequence

import numpy as np

from gpmpi.arrays import Floats, starts
from gpmpi.inference.diagnostics import widening
from gpmpi.model.observations import Observed

_QUIET = 10.0  # Times its noise: the least that counts as a table's spread.
_ASTRAY = 0.2  # Of that spread.


class Targets:
    """Their ``values`` and stated or first ``noise``, and the rows of each of the ``tables``."""

    def __init__(self, observations: Sequence[Observed]) -> None:
        self._observations = observations
        ends = starts(np.array([len(each.values) for each in observations])).tolist()
        self.tables = list(map(slice, ends, ends[1:]))
        self.values = np.concatenate([each.values for each in observations])
        self.noise = np.concatenate([each.noise for each in observations])
        self._spreads = np.array(
            [math.hypot(each.values.std(), _QUIET * each.noise.min()) for each in observations]
        )

    def rms(self, rows: Floats) -> Floats:
        """Return that of each table's part of some numbers."""
        with np.errstate(over="ignore"):
            return np.sqrt([np.mean(rows[own] ** 2) for own in self.tables])

    def share_of_the_spread(self, changes: Floats) -> float:
        """Return the RMS of changes of the readings, in the table where it is largest."""
        return float(np.max(self.rms(changes) / self._spreads))

    def widenings(self, misses: Floats) -> Floats:
        """Return the factor on each table's noise that allows for a pattern in these misses."""
        pairs = zip(self._observations, self.tables, strict=True)
        return np.array([widening(observed, misses[rows]) for observed, rows in pairs])

    def are_far(self, misses: Floats) -> bool:
        """Tell whether they are missed by much of their spread, and not as noise would be."""
        return self.share_of_the_spread(misses) > _ASTRAY and max(self.widenings(misses)) > 1
