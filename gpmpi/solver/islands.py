"""The balance of each stiff inclusion by itself. All is collective.

A copper pin in foam is at one temperature, which the faint flux through the foam decides. Within
the pin that flux is lost in the error of the slopes, so neither least squares nor a test function
that varies there can see it. These tests are 1 on one such *island* and 0 elsewhere. They take the
flux through its shore from the softer side, at the points themselves, where z has it. An elastic
island gets linear tests too, for its rotation.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, Ints
from gpmpi.geometry.lumps import lumps_at
from gpmpi.geometry.quadrature import Nodes
from gpmpi.gp.blocks import ABSENT
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Stencils
from gpmpi.language.symbols import Jet
from gpmpi.model.laws import AtNodes, Laws
from gpmpi.parallel.collective import together, total
from gpmpi.solver.contrasts import stiffnesses
from gpmpi.solver.level import Level
from gpmpi.solver.shares import shares

_STIFF = 30.0  # Times the softest zone. With less, least squares balances a zone well enough.
_MOST_MODES = 400  # Each costs a solve.
_ALONG_A_SHORE = {
    1: 1,
    2: 12,
    3: 24,
}  # By dimension: the points that the flux is interpolated from.
_SHORE_NU = 5.5


def zone_stiffnesses(level: Level, state: State) -> Floats:
    """Return each zone's largest, among the unknowns that diffuse."""
    model = level.model
    diffuses = [model.order(model.equations, [name]) > 1 for name in model.unknowns]
    return (stiffnesses(level, level.tangents(state)) * diffuses * model.lives).max(axis=1)


class _Shore(NamedTuple):
    """The softer twin of each place on an interface, and the zone ``across`` from it.

    ``jets`` says where in z its unknowns' values and slopes are, or is ABSENT.
    """

    points: Ints
    normals: Floats
    across: Ints
    jets: Indices

    @classmethod
    def of(cls, level: Level, ranks: Ints) -> "_Shore":
        dimension = level.model.dimension
        found = []
        for group, index in zip(level.groups, level.indices, strict=True):
            zones = group.rule.zones
            if len(zones) != 2 or (group.normals.shape[1] > 1 and dimension > 1):
                continue
            soft = int(ranks[zones[1]] < ranks[zones[0]])
            jets = np.full((len(index), len(level.model.unknowns), 1 + dimension), ABSENT, np.int32)
            for column, (k, functional, symbol, twin) in zip(
                index.T, group.rule.variables, strict=True
            ):
                if twin == soft and functional.order < 2:
                    jet = Jet.of(symbol)
                    assert jet is not None
                    jets[:, k, np.argmax([not functional.order, *jet.orders[:dimension]])] = column
            normals = group.normals[:, 0] * (-1 if soft else 1)
            across = np.full(len(index), zones[1 - soft])
            found.append(
                (
                    group.points + soft,
                    normals,
                    across,
                    jets.reshape(len(index), jets.shape[1] * jets.shape[2]),
                )
            )
        return cls._make(np.concatenate(column) for column in zip(*found, strict=True))


class Islands:
    """The tests for the zones with high ``stiffnesses``, by a quadrature's nodes.

    ``inner`` goes with the sources and fluxes, shape (1 + d, volume nodes, modes), and ``outer``
    with the outflows, shape (surface nodes, modes). A law's mode is ``held`` unless the island has
    a node that ``is_open``, shape (surface nodes, laws).
    """

    def __init__(
        self, level: Level, volume: Nodes, surface: Nodes, stiffnesses: Floats, is_open: Flags
    ) -> None:
        self._level = level
        ranks = np.argsort(np.argsort(stiffnesses, kind="stable"))
        self._shore = shore = _Shore.of(level, ranks)
        shared = np.flatnonzero(surface.parts >= level.model.region.first_interface)
        mirror = np.arange(len(surface.parts))
        mirror[shared] = np.roll(shared, len(shared) // 2)
        is_softer = ranks[surface.zones] < ranks[surface.zones[mirror]]
        nodes = Nodes.joined([volume, surface])
        is_stiff = stiffnesses > _STIFF
        members = list(self._members(nodes, [k for k in np.argsort(ranks).tolist() if is_stiff[k]]))
        # The flux is known at neither of these.
        is_avoided = is_open.any(axis=1) | (is_softer & ~is_stiff[surface.zones[mirror]])
        by_island = np.column_stack([is_own for is_own, _ in members])
        spread = shares(level, nodes, by_island, surface.coordinates[is_avoided])
        modes = np.concatenate(
            [self._modes(nodes, is_own, spread[..., k]) for k, is_own in enumerate(by_island.T)],
            axis=2,
        )
        inside, (own, *_) = np.split(modes, [len(volume.zones)], axis=1)
        # The outflows are those of both sides together. The softer side makes up the difference.
        of_the_stiffer = np.where(is_softer[:, None], own[mirror], own)
        differences = (own - of_the_stiffer) * surface.weights[:, None]
        self._weights = np.zeros((len(shore.points), modes.shape[2]))
        for is_own, is_ashore in members:
            facing = is_softer & is_own[len(volume.zones) :][mirror]
            self._weights += self._at_the_points(
                is_ashore, surface.subset(facing), differences[facing]
            )
        inside[1:] *= -1
        self.inner = inside * volume.weights[:, None]
        self.outer = of_the_stiffer * surface.weights[:, None]
        self.held = total(level.comm, is_open.T @ np.abs(of_the_stiffer)) == 0

    @classmethod
    def of(
        cls, level: Level, volume: Nodes, surface: Nodes, state: State, is_open: Flags
    ) -> "Islands | None":
        """Return None unless some mode can be held."""
        if not level.model.region.interfaces:
            return None
        by_zone = zone_stiffnesses(level, state)
        found = cls(level, volume, surface, by_zone, is_open) if by_zone.max() > _STIFF else None
        return found if found and found.held.any() else None

    @property
    def _count(self) -> int:
        """The modes of one island."""
        model = self._level.model
        return 1 + model.dimension * bool(model.vectors)

    def _members(self, nodes: Nodes, zones: list[int]) -> Iterator[tuple[Flags, Flags]]:
        """Yield for each island which nodes are in it, and which points of the shore face it."""
        level = self._level
        places = np.concatenate([nodes.coordinates, level.cloud.coordinates[self._shore.points]])
        for zone in zones:
            is_in_zone = np.append(nodes.zones, self._shore.across) == zone
            lump = np.full(len(places), -1)
            body = level.model.region.zones.bodies[zone].body
            lump[is_in_zone], lumps = lumps_at(body, places[is_in_zone])
            for k in range(min(lumps, _MOST_MODES // self._count // len(zones))):
                yield lump[: len(nodes.zones)] == k, lump[len(nodes.zones) :] == k

    def _modes(self, nodes: Nodes, is_own: Flags, share: Floats) -> Floats:
        """Return an island's modes with their gradients: shape (1 + d, nodes, modes)."""
        level = self._level
        dimension = level.model.dimension
        side = level.cloud.metric.side
        places = nodes.coordinates[is_own]
        sums = total(level.comm, np.append(places.sum(axis=0), len(places)))
        offsets = (nodes.coordinates - sums[:-1] / max(sums[-1], 1)) / side
        rigid = np.column_stack([np.ones(len(offsets)), offsets])[:, : self._count]
        modes = share[..., None] * rigid
        modes[1:] += share[0, :, None] * np.eye(dimension, self._count, 1)[:, None] / side
        return modes

    def _at_the_points(self, is_ashore: Flags, nodes: Nodes, weights: Floats) -> Floats:
        """Return the weights at one island's shore that do what these do at the nodes there."""
        level = self._level
        dimension = level.model.dimension
        on_points = np.zeros((len(level.cloud), weights.shape[1]))
        keep = np.isin(np.arange(len(level.cloud)), self._shore.points[is_ashore])
        cloud = level.cloud.subset(keep)
        if cloud.count:
            stencils = Stencils(cloud, nodes.coordinates, _ALONG_A_SHORE[dimension], nodes.zones)
            kernel = Kernel("matern", tuple(2 * cloud.metric.side * cloud.metric.unit), _SHORE_NU)
            value = (Functional.value(dimension),)
            columns = np.arange(len(stencils.ghosts), dtype=np.int32)[:, None]
            with together(level.comm):
                matrix, _ = stencils.weights(kernel, value, columns, value, len(columns))
            on_points[keep] = stencils.ghosts.collect(np.ascontiguousarray(matrix.T @ weights))
        return on_points[self._shore.points]

    def shore_fluxes(self, laws: Laws, state: State, time: float | None) -> Floats:
        """Return each law's flux · n there, with its slopes: shape (points, laws, 1 + slopes)."""
        level = self._level
        points, normals, _, jets = self._shore
        cloud = level.cloud
        nodes = Nodes.inside(
            cloud.coordinates[points], np.ones(len(points)), cloud.own_zones[points]
        )
        pasts = np.zeros(
            (len(points), len(level.model.evolution.levels) if level.model.evolution else 0)
        )
        at = AtNodes(np.append(state.entries, 0.0)[jets], state.constants, time, 0.0, pasts)
        with together(level.comm):
            return np.einsum("plds,pd->pls", laws.inside(nodes, at)[:, :, 1:], normals)

    def sums(self, fluxes: Floats) -> Floats:
        """Return the shore's part of the weak forms, given (points, laws): shape (laws, modes)."""
        return total(self._level.comm, fluxes.T @ self._weights)

    def slopes(self, fluxes: Floats, mode: int) -> tuple[Floats, Floats]:
        """Return this rank's of one such sum, in z and in the constants, given a law's fluxes."""
        jets = self._shore.jets
        slopes = fluxes[:, 1:] * self._weights[:, [mode]]
        on_entries = np.zeros(self._level.layout.size + 1)  # The last takes what is absent.
        on_entries[jets] = slopes[:, : jets.shape[1]]
        return on_entries[:-1], slopes[:, jets.shape[1] :].sum(axis=0)
