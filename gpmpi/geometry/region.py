"""The domain of a problem: a shape less its holes, with named coordinates and boundary parts."""

from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError, suggest
from gpmpi.geometry.shapes import Ball, Shape
from gpmpi.inputs.problem import Domain, Outline

if TYPE_CHECKING:
    from gpmpi.geometry.point_cloud import PointCloud

type Files = Callable[[str], bytes]


def _bounds(spans: dict[str, list[float]]) -> tuple[Floats, Floats]:
    low, high = np.array(list(spans.values()), float).T.copy()
    return low, high


def _faces(names: list[str]) -> list[str]:
    return [f"{name}_{end}" for name in names for end in ("min", "max")]


def _shape(key: str, outline: Outline, files: Files, names: list[str]) -> "Shape | PointCloud":
    from gpmpi.geometry import faceted, meshes

    if outline.ball:
        return Ball(np.array(outline.ball.center, float), outline.ball.radius)
    if outline.polygon:
        return faceted.polygon(f"{key}.polygon", np.array(outline.polygon, float))
    if outline.box:
        if sorted(outline.box) != sorted(names) or len(names) > 3:
            raise InputError(f"{key}.box must give a range for each of {', '.join(names)}, in at most 3 dimensions.")
        low, high = _bounds({name: outline.box[name] for name in names})
        if len(names) == 1:
            return Ball((low + high) / 2, (high - low)[0] / 2, _faces(names))
        return faceted.box(low, high, _faces(names))
    name = str(outline.file)
    match kind := PurePath(name).suffix.lower().lstrip("."):
        case "stl" | "obj":
            return meshes.read_surface(name, files(name), kind)
        case "msh":
            return meshes.read_gmsh(name, files(name))
        case "csv" | "tsv" | "txt" | "h5" | "hdf5" if key == "domain":
            from gpmpi.geometry.point_cloud import PointCloud

            return PointCloud(name, files(name), hdf5=kind.startswith("h"))
    raise InputError(
        f"Cannot use {key}.file = {name!r}. Give an .stl, .obj or .msh shape, or a .csv or .h5 point cloud."
    )


class Region:
    """``parts`` lists the outer shape's parts, then the holes, then those of [domain.parts].

    ``outer`` is None for a box that gets a lattice of points, which needs no more than its bounds.
    """

    def __init__(self, domain: Domain, files: Files, count: int, graded: bool) -> None:
        self.is_box, names = domain.box is not None, list(domain.box or ())
        plain = self.is_box and not domain.holes and not graded
        self.outer = None if plain or len(names) > 3 else _shape("domain", domain, files, names)
        self.low, self.high = _bounds(domain.box) if domain.box else (self.outer.low, self.outer.high)  # type: ignore[union-attr]
        self.names = names or ["x", "y", "z"][: len(self.low)]
        self.holes = [_shape(f"domain.holes.{name}", hole, files, self.names) for name, hole in domain.holes.items()]
        if any(len(hole.low) != len(self.low) for hole in self.holes) or (self.holes and self.is_cloud):
            raise InputError(
                f"Holes must have the domain's {len(self.low)} dimensions, and a point cloud can have none."
            )
        for name in domain.periodic:
            if name not in self.names or not self.is_box:
                hint = suggest(name, self.names) if self.is_box else "Only a box can be periodic."
                raise InputError(f"Cannot make {name!r} periodic. {hint}")
        self.periodic = np.isin(self.names, domain.periodic)
        own = _faces(names) if self.outer is None else self.outer.parts
        self.parts, self.first_hole = [*own, *domain.holes, *domain.parts], len(own)
        self.joined = _faces(domain.periodic)  # Parts that have no points.
        if len({*self.parts, "default"}) <= len(self.parts):
            raise InputError("A hole or part has the name of another part, or the name default. Rename it.")
        self.unit = self._unit(count)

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
        even = np.where(space, extent, np.clip(extent, extent[space].max() / 2, 2 * extent[space].max()))
        least = min(16.0, count ** (1 / len(extent)) / 2)
        for _ in range(30):
            even = np.maximum(even, least * np.exp(np.log(even).mean() - np.log(count) / len(extent)))
        return extent / even / (extent / even).max()

    @property
    def rounding(self) -> Floats:
        """By coordinate, how far a point may be from where it is meant to be."""
        precision = max([1e-15, *(shape.precision for shape in (self.outer, *self.holes) if shape)])
        extent = self.high - self.low
        return 1e-9 * extent + np.minimum(precision * np.maximum(abs(self.low), abs(self.high)), 1e-6 * extent)

    def inside(self, coordinates: Floats, margin: Floats, outward: bool) -> Flags:
        """Tell which points are in the domain once it is grown, or shrunk, by ``margin``."""
        if self.is_box or self.outer is None:
            reach = margin * (1 if outward else self.periodic - 1.0)
            result = ((coordinates >= self.low - reach) & (coordinates <= self.high + reach)).all(axis=1)
        else:
            result = np.isfinite(coordinates).all(axis=1)
            result[result] = self.outer.inside(
                coordinates[result], np.broadcast_to(margin, coordinates.shape)[result], outward
            )
        for hole in self.holes:
            result &= ~hole.inside(coordinates, margin, not outward)
        return result

    def contains(self, coordinates: Floats) -> Flags:
        """Tell which points lie in the domain or on its boundary."""
        return self.inside(coordinates, self.rounding, True)

    def _walls(self) -> "list[tuple[Shape | PointCloud, bool]]":
        outer = [] if self.is_box or self.outer is None or isinstance(self.outer, Ball) else [(self.outer, False)]
        return outer + [(hole, True) for hole in self.holes]

    @property
    def barrier(self) -> "Region | None":
        """Itself, if it can have gaps that neighbours must not reach across."""
        return self if self._walls() else None

    def near(self, coordinates: Floats, radius: Floats) -> Flags:
        return np.any([shape.near(coordinates, radius, hole) for shape, hole in self._walls()], axis=0)

    def blocks(self, a: Floats, b: Floats) -> Flags:
        extent = self.high - self.low
        wrap = np.where(self.periodic, np.round((b - a) / extent), 0.0) * extent
        ways = [(a, b - wrap), (a + wrap, b)] if self.periodic.any() else [(a, b)]
        return np.any([shape.blocks(way[0], way[1], hole) for shape, hole in self._walls() for way in ways], axis=0)

    def describe(self, point: Floats) -> str:
        return ", ".join(f"{name} = {x:.6g}" for name, x in zip(self.names, point, strict=False))
