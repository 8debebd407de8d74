"""Gauss-Jordan elimination of the few equations that hold at each point. Not collective."""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import jit

_RANK_TOLERANCE = 1e-10  # Of a row's largest term. What is left below this is rounding.


@jit
def to_echelon(rows: Floats, preference: Floats) -> Ints:
    """Bring each point's rows to reduced echelon form, in place, and return each row's pivot.

    ``rows`` has the shape (points, equations, columns). Only the first columns, those that
    ``preference`` has, can be pivots: the pivot is the term that is largest when multiplied by it.
    A row that depends on earlier ones gets the pivot -1, and keeps what is left of its other
    columns, in units of its largest term.
    """
    points, equations, columns = rows.shape
    candidates = preference.shape[1]
    pivots = np.full((points, equations), -1)
    for p in range(points):
        for e in range(equations):
            largest = 0.0
            for v in range(candidates):
                largest = max(largest, abs(rows[p, e, v]))
            for v in range(columns if largest > 0 else 0):
                rows[p, e, v] /= largest
        for e in range(equations):
            best = 0.0
            for v in range(candidates):
                size = abs(rows[p, e, v])
                if size > _RANK_TOLERANCE and size * preference[p, v] > best:
                    pivots[p, e] = v
                    best = size * preference[p, v]
            if pivots[p, e] < 0:
                continue
            lead = rows[p, e, pivots[p, e]]
            for v in range(columns):
                rows[p, e, v] /= lead
            for other in range(equations):
                factor = rows[p, other, pivots[p, e]]
                for v in range(columns if other != e else 0):
                    rows[p, other, v] -= factor * rows[p, e, v]
    return pivots
