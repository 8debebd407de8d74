"""Shapes from Gmsh meshes. Their physical groups name the parts and the regions."""

from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.ball import Ball
from gpmpi.geometry.elements import bulges_of, corners_of, facets_of, free_faces
from gpmpi.geometry.ends import Ends
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.msh import Block, Mesh, read_msh
from gpmpi.geometry.patches import Curvature, patched
from gpmpi.geometry.polyhedra import (
    Polyhedron,
    Ridges,
    components,
    enclosed_beside,
    intervals,
    is_proper,
    oriented,
    place,
    require_closed,
    require_finite,
    welded,
)
from gpmpi.geometry.shapes import Face, Solid
from gpmpi.geometry.smoothing import estimated, facing_alike, given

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
    """A shape, the parts in each physical group, and the ``regions`` that groups of cells fill.

    A group off the boundary has no parts.
    """

    shape: Solid
    groups: dict[str, list[int]]
    regions: dict[str, Solid]


def _dimension(name: str, mesh: Mesh) -> int:
    """Return how many coordinates the elements of highest dimension need, ignoring stray ones."""
    highest = max(block.dimension for block in mesh.blocks)
    nodes = np.concatenate(
        [corners_of(block).ravel() for block in mesh.blocks if block.dimension == highest]
    )
    extent = np.ptp(mesh.points[nodes], axis=0)
    dimension = 1 + np.flatnonzero(extent > _ROUNDING * extent.max()).max(initial=0)
    if highest == 0 or not highest <= dimension <= highest + 1:
        raise InputError(f"{name} has no elements that fill or enclose a body. {_SAVE_CELLS}")
    return int(dimension)


def _parts(mesh: Mesh, facets: Ints) -> tuple[Ints, list[str], dict[str, list[int]]]:
    """Return each facet's part, the parts' names, and each group's parts.

    A part is what lies in the same groups.
    """
    dimension = facets.shape[1] - 1
    blocks = [block for block in mesh.blocks if block.dimension == dimension]
    tags = sorted({tag for block in blocks for tag in block.groups})
    name_of = {tag: mesh.names.get((dimension, tag)) or f"group_{tag}" for tag in tags}
    names = list(dict.fromkeys(name_of.values()))
    listed = [facets, *map(facets_of, blocks)]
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
    curvature: Curvature,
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
    if contact is not None:
        return Faceted(body, parts, flaw=_UNJOINED.format(name=name, place=place(contact)))
    return patched(body, parts, curvature.subset(proper))


def _region_outlines(mesh: Mesh, points: Floats, cells: list[Block]) -> dict[str, Ints]:
    """Return the facets around each physical group of cells."""
    members: dict[str, list[Block]] = {}
    for block in cells:
        for tag in block.groups:
            name = mesh.names.get((block.dimension, tag)) or f"region_{tag}"
            members.setdefault(name, []).append(block)
    return {name: free_faces(points, blocks)[0] for name, blocks in members.items()}


def _curvatures(mesh: Mesh, points: Floats, outlines: list[Ints], smooth: bool) -> list[Curvature]:
    """Return that of each outline. It is the same wherever two of them share facets."""
    facets, places = np.unique(np.concatenate(outlines), axis=0, return_inverse=True)
    if not smooth or points.shape[1] == 1:
        whole = Curvature.flat(len(facets))
    elif any(block.order > 1 for block in mesh.blocks):
        facets = facing_alike(facets)
        whole = given(points, facets, bulges_of(points, mesh.blocks, facets))
    else:
        whole = estimated(points, facets)
    cuts = np.cumsum([len(outline) for outline in outlines])[:-1]
    return [whole.subset(rows) for rows in np.split(places.ravel(), cuts)]


def _region(points: Floats, facets: Ints, curvature: Curvature) -> Solid:
    labels = np.zeros(len(facets), np.int64)
    if points.shape[1] == 1:
        ends = np.sort(points[facets[:, 0]], axis=0)
        return Ends(intervals(ends, labels), [Face(0)], ["surface"])
    return patched(oriented(points, facets, labels), ["surface"], curvature)


def read_gmsh(name: str, content: bytes, smooth: bool = False) -> Grouped:
    """Return the shape in the MSH file ``name``, with its physical groups.

    A group without a name is group_N, and what is in no group is surface. Raises InputError if the
    file is damaged or has no closed boundary. Unjoined pieces, or a file that holds only one
    partition, give the shape a flaw. If it may be ``smooth``, its facets are curved.
    """
    mesh = read_msh(name, content)
    require_finite(name, mesh.points)
    dimension = _dimension(name, mesh)
    points = mesh.points[:, :dimension]
    if cells := [block for block in mesh.blocks if block.dimension == dimension]:
        facets, cell_centres = free_faces(points, cells)
    else:
        walls = [
            facets_of(block)
            for block in mesh.blocks
            if block.dimension == dimension - 1 and not block.interior
        ]
        facets = np.unique(np.concatenate([np.empty((0, dimension), np.int64), *walls]), axis=0)
        cell_centres = None
    if len(facets) == 0:
        raise InputError(f"{name} has no boundary. {_SAVE_CELLS}")
    labels, parts, groups = _parts(mesh, facets)
    outlines = _region_outlines(mesh, points, cells)
    curvature, *others = _curvatures(mesh, points, [facets, *outlines.values()], smooth)
    if dimension == 1:
        shape: Solid = _interval(name, points, facets, labels, parts)
    else:
        shape = _faceted(name, points, facets, labels, parts, cell_centres, curvature)
    if mesh.partial:
        shape.flaw = _PARTIAL.format(name=name)
    if shape.flaw:
        return Grouped(shape, groups, {})
    regions = {
        region: shape if np.array_equal(outline, facets) else _region(points, outline, own)
        for (region, outline), own in zip(outlines.items(), others, strict=True)
    }
    return Grouped(shape, groups, regions)
