"""Gauss quadrature over a region and its boundary, as fine as some spacing. All is collective.

Flat facets and spheres are followed exactly. A point cloud, or a solid with very many facets, is
filled with cubes instead, of which those on the boundary are cut along it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, Ints
from gpmpi.geometry.boundary import Boundary, Selector, branch_codes
from gpmpi.geometry.cells import Cells, Leaves, Verdict, subdivided
from gpmpi.geometry.columns import columns
from gpmpi.geometry.gauss import WIDEST_FOR_GAUSS, Pieces, divided_nodes, gauss_nodes, seams_along
from gpmpi.geometry.region import Region
from gpmpi.parallel.collective import Comm, Route, together, total
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest

_ACROSS_A_CAP = 2  # Nodes between a facet and its sphere, which are a fraction of a spacing apart.
_ON_A_SPHERE = 0.15  # Radii: the widest spacing that counts there, so that its curve is followed.
_BESIDE_A_SEAM = 3.0  # Spacings: the widest cell, if there are seams, so that its probes find them.
# By the dimension of a cell: its width, in spacings, if a seam runs aslant or turns in it.
_AT_A_BEND = {2: 1 / 8, 3: 1.0}
_IN_A_REACH = 6  # Spacings, for a closer look.


class Nodes(NamedTuple):
    """This rank's nodes. On the boundary they have ``parts`` and ``normals``; inside, -1 and 0."""

    coordinates: Floats
    weights: Floats
    parts: Indices
    normals: Floats

    @classmethod
    def inside(cls, coordinates: Floats, weights: Floats) -> "Nodes":
        parts = np.full(len(weights), -1, np.int32)
        return cls(coordinates, weights, parts, np.zeros_like(coordinates))

    @classmethod
    def joined(cls, pieces: list["Nodes"]) -> "Nodes":
        return cls._make(np.concatenate(column) for column in zip(*pieces, strict=True))

    def subset(self, keep: Flags | slice) -> "Nodes":
        return Nodes._make(column[keep] for column in self)


class Tiling:
    """Cells that fill a region and cover its boundary. Every rank has all, until they are cut.

    Making one is not collective.
    """

    def __init__(self, region: Region, selectors: Sequence[Selector]) -> None:
        self.region = region
        self.boundary = None if region.is_cloud else Boundary(region, selectors)

    def is_exact(self, on_boundary: bool) -> bool:
        """Tell whether the cells follow the region, or its boundary, up to rounding."""
        skin = None if self.boundary is None else self.boundary.skin
        is_carved = len(self.region.holes) >= len(self.region.surfaces) if skin else False
        if skin is not None and is_carved and skin.radii.any() and len(self.region.names) == 3:
            return False
        return on_boundary or self.volume is not None

    @cached_property
    def volume(self) -> Cells | None:
        """The cells that the flat facets enclose, tagged with their weights; None for too many."""
        region = self.region
        if self.boundary is None:
            return None
        if len(region.names) == 1:
            ends = np.unique(self.boundary.cells.corners)
            cells = Cells.of(np.column_stack([ends[:-1], ends[1:]])[..., None], 1)
            return cells.subset(region.inside(cells.centres, np.zeros(1), outward=True))
        if self.boundary.skin is None:
            return Cells.of(Cells.of_box(region.low, region.high).corners, 1)
        return columns(self.boundary.skin.corners, self.boundary.skin.normals)


class Quadrature:
    """Rules that suit a ``cloud`` of points, given the ``spacing`` in its metric at each.

    They have about one node for each point, if that is the points' own spacing. Each node is on the
    rank that is its home in the cloud. An integrand may jump where one of the ``branches`` changes.
    """

    def __init__(
        self, tiling: Tiling, cloud: Cloud, spacing: Floats, branches: Sequence[Selector] = ()
    ) -> None:
        self._tiling = tiling
        self._cloud = cloud
        self._spacing = spacing
        self._branches = branches if len(cloud.metric.unit) <= 3 else ()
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
        if boundary is not None and cells.dimension < len(centre):  # It may stand for a sphere.
            spokes, growth, _ = boundary.shadows(cells.centres, cells.tags)
            corners = corners + (spokes * (growth - 1)[:, None])[:, None]
            margin[:, 0] += (growth != 1) * cells.sides(self._unit).max(axis=1, initial=0.0) / 4
        offsets = (corners - centre) / self._unit
        meets = ((offsets.min(axis=1) <= margin) & (offsets.max(axis=1) >= -margin)).all(axis=1)
        return np.where(meets, reach / _IN_A_REACH, np.inf)

    def spacing_at(self, coordinates: Floats) -> Floats:
        """Return the spacing at the points that are nearest to this rank's ``coordinates``."""
        cloud = self._cloud
        ghosts = cloud.ghosts(nearest(cloud, cloud.metric(coordinates), 1).indices)
        return ghosts.extend(self._spacing)[ghosts.sites]

    def _on_boundary(self, cells: Cells) -> Floats:
        """Return the spacing for cells of the boundary, which must follow a sphere's curve too."""
        spacing = self._spacing_in(cells)
        skin = self._tiling.boundary and self._tiling.boundary.skin
        if skin:
            radii = skin.radii[cells.tags]
            is_curved = (radii > 0) & np.isfinite(spacing)
            spacing[is_curved] = np.minimum(spacing, _ON_A_SPHERE * radii)[is_curved]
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

    def _at_home(self, nodes: Nodes) -> Nodes:
        cloud = self._cloud
        route = Route(self._comm, cloud.home(cloud.metric(nodes.coordinates)))
        return Nodes._make(route.send(np.asarray(column)) for column in nodes)

    @cached_property
    def _on_facets(self) -> tuple[Floats, Floats, Ints]:
        boundary = self._tiling.boundary
        assert boundary is not None
        return self._nodes(boundary.cells, self._on_boundary, boundary.pieces(self._branches))

    @cached_property
    def surface(self) -> Nodes:
        """The rule on all parts of the boundary. A point cloud has none."""
        boundary = self._tiling.boundary
        if boundary is None:
            return Nodes.inside(np.empty((0, len(self._unit))), np.empty(0))
        points, weights, facets = self._on_facets
        _, growth, cosines = boundary.shadows(points, facets)
        with together(self._comm):
            samples = boundary.samples(points, facets)
        weights = weights * growth ** (len(self._unit) - 1) * np.abs(cosines)
        nodes = Nodes(samples.coordinates, weights, samples.parts[:, 0], samples.normals[:, 0])
        return self._at_home(nodes.subset(nodes.parts >= 0))

    def _caps(self) -> list[Nodes]:
        """Return rules for what lies between facets and their spheres. A hollow's is negative."""
        boundary = self._tiling.boundary
        if boundary is None or boundary.skin is None or not boundary.skin.radii.any():
            return []
        points, weights, facets = self._on_facets
        curved = boundary.skin.radii[facets] > 0
        points, weights, facets = points[curved], weights[curved], facets[curved]
        spokes, growth, cosines = boundary.shadows(points, facets)
        weights = weights * cosines * np.linalg.norm(spokes, axis=1) * (growth - 1) / 2
        layers = []
        for height, share in zip(*np.polynomial.legendre.leggauss(_ACROSS_A_CAP), strict=True):
            rise = (growth - 1) * (height + 1) / 2
            widening = (1 + rise) ** (len(self._unit) - 1)
            layers.append(Nodes.inside(points + rise[:, None] * spokes, share * weights * widening))
        return layers

    @cached_property
    def volume(self) -> Nodes:
        """The rule in the region. Near a round hole some weights are negative."""
        region = self._tiling.region
        cells = self._tiling.volume
        branches = [*self._branches, *([region.contains] if cells is None else [])]
        pieces = (lambda points, _: branch_codes(branches, points)) if branches else None
        if cells is None:
            box = Cells.of_box(region.low, region.high)
            points, weights, _ = self._nodes(box, self._spacing_in, pieces)
            return self._at_home(Nodes.inside(points, weights).subset(region.contains(points)))
        points, weights, windings = self._nodes(cells, self._spacing_in, pieces)
        nodes = Nodes.joined([Nodes.inside(points, weights * windings), *self._caps()])
        return self._at_home(nodes.subset(nodes.weights != 0))

    @cached_property
    def mismatch(self) -> float:
        """By what share the two rules miss the divergence theorem, along axes with no period."""
        region = self._tiling.region
        inner = self.volume
        outer = self.surface
        middle = (region.low + region.high) / 2
        fluxes = outer.weights @ ((outer.coordinates - middle) * outer.normals)
        volume, *by_axis = total(self._comm, np.append(inner.weights.sum(), fluxes))
        return float(np.abs(np.array(by_axis) / volume - 1)[~region.periodic].max(initial=0.0))
