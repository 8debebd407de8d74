"""What an integral or an extreme runs over. Not collective."""

from typing import NamedTuple

import numpy as np
from sympy import Expr

from gpmpi.arrays import Flags
from gpmpi.geometry.quadrature import Nodes
from gpmpi.geometry.region import Region
from gpmpi.model.model import Model
from gpmpi.model.outputs import is_a_volume


class Site(NamedTuple):
    """Where a reduction is taken: on some ``parts``, or else in the volume, and in some ``zones``.

    On an interface, each part has its own form of the expression, in both its twins.
    """

    of: Expr
    parts: list[int] | None
    zones: list[int]
    forms: dict[int, Expr]

    @classmethod
    def named(cls, model: Model, of: Expr, name: str | None) -> "Site":
        """Return it for a reduction's part. Zones where an unknown has no value are left out."""
        region = model.region
        materials = model.materials
        zones = list(range(len(materials)))
        if name in model.interfaces.facings:
            facings = model.interfaces.facings[str(name)]
            forms = {facing.part: model.interfaces.resolved(of, facing) for facing in facings}
            return cls(of, list(forms), zones, forms)
        parts = None
        if is_a_volume(region, name):
            zones = zones if name is None else materials.zones_in(name)
        elif name in region.groups:
            parts = region.groups[str(name)]
        else:
            listed = region.entries(list(model.problem.boundary))[: region.first_interface]
            default = [k for k, key in enumerate(model.problem.boundary) if key == name]
            parts = [k for k, own in enumerate(listed) if name == "boundary" or own == default]
        return cls(
            of, parts, [z for z in zones if model.is_defined(materials.in_zone([of], z), z)], {}
        )

    def holds(self, region: Region, nodes: Nodes) -> Flags:
        """Tell which nodes are on it. An interface's count once."""
        is_on = np.isin(nodes.zones, self.zones)
        if self.forms:
            is_on &= nodes.zones != region.across(nodes.parts)
        return is_on if self.parts is None else is_on & np.isin(nodes.parts, self.parts)
