"""Shapes from Gmsh meshes. Only the boundary is used, and its physical groups name the parts."""

from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.ball import Ball
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.msh import Block, Mesh, read_msh
from gpmpi.geometry.polyhedra import (
    Polyhedron,
    Ridges,
    components,
    enclosed_beside,
    is_proper,
    oriented,
    place,
    require_closed,
    require_finite,
    welded,
    without_repeats,
)
from gpmpi.geometry.shapes import Solid

# For each shape of element, the corners of its faces.
_FACES = {
    "point": [[0]],
    "line": [[0], [1]],
    "triangle": [[0, 1], [1, 2], [2, 0]],
    "quadrangle": [[0, 1], [1, 2], [2, 3], [3, 0]],
    "tetrahedron": [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]],
    "pyramid": [[0, 1, 2, 3], [0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]],
    "prism": [[0, 1, 2], [3, 4, 5], [0, 1, 4, 3], [1, 2, 5, 4], [2, 0, 3, 5]],
    "hexahedron": [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [0, 1, 5, 4],
        [1, 2, 6, 5],
        [2, 3, 7, 6],
        [3, 0, 4, 7],
    ],
}
_ROUNDING = 1e-10  # Of the mesh's size: nodes that Gmsh puts in one place differ by less.
_CORNER_PROBE = 0.1  # How far towards a facet's centre it is probed from each corner.
_UNJOINED = (
    "{name} has pieces that touch or overlap without sharing their nodes, near {place}. "
    "Join them in Gmsh with BooleanFragments or Coherence, "
    "or leave a gap if they are meant to be apart, and mesh it again."
)
_PARTIAL = (
    "{name} holds only one partition of a mesh. "
    "Save the whole mesh in one file, with Mesh.PartitionSplitMeshFiles = 0."
)
_SAVE_CELLS = (
    "Put the whole body in a Physical Surface (2-D) or Physical Volume (3-D), "
    "since Gmsh saves only what is in a group. A 2-D mesh must lie in a plane of constant z."
)


class Grouped(NamedTuple):
    """A shape, and the parts in each physical group. A group off the boundary has none."""

    shape: Solid
    groups: dict[str, list[int]]


def _corners(block: Block) -> Ints:
    """Return the elements without their nodes of higher order."""
    count = 1 + max(max(face) for face in _FACES[block.shape])
    return block.nodes[:, :count]


def _simplices(faces: Ints) -> list[Ints]:
    """Cut quadrilaterals through their lowest vertex, so that both neighbours cut alike."""
    if faces.shape[1] < 4:
        return [faces]
    lowest_first = (faces.argmin(axis=1)[:, None] + np.arange(4)) % 4
    turned = np.take_along_axis(faces, lowest_first, axis=1)
    return [turned[:, [0, 1, 2]], turned[:, [0, 2, 3]]]


def _facets_of(block: Block) -> Ints:
    """Return elements of the boundary's dimension as simplices, each with its nodes in order."""
    return np.sort(np.concatenate(_simplices(_corners(block))), axis=1)


def _dimension(name: str, mesh: Mesh) -> int:
    """Return how many coordinates the elements of highest dimension need, ignoring stray ones."""
    highest = max(block.dimension for block in mesh.blocks)
    nodes = np.concatenate(
        [_corners(block).ravel() for block in mesh.blocks if block.dimension == highest]
    )
    extent = np.ptp(mesh.points[nodes], axis=0)
    dimension = 1 + np.flatnonzero(extent > _ROUNDING * extent.max()).max(initial=0)
    if highest == 0 or not highest <= dimension <= highest + 1:
        raise InputError(f"{name} has no elements that fill or enclose a body. {_SAVE_CELLS}")
    return int(dimension)


def _free_faces(points: Floats, blocks: list[Block]) -> tuple[Ints, Floats]:
    """Return the faces that belong to one cell only, and the centre of that cell."""
    faces = []
    centres = []
    for shape in sorted({block.shape for block in blocks}):
        cells = np.concatenate([_corners(block) for block in blocks if block.shape == shape])
        cells = without_repeats(cells)
        own = [simplex for face in _FACES[shape] for simplex in _simplices(cells[:, face])]
        faces += own
        centres += [points[cells].mean(axis=1)] * len(own)
    ordered = np.sort(np.concatenate(faces), axis=1)
    facets, first, counts = np.unique(ordered, axis=0, return_index=True, return_counts=True)
    free = counts == 1
    return facets[free], np.concatenate(centres)[first[free]]


def _parts(mesh: Mesh, facets: Ints) -> tuple[Ints, list[str], dict[str, list[int]]]:
    """Return each facet's part, the parts' names, and each group's parts.

    A part is what lies in the same groups.
    """
    dimension = facets.shape[1] - 1
    blocks = [block for block in mesh.blocks if block.dimension == dimension]
    tags = sorted({tag for block in blocks for tag in block.groups})
    name_of = {tag: mesh.names.get((dimension, tag)) or f"group_{tag}" for tag in tags}
    names = list(dict.fromkeys(name_of.values()))
    listed = [facets, *map(_facets_of, blocks)]
    numbers = np.unique(np.concatenate(listed), axis=0, return_inverse=True)[1].ravel()
    own, *of_blocks = np.split(numbers, np.cumsum([len(each) for each in listed[:-1]]))
    # A last column, which stays empty, gives a mesh without groups something to sort by.
    member = np.zeros((len(numbers), len(names) + 1), bool)
    for block, rows in zip(blocks, of_blocks, strict=True):
        for tag in block.groups:
            member[rows, names.index(name_of[tag])] = True
    # Sorting by the last group first puts the parts in the order of the groups.
    memberships, labels = np.unique(member[own, ::-1], axis=0, return_inverse=True)
    memberships = memberships[:, ::-1]
    groups: dict[str, list[int]] = {name: [] for name in mesh.names.values()}
    for k, name in enumerate(names):
        groups[name] = np.flatnonzero(memberships[:, k]).tolist()
    parts = [" & ".join(names[k] for k in np.flatnonzero(row)) for row in memberships]
    if "" in parts:
        parts[0] = "ungrouped" if groups.get("surface") else "surface"
        groups[parts[0]] = [0]
    return labels.ravel(), parts, groups


def _interval(name: str, points: Floats, ends: Ints, labels: Ints, parts: list[str]) -> Ball:
    if len(ends) != 2:
        raise InputError(
            f"{name} is a 1-D mesh with {len(ends)} ends. Join its lines into one, "
            "with Coherence if they touch, and use [domain.holes] for any gap."
        )
    places = points[ends[:, 0], 0]
    order = np.argsort(places)
    low, high = places[order]
    return Ball(np.array([(low + high) / 2]), (high - low) / 2, parts, labels[order])


def _contact(body: Polyhedron, cell_centres: Floats | None) -> Floats | None:
    """Return a place where the boundary has material on both its sides, or None."""
    corners = body.corners
    centres = corners.mean(axis=1)
    by_corner = corners.swapaxes(0, 1)
    near_corners = by_corner + _CORNER_PROBE * (centres - by_corner)
    places = np.array([centres, *near_corners])
    wrong = enclosed_beside(corners, places) | ~enclosed_beside(corners, places, side=-1)
    wrong &= body.normals.any(axis=1)
    if wrong.any():
        return places[wrong][0]
    if cell_centres is None:
        return None
    # A piece wholly within another looks like a cavity, but for its cells. One warped cell proves
    # nothing, so most of a shell's must be outside.
    outside = ~Facets(corners, body.normals).encloses(cell_centres)
    shell = components(Ridges(body.cells).unbranched() // corners.shape[1], len(corners))
    mostly_outside = np.bincount(shell, outside) > np.bincount(shell) / 2
    buried = mostly_outside[shell]
    return centres[buried][0] if buried.any() else None


def _faceted(
    name: str,
    points: Floats,
    facets: Ints,
    labels: Ints,
    parts: list[str],
    cell_centres: Floats | None,
) -> Faceted:
    """Return the solid that the facets bound, with a flaw if its pieces touch unjoined."""
    used, cells = np.unique(facets, return_inverse=True)
    cells = cells.reshape(facets.shape)
    joined_at = Ridges(cells).counts
    vertices, numbers = welded(points[used], _ROUNDING * np.ptp(points, axis=0).max())
    proper = is_proper(numbers[cells])
    cells = numbers[cells][proper]
    ridges = Ridges(cells)
    # Cells may meet in a single node or edge. Without cells, a branch leaves it open which side is
    # inside.
    bad = ridges.counts != 2 if cell_centres is None else ridges.counts % 2 == 1
    require_closed(name, vertices, ridges, bad, _SAVE_CELLS)
    body = oriented(vertices, cells, labels[proper])
    contact = _contact(body, None if cell_centres is None else cell_centres[proper])
    if contact is None and (ridges.counts > 2).sum() > (joined_at > 2).sum():
        contact = vertices[ridges.ends[ridges.counts > 2][0]].mean(axis=0)
    flaw = None if contact is None else _UNJOINED.format(name=name, place=place(contact))
    return Faceted(body, parts, flaw=flaw)


def read_gmsh(name: str, content: bytes) -> Grouped:
    """Return the shape in the MSH file ``name``, with its physical groups.

    A group without a name is group_N, and what is in no group is surface. Raises InputError if the
    file is damaged or has no closed boundary. Unjoined pieces, or a file that holds only one
    partition, give the shape a flaw.
    """
    mesh = read_msh(name, content)
    require_finite(name, mesh.points)
    dimension = _dimension(name, mesh)
    points = mesh.points[:, :dimension]
    if cells := [block for block in mesh.blocks if block.dimension == dimension]:
        facets, cell_centres = _free_faces(points, cells)
    else:
        walls = [
            _facets_of(block)
            for block in mesh.blocks
            if block.dimension == dimension - 1 and not block.interior
        ]
        facets = np.unique(np.concatenate([np.empty((0, dimension), np.int64), *walls]), axis=0)
        cell_centres = None
    if len(facets) == 0:
        raise InputError(f"{name} has no boundary. {_SAVE_CELLS}")
    labels, parts, groups = _parts(mesh, facets)
    if dimension == 1:
        shape: Solid = _interval(name, points, facets, labels, parts)
    else:
        shape = _faceted(name, points, facets, labels, parts, cell_centres)
    if mesh.partial:
        shape.flaw = _PARTIAL.format(name=name)
    return Grouped(shape, groups)
