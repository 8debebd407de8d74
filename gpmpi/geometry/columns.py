"""Cutting what flat facets enclose into columns along one axis. Not collective.

Seen along that axis, the facets' outlines cut the view into simplices. Over each simplex the facets
do not cross, so the solid is a stack of columns, each from one facet up to the next.
"""

import numpy as np

from gpmpi.arrays import Floats, Ints, starts
from gpmpi.geometry.boundary import simplex_cells
from gpmpi.geometry.cells import Cells

_EDGE_ON = 1e-9  # A facet whose normal has less along the axis is not seen.
_NEGLIGIBLE = 1e-12  # Of the extent: the grid that outlines are rounded to, to be cut robustly.
# Triangles that are seen. More would make so many columns that cubic cells are cheaper.
_MOST_SEEN = 600


def _intervals(shadows: Floats) -> tuple[Floats, Ints, Ints]:
    """Return the pieces of a 1-D view, and each pair of a piece and a facet over it."""
    cuts = np.unique(shadows)
    first = np.searchsorted(cuts, shadows.min(axis=(1, 2)))
    counts = np.searchsorted(cuts, shadows.max(axis=(1, 2))) - first
    facet = np.repeat(np.arange(len(shadows)), counts)
    piece = first[facet] + np.arange(len(facet)) - starts(counts)[facet]
    return np.column_stack([cuts[:-1], cuts[1:]])[..., None], piece, facet


def _triangles(shadows: Floats) -> tuple[Floats, Ints, Ints]:
    """Return the pieces of a 2-D view, and each pair of a piece and a facet over it."""
    import shapely

    low = shadows.min(axis=(0, 1))
    extent = np.ptp(shadows, axis=(0, 1))
    outlines = shapely.polygons((shadows - low) / extent)
    lines = shapely.union_all(shapely.boundary(outlines), grid_size=_NEGLIGIBLE)
    faces = shapely.get_parts(shapely.polygonize([lines]))
    pieces = shapely.get_parts(shapely.constrained_delaunay_triangles(faces))
    pieces = pieces[shapely.area(pieces) > 10 * _NEGLIGIBLE]
    corners = shapely.get_coordinates(pieces).reshape(-1, 4, 2)[:, :3]
    middles = shapely.points(corners.mean(axis=1))
    piece, facet = shapely.STRtree(outlines).query(middles, "intersects")
    return low + corners * extent, piece, facet


def columns(corners: Floats, normals: Floats) -> Cells | None:
    """Return cells that fill a closed boundary, or None if it has too many facets.

    ``corners`` has shape (facets, d, d), and the ``normals`` point outward. A cell's tag says how
    often the boundary winds round it, which is 1 unless the boundary crosses itself.
    """
    seen = np.abs(normals) > _EDGE_ON
    axis = int(seen.sum(axis=0).argmin())
    corners = corners[seen[:, axis]]
    normals = normals[seen[:, axis]]
    dimension = normals.shape[1]
    if dimension == 3 and len(corners) > _MOST_SEEN:
        return None
    shadows = np.delete(corners, axis, axis=2)
    pieces, piece, facet = (_intervals if dimension == 2 else _triangles)(shadows)

    bases = simplex_cells(pieces)[piece]
    slopes = -np.delete(normals, axis, axis=1) / normals[:, [axis]]
    heights = ((bases - shadows[facet, :1]) * slopes[facet, None]).sum(axis=2)
    heights += corners[facet, :1, axis]
    heights = heights.clip(*np.sort(corners[facet, :, axis])[:, [0, -1], None].swapaxes(0, 1))
    order = np.lexsort((heights.mean(axis=1), piece))
    piece = piece[order]
    ends = np.insert(bases, axis, heights, axis=2)[order]

    entries = -np.sign(normals[facet[order], axis]).astype(np.int64)
    so_far = starts(entries)
    windings = (so_far[1:] - so_far[np.searchsorted(piece, piece)])[:-1]
    filled = (windings != 0) & (piece[1:] == piece[:-1])
    cells = np.stack([ends[:-1], ends[1:]], axis=2)[filled]
    return Cells.of(cells.reshape(len(cells), -1, dimension), windings[filled])
