"""From flat facets to the curved boundary that they stand for. Not collective."""

from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.geometry.facets import TINY
from gpmpi.geometry.polyhedra import spans
from gpmpi.geometry.shapes import Skin

_DIFFERENCE = 2e-4  # Of a facet's width: the step with which its map is differentiated.


class Lift(NamedTuple):
    """How nodes on flat facets go to the boundary: their ``shifts``, and the ``slopes`` of those.

    The slopes are along ``tangents``, shape (nodes, d - 1, d), whose determinant with the facet's
    normal is 1.
    """

    shifts: Floats
    slopes: Floats
    tangents: Floats

    @classmethod
    def of(cls, skin: Skin, points: Floats, facets: Ints) -> "Lift":
        corners = skin.corners[facets]
        normals = skin.normals[facets]
        if points.shape[1] == 2:
            tangents = normals[:, None, ::-1] * [1, -1]
            widths = np.linalg.norm(corners[:, 1] - corners[:, 0], axis=1)
        else:
            lengths = np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=2).clip(TINY)
            first = (corners[:, 1] - corners[:, 0]) / lengths[:, [1]]
            tangents = np.stack([first, np.cross(normals, first)], axis=1)
            widths = 2 * np.linalg.norm(spans(corners), axis=1) / lengths.max(axis=1)
        steps = _DIFFERENCE * widths.clip(TINY)[:, None]
        slopes = np.empty_like(tangents)
        for k, step in enumerate(steps * tangents.swapaxes(0, 1)):
            change = skin.cast(points + step, facets) - skin.cast(points - step, facets)
            slopes[:, k] = (change - 2 * step) / (2 * steps)
        return cls(skin.cast(points, facets) - points, slopes, tangents)

    def stretch(self, share: float, across: Floats) -> Floats:
        """Return the volume that the tangents span with a way ``across``, a share of the way up."""
        frame = np.concatenate([self.tangents + share * self.slopes, across[:, None]], axis=1)
        return np.linalg.det(frame)
