"""Gauss quadrature over a region and its boundary, as fine as some spacing. All is collective.

Flat facets and smooth curves are followed exactly. A point cloud, or a solid with very many
facets, is filled with cubes instead, of which those on the boundary are cut along it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, Ints, hashed
from gpmpi.geometry.boundary import BEHIND, Selector, branch_codes
from gpmpi.geometry.cells import Cells, Leaves, Verdict, subdivided
from gpmpi.geometry.compression import compressed, cubes_around
from gpmpi.geometry.gauss import WIDEST_FOR_GAUSS, Pieces, divided_nodes, gauss_nodes, seams_along
from gpmpi.geometry.lifts import Lift
from gpmpi.geometry.region import Region
from gpmpi.geometry.tiling import Tiling
from gpmpi.parallel.collective import Comm, Route, together, total
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest

_ACROSS_A_CAP = 2  # Nodes between a facet and its surface, which are a fraction of a spacing apart.
_ON_A_CURVE = 0.15  # Radii: the widest spacing that counts there, so that it is followed.
_BESIDE_A_SEAM = 3.0  # Spacings: the widest cell, if there are seams, so that its probes find them.
# By the dimension of a cell: its width, in spacings, if a seam runs aslant or turns in it.
_AT_A_BEND = {2: 1 / 8, 3: 1.0}

_REUSED = 2.0  # Times the spacing: an earlier rule serves if it is no coarser,
_STRAYS = 0.02  # except at this share of the points.
# Nodes that a cube keeps. Compressing fewer would cost more than their stencils do.
_MOST_ON_A_SURFACE = 64
_MOST_IN_A_VOLUME = 250
_FACINGS = 3.4  # Steps of a normal's components. Normals within one meet in no sharp edge.
_CHECKED_DEGREE = 6  # Of the powers that a rule is checked on, unless its cells are exact.
_IN_A_REACH = 6  # Spacings, for a closer look.


class Nodes(NamedTuple):
    """This rank's nodes. On the boundary they have ``parts`` and ``normals``; inside, -1 and 0.

    Each stands for its entry of ``zones``, though beside a curve it may lie just outside that.
    """

    coordinates: Floats
    weights: Floats
    parts: Indices
    normals: Floats
    zones: Indices

    @classmethod
    def inside(cls, coordinates: Floats, weights: Floats, zones: Indices) -> "Nodes":
        parts = np.full(len(weights), -1, np.int32)
        return cls(coordinates, weights, parts, np.zeros_like(coordinates), zones)

    def mirrored(self, region: Region) -> "Nodes":
        """Return those on interfaces as the zone across sees them."""
        nodes = self.subset(self.parts >= region.first_interface)
        pairs = np.array(region.interfaces, np.int32).reshape(-1, 2)
        both = pairs[nodes.parts - region.first_interface].sum(axis=1, dtype=np.int32)
        return nodes._replace(normals=-nodes.normals, zones=both - nodes.zones)

    @classmethod
    def joined(cls, pieces: list["Nodes"]) -> "Nodes":
        return cls._make(np.concatenate(column) for column in zip(*pieces, strict=True))

    def subset(self, keep: Flags | Ints | slice) -> "Nodes":
        return Nodes._make(column[keep] for column in self)

    def sent(self, route: Route) -> "Nodes":
        return Nodes._make(route.send(np.asarray(column)) for column in self)


class Quadrature:
    """Rules that suit a ``cloud`` of points, given the ``spacing`` in its metric at each.

    They have about one node for each point, if that is the points' own spacing. Each node is on the
    rank that is its home in the cloud. An integrand may jump where one of the ``branches`` changes,
    and on the boundary also where one of those ``on_boundary`` does.
    """

    def __init__(
        self,
        tiling: Tiling,
        cloud: Cloud,
        spacing: Floats,
        branches: Sequence[Selector] = (),
        on_boundary: Sequence[Selector] = (),
    ) -> None:
        self._tiling = tiling
        self._cloud = cloud
        self._spacing = spacing
        self._branches = branches if len(cloud.metric.unit) <= 3 else ()
        self._all_branches = [*self._branches, *on_boundary] if len(cloud.metric.unit) <= 3 else []
        self._comm: Comm = cloud.comm
        self._unit = cloud.metric.unit
        self._window: tuple[Floats, float] | None = None

    def within(self, centre: Floats, reach: float) -> "Quadrature":
        """Return rules with a dozen nodes across a cube, which cover little more than it.

        The cube ``reach``es so far in the metric to each side. They serve as samples.
        """
        close = Quadrature(self._tiling, self._cloud, self._spacing)
        close._window = (centre, reach)
        return close

    def _spacing_in(self, cells: Cells) -> Floats:
        """Return the spacing for each cell, which is infinite beyond the window."""
        if self._window is None:
            return self.spacing_at(cells.centres)
        centre, reach = self._window
        corners = cells.corners
        margin = np.full((len(corners), 1), reach)
        boundary = self._tiling.boundary
        if boundary is not None and cells.dimension < len(centre):  # It may stand for a curve.
            shifts = boundary.cast(cells.centres, cells.tags) - cells.centres
            corners = corners + shifts[:, None]
            margin[:, 0] += (
                shifts.any(axis=1) * cells.sides(self._unit).max(axis=1, initial=0.0) / 4
            )
        offsets = (corners - centre) / self._unit
        meets = ((offsets.min(axis=1) <= margin) & (offsets.max(axis=1) >= -margin)).all(axis=1)
        return np.where(meets, reach / _IN_A_REACH, np.inf)

    def spacing_at(self, coordinates: Floats) -> Floats:
        """Return the spacing at the points that are nearest to this rank's ``coordinates``."""
        cloud = self._cloud
        ghosts = cloud.ghosts(nearest(cloud, cloud.metric(coordinates), 1).indices)
        return ghosts.extend(self._spacing)[ghosts.sites]

    def _on_boundary(self, cells: Cells) -> Floats:
        """Return the spacing for cells of the boundary, which must follow its curve too."""
        spacing = self._spacing_in(cells)
        skin = self._tiling.boundary and self._tiling.boundary.skin
        if skin:
            radii = skin.radii[cells.tags]
            is_curved = (radii > 0) & np.isfinite(spacing)
            spacing[is_curved] = np.minimum(spacing, _ON_A_CURVE * radii)[is_curved]
        return spacing

    def _nodes(
        self, cells: Cells, spacing_of: Callable[[Cells], Floats], pieces: Pieces | None
    ) -> tuple[Floats, Floats, Ints]:
        """Cut the cells to suit the spacing and the seams. Return nodes, weights and tags."""
        comm = self._comm

        def judge(cells: Cells) -> Verdict:
            spacing = spacing_of(cells)
            spacings = cells.sides(self._unit) / spacing[:, None]
            if pieces is None:
                return Verdict(spacings > WIDEST_FOR_GAUSS, spacing)
            with together(comm):
                crossed = (seams_along(cells, pieces) > 0).sum(axis=1)
            widest = np.array([_BESIDE_A_SEAM, 1.0, _AT_A_BEND.get(cells.dimension, 1.0)])
            return Verdict(spacings > widest[crossed.clip(max=2), None], spacing)

        cells, spacing = subdivided(comm, self._cloud.metric, cells.shared(comm), judge)
        if pieces is None:
            return gauss_nodes(Leaves(cells, spacing), self._unit)
        with together(comm):
            is_divided = seams_along(cells, pieces).any(axis=1)
            divided = divided_nodes(cells.subset(is_divided), pieces)
        whole = gauss_nodes(Leaves(cells.subset(~is_divided), spacing[~is_divided]), self._unit)
        points, weights, tags = (np.concatenate(pair) for pair in zip(whole, divided, strict=True))
        return points, weights, tags

    def _home_of(self, points: Floats) -> Route:
        return Route(self._comm, self._cloud.home(points))

    @cached_property
    def _is_compressed(self) -> bool:
        """Whether it follows so many facets or cut cubes that it starts with far too many nodes.

        A rule that is exact stays so, since a weakly cooled body magnifies an error of 1e-7.
        """
        tiling = self._tiling
        is_solid = len(self._unit) == 3 and tiling.boundary is not None
        return is_solid and self._window is None and not tiling.is_exact(on_boundary=False)

    @cached_property
    def _source(self) -> "Quadrature":
        """The rule whose nodes are taken: an earlier one, if that can be compressed to this."""
        if not self._is_compressed or self._all_branches:
            return self
        earlier = self._tiling.finest
        if earlier is not None and earlier._comm is self._comm:
            is_coarse = earlier.spacing_at(self._cloud.coordinates) > _REUSED * self._spacing
            if self._comm.allreduce(int(is_coarse.sum())) <= _STRAYS * self._cloud.count:
                return earlier
        self._tiling.finest = self
        return self

    def _compressed(self, nodes: Nodes, branches: Sequence[Selector]) -> Nodes:
        metric = self._cloud.metric
        cubes = cubes_around(metric(nodes.coordinates), self.spacing_at(nodes.coordinates))
        behind = nodes.coordinates - BEHIND * self._tiling.region.rounding * nodes.normals
        with together(self._comm):
            pieces = branch_codes(branches, behind)
        facing = np.round(_FACINGS * nodes.normals)
        groups = pieces ^ hashed(np.column_stack([cubes, facing, nodes.parts, nodes.zones]) + 0.0)
        route = self._home_of(cubes)
        nodes = nodes.sent(route)
        most = _MOST_ON_A_SURFACE if (nodes.parts >= 0).any() else _MOST_IN_A_VOLUME
        places = metric(nodes.coordinates)
        kept, weights = compressed(places, nodes.weights, route.send(groups), most)
        return nodes.subset(kept)._replace(weights=weights)

    def _at_home(self, nodes: Nodes, branches: Sequence[Selector]) -> Nodes:
        if self._is_compressed:
            nodes = self._compressed(nodes.subset(nodes.weights != 0), branches)
        return nodes.sent(self._home_of(self._cloud.metric(nodes.coordinates)))

    @cached_property
    def _on_facets(self) -> tuple[Floats, Floats, Ints]:
        boundary = self._tiling.boundary
        assert boundary is not None
        return self._nodes(boundary.cells, self._on_boundary, boundary.pieces(self._all_branches))

    @cached_property
    def _lift(self) -> tuple[Ints, Lift | None]:
        """Which nodes on the facets move to the boundary, and how."""
        boundary = self._tiling.boundary
        assert boundary is not None
        points, _, facets = self._on_facets
        if boundary.skin is None or not self._tiling.is_curved:
            return facets[:0], None
        moving = np.flatnonzero(boundary.skin.radii[facets] > 0)
        return moving, Lift.of(boundary.skin, points[moving], facets[moving])

    @cached_property
    def _whole_surface(self) -> Nodes:
        boundary = self._tiling.boundary
        if boundary is None:
            return Nodes.inside(np.empty((0, len(self._unit))), np.empty(0), np.empty(0, np.int32))
        points, weights, facets = self._on_facets
        with together(self._comm):
            places, _, parts, normals, zones = boundary.samples(points, facets)
        moving, lift = self._lift
        weights = weights.copy()
        if lift is not None:
            weights[moving] *= lift.stretch(1.0, normals[moving, 0])
        nodes = Nodes(places, weights, parts[:, 0], normals[:, 0], zones)
        return nodes.subset(nodes.parts >= 0)

    @cached_property
    def surface(self) -> Nodes:
        """The rule on all parts of the boundary. A point cloud has none.

        Those on interfaces come once from the later zone, and at the end from the earlier one.
        """
        nodes = self._at_home(self._source._whole_surface, self._all_branches)
        return Nodes.joined([nodes, nodes.mirrored(self._tiling.region)])

    def _caps(self) -> list[Nodes]:
        """Return rules for what lies between facets and their surfaces. A hollow's is negative."""
        boundary = self._tiling.boundary
        if boundary is None or not self._tiling.is_curved:
            return []
        moving, lift = self._lift
        assert lift is not None
        points, weights, facets = self._on_facets
        points, weights, facets = points[moving], weights[moving], facets[moving]
        layers = []
        for height, weight in zip(*np.polynomial.legendre.leggauss(_ACROSS_A_CAP), strict=True):
            share = (height + 1) / 2
            volumes = weight / 2 * weights * lift.stretch(share, lift.shifts)
            layers.append(
                Nodes.inside(points + share * lift.shifts, volumes, boundary.zones_of(facets))
            )
        return layers

    def _in_cubes(self) -> Nodes:
        """Return a rule in the bounding box, with the boundary and the interfaces for seams."""
        region = self._tiling.region

        def zone_at(points: Floats) -> Indices:
            is_inside = region.inside(points, np.zeros(len(self._unit)), outward=True)
            return np.where(is_inside, region.zones.plainly(points), np.int32(-1))

        def pieces(points: Floats, _: Ints) -> Ints:
            return branch_codes(self._branches, points) + zone_at(points)

        box = Cells.of_box(region.low, region.high)
        points, weights, _ = self._nodes(box, self._spacing_in, pieces)
        nodes = Nodes.inside(points, weights, zone_at(points))
        return nodes.subset(nodes.zones >= 0)

    @cached_property
    def _whole_volume(self) -> Nodes:
        filling = self._tiling.volume
        if filling is None:
            return self._in_cubes()
        pieces = (
            (lambda points, _: branch_codes(self._branches, points)) if self._branches else None
        )
        points, weights, tags = self._nodes(filling.cells, self._spacing_in, pieces)
        flat = Nodes.inside(points, weights * filling.windings[tags], filling.zones[tags])
        nodes = Nodes.joined([flat, *self._caps()])
        return nodes.subset(nodes.weights != 0)

    @cached_property
    def volume(self) -> Nodes:
        """The rule in the region. Where that is curved, some weights are negative."""
        return self._at_home(self._source._whole_volume, self._branches)

    @cached_property
    def mismatch(self) -> float:
        """By what share the two rules miss the divergence theorem, along axes with no period."""
        region = self._tiling.region
        inner = self.volume
        outer = self.surface
        half = (region.high - region.low) / 2
        powers = np.arange(1, 2 if self._tiling.is_exact(False) else _CHECKED_DEGREE + 1)[
            :, None, None
        ]
        inside, outside = ((each.coordinates - region.low) / half - 1 for each in (inner, outer))
        slopes = inner.weights @ (powers * inside ** (powers - 1))
        fluxes = outer.weights @ (outside**powers * outer.normals * half)
        misses = np.abs(total(self._comm, slopes - fluxes)) / self._comm.allreduce(
            inner.weights.sum()
        )
        return float(misses[:, ~region.periodic].max(initial=0.0))
