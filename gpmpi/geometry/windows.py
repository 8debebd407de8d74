"""Windows: boxes that hold the domain, each given as two rows, its lowest and its highest corner.

Only the piece of a shape near the window is ever used, so neither the work nor the tolerances grow
with the shape.
"""

from collections.abc import Iterable

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.geometry.booleans import intersection
from gpmpi.geometry.polyhedra import Polyhedron, cuboid
from gpmpi.geometry.shapes import ARITHMETIC, Volume

_EXACT = 1e-9  # Of the window: typed faces that are nearer than this are meant to coincide.
_COARSEST = 1e-4  # Of the window: no file's rounding excuses a thicker film.


def padded(window: Floats, share: float) -> Floats:
    """Return the window, grown at both ends of each axis by a share of its extent."""
    return window + np.array([[-share], [share]]) * np.ptp(window, axis=0)


def tolerance(window: Floats, shapes: Iterable[Volume] = ()) -> float:
    """Return the distance within which faces of these shapes coincide.

    It goes by the window's shortest axis, since another may be a time.
    """
    size = np.ptp(window, axis=0).min()
    precision = max([ARITHMETIC, *(shape.precision for shape in shapes)])
    rounding = precision * np.abs(window).max()
    return float(_EXACT * size + min(2 * rounding, _COARSEST * size))


def clipped(body: Polyhedron, window: Floats) -> Polyhedron:
    """Return the piece of a body within the window. The faces of the cut get the label 0."""
    low, high = body.bounds
    if (low >= window[0]).all() and (high <= window[1]).all():
        return body
    box = cuboid(*window)
    return intersection(body, box._replace(labels=np.zeros_like(box.labels)), tolerance(window))
