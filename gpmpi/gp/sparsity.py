"""The factor's pattern: which points each column reads, and which columns share a factorisation."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, Ints, starts
from gpmpi.compiled import jit
from gpmpi.parallel.collective import anywhere
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import Neighbours
from gpmpi.spatial.ordering import Ordering
from gpmpi.spatial.visibility import hidden, near_a_gap, nearest_visible

_PACKING = 1.5  # The most points in a ball, times their separation^d, over its volume.
_OFF_THE_GRID = 0.01  # Keeps the scales of a grid, which are powers of two, off a level's edge.
_MARGIN = 1e-9  # Keeps a grid's points at exactly rho scales from falling either way by rounding.


@dataclass(frozen=True)
class Pattern:
    """A column reads the ``neighbours`` nearest earlier points, or all within ``rho`` scales.

    Up to about ``supernode`` nearby columns of like scale read the union of their sets. With
    ``values_first``, derivatives follow all the values and read from every point, at the finest
    scale.
    """

    neighbours: int | None = None
    rho: float | None = None
    supernode: int = 1
    values_first: bool = False

    def most(self, dimension: int) -> int:
        """Return a bound on the points in one column's set."""
        radius = (self.rho or 0) + 1
        return self.neighbours or math.ceil(_ball_volume(dimension) * radius**dimension * _PACKING)

    def typical(self, dimension: int) -> int:
        """Return the usual number of points in one column's set."""
        return self.neighbours or math.ceil(_ball_volume(dimension) * (self.rho or 0) ** dimension)


def _ball_volume(dimension: int) -> float:
    return math.pi ** (dimension / 2) / math.gamma(dimension / 2 + 1)


class Supernodes(NamedTuple):
    """Supernode k lists ``sites[starts[k]:starts[k + 1]]`` in max-min order.

    Those whose columns it makes are ``wanted``.
    """

    starts: Ints
    sites: Indices
    wanted: Flags
    ghosts: Ghosts
    radius: Floats  # Of each local point's own set.
    owners: Ints  # The supernode that makes each local point's columns.


class Sparsity(NamedTuple):
    """A pattern on a cloud. It serves every factor there, whatever is measured."""

    cloud: Cloud
    nodes: Supernodes
    finest: Supernodes | None  # Those of the derivatives, under the values-first ordering.

    @classmethod
    def of(cls, cloud: Cloud, ordering: Ordering, spacing: Floats, pattern: Pattern) -> "Sparsity":
        """Find the supernodes of this rank's columns, alike on any partition. Collective."""
        # A point's scale is tiny beside a very close neighbour, so the spacing is a floor under it.
        scale = np.maximum(ordering.scale, spacing / 2)
        nodes = _supernodes(cloud, ordering.place, scale, pattern, earlier_only=True)
        if not pattern.values_first:
            return cls(cloud, nodes, None)
        finest = _supernodes(cloud, ordering.place, spacing, pattern, earlier_only=False)
        return cls(cloud, nodes, finest)


def local_spacing(cloud: Cloud) -> Floats:
    """Return each point's distance to its 2d-th neighbour: on a grid, the step. Collective."""
    count = 2 * cloud.points.shape[1] + 1
    radius = nearest_visible(cloud, cloud.points, count, zones=cloud.zones).radius
    return np.where(radius > 0, radius, cloud.metric.side)


def _cells(cloud: Cloud, scale: Floats, size: int) -> Ints:
    """Label points by level of scale, and by a box of the curve with about ``size`` of those."""
    curve = cloud.metric.curve
    with np.errstate(divide="ignore"):
        level = -curve.dimension * np.log2(scale / curve.side) + _OFF_THE_GRID
    level = np.clip(level, 0, curve.bits).astype(np.int64)
    bits = np.maximum(level - round(math.log2(size)), 0)
    return (1 << bits) | (cloud.keys >> (curve.bits - bits))


def _strays(cloud: Cloud, cells: Ints) -> tuple[Ints, Ints]:
    """Return other ranks' points that share a cell with ours, and their cells.

    A cell is a stretch of the curve, so it is shared only if it holds a rank's first or last point.
    """
    bits = cloud.metric.curve.bits
    keys = (*cloud.keys[:1], *cloud.keys[-1:])
    ends = [(1 << k) | (key >> (bits - k)) for key in keys for k in range(bits + 1)]
    edge = np.flatnonzero(np.isin(cells, ends))
    offered = cloud.comm.allgather((cloud.start + edge, cells[edge]))
    offered[cloud.comm.rank] = (edge[:0], edge[:0])
    indices, labels = (np.concatenate(column) for column in zip(*offered, strict=True))
    shared = np.isin(labels, cells[edge])
    return indices[shared], labels[shared]


class _Cells(NamedTuple):
    """Cell k holds the points ``members[starts[k]:starts[k + 1]]``, whose sites are ``own``."""

    starts: Ints
    members: Ints
    own: Indices


@jit
def _unite(
    cells: _Cells, lists: Ints, found: Indices, place: Ints, owners: Ints
) -> tuple[Ints, Indices, Flags]:
    """Join the neighbour lists of each cell's members with the members, in order of ``place``."""
    offsets = np.zeros(len(cells.starts), np.int64)
    sites = np.empty(len(found) + len(cells.own), np.int32)
    wanted = np.zeros(len(sites), np.bool_)
    seen = np.full(len(place), -1, np.int32)
    pool = np.empty(len(place), np.int32)
    places = np.empty(len(place), np.int32)
    for cell in range(len(cells.starts) - 1):
        count = 0
        for member in cells.members[cells.starts[cell] : cells.starts[cell + 1]]:
            if cells.own[member] < len(owners):
                owners[cells.own[member]] = cell
            for k in range(lists[member], lists[member + 1] + 1):
                site = found[k] if k < lists[member + 1] else cells.own[member]
                if seen[site] != cell:
                    seen[site] = cell
                    pool[count] = site
                    places[count] = place[site]
                    count += 1
        for a in range(count):
            at = offsets[cell]
            for b in range(count):
                at += places[b] < places[a]
            sites[at] = pool[a]
            wanted[at] = pool[a] < len(owners) and owners[pool[a]] == cell
        offsets[cell + 1] = offsets[cell] + count
    return offsets, sites[: offsets[-1]], wanted[: offsets[-1]]


def _united(
    cloud: Cloud, place: Ints, indices: Ints, labels: Ints, found: Neighbours
) -> tuple[Supernodes, _Cells]:
    """Return a supernode for each label, given the neighbours of the points at ``indices``."""
    ghosts = cloud.ghosts(np.concatenate([indices.astype(np.int32), found.indices]))
    own, neighbours = np.split(ghosts.sites, [len(indices)])
    sizes = np.unique(labels, return_counts=True)[1]
    cells = _Cells(starts(sizes), np.argsort(labels, kind="stable"), own)
    owners = np.full(len(cloud), -1)
    lists = _unite(cells, found.starts, neighbours, ghosts.extend(place), owners)
    return Supernodes(*lists, ghosts, found.radius[: len(cloud)], owners), cells


def _across_gaps(cloud: Cloud, nodes: Supernodes, cells: _Cells) -> Flags:
    """Tell which supernodes hold a point that a gap hides from one of their members."""
    points = nodes.ghosts.extend(cloud.points)
    sizes = np.diff(nodes.starts)
    count = len(sizes)
    centres = points[nodes.sites[nodes.starts[1:] - 1]]
    node_of_site = np.repeat(np.arange(count), sizes)
    distances = np.linalg.norm(points[nodes.sites] - centres[node_of_site], axis=1)
    reach = np.zeros(count)
    np.maximum.at(reach, node_of_site, distances)

    # Pair each member near a gap with every site of its supernode.
    node = np.repeat(np.arange(count), np.diff(cells.starts))
    zones = (
        None
        if cloud.zones is None
        else nodes.ghosts.extend(cloud.zones)[nodes.sites[nodes.starts[:-1]]]
    )
    tested = np.flatnonzero(near_a_gap(cloud.metric, centres, reach, zones)[node])
    pairs = sizes[node[tested]]
    member = np.repeat(tested, pairs)
    within = np.arange(len(member)) - np.repeat(starts(pairs)[:-1], pairs)
    others = nodes.sites[nodes.starts[node[member]] + within]
    zones = None if zones is None else zones[node[member]]
    blocked = hidden(cloud.metric, points[cells.own[cells.members[member]]], points[others], zones)
    return np.bincount(node[member[blocked]], minlength=count) > 0


def _supernodes(
    cloud: Cloud, place: Ints, scale: Floats, pattern: Pattern, earlier_only: bool
) -> Supernodes:
    indices = labels = cloud.start + np.arange(len(cloud))
    points = cloud.points
    before = place
    zones = cloud.zones
    if pattern.supernode > 1:
        labels = _cells(cloud, scale, pattern.supernode)
        strays, their_labels = _strays(cloud, labels)
        ghosts = cloud.ghosts(strays)
        rows = np.concatenate([np.arange(len(cloud)), ghosts.sites])
        points, before, scale = (ghosts.extend(array)[rows] for array in (points, place, scale))
        indices = np.concatenate([indices, strays])
        labels = np.concatenate([labels, their_labels])
        if zones is not None:
            zones = ghosts.extend(zones)[rows]
            labels = np.unique(labels, return_inverse=True)[1] * (zones.max(initial=0) + 1) + zones
    radius = (pattern.rho or np.inf) * scale * (1 + _MARGIN)
    itself = 0 if earlier_only else 1
    count = min(pattern.most(cloud.points.shape[1]) + itself, cloud.count)

    def search(rows: Ints | slice, count: int) -> Neighbours:
        earlier = (place, before[rows]) if earlier_only else None
        own = None if zones is None else zones[rows]
        return nearest_visible(cloud, points[rows], count, radius[rows], earlier, own)

    found = search(slice(None), count)
    nodes, cells = _united(cloud, place, indices, labels, found)
    if cloud.metric.barrier is None or pattern.supernode == 1:
        return nodes

    # A supernode that straddles a gap is taken apart. Its columns get more neighbours instead.
    straddling = np.repeat(_across_gaps(cloud, nodes, cells), np.diff(cells.starts))
    alone = np.sort(cells.members[straddling])
    if not anywhere(cloud.comm, len(alone) > 0):
        return nodes
    labels[alone] = -1 - indices[alone]
    found = found.replaced(alone, search(alone, min(2 * count, cloud.count)))
    return _united(cloud, place, indices, labels, found)[0]
