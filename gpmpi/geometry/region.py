"""The domain of a problem: a shape less its holes, with named coordinates and boundary parts."""

from copy import copy
from functools import cached_property
from itertools import product
from typing import Final

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices
from gpmpi.errors import InputError, suggest
from gpmpi.geometry import carving
from gpmpi.geometry.box import face_names
from gpmpi.geometry.csg import Csg, Workshop, leaves
from gpmpi.geometry.outlines import SURFACE, Groups, Reader, coordinate_names, names_a_cloud
from gpmpi.geometry.polyhedra import Polyhedron
from gpmpi.geometry.sequences import kronecker
from gpmpi.geometry.shapes import Shape, Solid, Walls
from gpmpi.geometry.zones import Zones
from gpmpi.inputs.shapes import Domain

_PROBES = 512  # Enough to see that an ordinary domain spans most of its outer shape.
_POINTS_ACROSS = 16.0  # The fewest that a thin body should get, if there are points to spare.
_GRAIN = 1.2  # Spacings.
_WIDENING_ROUNDS = 30  # Widening a thin axis also widens the spacing, so it is repeated.
_LEAST_ROUNDING = 1e-9  # Of the extent: forgiven even where the coordinates are exact.
_MOST_ROUNDING = 1e-6  # Of the extent: no more is forgiven, however far away the origin is.


def _periodic_axes(domain: Domain, names: list[str]) -> Flags:
    for name in domain.periodic:
        if domain.box is None:
            raise InputError(f"Cannot make {name!r} periodic. Only a box can be periodic.")
        if name not in names:
            raise InputError(f"Cannot make {name!r} periodic. {suggest(name, names)}")
    return np.isin(names, domain.periodic)


def _all_groups(outer_groups: Groups, parts: list[str], first_hole: int) -> Groups:
    """Return the outer shape's groups, and one for each later part."""
    groups = dict(outer_groups)
    for k, name in enumerate(parts[first_hole:], first_hole):
        if groups.get(name):
            raise InputError(f"A hole or part has the name of another part, '{name}'. Rename it.")
        groups[name] = [k]
    if groups.pop("default", None):
        raise InputError(
            "A hole or part has the name default, which stands for all the others. Rename it."
        )
    return groups


def _solid_of(outer: Shape) -> Solid:
    solid = outer.solid()
    assert solid is not None, "Holes and densities are refused for a shape that has no solid."
    return solid


def _inside(
    outer: Shape, holes: list[Solid], window: Floats, points: Floats, margin: Floats, outward: bool
) -> Flags:
    """Tell which points are in the outer shape less the holes, grown or shrunk by the margin."""
    finite = np.isfinite(points)
    if finite.all():
        result = outer.inside(points, margin, outward)
    else:
        result = finite.all(axis=1)
        margins = np.broadcast_to(margin, points.shape)
        result[result] = outer.inside(points[result], margins[result], outward)
    if holes:
        # Very large shapes are trimmed, and so are true only in and around the window.
        low, high = window
        result &= (np.abs(points - (low + high) / 2) <= high - low).all(axis=1)
    for hole in holes:
        result &= ~hole.inside(points, margin, not outward)
    return result


def _fitted_window(outer: Shape, holes: list[Solid], frame: Floats, periodic: Flags) -> Floats:
    """Return the frame, or the bounds of what the holes leave if that spans at most half of it."""
    low, high = frame
    fractions = kronecker(np.arange(_PROBES), len(low))
    probes = low + fractions * (high - low)
    found = fractions[_inside(outer, holes, frame, probes, np.zeros(len(low)), outward=True)]
    if len(found) and np.ptp(found, axis=0).min() > 0.5:
        return frame
    return carving.shrunk_window(_solid_of(outer), holes, frame, periodic)


def _even_unit(extent: Floats, names: list[str], count: int) -> Floats:
    """Return the length along each axis that counts as 1 when ``count`` points are spaced evenly.

    It is the same for all, except across a body so thin that it would get too few points, and
    along a time that is not within a factor of 2 of the longest length.
    """
    dimension = len(extent)
    is_space = np.array([name != "t" for name in names])
    if not is_space.any():
        return np.ones(dimension)
    longest = extent[is_space].max()
    even = np.where(is_space, extent, np.clip(extent, longest / 2, 2 * longest))
    across = min(_POINTS_ACROSS, count ** (1 / dimension) / 2)
    for _ in range(_WIDENING_ROUNDS):
        spacing = np.exp(np.log(even).mean() - np.log(count) / dimension)
        even = np.maximum(even, across * spacing)
    unit = extent / even
    return unit / unit.max()


class Region:
    """An outer shape less its holes. It does not change once built, and nothing is collective.

    It is made for about ``count`` points, which go where they are needed unless ``is_laid``.
    Raises InputError for a domain that cannot be read, is empty, or has clashing names.

    Attributes:
        names: The coordinates.
        low, high: The bounds of the outer shape, or of what is left of it if the holes take most.
        unit: The length along each axis that counts as 1 when points are spaced.
        grain: The width of the narrowest peak that laid points resolve, or else 0.
        parts: The outer shape's parts; the holes from ``first_hole`` on; [domain.parts] from
            ``first_selected`` on; and the interfaces from ``first_interface`` on.
        regions: Those of [domain.regions] or else of a mesh, which may overlap, by name.
        zones: What the regions and the equations cut it into, once it is ``divided``.
        interfaces: For each of those parts, its later zone and its earlier one.
        groups: The parts that each name stands for: one, except that a mesh's groups may overlap
            or be empty.
        joined: The faces across the ``periodic`` axes, which are parts that have no points.
        flaw: Why no problem can be solved on it, or None.
    """

    def __init__(self, domain: Domain, reader: Reader, count: int, is_laid: bool = False) -> None:
        outer, outer_groups, meshed = reader.outer(domain)
        dimension = len(outer.low)
        self.is_box: Final = domain.box is not None
        self.is_cloud: Final = names_a_cloud(domain)
        self.names: Final = coordinate_names(domain, dimension)
        self._frame: Final = np.array([outer.low, outer.high])

        if self.is_cloud and (domain.holes or domain.regions):
            raise InputError("A point cloud can have no holes and no regions. Give a shape.")
        named_holes = {
            name: reader.hole(f"domain.holes.{name}", hole, self.names, self._frame)
            for name, hole in domain.holes.items()
        }
        if domain.box and domain.inside is not None:
            named_holes[SURFACE] = reader.beyond(domain, self.names, self._frame)
        holes = list(named_holes.values())
        self.periodic: Final = _periodic_axes(domain, self.names)
        self.joined: Final = face_names(domain.periodic)
        self.parts: Final = [*outer.parts, *named_holes, *domain.parts]
        self.first_hole: Final = len(outer.parts)
        self.first_selected: Final = self.first_hole + len(holes)
        self.first_interface: Final = len(self.parts)
        self.interfaces: Final[list[tuple[int, int]]] = []
        self.zones: Final = Zones()
        self.groups: Final = _all_groups(outer_groups, self.parts, self.first_hole)
        self.regions: Final[dict[str, Csg]] = {
            name: reader.volume(f"domain.regions.{name}", outline, self.names, self._frame)
            for name, outline in (domain.regions or {}).items()
        } or dict(meshed)
        shapes = [outer, *holes, *(leaf for each in self.regions.values() for leaf in leaves(each))]
        self.flaw: Final = next((shape.flaw for shape in shapes if shape.flaw), None)

        # Tolerances go by the sizes of both the bounds and the shapes, so each is fitted.
        window = self._frame
        if holes and not self.flaw:
            window = _fitted_window(outer, holes, self._frame, self.periodic)
            outer = outer.trimmed(window)
            holes = [hole.trimmed(window) for hole in holes]
        self.outer: Final[Shape] = outer
        self.holes: Final[list[Solid]] = holes
        self.low: Final[Floats] = window[0]
        self.high: Final[Floats] = window[1]
        extent = self.high - self.low
        unit = np.ones(dimension) if self.is_cloud else _even_unit(extent, self.names, count)
        self.unit: Final[Floats] = unit
        self.grain: Final = is_laid * _GRAIN * float(extent.prod() / count) ** (1 / dimension)

    def probes(self, count: int) -> Floats:
        """Return those of so many even places in its box that are inside it, or all if none is."""
        places = self.low + kronecker(np.arange(count), len(self.names)) * (self.high - self.low)
        is_inside = self.contains(places)
        return places[is_inside] if is_inside.any() else places

    def divided(self, zones: Zones, interfaces: dict[tuple[int, int], str]) -> "Region":
        """Return the domain with these zones, and a named part for each pair of them that meet."""
        whole = copy(self)
        parts = [*self.parts, *interfaces.values()]
        vars(whole).update(zones=zones, interfaces=list(interfaces), parts=parts)
        for derived in ("surfaces", "_walls", "_across"):
            vars(whole).pop(derived, None)
        return whole

    @cached_property
    def _across(self) -> Indices:
        return np.array(
            [-1] * self.first_interface + [j for _, j in self.interfaces] + [-1], np.int32
        )

    def across(self, parts: Indices) -> Indices:
        """Return the earlier zone of each part that is an interface, and -1 for any other."""
        return self._across[parts]

    def whole(self, workshop: Workshop) -> Polyhedron:
        """Return a polyhedron for all of it, with its parts."""
        holes = dict(enumerate(self.holes, self.first_hole))
        return carving.remainder(workshop, _solid_of(self.outer), holes)

    def without_holes(self) -> "Region":
        """Return the outer shape, as far as its coordinates and bounds go."""
        whole = copy(self)
        vars(whole).update(low=self._frame[0], high=self._frame[1], holes=[])
        for derived in ("surfaces", "_walls"):
            vars(whole).pop(derived, None)
        return whole

    @property
    def window(self) -> Floats:
        return np.array([self.low, self.high])

    @property
    def has_normals(self) -> bool:
        """Whether the boundary points have normals, which a point cloud may leave out."""
        return self.outer.has_normals

    def pitch(self, coordinates: Floats) -> Floats:
        """Return a point cloud's relative spacing at (n, d) points; ones for any other domain."""
        return self.outer.pitch(coordinates)

    @cached_property
    def surfaces(self) -> list[tuple[Solid, int | None]]:
        """The solids that boundary points go on, each with its part if it is a hole.

        The first is the outer shape, carved by the holes that touch it or each other. If there are
        several zones, they are instead the zones' bodies.
        """
        if len(self.zones) > 1:
            return [(body, None) for body in self.zones.bodies]
        outer = _solid_of(self.outer)
        holes = dict(enumerate(self.holes, self.first_hole))
        if holes and len(self.names) > 1:
            clear = carving.stand_clear(self.outer, self.holes, self.window)
            cutting = (self.first_hole + np.flatnonzero(~clear)).tolist()
            cutters = {part: holes.pop(part) for part in cutting}
            if cutters:
                workshop = Workshop(self.window, [outer, *cutters.values()])
                outer = workshop.solid(carving.remainder(workshop, outer, cutters), self.parts)
        return [(outer, None), *((hole, part) for part, hole in holes.items())]

    def entries(self, keys: list[str]) -> list[list[int]]:
        """Return, for each part, the places among the keys of [boundary] that name it.

        A part that none names gets the place of "default", and a joined part gets none.
        """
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
    def rounding(self) -> Floats:
        """By coordinate, how far a point may be from where it is meant to be."""
        size = np.maximum(abs(self.low), abs(self.high))
        error = np.max([shape.rounding(size) for shape in (self.outer, *self.holes)], axis=0)
        extent = self.high - self.low
        return _LEAST_ROUNDING * extent + np.minimum(error, _MOST_ROUNDING * extent)

    @property
    def doubt(self) -> float:
        """How far its curves may be from those that were meant, as a share of its size."""
        volumes = [self.outer, *self.holes, *(v for r in self.regions.values() for v in leaves(r))]
        return max(volume.doubt for volume in volumes) / float((self.high - self.low).max())

    def inside(self, coordinates: Floats, margin: Floats, outward: bool) -> Flags:
        """Tell which of (n, d) points are in the domain once it is grown (``outward``) or shrunk.

        ``margin`` says by how much along each axis, and has shape (d,) or (n, d). A point that is
        not finite is outside.
        """
        return _inside(self.outer, self.holes, self.window, coordinates, margin, outward)

    def contains(self, coordinates: Floats) -> Flags:
        """Tell which of (n, d) points lie in the domain or on its boundary, up to rounding."""
        return self.inside(coordinates, self.rounding, outward=True)

    @cached_property
    def _walls(self) -> list[tuple[int, Walls]]:
        """Each with the zone whose neighbours it parts."""
        every = [(0, self.outer.walls()), *((0, hole.hole_walls()) for hole in self.holes)]
        if len(self.zones) > 1:
            every = [(k, body.walls()) for k, body in enumerate(self.zones.bodies)]
        return [
            (zone, walls) for zone, walls in every if walls is not None and walls.narrowest < np.inf
        ]

    @property
    def barrier(self) -> "Region | None":
        """Itself, if it can have gaps that neighbours must not reach across."""
        return self if self._walls else None

    def near(self, coordinates: Floats, radius: Floats, zones: Indices | None = None) -> Flags:
        """Tell at least which balls, of these centres and radii, could hold a blocked segment.

        With ``zones``, each ball heeds only the walls of its own.
        """
        near = np.zeros(len(coordinates), bool)
        for zone, walls in self._walls:
            own = slice(None) if zones is None else zones == zone
            near[own] |= walls.near(coordinates[own], radius[own])
        return near

    def blocks(self, a: Floats, b: Floats, zones: Indices | None = None) -> Flags:
        """Tell which segments from a[i] to b[i] jump a gap, going the short way round a period."""
        segments = [(a, b)]
        if self.periodic.any():
            extent = self.high - self.low
            wrap = np.where(self.periodic, np.round((b - a) / extent), 0.0) * extent
            segments = [(a, b - wrap), (a + wrap, b)]
        blocked = np.zeros(len(a), bool)
        for (zone, walls), (start, end) in product(self._walls, segments):
            own = slice(None) if zones is None else zones == zone
            blocked[own] |= walls.blocks(start[own], end[own])
        return blocked

    def describe(self, point: Floats) -> str:
        """Return a point as text, such as "x = 0.5, y = 1"."""
        return ", ".join(f"{name} = {x:.6g}" for name, x in zip(self.names, point, strict=False))
