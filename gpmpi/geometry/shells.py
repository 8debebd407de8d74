"""Sorting a heap of triangles into closed surfaces, which may share edges and faces."""

from functools import cached_property
from typing import Any

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.booleans import grown, solid
from gpmpi.geometry.polyhedra import (
    Polyhedron,
    Ridges,
    components,
    place,
    require_closed,
    spans,
    turned,
    without_repeats,
)

WATERTIGHT = "Make each body watertight, with exactly two faces on each edge."
MERGE = "Merge its pieces into one solid in the program that made it, and export it again."
# Of the whole volume. A smaller room is rounding between two faces that lie on each other.
_FLAT_ROOM = 1e-5


class Shell:
    """One closed surface, as a ``body`` that faces outward.

    ``facing`` is how the file turns its triangles: 1 outward, -1 inward, 0 both ways.
    """

    def __init__(self, vertices: Floats, cells: Ints, facing: int) -> None:
        """The cells all face one way, and ``facing`` says whether the file agrees with that."""
        corners = vertices[cells]
        volume = float((spans(corners) * (corners[:, 0] - corners[0, 0])).sum()) / 3
        self.body = Polyhedron.of(vertices, turned(cells, volume < 0))
        self.volume = abs(volume)
        self.facing = facing if volume > 0 else -facing

    @cached_property
    def _solid(self) -> Any:
        return solid(self.body)

    def holds(self, other: "Shell", growth: float) -> bool:
        """Tell whether the other, once grown by so much, lies within this one."""
        return bool((solid(grown(other.body, growth)) - self._solid).is_empty())

    def meets(self, other: "Shell", gap: float) -> bool:
        """Tell whether the two surfaces cross, or come within ``gap`` of each other."""
        smaller, larger = sorted([self, other], key=lambda shell: shell.volume)
        inside, outside = solid(grown(smaller.body, gap)).split(larger._solid)
        return not inside.is_empty() and not outside.is_empty()


def _grouped(numbers: Ints) -> list[Ints]:
    """Return the places of each distinct number."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def _facing(turned_over: Flags) -> int:
    """Return 1 if no triangle was turned over, -1 if all were, and else 0."""
    if not turned_over.any():
        return 1
    return -1 if turned_over.all() else 0


def listed_shells(vertices: Floats, cells: Ints) -> list[Shell] | None:
    """Return the shells, if the order of the triangles tells them apart, and else None.

    It does if none share an edge, or if the file lists those that do one after another.
    """
    ridges = Ridges(cells)
    if len(cells) == 0 or (ridges.counts % 2).any():
        return None
    pairs = ridges.in_order()
    sheet, turn = ridges.sheets(pairs)
    ridge = ridges.of_side[pairs[:, 0]]
    owner = sheet[pairs[:, 0] // 3]
    passes_an_edge_twice = len(np.unique(ridge * len(cells) + owner)) < len(pairs)
    sharing = sheet[np.isin(sheet, owner[ridges.counts[ridge] > 2])]
    interleaved = np.count_nonzero(np.diff(sharing, prepend=-1)) > len(np.unique(sharing))
    # Facets that disagree only where several bodies meet belong to different bodies.
    clashing = ridges.forward[pairs[:, 0]] == ridges.forward[pairs[:, 1]]
    mismatched = clashing.any() and (ridges.counts[ridge[clashing]] > 2).all()
    if passes_an_edge_twice or interleaved or mismatched:
        return None
    cells = turned(cells, turn)
    return [Shell(vertices, cells[own], _facing(turn[own])) for own in _grouped(sheet)]


def _net_cells(cells: Ints) -> Ints:
    """Return one of each repeated triangle, or none if it faces each way equally often."""
    handedness = np.sign(cells - np.roll(cells, 1, axis=1)).prod(axis=1)
    _, first, which = np.unique(
        np.sort(cells, axis=1), axis=0, return_index=True, return_inverse=True
    )
    net = np.bincount(which.ravel(), handedness)
    return turned(cells[first], net * handedness[first] < 0)[net != 0]


def _fans(vertices: Floats, cells: Ints, ridges: Ridges) -> tuple[Ints, Ints]:
    """Return every side of every triangle, and the next side in turning about its edge."""
    start, end = vertices[ridges.ends[ridges.of_side]].transpose(1, 0, 2)
    axis = (end - start) / np.linalg.norm(end - start, axis=1, keepdims=True)
    across = np.cross(axis, np.eye(3)[np.abs(axis).argmin(axis=1)])
    wing = vertices[np.roll(cells, 1, axis=1).ravel()] - start
    angle = np.arctan2((wing * np.cross(axis, across)).sum(axis=1), (wing * across).sum(axis=1))
    sides = np.lexsort([angle, ridges.of_side])
    following = np.roll(sides, -1)
    last = np.cumsum(ridges.counts) - 1
    following[last] = sides[last + 1 - ridges.counts]
    return sides, following


def hulls(name: str, vertices: Floats, cells: Ints) -> list[Shell]:
    """Return the outside of each cluster of triangles, which may have inner walls, in any order.

    Around an edge, each triangle's face looks into the same room as a face of the next triangle.
    The faces are numbered f for the front of triangle f, and f + count for its back. A room that
    borders on the outside is solid. One that does not could as well be a cavity, and only triangles
    that all face one way can tell. Raises InputError if they cannot, or if the surface is open.
    """
    oriented = Ridges(cells).balanced
    cells = _net_cells(cells) if oriented else without_repeats(cells)
    count = len(cells)
    ridges = Ridges(cells)
    require_closed(name, vertices, ridges, ridges.counts == 1, WATERTIGHT)
    sides, following = _fans(vertices, cells, ridges)
    looking_ahead = sides // 3 + count * ~ridges.forward[sides]
    looking_back = following // 3 + count * ridges.forward[following]
    room = components(np.column_stack([looking_ahead, looking_back]), 2 * count)
    faces = np.vstack([cells, turned(cells, True)])
    corners = vertices[faces] - vertices.mean(axis=0)
    # Three times each room's volume, which is positive only for an outside.
    volumes = np.bincount(room, (spans(corners) * corners[:, 0]).sum(axis=1))
    cluster = components(np.column_stack([sides, following]) // 3, count)
    shells = []
    for triangles in _grouped(cluster):
        own = np.append(triangles, triangles + count)
        rooms = room[own]
        outside = rooms[volumes[rooms].argmax()]
        outer = own[rooms == outside]
        behind_outer = room[(outer + count) % (2 * count)]
        buried = ~np.isin(rooms, behind_outer)
        buried &= volumes[rooms] < -_FLAT_ROOM * volumes[outside]
        if buried.any() and not oriented:
            centre = vertices[faces[own[buried]]].mean(axis=(0, 1))
            raise InputError(
                f"{name} does not tell whether the space around {place(centre)} is solid. {MERGE}"
            )
        shells.append(Shell(vertices, faces[outer], _facing(outer >= count)))
    return shells
