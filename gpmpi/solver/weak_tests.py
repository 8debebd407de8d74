"""The smooth test functions against which an equation's weak form is held.

They are the polynomials of lowest degree that vanish where no condition gives the flux. Stencils
would give that flux, and at a corner badly; and a false source there does little harm, since it
leaves by the boundary. A slender body's bending is a polynomial too, and no near one would do.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.cells import powers_up_to
from gpmpi.geometry.quadrature import Nodes
from gpmpi.geometry.region import Region
from gpmpi.parallel.collective import Comm, total

_WATCHED = 2  # Further modes, which are measured and never held.
_VANISHES = 3e-3  # Of a mode's RMS: the most on the held boundary.
_DEPENDENT = 1e-11  # Polynomials that the region hardly tells apart, beside the others.
_COST_OF_A_DEGREE = 30.0  # A mode has only about the inverse of this share of higher degrees.
_UNEQUAL = 0.03  # Between the axes' degrees, so that rounding does not order a square's modes.


class Richness(NamedTuple):
    """The polynomials' ``degree``, and how many modes are ``held``, each of which costs a solve."""

    degree: int
    held: int


# By dimension. A bubble on a rectangle has degree 4, and each fin of a heat sink has its own modes.
USUAL = {1: Richness(6, 3), 2: Richness(6, 10), 3: Richness(4, 10)}
# In 3-D, where singular edges stay unresolved. Several laws divide the modes by their number
# squared, since each solve costs more too.
RICH = Richness(8, 180)


def _along(fractions: Floats, degree: int, periodic: bool) -> tuple[Floats, Floats]:
    """Return a basis on [0, 1] and its slopes, each of shape (points, degree + 1)."""
    if not periodic:
        values = np.asarray(legendre.legvander(2 * fractions - 1, degree), float)
        return values, 2 * values[:, :-1] @ legendre.legder(np.eye(degree + 1))
    number = np.arange(degree + 1)
    wavenumbers = 2 * np.pi * ((number + 1) // 2)
    phases = np.outer(fractions, wavenumbers) - np.pi / 2 * (number % 2)
    return np.cos(phases), -wavenumbers * np.sin(phases)


def polynomials(region: Region, coordinates: Floats, degree: int) -> Floats:
    """Return the basis and its gradient, shape (1 + d, points, functions). Not collective.

    Along a periodic axis it has waves in place of polynomials.
    """
    dimension = len(region.names)
    powers = powers_up_to(degree, dimension)
    extent = region.high - region.low
    jets = np.ones((1 + dimension, len(coordinates), len(powers)))
    for axis, fractions in enumerate(((coordinates - region.low) / extent).T):
        values, slopes = _along(fractions, degree, bool(region.periodic[axis]))
        for k, jet in enumerate(jets):
            jet *= (slopes / extent[axis] if k == 1 + axis else values)[:, powers[:, axis]]
    return jets


class Modes(NamedTuple):
    """``coefficients`` has a column in the basis for each mode.

    Those that vanish where they should are ``telling``, and some of these may be ``held``.
    """

    coefficients: Floats
    telling: Flags
    held: Flags


def orthonormal(comm: Comm, weights: Floats, basis: Floats) -> Floats:
    """Return the combinations of a basis that are so in the mean over some nodes. Collective."""
    weighted = basis * weights[:, None] / (comm.allreduce(weights.sum()) or 1.0)
    sizes, vectors = np.linalg.eigh(total(comm, weighted.T @ basis))
    distinct = sizes > _DEPENDENT * sizes[-1]
    return vectors[:, distinct] / np.sqrt(sizes[distinct])


class Span:
    """The polynomials that a region tells apart, given the ``basis`` at its nodes. Collective."""

    def __init__(self, comm: Comm, nodes: Nodes, basis: Floats, degree: int) -> None:
        self._comm = comm
        self.orthonormal = orthonormal(comm, nodes.weights, basis)
        dimension = nodes.coordinates.shape[1]
        graded = powers_up_to(degree, dimension) @ (1 + _UNEQUAL * np.arange(dimension))
        self._costs = _COST_OF_A_DEGREE**graded

    def lowest(self, on_held_boundary: Floats, held: int) -> Modes:
        """Return so many modes and a few more, given the basis at nodes on the held boundary.

        The nodes count alike, so that a corner to which they are graded counts for much.
        """
        count = max(self._comm.allreduce(len(on_held_boundary)), 1)
        on_boundary = on_held_boundary @ self.orthonormal
        squares, vectors = np.linalg.eigh(total(self._comm, on_boundary.T @ on_boundary) / count)
        modes = self.orthonormal @ vectors
        vanishes = squares < _VANISHES**2
        if vanishes.any():
            dearest_first = np.linalg.svd(self._costs[:, None] * modes[:, vanishes])[2]
            modes[:, vanishes] @= dearest_first[::-1].T
        is_held = vanishes & (np.arange(len(squares)) < held)
        kept = slice(held + _WATCHED)
        return Modes(modes[:, kept], vanishes[kept], is_held[kept])
