"""Surfaces that are made of quadratic facets, and the solids that they bound. Not collective."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.geometry.curved import Curved
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.polyhedra import Polyhedron, unit_normals
from gpmpi.geometry.quadratic import bulged, nearest_shares, tangents_at
from gpmpi.geometry.shapes import Face, Surface
from gpmpi.geometry.windows import tolerance

_REACH = 2.5  # Bulges: no curved facet is so far from its flat one.
_BETWEEN_FACETS = 1e-7  # Of the size: facets meet at slight angles, which may hide a point so far.


def _normals(tangents: Floats) -> Floats:
    return unit_normals(np.concatenate([np.zeros_like(tangents[:, :1]), tangents], axis=1))


class Patches(Surface):
    """Facets with these ``corners`` and ``bulges``, facing alike in each of the ``pieces``."""

    def __init__(self, corners: Floats, bulges: Floats, pieces: Ints) -> None:
        self._corners = corners
        self._bulges = bulges
        self._pieces = pieces
        self._facets = Facets(corners, unit_normals(corners))
        self._reach = _REACH * float(np.linalg.norm(bulges, axis=2).max())

    def _shares(self, points: Floats, facets: Ints) -> Floats:
        return nearest_shares(self._corners, self._bulges, points, facets)

    def _flat(self, facets: Ints, shares: Floats) -> Floats:
        corners = self._corners[facets]
        return corners[:, 0] + np.einsum("nk,nkd->nd", shares, corners - corners[:, :1])

    def _located(self, points: Floats, facets: Ints) -> tuple[Ints, Floats]:
        """Return the curved facet under each point, and the place on it, given the flat one."""
        shares = self._shares(points, facets)
        strays = np.flatnonzero((shares < 0).any(axis=1))
        feet = self._flat(facets[strays], shares[strays])
        facets = facets.copy()
        wanted = self._pieces[facets[strays]]
        facets[strays] = self._facets.closest(feet, self._pieces, wanted, np.inf)
        shares[strays] = self._shares(points[strays], facets[strays])
        return facets, shares

    def heights(self, points: Floats, pieces: Ints) -> tuple[Floats, Floats]:
        facets = self._facets.closest(points, self._pieces, pieces, np.inf)
        facets, shares = self._located(points, facets)
        bulges = self._bulges[facets]
        normals = _normals(tangents_at(self._corners[facets], bulges, shares))
        offsets = points - self._flat(facets, shares) - bulged(bulges, shares)
        return (offsets * normals).sum(axis=1), normals

    def flattened(self, points: Floats) -> Floats:
        """Move the points near it as it would move if its facets became flat."""
        facets = self._facets.closest(points, self._pieces, np.full(len(points), -1), self._reach)
        near = np.flatnonzero(facets >= 0)
        facets, shares = self._located(points[near], facets[near])
        shares = shares.clip(0.0)
        points = points.copy()
        points[near] -= bulged(self._bulges[facets], shares / shares.sum(axis=1, keepdims=True))
        return points


class Curvature(NamedTuple):
    """Of some facets: the piece of the ``patches`` that each lies on, or -1 if it is flat.

    The surface that was meant is typically within the ``doubt`` of them.
    """

    patches: Patches | None
    pieces: Ints
    doubt: float = 0.0

    @classmethod
    def flat(cls, count: int) -> "Curvature":
        return cls(None, np.full(count, -1))

    def subset(self, keep: Flags | Ints) -> "Curvature":
        return self._replace(pieces=self.pieces[keep])


class _Patched(Curved):
    def __init__(
        self, body: Polyhedron, faces: list[Face], parts: list[str], patches: Patches
    ) -> None:
        self._slack = _BETWEEN_FACETS * np.ptp(body.bounds, axis=0).max()
        super().__init__(body, faces, parts, tolerance(body.bounds) + self._slack)
        self._patches = patches

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        return super().inside(self._patches.flattened(points), margin, outward)

    def rounding(self, size: Floats) -> Floats:
        return super().rounding(size) + self._slack


def patched(
    body: Polyhedron,
    parts: list[str],
    curvature: Curvature,
    precision: float = 0.0,
    named: Container[str] | None = None,
) -> Faceted:
    """Return the solid that a body's facets stand for, whose labels are places in ``parts``.

    Along a curve, only the parts that are ``named`` end in corners. By default all do.
    """
    patches, pieces, doubt = curvature
    if patches is None or (pieces < 0).all():
        return Faceted(body, parts, precision)
    pairs, labels = np.unique(np.column_stack([body.labels, pieces]), axis=0, return_inverse=True)
    faces = [
        Face(part)
        if piece < 0
        else Face(part, patches, piece, named is None or parts[part] in named)
        for part, piece in pairs.tolist()
    ]
    solid = _Patched(body._replace(labels=labels.ravel()), faces, parts, patches)
    solid.precision = precision
    solid.doubt = doubt
    return solid
