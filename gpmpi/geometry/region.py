"""The domain of a problem: a shape less its holes, with named coordinates and boundary parts."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, cast

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError, suggest
from gpmpi.geometry import carving, faceted
from gpmpi.geometry.meshes import read_gmsh
from gpmpi.geometry.polyhedra import cuboid
from gpmpi.geometry.sequences import kronecker
from gpmpi.geometry.shapes import ARITHMETIC, Ball, Shape
from gpmpi.geometry.surfaces import read_surface
from gpmpi.inputs.problem import Domain, Outline

if TYPE_CHECKING:
    from gpmpi.geometry.point_cloud import PointCloud

type Files = Callable[[str], bytes]
type Groups = dict[
    str, list[int]
]  # For each name that [boundary] may use, its places in a list of parts.

_PROBES = 512  # Enough to see that an ordinary domain spans most of its outer shape.


def _bounds(spans: dict[str, list[float]]) -> tuple[Floats, Floats]:
    low, high = np.array(list(spans.values()), float).T.copy()
    return low, high


def _faces(names: list[str]) -> list[str]:
    return [f"{name}_{end}" for name in names for end in ("min", "max")]


def _suffix(outline: Outline) -> str:
    return PurePath(outline.file or "").suffix.lower().lstrip(".")


def _box(low: Floats, high: Floats, names: list[str], frame: Floats | None) -> Shape:
    if frame is not None:
        # Beyond the frame a hole removes nothing, and its length would only cost digits.
        extent = np.ptp(frame, axis=0)
        low = np.maximum(low, np.minimum(high, frame[0]) - extent)
        high = np.minimum(high, np.maximum(low, frame[1]) + extent)
    if len(names) == 1:
        return Ball((low + high) / 2, (high - low)[0] / 2, _faces(names), np.arange(2))
    return faceted.Faceted(cuboid(low, high), _faces(names))


def _shape(
    key: str, outline: Outline, files: Files, names: list[str], frame: Floats | None = None
) -> Shape:
    """For a hole, ``frame`` holds the lowest and the highest corner of the outer shape."""
    if outline.ball:
        return Ball(np.array(outline.ball.center, float), outline.ball.radius)
    if outline.polygon:
        return faceted.polygon(f"{key}.polygon", np.array(outline.polygon, float))
    if outline.box:
        if sorted(outline.box) != sorted(names) or len(names) > 3:
            raise InputError(
                f"{key}.box must give a range for each of {', '.join(names)}, in at most 3 dimensions."
            )
        return _box(*_bounds({name: outline.box[name] for name in names}), names, frame)
    name = str(outline.file)
    match kind := _suffix(outline):
        case "stl" | "obj":
            return read_surface(
                name, files(name), kind, np.inf if frame is None else np.ptp(frame, axis=0).max()
            )
        case "msh":
            return read_gmsh(name, files(name)).shape
    raise InputError(
        f"Cannot use {key}.file = {name!r}. Give an .stl, .obj or .msh shape, or a .csv or .h5 point cloud."
    )


def _outer(
    domain: Domain, files: Files, graded: bool
) -> "tuple[Shape | PointCloud | None, Groups | None]":
    """Return the outer shape, and its groups if they are other than one for each part."""
    names = list(domain.box or ())
    if domain.box and (len(names) > 3 or not (domain.holes or graded)):
        return None, None
    name = str(domain.file)
    match kind := _suffix(domain):
        case "msh":
            return read_gmsh(name, files(name))
        case "csv" | "tsv" | "txt" | "h5" | "hdf5":
            from gpmpi.geometry.point_cloud import PointCloud

            return PointCloud(name, files(name), hdf5=kind.startswith("h")), None
    return _shape("domain", domain, files, names), None


class Region:
    """``parts`` lists the outer shape's parts, then the holes, then those of [domain.parts].

    ``groups`` gives the parts that each name stands for: one, except that a mesh's groups may overlap or be empty.
    ``outer`` is None for a box that gets a lattice of points, which needs no more than its bounds.
    ``low`` and ``high`` bound the outer shape, or what is left of it if the holes take most.
    """

    def __init__(self, domain: Domain, files: Files, count: int, graded: bool) -> None:
        self.is_box = domain.box is not None
        self.outer, groups = _outer(domain, files, graded)
        self.low, self.high = (
            _bounds(domain.box) if domain.box else (self.outer.low, self.outer.high)
        )  # type: ignore[union-attr]
        self._frame = np.array([self.low, self.high])
        self.names = list(domain.box or ["x", "y", "z"][: len(self.low)])
        self.holes = [
            _shape(f"domain.holes.{name}", hole, files, self.names, self._frame)
            for name, hole in domain.holes.items()
        ]
        if any(len(hole.low) != len(self.low) for hole in self.holes) or (
            self.holes and self.is_cloud
        ):
            raise InputError(
                f"Holes must have the domain's {len(self.low)} dimensions, and a point cloud can have none."
            )
        for name in domain.periodic:
            if name not in self.names or not self.is_box:
                hint = suggest(name, self.names) if self.is_box else "Only a box can be periodic."
                raise InputError(f"Cannot make {name!r} periodic. {hint}")
        self.periodic = np.isin(self.names, domain.periodic)
        self.joined = _faces(domain.periodic)  # Parts that have no points.
        own = _faces(self.names) if self.outer is None else self.outer.parts
        self.parts = [*own, *domain.holes, *domain.parts]
        self.first_hole = len(own)
        self.groups = groups or {part: [k] for k, part in enumerate(own)}
        for k, name in enumerate(self.parts[self.first_hole :], self.first_hole):
            if self.groups.get(name):
                raise InputError(
                    f"A hole or part has the name of another part, '{name}'. Rename it."
                )
            self.groups[name] = [k]
        if self.groups.pop("default", None):
            raise InputError(
                "A hole or part has the name default, which stands for all the others. Rename it."
            )
        self.flaw = next(
            (shape.flaw for shape in (self.outer, *self.holes) if shape and shape.flaw), None
        )
        if self.holes and not self.flaw:
            self._close_in()
        self.unit = self._unit(count)

    def _close_in(self) -> None:
        """Fit the bounds to what the holes leave, and the shapes to the bounds, since tolerances go by both."""
        outer = cast(Shape, self.outer)
        window = self._frame
        fractions = kronecker(np.arange(_PROBES), len(self.names))
        found = fractions[
            self.inside(
                self.low + fractions * (self.high - self.low), np.zeros(len(self.names)), True
            )
        ]
        if len(found) == 0 or np.ptp(found, axis=0).min() <= 0.5:
            window = carving.shrunk_window(outer, self.holes, window, self.periodic)
        self.low, self.high = window
        self.outer = carving.trimmed(outer, window)
        self.holes = [carving.trimmed(hole, window) for hole in self.holes]

    def without_holes(self) -> "Region":
        """Return the outer shape, as far as its coordinates and bounds go."""
        whole = copy(self)
        whole.low, whole.high = self._frame
        whole.holes = []
        return whole

    @cached_property
    def surfaces(self) -> list[tuple[Shape, int | None]]:
        """The shapes that boundary points go on, each with its part if it is a hole that nothing else touches."""
        outer = cast(Shape, self.outer)
        holes = dict(enumerate(self.holes, self.first_hole))
        if holes and len(self.names) > 1:
            window = np.array([self.low, self.high])
            clear = carving.stand_clear(outer, self.is_box, self.holes, window)
            if cutters := {
                part: holes.pop(part)
                for part in (self.first_hole + np.flatnonzero(~clear)).tolist()
            }:
                outer = carving.Carved(outer, cutters, self.parts, window)
        return [(outer, None), *((hole, part) for part, hole in holes.items())]

    def entries(self, keys: list[str]) -> list[list[int]]:
        """Return, for each part, the places among the keys of [boundary] that name it; or else that of default."""
        named: list[list[int]] = [[] for _ in self.parts]
        for place, key in enumerate(keys):
            for part in self.groups.get(key, []):
                named[part].append(place)
        default = [keys.index("default")] if "default" in keys else []
        return [
            [] if part in self.joined else own or default
            for part, own in zip(self.parts, named, strict=True)
        ]

    @property
    def is_cloud(self) -> bool:
        return hasattr(self.outer, "samples")

    def _unit(self, count: int) -> Floats:
        """Return the length along each axis that counts as 1 when points are spaced evenly.

        It is 1, except across a body so thin that it would get too few points, and along a time that is
        not comparable with the lengths.
        """
        extent, space = self.high - self.low, np.array([name != "t" for name in self.names])
        if self.is_cloud or not space.any():
            return np.ones(len(extent))
        even = np.where(
            space, extent, np.clip(extent, extent[space].max() / 2, 2 * extent[space].max())
        )
        least = min(16.0, count ** (1 / len(extent)) / 2)
        for _ in range(30):
            even = np.maximum(
                even, least * np.exp(np.log(even).mean() - np.log(count) / len(extent))
            )
        return extent / even / (extent / even).max()

    @property
    def rounding(self) -> Floats:
        """By coordinate, how far a point may be from where it is meant to be."""
        shapes = [shape for shape in (self.outer, *self.holes) if shape]
        precision = max([ARITHMETIC, *(shape.precision for shape in shapes)])
        radius = max([0.0, *(shape.radius for shape in shapes if isinstance(shape, Ball))])
        extent = self.high - self.low
        digits = np.maximum(
            precision * np.maximum(abs(self.low), abs(self.high)), ARITHMETIC * radius
        )
        return 1e-9 * extent + np.minimum(digits, 1e-6 * extent)

    def inside(self, coordinates: Floats, margin: Floats, outward: bool) -> Flags:
        """Tell which points are in the domain once it is grown, or shrunk, by ``margin``."""
        if self.is_box or self.outer is None:
            reach = margin * (1 if outward else self.periodic - 1.0)
            result = (
                (coordinates >= self._frame[0] - reach) & (coordinates <= self._frame[1] + reach)
            ).all(axis=1)
        else:
            result = np.isfinite(coordinates).all(axis=1)
            result[result] = self.outer.inside(
                coordinates[result], np.broadcast_to(margin, coordinates.shape)[result], outward
            )
        if self.holes:
            # Very large shapes are trimmed, and so are true only in and around the bounds.
            result &= (
                np.abs(coordinates - (self.low + self.high) / 2) <= self.high - self.low
            ).all(axis=1)
        for hole in self.holes:
            result &= ~hole.inside(coordinates, margin, not outward)
        return result

    def contains(self, coordinates: Floats) -> Flags:
        """Tell which points lie in the domain or on its boundary."""
        return self.inside(coordinates, self.rounding, True)

    def _walls(self) -> "list[tuple[Shape | PointCloud, bool]]":
        outer = (
            []
            if self.is_box or self.outer is None or isinstance(self.outer, Ball)
            else [(self.outer, False)]
        )
        return outer + [(hole, True) for hole in self.holes]

    @property
    def barrier(self) -> "Region | None":
        """Itself, if it can have gaps that neighbours must not reach across."""
        return self if self._walls() else None

    def near(self, coordinates: Floats, radius: Floats) -> Flags:
        return np.any(
            [shape.near(coordinates, radius, hole) for shape, hole in self._walls()], axis=0
        )

    def blocks(self, a: Floats, b: Floats) -> Flags:
        extent = self.high - self.low
        wrap = np.where(self.periodic, np.round((b - a) / extent), 0.0) * extent
        ways = [(a, b - wrap), (a + wrap, b)] if self.periodic.any() else [(a, b)]
        return np.any(
            [shape.blocks(way[0], way[1], hole) for shape, hole in self._walls() for way in ways],
            axis=0,
        )

    def describe(self, point: Floats) -> str:
        return ", ".join(f"{name} = {x:.6g}" for name, x in zip(self.names, point, strict=False))
