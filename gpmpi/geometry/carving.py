"""What is left of a shape where holes cut its boundary or each other.

A Boolean difference of polyhedra finds the faces that are left, and the edges and corners where
they meet. All of it is done within a window (see ``windows.py``), and none of it is collective.
"""

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError
from gpmpi.geometry.csg import Workshop
from gpmpi.geometry.polyhedra import Polyhedron
from gpmpi.geometry.shapes import Envelopes, Shape, Solid
from gpmpi.geometry.windows import tolerance

_MOST_SHRINKS = 60  # Each at least halves the window along an axis.

EMPTY = "The domain is empty, or fills less than 1/4000 of its bounding box. Check its holes."


def remainder(workshop: Workshop, outer: Solid, holes: dict[int, Solid]) -> Polyhedron:
    """Return a polyhedron for the outer shape less the holes, which are keyed by their parts.

    Raises InputError if nothing is left.
    """
    body = workshop.body(outer)
    body = workshop.less(body, [workshop.cutter(hole, part) for part, hole in holes.items()])
    if len(body.cells) == 0:
        raise InputError(EMPTY)
    return body


def shrunk_window(outer: Solid, holes: list[Solid], window: Floats, fixed: Flags) -> Floats:
    """Shrink the window to what the holes leave, for as long as that halves it along some axis.

    The ``fixed`` axes keep their extent. Raises InputError if nothing is left.
    """
    for _ in range(_MOST_SHRINKS):
        workshop = Workshop(window, [outer, *holes])
        solid = workshop.solid(remainder(workshop, outer, dict(enumerate(holes))), [])
        left = np.where(fixed, window, np.clip([solid.low, solid.high], *window))
        if (np.ptp(left, axis=0) > np.ptp(window, axis=0) / 2).all():
            break
        window = left
    return window


def stand_clear(outer: Shape, holes: list[Solid], window: Floats) -> Flags:
    """Tell which holes certainly lie within the outer shape, and touch neither it nor another."""
    gap = 2 * tolerance(window, [outer, *holes])
    low = np.array([hole.low for hole in holes]) - gap
    high = np.array([hole.high for hole in holes]) + gap
    balls = [hole.enclosing_ball() for hole in holes]
    centres = np.array([centre for centre, _ in balls])
    radii = np.array([radius for _, radius in balls]) + gap
    boxes_meet = ((low[:, None] <= high) & (high[:, None] >= low)).all(axis=2)
    balls_meet = np.linalg.norm(centres[:, None] - centres, axis=2) <= radii[:, None] + radii
    alone = (boxes_meet & balls_meet).sum(axis=1) == 1
    return alone & outer.surrounds(Envelopes(low, high, centres, radii))
