"""Volumes that are made of others, and polyhedra that are cut by them. Not collective."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.booleans import difference, intersection, union
from gpmpi.geometry.conforming import halves
from gpmpi.geometry.curved import Curved
from gpmpi.geometry.ends import Ends
from gpmpi.geometry.polyhedra import Polyhedron, cuboid
from gpmpi.geometry.shapes import Face, Faced, Volume
from gpmpi.geometry.windows import clipped, padded, tolerance

# Of the window: how much of a cutter is kept beyond it. That is more than of what it cuts, so that
# clipping it leaves nothing behind.
_BODY_PADDING = 0.05
_CUTTER_PADDING = 0.1
_ON_A_SURFACE = 1e-6  # Of the window: a vertex that is this near to a surface lies on it.
_WITNESSES = 200  # Vertices that are tested for that.
_WITH_A_FILM = 1 + 1e-5  # Times a body's area: more than growth by the tolerance can add.

type Csg = Faced | All | Either | Not


class All(NamedTuple):
    """What all the ``members`` share."""

    members: tuple[Csg, ...]

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        return np.all([member.inside(points, margin, outward) for member in self.members], axis=0)


class Not(NamedTuple):
    """What lies outside a volume."""

    of: Csg

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        return ~self.of.inside(points, margin, not outward)


class Either(NamedTuple):
    """What lies in at least one of the ``members``."""

    members: tuple[Csg, ...]

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        return np.any([member.inside(points, margin, outward) for member in self.members], axis=0)


def leaves(volume: Csg) -> list[Faced]:
    """Return the simple volumes that one is made of."""
    if isinstance(volume, All | Either):
        return [leaf for member in volume.members for leaf in leaves(member)]
    return leaves(volume.of) if isinstance(volume, Not) else [volume]


def _emptied(body: Polyhedron) -> Polyhedron:
    return body._replace(cells=body.cells[:0], normals=body.normals[:0], labels=body.labels[:0])


class Workshop:
    """Cuts polyhedra in and around a ``window``. Their labels are places in its list of ``faces``.

    Flat faces coincide if they are within the ``tolerance``, which suits all these ``volumes``.
    """

    def __init__(self, window: Floats, volumes: Sequence[Volume]) -> None:
        self._window = window
        self.tolerance = tolerance(window, volumes)
        # A large ball's surface is found from its far centre, and so less closely.
        sizes = np.abs(window).max(axis=0)
        self._meeting = self.tolerance + 2 * max(v.rounding(sizes).max() for v in volumes)
        self._labels: dict[Face, int] = {}
        self._cutters: dict[tuple[Faced, int], Polyhedron] = {}

    @property
    def faces(self) -> list[Face]:
        return list(self._labels)

    def _stock(self, volume: Faced, part: int | None, covering: bool) -> Polyhedron:
        window = padded(self._window, _BODY_PADDING if covering else _CUTTER_PADDING)
        body = volume.polyhedron(window, covering)
        body = clipped(body, window) if len(body.cells) else body
        faces = [face if part is None else face._replace(part=part) for face in volume.faces]
        labels = [self._labels.setdefault(face, len(self._labels)) for face in faces]
        return body._replace(labels=np.array(labels)[body.labels])

    def body(self, volume: Faced) -> Polyhedron:
        """Return a polyhedron that holds the volume, with its own parts, to be cut."""
        return self._stock(volume, None, covering=True)

    def block(self, part: int, padding: float = _BODY_PADDING) -> Polyhedron:
        """Return a box around the window, to be cut."""
        box = cuboid(*padded(self._window, padding))
        label = self._labels.setdefault(Face(part), len(self._labels))
        return box._replace(labels=np.full_like(box.labels, label))

    def cutter(self, volume: Csg, part: int) -> Polyhedron:
        """Return a polyhedron for the volume, which reaches beyond any body, all in one part."""
        if isinstance(volume, Either):
            return self.joined([self.cutter(member, part) for member in volume.members])
        if isinstance(volume, All | Not):
            return self.cut(self.block(part, (_BODY_PADDING + _CUTTER_PADDING) / 2), volume, part)
        if (volume, part) not in self._cutters:
            self._cutters[volume, part] = self._stock(volume, part, covering=False)
        return self._cutters[volume, part]

    def less(self, body: Polyhedron, cutters: list[Polyhedron]) -> Polyhedron:
        """Return what the cutters leave of a body. Shared faces get the cutters' labels."""
        cutters = [cutter for cutter in cutters if self._may_meet(body, cutter)]
        return difference(body, cutters, self.tolerance) if cutters else body

    def joined(self, bodies: list[Polyhedron]) -> Polyhedron:
        """Return the union."""
        filled = [body for body in bodies if len(body.cells)] or bodies[:1]
        return filled[0] if len(filled) == 1 else union(filled, self.tolerance)

    def _may_meet(self, first: Polyhedron, second: Polyhedron) -> bool:
        if not (len(first.cells) and len(second.cells)):
            return False
        gaps = np.maximum(first.bounds[0] - second.bounds[1], second.bounds[0] - first.bounds[1])
        return bool((gaps < 2 * self.tolerance).all())

    def cut(self, body: Polyhedron, volume: Csg, part: int, within: bool = True) -> Polyhedron:
        """Return what lies ``within`` the volume, or else outside. New faces get this part."""
        if isinstance(volume, Not):
            return self.cut(body, volume.of, part, not within)
        if isinstance(volume, All if within else Either):
            for member in volume.members:
                body = self.cut(body, member, part, within)
            return body
        if isinstance(volume, All | Either):
            members = [m for m in volume.members if self._shared_side(body, m) in (None, within)]
            if not members:
                return _emptied(body)
            if len(members) == 1:
                return self.cut(body, members[0], part, within)
            volume = type(volume)(tuple(members))
        cutter = self.cutter(volume, part)
        if not self._may_meet(body, cutter):
            return _emptied(body) if within else body
        if body.cells.shape[1] > 1 and (exact := halves(body, cutter, self.tolerance)):
            return exact[within]
        side = self._shared_side(body, volume)
        if side is not None:
            return body if side == within else _emptied(body)
        return self._cut_by(body, cutter, within)

    def _cut_by(self, body: Polyhedron, cutter: Polyhedron, within: bool) -> Polyhedron:
        """Do as ``cut``. Faces of the body that the cutter only rests on are left alone."""
        tolerance = self.tolerance
        shared = intersection(body, cutter, tolerance, tolerance)
        core = intersection(body, cutter, tolerance, -tolerance)
        if len(core.cells) == 0:
            return core if within else body
        if body.cells.shape[1] > 1 and shared.sizes.sum() > _WITH_A_FILM * core.sizes.sum():
            cutter = core
            shared = intersection(body, cutter, tolerance, tolerance)
        return shared if within else difference(body, [cutter], tolerance)

    def _shared_side(self, body: Polyhedron, volume: Csg) -> bool | None:
        """Tell whether a body is within a simple volume whose curved surface only bounds it.

        Two polyhedra for one surface would leave splinters. Otherwise return None.
        """
        if isinstance(volume, Not):
            side = self._shared_side(body, volume.of)
            return None if side is None else not side
        faces = self.faces
        own = {faces[label] for label in np.unique(body.labels) if faces[label].surface}
        if (
            isinstance(volume, All | Either)
            or not own
            or not any(face.surface for face in volume.faces)
        ):
            return None
        solid = Curved(body, faces, [], self._meeting)
        margin = _ON_A_SURFACE * np.ptp(self._window, axis=0)
        points = np.concatenate([solid.true_vertices, solid.true_middles])
        is_within = volume.inside(points, margin, outward=False)
        is_beyond = ~volume.inside(points, margin, outward=True)
        is_on = ~(is_within | is_beyond)[len(body.vertices) :]
        is_curved = np.array([face.surface is not None for face in faces])[body.labels]
        if (is_within.any() and is_beyond.any()) or not (is_on & is_curved).any():
            return None
        others = volume.polyhedron(padded(self._window, _CUTTER_PADDING), False).vertices
        others = others[:: 1 + len(others) // _WITNESSES]
        if solid.holds_clearly(others).any():
            return None
        behind = solid.true_middles[is_on] - 2 * margin.max() * body.normals[is_on]
        side = bool(volume.inside(behind, 0 * margin, outward=True).mean() > 0.5)
        return None if (is_beyond if side else is_within).any() else side

    def solid(self, body: Polyhedron, parts: list[str], volume: Csg | None = None) -> Curved | Ends:
        """Return the solid that a body stands for. A ``volume`` may say which points are in it."""
        if body.cells.shape[1] == 1:
            return Ends(body, self.faces, parts)
        if volume is None:
            return Curved(body, self.faces, parts, self._meeting)
        return Composite(volume, body, self.faces, parts, self._meeting)


class Composite(Curved):
    """A solid that has the points of a ``volume``, and is otherwise as a ``Curved`` one."""

    def __init__(
        self, volume: Csg, body: Polyhedron, faces: list[Face], parts: list[str], tolerance: float
    ) -> None:
        super().__init__(body, faces, parts, tolerance)
        self._volume = volume
        self.precision = max(leaf.precision for leaf in leaves(volume))
        self.doubt = max(leaf.doubt for leaf in leaves(volume))

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        if outward or not margin.any():
            return self._volume.inside(points, margin, outward)
        # Shrinking each member would open a gap where two of them abut.
        result = self._volume.inside(points, margin, outward)
        unsure = np.flatnonzero(~result & self._volume.inside(points, 0 * margin, outward=True))
        margins = np.broadcast_to(margin, points.shape)[unsure]
        result[unsure] = super().inside(points[unsure], margins + self.sag, outward=False)
        return result
