"""Reading the vertices and faces of Wavefront OBJ files.

Trimesh's reader counts relative indices from the end of the file, which loses bodies, and it cuts a
concave face into triangles that stick out of it.
"""

import re

import numpy as np

from gpmpi.arrays import Floats, Ints, starts
from gpmpi.geometry.polyhedra import spans

# The first may follow a byte order mark.
_STATEMENT = re.compile(r"^[ \t\ufeff]*([vf])[ \t]+([^#\r\n]*)", re.M)
_CONTINUATION = re.compile(r"\\\r?\n")
_TEXTURE_AND_NORMAL = re.compile(r"/\S*")


def _concave_triangles(corners: Floats, normal: Floats) -> Ints:
    """Return triangles that fill a face and run as it does, as places among its corners."""
    from manifold3d import triangulate

    axis = np.abs(normal).argmax()
    plane = [(axis + 1) % 3, (axis + 2) % 3]
    anticlockwise = plane if normal[axis] > 0 else plane[::-1]
    return np.array(triangulate([np.ascontiguousarray(corners[:, anticlockwise])]), np.int64)


def _triangles(vertices: Floats, corners: Ints, counts: Ints) -> Ints:
    """Cut faces into triangles, in order. ``corners`` lists the vertices of one face after another.

    A face becomes a fan about its first corner, unless that would turn a triangle over.
    """
    first_corner = starts(counts)
    first_triangle = starts(counts - 2)
    face = np.repeat(np.arange(len(counts)), counts - 2)
    turn = np.arange(len(face)) - first_triangle[face]
    fans = np.column_stack([np.zeros_like(turn), turn + 1, turn + 2])
    cells = corners[first_corner[face, None] + fans]
    directed_areas = spans(vertices[cells])
    normals = np.add.reduceat(directed_areas, first_triangle[:-1])
    turned_over = (directed_areas * normals[face]).sum(axis=1) < 0
    for k in np.unique(face[turned_over]):
        own = corners[first_corner[k] : first_corner[k + 1]]
        triangles = _concave_triangles(vertices[own], normals[k])
        cells[first_triangle[k] : first_triangle[k + 1]] = own[triangles]
    return cells


def read_obj(text: str) -> tuple[Floats, Ints]:
    """Return the vertices and triangles, each with 3 columns. Raises ValueError if damaged."""
    statements = _STATEMENT.findall(_CONTINUATION.sub(" ", text))
    keywords, values = np.array(statements, object).reshape(-1, 2).T
    is_vertex = keywords == "v"
    if is_vertex.all() or not is_vertex.any():
        raise ValueError("it has no vertices or no faces")
    vertices = np.loadtxt(values[is_vertex], usecols=(0, 1, 2), ndmin=2)
    # Indices start at 1, so a 0 can end each face.
    faces = " 0 ".join([*values[~is_vertex], ""])
    indices = np.array(_TEXTURE_AND_NORMAL.sub("", faces).split(), np.int64)
    counts = np.diff(np.flatnonzero(indices == 0), prepend=-1) - 1
    if len(counts) != (~is_vertex).sum() or counts.min() < 3:
        raise ValueError("a face has fewer than three vertices, or one numbered 0")
    indices = indices[indices != 0]
    listed_before = np.repeat(np.cumsum(is_vertex)[~is_vertex], counts)
    corners = np.where(indices > 0, indices - 1, listed_before + indices)
    if corners.min() < 0 or corners.max() >= len(vertices):
        raise ValueError("a face has a vertex that the file does not list")
    return vertices, _triangles(vertices, corners, counts)
