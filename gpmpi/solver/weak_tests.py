"""The smooth test functions against which an equation's weak form is held.

They are the softest modes of the Laplacian among polynomials, for a boundary that is held where no
condition gives the flux. Stencils would give that flux, and at a corner badly; and a false source
there does little harm, since it leaves by the boundary.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.quadrature import Nodes
from gpmpi.geometry.region import Region
from gpmpi.parallel.collective import Comm, total

_WATCHED = 2  # Further modes, which are measured and never held.
_PENALTY = 1e7  # On the held boundary, beside 1 for a slope across the bounding box.
_VANISHES = 0.01  # Of a mode's RMS: the most on that boundary, for it to be held.
_DEPENDENT = 1e-11  # Polynomials that the region hardly tells apart, beside the others.
_UNEQUAL = 1.17  # Between the axes' stiffnesses, so that rounding does not order a square's modes.


class Richness(NamedTuple):
    """The polynomials' ``degree``, and how many modes are ``held``, each of which costs a solve."""

    degree: int
    held: int


# By dimension. A bubble on a rectangle has degree 4, and each fin of a heat sink has its own modes.
USUAL = {1: Richness(6, 3), 2: Richness(6, 10), 3: Richness(4, 10)}
RICH = Richness(6, 60)  # In 3-D, for all laws together, where singular edges stay unresolved.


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
    every = itertools.product(range(degree + 1), repeat=dimension)
    powers = np.array([each for each in every if sum(each) <= degree])
    extent = region.high - region.low
    jets = np.ones((1 + dimension, len(coordinates), len(powers)))
    for axis, fractions in enumerate(((coordinates - region.low) / extent).T):
        values, slopes = _along(fractions, degree, bool(region.periodic[axis]))
        for k, jet in enumerate(jets):
            jet *= (slopes / extent[axis] if k == 1 + axis else values)[:, powers[:, axis]]
    return jets


class Modes(NamedTuple):
    """``coefficients`` has a column in the basis for each mode. Some of them may be ``held``."""

    coefficients: Floats
    held: Flags


class Stiffness:
    """The Laplacian on the ``basis`` at the ``nodes`` of a rule for the volume. Collective."""

    def __init__(self, comm: Comm, region: Region, nodes: Nodes, basis: Floats) -> None:
        self._comm = comm
        self._dimension = len(region.names)
        weighted = basis * nodes.weights[:, None] / comm.allreduce(nodes.weights.sum())
        mass, *by_axis = total(comm, weighted.swapaxes(1, 2) @ basis)
        scales = (region.high - region.low) ** 2 * _UNEQUAL ** np.arange(self._dimension)
        sizes, vectors = np.linalg.eigh(mass)
        distinct = sizes > _DEPENDENT * sizes[-1]
        self._normalised = vectors[:, distinct] / np.sqrt(sizes[distinct])
        self._matrix = np.tensordot(scales, by_axis, axes=1)

    def softest(self, on_held_boundary: Floats, held: int) -> Modes:
        """Return so many modes and a few more, given the basis at nodes on the held boundary.

        The nodes count alike, so that a corner to which they are graded counts for much.
        """
        count = max(self._comm.allreduce(len(on_held_boundary)), 1)
        squares = total(self._comm, on_held_boundary.T @ on_held_boundary) / count
        energy = self._normalised.T @ (self._matrix + _PENALTY * squares) @ self._normalised
        modes = self._normalised @ np.linalg.eigh(energy)[1][:, : held + _WATCHED]
        vanishes = np.einsum("im,ij,jm->m", modes, squares, modes) < _VANISHES**2
        return Modes(modes, vanishes & (np.arange(modes.shape[1]) < held))
