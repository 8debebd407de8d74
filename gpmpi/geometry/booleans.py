"""Unions, differences and intersections of polyhedra, by Manifold in 3-D and Shapely in 2-D.

Faces that are meant to coincide differ by rounding, and an exact operation would leave a film or a
crack between them. So operands are grown by a tolerance first, and the result is put back on the
planes that its facets came from. Each facet keeps the normal and the label of its source.
"""

from functools import reduce
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.polyhedra import Polyhedron, intervals, is_proper, welded

type Operation = Literal["union", "difference", "intersection"]

# Planes count as parallel below about this squared angle, since their crossing is ill-determined.
_PARALLEL = 1e-5
_SLIVER = 2.0  # In tolerances: growth alone can make a facet this wide.
_COINCIDENT = 0.05  # In tolerances: vertices so near are one, which growth had split.


def moved(vertices: Floats, cells: Ints, normals: Floats, distances: Floats) -> Floats:
    """Move corner j of facet f by ``distances[f, j]`` along its normal.

    The facets around a vertex may disagree, so its shift is their least-squares compromise.
    """
    count, dimension = vertices.shape
    matrices = np.zeros((count, dimension, dimension))
    pulls = np.zeros((count, dimension))
    np.add.at(matrices, cells, (normals[:, :, None] * normals[:, None, :])[:, None])
    np.add.at(pulls, cells, distances[:, :, None] * normals[:, None])
    shifts = np.linalg.pinv(matrices, _PARALLEL, hermitian=True) @ pulls[:, :, None]
    return vertices + shifts[:, :, 0]


def grown(body: Polyhedron, distance: float) -> Polyhedron:
    """Return the body with its facets moved outward by a distance that is small beside them."""
    if distance == 0:
        return body
    trusted = body.normals * (body.widths > abs(distance))[:, None]
    distances = np.full(body.cells.shape, distance)
    return body._replace(vertices=moved(body.vertices, body.cells, trusted, distances))


def solid(body: Polyhedron, first_facet: int = 0) -> Any:
    """Return a 3-D body as a Manifold, with its facets numbered from ``first_facet``."""
    from manifold3d import Manifold, Mesh64

    numbers = first_facet + np.arange(len(body.cells), dtype=np.uint64)
    cells = np.ascontiguousarray(body.cells, np.uint64)
    return Manifold(Mesh64(np.ascontiguousarray(body.vertices), cells, face_id=numbers))


def simplified(body: Polyhedron, tolerance: float) -> Polyhedron:
    """Return a 3-D body on fewer facets, within about the tolerance and with no labels."""
    from manifold3d import Manifold, Mesh64

    cells = np.ascontiguousarray(body.cells, np.uint64)
    mesh = Manifold(Mesh64(body.vertices.copy(), cells)).simplify(tolerance).to_mesh64()
    return Polyhedron.of(np.array(mesh.vert_properties), np.array(mesh.tri_verts, np.int64))


def _in_space(operation: Operation, operands: list[Polyhedron]) -> tuple[Floats, Ints, Ints]:
    """Return the result's vertices and cells, and each cell's source among the operands' facets."""
    from manifold3d import Manifold, OpType

    firsts = accumulate((len(body.cells) for body in operands), initial=0)
    solids = list(map(solid, operands, firsts))
    kinds = {"union": OpType.Add, "difference": OpType.Subtract, "intersection": OpType.Intersect}
    mesh = Manifold.batch_boolean(solids, kinds[operation]).to_mesh64()
    return (
        np.array(mesh.vert_properties),
        np.array(mesh.tri_verts, np.int64),
        np.array(mesh.face_id, np.int64),
    )


def _in_plane(operation: Operation, operands: list[Polyhedron]) -> tuple[Floats, Ints, Ints]:
    """As ``_in_space``. Shapely records no sources, so each is the segment that a cell lies on."""
    import shapely

    outlines = [shapely.linestrings(body.corners) for body in operands]
    areas = [
        shapely.build_area(shapely.node(shapely.multilinestrings(outline))) for outline in outlines
    ]
    pieces = shapely.get_parts(reduce(getattr(shapely, operation), areas))
    pieces = pieces[shapely.area(pieces) > 0]  # Bodies that only touch share lines.
    rings = shapely.get_rings(shapely.orient_polygons(pieces))
    vertices, ring = shapely.get_coordinates(rings, return_index=True)
    starts = np.flatnonzero(ring[:-1] == ring[1:])
    cells = np.column_stack([starts, starts + 1])
    middles = shapely.points(vertices[cells].mean(axis=1))
    sources = shapely.STRtree(np.concatenate(outlines)).nearest(middles)
    vertices, numbers = np.unique(vertices, axis=0, return_inverse=True)
    return vertices, numbers.ravel()[cells], sources


def _on_a_line(
    operation: Operation, operands: list[Polyhedron], growths: list[float]
) -> Polyhedron:
    """As ``_combined``, for intervals."""
    exact = Polyhedron.joined(operands)
    owner = np.repeat(np.arange(len(operands)), [len(body.cells) for body in operands])
    outward = exact.normals[:, 0]
    order = np.argsort(exact.corners[:, 0, 0] + outward * np.array(growths)[owner], kind="stable")
    entries = -outward[:, None] * np.eye(len(operands))[owner]
    within = np.cumsum(entries[order], axis=0) > 0  # Each operand, just beyond each end.
    filled = {
        "union": within.any(axis=1),
        "intersection": within.all(axis=1),
        "difference": within[:, 0] & ~within[:, 1:].any(axis=1),
    }[operation]
    kept = order[np.diff(filled, prepend=False)].reshape(-1, 2)
    lengths = np.diff(exact.corners[kept, 0, 0])[:, 0]
    kept = kept[lengths > 0].ravel()
    return intervals(exact.corners[kept, 0], exact.labels[kept])


def _combined(
    operation: Operation, operands: list[Polyhedron], growths: list[float], tolerance: float
) -> Polyhedron:
    """Grow each operand by its growth, combine them, and move the facets back to their sources."""
    if operands[0].cells.shape[1] == 1:
        return _on_a_line(operation, operands, growths)
    exact = Polyhedron.joined(operands)
    engine = _in_plane if exact.cells.shape[1] == 2 else _in_space
    vertices, cells, sources = engine(operation, list(map(grown, operands, growths)))
    if len(cells) == 0:
        return Polyhedron.of(exact.vertices, exact.cells[:0])
    normals = exact.normals[sources]
    trusted = normals * (exact.widths[sources] > tolerance)[:, None]
    heights = ((exact.corners[sources, :1] - vertices[cells]) * trusted[:, None]).sum(axis=2)
    vertices, numbers = welded(moved(vertices, cells, trusted, heights), _COINCIDENT * tolerance)
    cells = numbers[cells]
    if operation == "difference":
        normals[sources >= len(operands[0].cells)] *= -1
    kept = is_proper(cells)
    body = Polyhedron.of(vertices, cells[kept], exact.labels[sources[kept]])
    return body._replace(normals=normals[kept], grain=max(exact.grain, _SLIVER * tolerance))


def union(bodies: list[Polyhedron], tolerance: float) -> Polyhedron:
    """Join bodies, across any gap below twice the tolerance."""
    return _combined("union", bodies, [tolerance] * len(bodies), tolerance)


def difference(body: Polyhedron, cutters: list[Polyhedron], tolerance: float) -> Polyhedron:
    """Remove the cutters, and any film that they leave which is thinner than the tolerance."""
    growths = [0.0] + [tolerance] * len(cutters)
    return _combined("difference", [body, *cutters], growths, tolerance)


def intersection(
    first: Polyhedron, second: Polyhedron, tolerance: float, growth: float = 0.0
) -> Polyhedron:
    """Return what two bodies share, which may have no cells.

    If the second's ``growth`` is positive, facets that both have get the first's labels, but a film
    is left wherever they touch from opposite sides. If it is negative, neither happens.
    """
    return _combined("intersection", [first, second], [0.0, growth], tolerance)
