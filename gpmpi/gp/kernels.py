"""Stationary kernels, and the linear functionals whose covariances they give."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpmpi.arrays import Floats


@dataclass(frozen=True, order=True)
class Functional:
    """A constant-coefficient derivative at a point: the sum of c ∂^α over ``terms`` (α, c)."""

    terms: tuple[tuple[tuple[int, ...], float], ...]

    @classmethod
    def derivative(cls, orders: tuple[int, ...]) -> "Functional":
        return cls(((orders, 1.0),))

    @classmethod
    def value(cls, dimension: int) -> "Functional":
        return cls.derivative((0,) * dimension)

    @property
    def order(self) -> int:
        return max(sum(orders) for orders, _ in self.terms)

    def size(self, length: Floats | float, unit: Floats) -> Floats:
        """Return its typical size on a function of size one that varies over ``length`` × ``unit[axis]``."""
        inverse = 1 / np.asarray(length)
        return np.sum(
            [abs(c) / np.prod(unit**orders) * inverse ** sum(orders) for orders, c in self.terms], 0
        )


@dataclass(frozen=True)
class Kernel:
    """The covariance amplitude² · k(s), with r the distance in lengthscales.

    Matérn, ν = p + 1/2: s = √(2ν) r and k is e^(-s) times a polynomial of degree p, with k(0) = 1.
    Gaussian: s = r and k = exp(-s²/2). The nugget η turns a Gram matrix Θ into Θ + η diag(Θ).
    """

    family: Literal["matern", "gaussian"]
    lengthscale: tuple[float, ...]
    nu: float = math.inf
    amplitude: float = 1.0
    nugget: float = 0.0

    @property
    def stretch(self) -> Floats:
        """The factor by coordinate that turns a displacement into one of length s."""
        return (math.sqrt(2 * self.nu) if self.family == "matern" else 1.0) / np.array(
            self.lengthscale
        )

    def admits(self, order: int) -> bool:
        """Tell whether derivatives of this order have finite variance."""
        return order < self.nu
