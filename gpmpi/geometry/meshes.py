"""Shapes from STL, OBJ and Gmsh files. Only the boundary of a mesh is used."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.faceted import Faceted

# For each kind of cell: its dimension, and the corners of its faces.
_CELLS = {
    "line": (1, [[0], [1]]),
    "triangle": (2, [[0, 1], [1, 2], [2, 0]]),
    "quad": (2, [[0, 1], [1, 2], [2, 3], [3, 0]]),
    "tetra": (3, [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]]),
    "pyramid": (3, [[0, 1, 2, 3], [0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]]),
    "wedge": (3, [[0, 1, 2], [3, 4, 5], [0, 1, 4, 3], [1, 2, 5, 4], [2, 0, 3, 5]]),
    "hexahedron": (3, [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 5, 4], [1, 2, 6, 5], [2, 3, 7, 6], [3, 0, 4, 7]]),
}


def _unreadable(name: str, kind: str, error: BaseException) -> InputError:
    cause = f" ({str(error)[:80]})" if str(error) else ""
    return InputError(f"{name} cannot be read as {kind}{cause}. Check that it is whole, or export it again.")


def read_surface(name: str, content: bytes, kind: str) -> Faceted:
    import trimesh

    try:
        mesh: Any = trimesh.load_mesh(io.BytesIO(content), file_type=kind, process=False, skip_materials=True)
        vertices, faces = np.array(mesh.vertices, float).reshape(-1, 3), np.array(mesh.faces, np.int64).reshape(-1, 3)
    except Exception as error:  # The readers raise whatever a damaged file leads them to.
        raise _unreadable(name, kind.upper(), error) from None
    return Faceted(name, vertices, faces, np.zeros(len(faces), np.int64), ["surface"], precision=1e-6)


def _simplices(faces: Ints) -> list[Ints]:
    """Cut quadrilaterals along the diagonal through their lowest vertex, so that both neighbours cut alike."""
    if faces.shape[1] < 4:
        return [faces]
    turned = np.take_along_axis(faces, (faces.argmin(axis=1)[:, None] + np.arange(4)) % 4, axis=1)
    return [turned[:, [0, 1, 2]], turned[:, [0, 2, 3]]]


def _boundary(name: str, mesh: Any, dimension: int) -> tuple[Ints, Ints]:
    """Return the facets that bound the mesh, and each one's physical group or 0."""
    faces, tagged, tags = [], [np.empty((0, dimension), np.int64)], [np.empty(0, np.int64)]
    groups = mesh.cell_data.get("gmsh:physical") or [np.zeros(len(block), np.int64) for block in mesh.cells]
    for block, group in zip(mesh.cells, groups, strict=True):
        order, sides = _CELLS.get(block.type.rstrip("0123456789"), (0, []))
        if order == dimension:
            cells = block.data[np.unique(np.sort(block.data, axis=1), axis=0, return_index=True)[1]]
            faces += [part for side in sides for part in _simplices(cells[:, side])]
        elif order == dimension - 1:
            tagged += (parts := _simplices(block.data[:, : len(sides)]))
            tags += [group] * len(parts)
    known, labels = np.sort(np.concatenate(tagged), axis=1), np.concatenate(tags)
    facets, counts = np.unique(np.sort(np.concatenate(faces), axis=1) if faces else known, axis=0, return_counts=True)
    facets = facets[counts == 1] if faces else facets
    number = np.unique(np.concatenate([facets, known]), axis=0, return_inverse=True)[1].ravel()
    by_number = np.zeros(len(number), np.int64)
    by_number[number[len(facets) :]] = labels
    if (by_number[number[len(facets) :]] != labels).any():
        raise InputError(f"{name} has boundary elements in more than one physical group. Put each in only one.")
    return facets, by_number[number[: len(facets)]]


def read_gmsh(name: str, content: bytes) -> Faceted:
    """Parts are the physical groups on the boundary, group_N where one has no name; the rest is surface."""
    import meshio

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        (file := Path(folder, "mesh.msh")).write_bytes(content)
        try:
            mesh = meshio.gmsh.read(file)
        except Exception as error:  # As above.
            raise _unreadable(name, "a Gmsh mesh of format 2.2 or 4.1", error) from None
    points: Floats = np.asarray(mesh.points, float).reshape(-1, 3)
    if len(points) == 0:
        raise _unreadable(name, "a Gmsh mesh", ValueError("it has no nodes"))
    dimension = 2 if np.ptp(points[:, 2]) <= 1e-12 * np.ptp(points, axis=0).max() else 3
    facets, tags = _boundary(name, mesh, dimension)
    names = {int(tag): key for key, (tag, order) in mesh.field_data.items() if order == dimension - 1}
    present, labels = np.unique(tags, return_inverse=True)
    parts = [names.get(tag, f"group_{tag}" if tag else "surface") for tag in present.tolist()]
    return Faceted(name, points[:, :dimension], facets, labels, parts)
