"""Gradients at quadrature nodes that obey the divergence theorem. All is collective.

Each node has its own stencil, so their gradients belong to no one function, and near a singular
edge they are biased. The values are far better. So a polynomial is added to each slope, such that

    ∫ p ∂u = ∮ p u n - ∫ u ∂p    for all polynomials p.

This is the variationally consistent integration of Chen, Hillman and Rüter (2013), made global.
"""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.geometry.quadrature import Nodes
from gpmpi.parallel.collective import Comm, total
from gpmpi.solver.weak_tests import orthonormal


class _InAZone:
    """The correction at one zone's nodes, given a basis with its gradients ``inside``."""

    def __init__(
        self, comm: Comm, volume: Nodes, surface: Nodes, inside: Floats, on_surface: Floats
    ) -> None:
        self._comm = comm
        self._inner = len(volume.weights)
        combinations = orthonormal(comm, volume.weights, inside[0])
        inside = inside @ combinations
        size = comm.allreduce(volume.weights.sum()) or 1.0
        self._shares = np.append(volume.weights, np.zeros(len(surface.weights))) / size
        self._polynomials = inside[0]
        self._weighted = inside[0] * self._shares[: self._inner, None]
        outflows = (surface.weights * surface.normals.T)[..., None] * (on_surface @ combinations)
        self._by_parts = np.hstack([-volume.weights[:, None] * inside[1:], outflows]) / size

    def corrected(self, jets: Floats) -> Floats:
        values = jets[..., 0]
        centred = values - total(self._comm, self._shares @ values)  # An offset must not leak in.
        slopes = jets[: self._inner, :, 1:].transpose(2, 0, 1)
        missed = self._by_parts.swapaxes(1, 2) @ centred - self._weighted.T @ slopes
        added = self._polynomials @ total(self._comm, missed)
        jets[: self._inner, :, 1:] += added.transpose(1, 2, 0)
        return jets

    def pulled_back(self, weights: Floats) -> Floats:
        on_slopes = weights[: self._inner, :, 1:].transpose(2, 0, 1)
        moments = total(self._comm, self._polynomials.T @ on_slopes)
        on_values = (self._by_parts @ moments).sum(axis=0)
        on_values -= np.outer(self._shares, total(self._comm, on_values.sum(axis=0)))
        weights[..., 0] += on_values
        weights[: self._inner, :, 1:] -= (self._weighted @ moments).transpose(1, 2, 0)
        return weights


class Consistency:
    """A linear map on jets, of shape (volume nodes and then surface nodes, fields, 1 + d).

    It takes polynomials with their gradients ``inside``, and ``on_surface``. Each of so many
    ``zones`` has its own correction.
    """

    def __init__(
        self,
        comm: Comm,
        volume: Nodes,
        surface: Nodes,
        inside: Floats,
        on_surface: Floats,
        zones: int,
    ) -> None:
        self._zones = []
        for zone in range(zones):
            inner = volume.zones == zone
            outer = surface.zones == zone
            nodes = (volume.subset(inner), surface.subset(outer))
            own = _InAZone(comm, *nodes, inside[:, inner], on_surface[outer])
            self._zones.append((np.flatnonzero(np.append(inner, outer)), own))

    def corrected(self, jets: Floats) -> Floats:
        result = np.empty_like(jets)
        for rows, zone in self._zones:
            result[rows] = zone.corrected(jets[rows])
        return result

    def pulled_back(self, weights: Floats) -> Floats:
        """Return the weights on the jets that equal these ``weights`` on the corrected ones."""
        result = np.empty_like(weights)
        for rows, zone in self._zones:
            result[rows] = zone.pulled_back(weights[rows])
        return result
