"""Facets too thin to be believed, which Boolean operations leave where faces nearly coincide.

A sliver may be the side of a step of rounding's height in the middle of a flat face. A flux
condition with its normal would be false there. So a wide facet beside it stands in for it, wherever
that facet really is.
"""

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.polyhedra import Polyhedron, Ridges

_ROUNDS = 8  # Slivers lie only a few deep.
_REACH = 4  # In grains: how far from its stand-in a point on a sliver may be.
# Of a sliver's longest side. Its two long sides pass this, and a needle's blunt end does not.
_LONG_SIDE = 0.4


def _stand_ins(body: Polyhedron) -> Ints:
    """Return each facet itself, or for a sliver a wide facet along it, or -1 if there is none."""
    dimension = body.cells.shape[1]
    stand_ins = np.where(body.widths < body.grain, -1, np.arange(len(body.cells)))
    if (stand_ins >= 0).all():
        return stand_ins
    lengths = body.side_lengths
    is_long = (lengths >= _LONG_SIDE * lengths.max(axis=1, keepdims=True)).ravel()
    pairs = Ridges(body.cells).opposed()
    pairs = np.vstack([pairs, pairs[:, ::-1]])
    facet, neighbour = (pairs[is_long[pairs[:, 0]]] // dimension).T
    for _ in range(_ROUNDS):
        adopting = (stand_ins[facet] < 0) & (stand_ins[neighbour] >= 0)
        np.maximum.at(stand_ins, facet[adopting], stand_ins[neighbour[adopting]])
    return stand_ins


class Slivers:
    """``normals`` and ``labels`` are the body's, with each sliver's taken from its stand-in."""

    def __init__(self, body: Polyhedron) -> None:
        self._body = body
        self._stand_ins = _stand_ins(body)
        models = np.where(self._stand_ins < 0, np.arange(len(body.cells)), self._stand_ins)
        self.normals = body.normals[models]
        self.labels = body.labels[models]

    def replaced(self, points: Floats, facets: Ints) -> Ints:
        """Return the facets of points, shape (points, sides), with stand-ins in place of slivers.

        A sliver whose stand-in does not reach the point becomes -1.
        """
        result = np.where(facets >= 0, self._stand_ins[facets], -1)
        if points.shape[1] == 2:  # A sliver is short here, so its stand-in is always near.
            return result
        point, side = np.nonzero((result != facets) & (result >= 0))
        stand_in = result[point, side]
        corners = self._body.vertices[self._body.cells[stand_in]]
        edges = np.roll(corners, -1, axis=1) - corners
        directions = edges / np.linalg.norm(edges, axis=2, keepdims=True)
        outward = np.cross(directions, self.normals[stand_in, None])
        offsets = points[point, None] - corners
        beyond_sides = (offsets * outward).sum(axis=2).max(axis=1)
        # The sides of a narrow triangle stay close far beyond its tip.
        beyond_box = np.maximum(offsets.min(axis=1), -offsets.max(axis=1)).max(axis=1)
        beyond = np.maximum(beyond_sides, beyond_box)
        result[point, side] = np.where(beyond <= _REACH * self._body.grain, stand_in, -1)
        return result
