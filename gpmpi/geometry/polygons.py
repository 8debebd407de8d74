"""A polygon from its typed corners."""

from collections.abc import Container

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.patches import Curvature, patched
from gpmpi.geometry.polyhedra import is_proper, oriented, welded
from gpmpi.geometry.smoothing import estimated

# Radians. Corners that turn by less, one after another, stand for a curve. So does a regular
# polygon from 24 corners on, and one with fewer is likely to be meant as it is.
_SHARPEST_IN_A_CURVE = 0.27


def polygon(name: str, vertices: Floats, smooth: bool, named: Container[str]) -> Faceted:
    """Return the polygon with these corners, shape (n, 2), in order either way round.

    Its parts are edge_1, edge_2 and so on. If it may be ``smooth``, a run of slight turns is a
    curve, with corners only where ``named`` parts end. Raises InputError unless it is simple.
    """
    import shapely

    if (vertices[0] == vertices[-1]).all():
        vertices = vertices[:-1]
    reason = "Too few points"
    if len(vertices) > 2:
        reason = shapely.is_valid_reason(shapely.Polygon(vertices))
    if reason != "Valid Geometry":
        raise InputError(
            f"{name} is not a simple polygon: {reason}. List its corners in order around it."
        )
    edges = np.arange(len(vertices))
    distinct, numbers = welded(vertices, 0.0)
    cells = np.column_stack([numbers, np.roll(numbers, -1)])
    proper = is_proper(cells)
    body = oriented(distinct, cells[proper], edges[proper])
    curvature = Curvature.flat(len(body.cells))
    if smooth:
        curvature = estimated(body.vertices, body.cells, _SHARPEST_IN_A_CURVE)
    return patched(body, [f"edge_{k + 1}" for k in edges], curvature, named=named)
