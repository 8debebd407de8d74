"""The domain of a problem: its coordinates, its boundary parts and its points."""

import numpy as np

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.lattice import box_points
from gpmpi.geometry.samples import Samples
from gpmpi.parallel.collective import Comm
from gpmpi.problem import Domain, Points


class Region:
    def __init__(self, domain: Domain) -> None:
        self.names = list(domain.box)
        self.low, self.high = np.array(list(domain.box.values()), float).T.copy()
        self.periodic = np.zeros(len(self.names), bool)
        self.parts = [f"{name}_{end}" for name in self.names for end in ("min", "max")]

    @property
    def rounding(self) -> Floats:
        """By coordinate, how far a point may be from where it is meant to be."""
        return 1e-9 * (self.high - self.low) + 4 * np.spacing(np.maximum(abs(self.low), abs(self.high)))

    def contains(self, coordinates: Floats) -> Flags:
        """Tell which points lie in the domain or on its boundary."""
        return ((coordinates >= self.low - self.rounding) & (coordinates <= self.high + self.rounding)).all(axis=1)

    def describe(self, point: Floats) -> str:
        return ", ".join(f"{name} = {x:.6g}" for name, x in zip(self.names, point, strict=True))

    def sample(self, comm: Comm, points: Points) -> Samples:
        """Return this rank's share of the points, in no spatial order. Collective."""
        return box_points(comm, self.low, self.high, self.periodic, points)
