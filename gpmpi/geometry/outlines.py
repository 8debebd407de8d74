"""From the tables under [domain] to shapes. A file's reader is imported on use."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple, Protocol

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.ball import Ball
from gpmpi.geometry.box import Box, face_names
from gpmpi.geometry.carving import EMPTY
from gpmpi.geometry.csg import All, Csg, Either, Not, Workshop, leaves
from gpmpi.geometry.cylinder import Cylinder
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.level_sets import Conditions
from gpmpi.geometry.polygons import polygon
from gpmpi.geometry.polyhedra import cuboid
from gpmpi.geometry.shapes import Shape, Solid
from gpmpi.geometry.windows import padded
from gpmpi.inputs.files import Attachments
from gpmpi.inputs.shapes import Domain, Simple
from gpmpi.language.definitions import reading

# For each name that [boundary] may use, its places in a list of parts.
type Groups = dict[str, list[int]]

SURFACE = "surface"  # The part of a boundary that has no other name.
_USUAL_NAMES = ("x", "y", "z")
_MOST_SOLID_DIMENSIONS = 3
_TEXT_CLOUDS = ("csv", "tsv", "txt")
_HDF5_CLOUDS = ("h5", "hdf5")
_MESHES = ("msh", "step", "stp")
_AROUND = 0.2  # Of the domain: how far beyond it a hole without end is followed.


class Phrases(Protocol):
    """Reads the conditions of shapes."""

    def names(self, label: str, text: str) -> set[str]:
        """Return the names that the text reads, with its definitions written out."""

    def condition(self, label: str, text: str, coordinates: list[str]) -> Expr:
        """Return the condition on these coordinates that the text stands for."""


class Outer(NamedTuple):
    """An outer shape. Each part is a group of its own, except in a mesh, which has regions too."""

    shape: Shape
    groups: Groups
    regions: dict[str, Solid]


def _bounds(spans: dict[str, list[float]], names: list[str]) -> tuple[Floats, Floats]:
    low, high = np.array([spans[name] for name in names], float).T.copy()
    return low, high


def _suffix(outline: Simple) -> str:
    return PurePath(outline.file or "").suffix.lower().lstrip(".")


def names_a_cloud(domain: Domain) -> bool:
    """Tell whether the domain is given as a file of points."""
    return _suffix(domain) in (*_TEXT_CLOUDS, *_HDF5_CLOUDS)


def coordinate_names(domain: Domain, dimension: int) -> list[str]:
    """Return those of the domain's box, or of a box in its union, or else x, y and z."""
    boxes = (outline.box for outline in (domain, *domain.members.values()) if outline.box)
    return list(next(boxes, _USUAL_NAMES[:dimension]))


def _solid_box(low: Floats, high: Floats, names: list[str], frame: Floats | None) -> Solid:
    if frame is not None:
        # Beyond the frame a hole removes nothing, and its length would only cost digits.
        extent = np.ptp(frame, axis=0)
        low = np.maximum(low, np.minimum(high, frame[0]) - extent)
        high = np.minimum(high, np.maximum(low, frame[1]) + extent)
    if len(names) == 1:
        return Ball((low + high) / 2, (high - low)[0] / 2, face_names(names), np.arange(2))
    return Faceted(cuboid(low, high), face_names(names))


def _check_dimension(key: str, solid: Solid, names: list[str]) -> Solid:
    if names and len(solid.low) != len(names):
        raise InputError(
            f"{key} has {len(solid.low)} dimensions, and must have the domain's {len(names)}."
        )
    return solid


@dataclass(frozen=True)
class Reader:
    """Makes shapes, or raises InputError. The problem uses the ``named`` parts of the boundary.

    A method's ``key`` is where its table is in the problem. ``names`` are the coordinates, if they
    are known, and ``frame`` holds the outer shape's lowest and highest corner.
    """

    files: Attachments
    phrases: Phrases
    named: Container[str] = ()
    smooth: bool = True  # Whether facets may stand for curves, unless a shape says not.

    def _mesh(self, outline: Simple) -> Outer:
        from gpmpi.geometry.meshes import read_gmsh
        from gpmpi.geometry.step import meshed

        name = str(outline.file)
        is_cad = _suffix(outline) != "msh"
        content = self.files.derived(name, meshed) if is_cad else self.files(name)
        return Outer(*read_gmsh(name, content, self.smooth and outline.smooth is not False))

    def _simple(self, key: str, outline: Simple, names: list[str], frame: Floats | None) -> Solid:
        """Return the box, ball, cylinder, polygon or file of an outline."""
        smooth = self.smooth and outline.smooth is not False
        if outline.ball:
            return Ball(np.array(outline.ball.center, float), outline.ball.radius)
        if tube := outline.cylinder:
            return Cylinder(np.array(tube.start, float), np.array(tube.end, float), tube.radius)
        if outline.polygon:
            return polygon(f"{key}.polygon", np.array(outline.polygon, float), smooth, self.named)
        if outline.box:
            if sorted(outline.box) != sorted(names) or len(names) > _MOST_SOLID_DIMENSIONS:
                raise InputError(
                    f"{key}.box must give a range for each of {', '.join(names)}, "
                    f"in at most {_MOST_SOLID_DIMENSIONS} dimensions."
                )
            return _solid_box(*_bounds(outline.box, names), names, frame)
        name = str(outline.file)
        suffix = _suffix(outline)
        if suffix in ("stl", "obj"):
            from gpmpi.geometry.surfaces import read_surface

            domain_size = np.inf if frame is None else np.ptp(frame, axis=0).max()
            return read_surface(name, self.files(name), suffix, domain_size, smooth)
        if suffix in _MESHES and (solid := self._mesh(outline).shape.solid()):
            return solid
        raise InputError(
            f"Cannot use {key}.file = {name!r}. "
            "Give an .stl, .obj, .msh or .step shape, or a .csv or .h5 point cloud."
        )

    def _where(self, key: str, text: str, names: list[str]) -> tuple[Conditions, Expr]:
        if len(names) > _MOST_SOLID_DIMENSIONS:
            raise InputError(f"{key}.inside works in at most {_MOST_SOLID_DIMENSIONS} dimensions.")
        condition = self.phrases.condition(f"{key}.inside", text, names)
        return Conditions([Symbol(name) for name in names]), condition

    def volume(self, key: str, outline: Simple, names: list[str], frame: Floats | None) -> Csg:
        """Return the points of any outline."""
        if outline.members:
            members = outline.members.items()
            return Either(
                tuple(self.volume(f"{key}.union{k}", m, names, frame) for k, m in members)
            )
        factors: list[Csg] = []
        if outline.box or outline.inside is None:
            factors.append(_check_dimension(key, self._simple(key, outline, names, frame), names))
        if outline.inside is not None:
            conditions, condition = self._where(key, outline.inside, names)
            with reading(f"{key}.inside", outline.inside):
                factors.append(conditions.volume(condition))
        return factors[0] if len(factors) == 1 else All(tuple(factors))

    def hole(self, key: str, outline: Simple, names: list[str], frame: Floats) -> Solid:
        """Return a solid that is as the outline within the frame."""
        if outline.inside is None and not outline.members:
            return _check_dimension(key, self._simple(key, outline, names, frame), names)
        return _sculpted(key, {SURFACE: self.volume(key, outline, names, frame)}, frame)

    def beyond(self, domain: Domain, names: list[str], frame: Floats) -> Solid:
        """Return the hole that leaves of the domain's box what is ``inside`` its condition."""
        volume = self.volume("domain", Simple(inside=domain.inside), names, frame)
        return _sculpted("the outside of domain.inside", {SURFACE: Not(volume)}, frame)

    def _names_of(self, key: str, outline: Simple) -> list[str]:
        """Return the coordinates of an outer shape that has none but those of its members."""
        if outline.box:
            return list(outline.box)
        if outline.members:
            members = outline.members.items()
            return max((self._names_of(f"{key}.union{k}", each) for k, each in members), key=len)
        if outline.inside is None:
            return list(_USUAL_NAMES[: len(self._simple(key, outline, [], None).low)])
        read = self.phrases.names(f"{key}.inside", outline.inside)
        return list(_USUAL_NAMES[: 3 if "z" in read else 2 if "y" in read else 1])

    def _window(self, key: str, outline: Simple, names: list[str]) -> Floats:
        if outline.members:
            members = outline.members.items()
            corners = np.vstack([self._window(f"{key}.union{k}", m, names) for k, m in members])
            return np.array([corners.min(axis=0), corners.max(axis=0)])
        if outline.box or outline.inside is None:
            solid = _check_dimension(key, self._simple(key, outline, names, None), names)
            return np.array([solid.low, solid.high])
        conditions, condition = self._where(key, outline.inside, names)
        with reading(f"{key}.inside", outline.inside):
            return conditions.bounds(condition)

    def _composite(self, domain: Domain) -> Solid:
        """Return an outer shape that is a union or a condition. Named members are its parts."""
        names = coordinate_names(domain, len(self._names_of("domain", domain)))
        window = self._window("domain", domain, names)
        if not all(name.isidentifier() for name in domain.union or [""]):
            return _sculpted(
                "domain", {SURFACE: self.volume("domain", domain, names, None)}, window
            )
        members = {
            name: self.volume(f"domain.union.{name}", each, names, None)
            for name, each in (domain.union or {}).items()
        }
        return _sculpted("domain", members, window)

    def outer(self, domain: Domain) -> Outer:
        """Return the outer shape, with no regard to a condition beside a box."""
        shape: Shape
        if domain.box:
            names = list(domain.box)
            low, high = _bounds(domain.box, names)
            faces = None
            if len(names) <= _MOST_SOLID_DIMENSIONS:
                faces = _solid_box(low, high, names, None)
            shape = Box(low, high, face_names(names), np.isin(names, domain.periodic), faces)
        elif _suffix(domain) in _MESHES:
            return self._mesh(domain)
        elif names_a_cloud(domain):
            from gpmpi.geometry.point_cloud import PointCloud

            name = str(domain.file)
            shape = PointCloud(name, self.files(name), hdf5=_suffix(domain) in _HDF5_CLOUDS)
        elif domain.members or domain.inside is not None:
            shape = self._composite(domain)
        else:
            shape = self._simple("domain", domain, [], None)
        return Outer(shape, {part: [k] for k, part in enumerate(shape.parts)}, {})


def _sculpted(key: str, members: dict[str, Csg], window: Floats) -> Solid:
    """Return the union of some volumes in and around a window, with a part for each."""
    whole = Either(tuple(members.values()))
    workshop = Workshop(padded(window, _AROUND), leaves(whole))
    body = workshop.joined([workshop.cutter(each, k) for k, each in enumerate(members.values())])
    if len(body.cells) == 0:
        raise InputError(EMPTY if key == "domain" else f"{key} holds no part of the domain.")
    solid = workshop.solid(body, list(members), whole)
    solid.flaw = next((leaf.flaw for leaf in leaves(whole) if leaf.flaw), None)
    return solid
