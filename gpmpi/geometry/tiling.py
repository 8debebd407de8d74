"""Cells that fill a region and cover its boundary. Not collective."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpmpi.arrays import Indices, Ints
from gpmpi.geometry.boundary import Boundary, Selector
from gpmpi.geometry.cells import Cells
from gpmpi.geometry.columns import columns
from gpmpi.geometry.region import Region

if TYPE_CHECKING:
    from gpmpi.geometry.quadrature import Quadrature


class Filling(NamedTuple):
    """Cells that fill a region. Their tags are places in ``windings`` and ``zones``."""

    cells: Cells
    windings: Ints
    zones: Indices

    @classmethod
    def of(cls, by_zone: list[Cells]) -> "Filling":
        """Return it, given each zone's cells with their windings for tags."""
        corners, windings, _ = Cells.joined(by_zone)
        zones = np.repeat(np.arange(len(by_zone), dtype=np.int32), [len(c.tags) for c in by_zone])
        return cls(Cells.of(corners, np.arange(len(corners))), windings, zones)


class Tiling:
    """Every rank has all the cells, until they are cut. The ``finest`` rule on them may be kept."""

    def __init__(self, region: Region, selectors: Sequence[Selector]) -> None:
        self.region = region
        self.boundary = None if region.is_cloud else Boundary(region, selectors)
        self.finest: Quadrature | None = None

    @property
    def is_curved(self) -> bool:
        skin = self.boundary and self.boundary.skin
        return bool(skin and skin.radii.any())

    def is_exact(self, on_boundary: bool) -> bool:
        """Tell whether the cells follow the region, or its boundary, up to rounding."""
        if self.is_curved and self.boundary is not None:
            if self.region.doubt:  # Its patches meet at slight angles.
                return False
            if len(self.region.names) == 3 and any(
                s.paths() for s in self.boundary.solids if s.is_curved
            ):
                return False
        return on_boundary or self.volume is not None

    def _on_a_line(self, boundary: Boundary) -> list[Cells]:
        region = self.region
        ends = np.unique(boundary.cells.corners)
        cells = Cells.of(np.column_stack([ends[:-1], ends[1:]])[..., None], 1)
        cells = cells.subset(region.inside(cells.centres, np.zeros(1), outward=True))
        zones = region.zones.of(cells.centres)
        return [cells.subset(zones == zone) for zone in range(len(region.zones))]

    @cached_property
    def volume(self) -> Filling | None:
        """What the flat facets enclose, or None if they are too many."""
        region = self.region
        if self.boundary is None:
            return None
        if len(region.names) == 1:
            return Filling.of(self._on_a_line(self.boundary))
        skin = self.boundary.skin
        if skin is None:
            return Filling.of([Cells.of(Cells.of_box(region.low, region.high).corners, 1)])
        zones = self.boundary.zones_of(np.arange(len(skin.radii)))
        by_zone = []
        for zone in range(len(region.zones)):
            cells = columns(skin.corners[zones == zone], skin.normals[zones == zone])
            if cells is None:
                return None
            by_zone.append(cells)
        return Filling.of(by_zone)
