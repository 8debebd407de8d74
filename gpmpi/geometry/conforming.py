"""Cutting a polyhedron by one that shares its facets, as the parts of a mesh do. Not collective.

Whole facets are then sorted, which is exact. A Boolean operation would leave splinters on a curve.
"""

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.polyhedra import Polyhedron, Ridges, turned, welded


def _enclosed(body: Polyhedron, points: Floats, tolerance: float) -> Flags | None:
    """Tell which points are in a body, unless one is on its boundary."""
    facets = Facets(body.corners, body.normals)
    is_near = facets.closest(points, body.labels, np.full(len(points), -1), tolerance) >= 0
    return None if is_near.any() else facets.encloses(points)


def halves(
    body: Polyhedron, cutter: Polyhedron, tolerance: float
) -> tuple[Polyhedron, Polyhedron] | None:
    """Return what of a body is outside the cutter and what is within, or None if facets cross."""
    both = Polyhedron.joined([body, cutter])
    vertices, numbers = welded(both.vertices, tolerance)
    cells = numbers[both.cells]
    _, facet, counts = np.unique(
        np.sort(cells, axis=1), axis=0, return_inverse=True, return_counts=True
    )
    is_shared = counts[facet] == 2
    if not is_shared.any():
        return None
    of_the_cutter = np.arange(len(cells)) >= len(body.cells)
    normals = np.zeros((len(counts), cells.shape[1]))
    np.add.at(normals, facet, both.normals)
    is_within = is_shared & ~of_the_cutter & (np.linalg.norm(normals[facet], axis=1) > 1)
    for own, other in ((~of_the_cutter, cutter), (of_the_cutter, body)):
        enclosed = _enclosed(other, both.corners[own & ~is_shared].mean(axis=1), tolerance)
        if enclosed is None:
            return None
        is_within[own & ~is_shared] = enclosed

    def half(kept: Flags, is_turned: Flags) -> Polyhedron:
        made = Polyhedron.of(vertices, turned(cells, is_turned)[kept], both.labels[kept])
        facing = np.where(is_turned[:, None], -both.normals, both.normals)
        return made._replace(normals=facing[kept], grain=both.grain)

    found = (
        half(is_within == of_the_cutter, of_the_cutter),
        half(is_within, np.zeros(len(cells), bool)),
    )
    is_open = any((Ridges(each.cells).counts % 2).any() for each in found if len(each.cells))
    return None if is_open else found
