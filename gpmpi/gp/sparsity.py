"""The factor's pattern: which points each column reads, and which columns share one factorisation."""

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


@dataclass(frozen=True)
class Pattern:
    """A column reads the ``neighbours`` nearest earlier points, or all within ``rho`` times its scale.

    Up to about ``supernode`` nearby columns of like scale read the union of their sets. With
    ``values_first``, derivatives follow all the values and read from every point, at the finest scale.
    """

    neighbours: int | None = None
    rho: float | None = None
    supernode: int = 1
    values_first: bool = False

    def most(self, dimension: int) -> int:
        """Return a bound on the points in one column's set, from how densely separated points can pack."""
        return self.neighbours or math.ceil(
            _ball_volume(dimension) * ((self.rho or 0) + 1) ** dimension * 1.5
        )

    def typical(self, dimension: int) -> int:
        return self.neighbours or math.ceil(_ball_volume(dimension) * (self.rho or 0) ** dimension)


def _ball_volume(dimension: int) -> float:
    return math.pi ** (dimension / 2) / math.gamma(dimension / 2 + 1)


class Supernodes(NamedTuple):
    """Supernode k lists ``sites[starts[k]:starts[k + 1]]`` in max-min order, its own columns ``wanted``."""

    starts: Ints
    sites: Indices
    wanted: Flags
    halo: Ghosts
    radius: Floats  # Of each local point's own set.


def local_spacing(cloud: Cloud) -> Floats:
    """Return each point's distance to its 2d-th neighbour, which on a grid is the step. Collective."""
    radius = nearest_visible(cloud, cloud.points, 2 * cloud.points.shape[1] + 1).radius
    return np.where(radius > 0, radius, cloud.metric.side)


def _cells(cloud: Cloud, scale: Floats, size: int) -> Ints:
    """Label points by level of scale and by a box of the curve that holds about ``size`` of that level."""
    curve = cloud.metric.curve
    with np.errstate(divide="ignore"):
        level = np.clip(
            -curve.dimension * np.log2(scale / curve.side) + 0.01, 0, curve.bits
        ).astype(np.int64)
    bits = np.maximum(level - round(math.log2(size)), 0)
    return (1 << bits) | (cloud.keys >> (curve.bits - bits))


def _strays(cloud: Cloud, cells: Ints) -> tuple[Ints, Ints]:
    """Return other ranks' points that share a cell with ours, and their cells.

    A cell is a stretch of the curve, so only those that hold a rank's first or last point can be shared.
    """
    bits = cloud.metric.curve.bits
    ends = [
        (1 << k) | (key >> (bits - k))
        for key in (*cloud.keys[:1], *cloud.keys[-1:])
        for k in range(bits + 1)
    ]
    edge = np.flatnonzero(np.isin(cells, ends))
    offered = cloud.comm.allgather((cloud.start + edge, cells[edge]))
    offered[cloud.comm.rank] = (edge[:0], edge[:0])
    indices, labels = (np.concatenate(column) for column in zip(*offered, strict=True))
    shared = np.isin(labels, cells[edge])
    return indices[shared], labels[shared]


@jit
def _unite(
    groups: Ints, members: Ints, own: Indices, lists: Ints, found: Indices, place: Ints, local: int
) -> tuple[Ints, Indices, Flags]:
    """Join the neighbour lists of each group's members with the members, in order of ``place``."""
    offsets = np.zeros(len(groups), np.int64)
    sites, wanted = (
        np.empty(len(found) + len(own), np.int32),
        np.zeros(len(found) + len(own), np.bool_),
    )
    seen, member_of = np.full(len(place), -1, np.int32), np.full(len(place), -1, np.int32)
    pool, places = np.empty(len(place), np.int32), np.empty(len(place), np.int32)
    for group in range(len(groups) - 1):
        count = 0
        for member in members[groups[group] : groups[group + 1]]:
            member_of[own[member]] = group
            for k in range(lists[member], lists[member + 1] + 1):
                site = found[k] if k < lists[member + 1] else own[member]
                if seen[site] != group:
                    seen[site], pool[count], places[count] = group, site, place[site]
                    count += 1
        for a in range(count):
            at = offsets[group]
            for b in range(count):
                at += places[b] < places[a]
            sites[at], wanted[at] = pool[a], member_of[pool[a]] == group and pool[a] < local
        offsets[group + 1] = offsets[group] + count
    return offsets, sites[: offsets[-1]], wanted[: offsets[-1]]


def _across_gaps(cloud: Cloud, nodes: Supernodes, groups: Ints, members: Indices) -> Flags:
    """Tell which supernodes hold a point that a gap hides from one of their ``members``, given as sites."""
    points, sizes, count = nodes.halo.extend(cloud.points), np.diff(nodes.starts), len(groups) - 1
    node = np.repeat(np.arange(count), sizes)
    centres, reach = points[nodes.sites[nodes.starts[1:] - 1]], np.zeros(count)
    np.maximum.at(reach, node, np.linalg.norm(points[nodes.sites] - centres[node], axis=1))
    node = np.repeat(np.arange(count), np.diff(groups))
    tested = np.flatnonzero(near_a_gap(cloud.metric, centres, reach)[node])
    member, ends = np.repeat(tested, sizes[node[tested]]), starts(sizes[node[tested]])
    entry = nodes.starts[node[member]] + np.arange(ends[-1]) - np.repeat(ends[:-1], np.diff(ends))
    blocked = hidden(cloud.metric, points[members[member]], points[nodes.sites[entry]])
    return np.bincount(node[member[blocked]], minlength=count) > 0


def supernodes(
    cloud: Cloud, ordering: Ordering, spacing: Floats, pattern: Pattern, finest: bool = False
) -> Supernodes:
    """Return the supernodes that hold this rank's columns; they do not depend on the partition. Collective.

    ``finest`` gives those of the derivatives under the values-first ordering.
    """
    # A point's scale is tiny beside a very close neighbour, so the spacing puts a floor under it.
    scale = spacing if finest else np.maximum(ordering.scale, spacing / 2)
    indices = cloud.start + np.arange(len(cloud))
    points, before, cells = cloud.points, ordering.place, indices
    if pattern.supernode > 1:
        cells = _cells(cloud, scale, pattern.supernode)
        strays, labels = _strays(cloud, cells)
        halo = cloud.ghosts(strays)
        rows = np.concatenate([np.arange(len(cloud)), halo.sites])
        points, before, scale = (halo.extend(array)[rows] for array in (points, before, scale))
        indices, cells = np.concatenate([indices, strays]), np.concatenate([cells, labels])
    # The margin keeps a grid's points at exactly rho scales from falling either way by rounding.
    radius = np.inf if pattern.rho is None else pattern.rho * scale * (1 + 1e-9)
    count = min(pattern.most(cloud.points.shape[1]) + finest, cloud.count)

    def search(rows: Ints | slice, count: int) -> Neighbours:
        earlier = None if finest else (ordering.place, before[rows])
        return nearest_visible(
            cloud, points[rows], count, np.broadcast_to(radius, len(points))[rows], earlier
        )

    def unite(
        cells: Ints, lists: Ints, found: Indices, radius: Floats
    ) -> tuple[Supernodes, Ints, Ints, Indices]:
        halo = cloud.ghosts(np.concatenate([indices.astype(np.int32), found]))
        own, others = halo.sites[: len(indices)], halo.sites[len(indices) :]
        groups, members = (
            starts(np.unique(cells, return_counts=True)[1]),
            np.argsort(cells, kind="stable"),
        )
        united = _unite(
            groups, members, own, lists, others, halo.extend(ordering.place), len(cloud)
        )
        return Supernodes(*united, halo, radius[: len(cloud)]), groups, members, own[members]

    found = search(slice(None), count)
    nodes, groups, members, sites = unite(cells, *found)
    if cloud.metric.barrier is None or pattern.supernode == 1:
        return nodes
    # A supernode that straddles a gap is taken apart, and its columns get more neighbours to make up for it.
    alone = np.sort(members[np.repeat(_across_gaps(cloud, nodes, groups, sites), np.diff(groups))])
    if not anywhere(cloud.comm, len(alone) > 0):
        return nodes
    cells = cells.copy()
    cells[alone] = -1 - indices[alone]
    return unite(cells, *found.replaced(alone, search(alone, min(2 * count, cloud.count))))[0]
