"""Stationary kernels, and the linear functionals whose covariances they give."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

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

    @property
    def rank(self) -> tuple[int, "Functional"]:
        """What functionals are sorted by: the value first, and then by rising order."""
        return self.order, self

    def size(self, length: Floats | float, unit: Floats) -> Floats:
        """Return its typical size on a function of size 1 that varies over length × unit[axis]."""
        inverse = 1 / np.asarray(length)
        sizes = [
            abs(c) / np.prod(unit**orders) * inverse ** sum(orders) for orders, c in self.terms
        ]
        return np.sum(sizes, axis=0)


class Term(NamedTuple):
    """A functional of one field.

    It is multiplied by column ``coefficient`` of a table that has a row for each point, if any.
    """

    field: int
    functional: Functional
    coefficient: int | None = None


# A sum of terms, which may span fields. A linearised equation is one.
type Combination = tuple[Term, ...]


def plain(functionals: tuple[Functional, ...]) -> tuple[Combination, ...]:
    """Return each functional of a single field as a combination of its own."""
    return tuple((Term(0, functional),) for functional in functionals)


@dataclass(frozen=True)
class Kernel:
    """The covariance amplitude² · k(s), with r the distance in lengthscales.

    Matérn, ν = p + 1/2: s = √(2ν) r, and k is e^(-s) times a polynomial of degree p; k(0) = 1.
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

    @property
    def shape(self) -> "Kernel":
        """The kernel with amplitude 1. Kernels of one shape have the same regression weights."""
        return replace(self, amplitude=1.0)

    def admits(self, order: int) -> bool:
        """Tell whether derivatives of this order have finite variance."""
        return order < self.nu
