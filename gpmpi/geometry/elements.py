"""The faces and edges of Gmsh's elements, by its manual's "Node ordering". Not collective."""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.msh import Block
from gpmpi.geometry.polyhedra import without_repeats
from gpmpi.geometry.quadratic import side_count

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
# And of its edges, in the order in which their nodes of higher order follow the corners.
_EDGES = {
    "point": "",
    "line": "01",
    "triangle": "01 12 20",
    "quadrangle": "01 12 23 30",
    "tetrahedron": "01 12 20 30 32 31",
    "pyramid": "01 03 04 12 14 23 24 34",
    "prism": "01 02 03 12 14 25 34 35 45",
    "hexahedron": "01 03 04 12 15 23 26 37 45 47 56 67",
}


def corners_of(block: Block) -> Ints:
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


def facets_of(block: Block) -> Ints:
    """Return elements of the boundary's dimension as simplices, each with its nodes in order."""
    return np.sort(np.concatenate(_simplices(corners_of(block))), axis=1)


def free_faces(points: Floats, blocks: list[Block]) -> tuple[Ints, Floats]:
    """Return the faces that belong to one cell only, and the centre of that cell."""
    faces = []
    centres = []
    for shape in sorted({block.shape for block in blocks}):
        cells = np.concatenate([corners_of(block) for block in blocks if block.shape == shape])
        cells = without_repeats(cells)
        own = [simplex for face in _FACES[shape] for simplex in _simplices(cells[:, face])]
        faces += own
        centres += [points[cells].mean(axis=1)] * len(own)
    ordered = np.sort(np.concatenate(faces), axis=1)
    facets, first, counts = np.unique(ordered, axis=0, return_index=True, return_counts=True)
    free = counts == 1
    return facets[free], np.concatenate(centres)[first[free]]


def _halfway(order: int) -> Floats:
    """Return the weights on an edge's inner nodes that give its middle, if its ends are at 0."""
    places = np.linspace(-1, 1, order + 1)
    return np.linalg.inv(np.vander(places, increasing=True))[0, 1:-1]


def _edge_bulges(points: Floats, block: Block) -> dict[tuple[int, int], Floats]:
    """Return those of all the elements, for each pair of corners that a facet's side may join."""
    corners = points[corners_of(block)]
    inner = block.order - 1
    places = np.arange(1, block.order)[:, None] / block.order
    found = {}
    for k, edge in enumerate(_EDGES[block.shape].split()):
        a, b = map(int, edge)
        nodes = points[block.nodes[:, corners.shape[1] + k * inner :][:, :inner]]
        straight = corners[:, [a]] + places * (corners[:, [b]] - corners[:, [a]])
        found[a, b] = found[b, a] = _halfway(block.order) @ (nodes - straight)
    faces = [[0, 1, 2, 3]] if block.shape == "quadrangle" else _FACES[block.shape]
    for face in (face for face in faces if len(face) == 4):
        around = sum(found[a, b] for a, b in zip(face, np.roll(face, -1).tolist(), strict=True))
        centre = corners[:, face].mean(axis=1) + around / 2  # As a serendipity element has it.
        for a, b in (face[::2], face[1::2]):
            found[a, b] = centre - (corners[:, a] + corners[:, b]) / 2
    return {(a, b): bulges for (a, b), bulges in found.items() if a < b or (b, a) not in found}


def bulges_of(points: Floats, blocks: list[Block], facets: Ints) -> Floats:
    """Return those of the facets' sides, from the nodes of the elements of higher order."""

    def key(first: Ints, second: Ints) -> Ints:
        return np.minimum(first, second) * len(points) + np.maximum(first, second)

    sides = key(facets, np.roll(facets, -1, axis=1))[:, : side_count(facets.shape[1])]
    wanted, place = np.unique(sides, return_inverse=True)
    bulges = np.zeros((len(wanted), points.shape[1]))
    for block in (block for block in blocks if block.order > 1):
        for (a, b), found in _edge_bulges(points, block).items():
            keys = key(block.nodes[:, a], block.nodes[:, b])
            is_wanted = np.isin(keys, wanted)
            bulges[np.searchsorted(wanted, keys[is_wanted])] = found[is_wanted]
    return bulges[place]
