"""The connected pieces of a zone, such as the fibres of a composite. Not collective."""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.polyhedra import Polyhedron, Ridges, components


def _of_facets(body: Polyhedron) -> Ints:
    """Return each facet's lump. The wall of a cavity is of the tightest shell around it."""
    corners = body.corners
    shell = components(Ridges(body.cells).opposed() // corners.shape[1], len(corners))
    heights = ((corners[:, 0] - body.vertices[0]) * body.normals).sum(axis=1)
    volumes = np.bincount(shell, heights * body.sizes)
    middles = corners[np.unique(shell, return_index=True)[1]].mean(axis=1)
    cavities = np.flatnonzero(volumes <= 0)
    lump = np.zeros(len(volumes), np.int64)
    for number, outer in enumerate(np.argsort(-volumes)[: len(volumes) - len(cavities)]):
        lump[outer] = number
        around = Facets(corners[shell == outer], body.normals[shell == outer])
        lump[cavities[around.encloses(middles[cavities])]] = number
    return lump[shell]


def lumps_at(body: Polyhedron, points: Floats) -> tuple[Ints, int]:
    """Return the lump that each point of a body is in, and how many there are."""
    if points.shape[1] == 1:
        gaps = body.corners[1:-1].reshape(-1, 2).mean(axis=1)
        return np.searchsorted(gaps, points[:, 0]), len(gaps) + 1
    lump = _of_facets(body)
    if not lump.any():
        return np.zeros(len(points), np.int64), 1
    facets = Facets(body.corners, body.normals).closest(
        points, lump, np.full(len(points), -1), np.inf
    )
    return lump[facets], int(lump.max()) + 1
