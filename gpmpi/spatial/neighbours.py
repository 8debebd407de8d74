"""Exact nearest-neighbour search across ranks.

A rank searches its own points first. That bounds each ball, and only balls that reach another
rank's boxes are sent on, so halos are wide at coarse scales and thin at fine ones.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import jit
from gpmpi.parallel.collective import Route
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.tree import STACK, Tree, box_separation, node_minima, separation

_CHUNK = 1 << 21  # Entries of scratch space for one call of the compiled search.


class Neighbours(NamedTuple):
    """Query i has the points with global ``indices[starts[i]:starts[i + 1]]``, nearest first."""

    starts: Ints
    indices: Indices
    radius: Floats  # Distance to the last of them.

    @property
    def queries(self) -> Ints:
        """The query that each entry answers."""
        return np.repeat(np.arange(len(self.radius)), np.diff(self.starts))

    def replaced(self, which: Ints, answers: "Neighbours") -> "Neighbours":
        """Return these lists with other ``answers`` to the queries ``which``."""
        queries = self.queries
        kept = ~np.isin(queries, which)
        queries = np.concatenate([queries[kept], which[answers.queries]])
        indices = np.concatenate([self.indices[kept], answers.indices])
        radius = self.radius.copy()
        radius[which] = answers.radius
        sizes = np.bincount(queries, minlength=len(radius))
        return Neighbours(starts(sizes), indices[np.argsort(queries, kind="stable")], radius)


@jit
def _search(
    tree: Tree,
    points: Floats,
    place: Floats,
    earliest: Floats,
    queries: Floats,
    before: Floats,
    zones: Floats,
    bounds: Floats,
    count: int,
) -> tuple[Ints, Indices, Floats]:
    """Return the sizes of the lists, and their indices and squared distances end to end.

    Query q sees the points within the squared distance bounds[q] whose ``place`` is below
    before[q]. ``earliest`` is the least place in each node. If ``place`` has further columns, they
    hold a point's zone and its negative, and the query sees only those of zones[q].
    """
    sizes = np.zeros(len(queries), np.int64)
    indices = np.empty(len(queries) * count, np.int32)
    squares = np.empty(len(queries) * count)
    nodes = np.empty(STACK, np.int64)
    gaps = np.empty(STACK)
    low, high, first, leaves, period = tree.low, tree.high, tree.first, tree.leaves, tree.period
    is_zoned = place.shape[1] > 1
    base = 0  # The query's list runs from base to end, nearest first.
    for q in range(len(queries)):
        bound = bounds[q]
        end = base
        nodes[0], gaps[0] = 1, 0.0
        top = 1
        while top:
            top -= 1
            node = nodes[top]
            if gaps[top] > bound or earliest[node, 0] >= before[q]:
                continue
            if is_zoned and not earliest[node, 1] <= zones[q] <= -earliest[node, 2]:
                continue
            if node < leaves:
                left = box_separation(low, high, 2 * node, queries, q, period)
                right = box_separation(low, high, 2 * node + 1, queries, q, period)
                # The nearer child goes on top.
                nodes[top], nodes[top + 1] = 2 * node + (left <= right), 2 * node + (left > right)
                gaps[top], gaps[top + 1] = max(left, right), min(left, right)
                top += 2
                continue
            for i in range(first[node - leaves], first[node - leaves + 1]):
                square = separation(points, i, queries, q, period)
                if (square > bound) | (place[i, 0] >= before[q]):
                    continue
                if is_zoned and place[i, 1] != zones[q]:
                    continue
                if end < base + count:
                    end += 1
                elif square == bound and i > indices[end - 1]:
                    continue
                at = end - 1
                while at > base and (
                    squares[at - 1] > square or (squares[at - 1] == square and indices[at - 1] > i)
                ):
                    squares[at], indices[at] = squares[at - 1], indices[at - 1]
                    at -= 1
                squares[at], indices[at] = square, i
                if end == base + count:
                    bound = squares[end - 1]
        sizes[q] = end - base
        base = end
    return sizes, indices[:base].copy(), squares[:base].copy()


def _local(
    cloud: Cloud, place: Floats, earliest: Floats, queries: Floats, count: int
) -> tuple[Ints, Indices, Floats]:
    """Search this rank's points; a query is a place, a zone, ``before`` and a squared radius."""
    parts = []
    for chunk in np.array_split(queries, 1 + len(queries) * count // _CHUNK):
        centres = chunk[:, :-3].copy()
        zones, before, bounds = chunk[:, -3:].T.copy()
        parts.append(
            _search(
                cloud.tree, cloud.points, place, earliest, centres, before, zones, bounds, count
            )
        )
    sizes, indices, squares = (np.concatenate(column) for column in zip(*parts, strict=True))
    return sizes, indices + np.int32(cloud.start), squares


@jit
def _merge(
    offsets: Ints, indices: Indices, squares: Floats, more: Ints, extra: Floats, count: int
) -> tuple[Ints, Indices, Floats]:
    """Merge other ranks' finds into this rank's lists, keeping the ``count`` nearest of each.

    ``extra`` has sorted rows (query, square, index), which ``more`` divides by query. Return the
    lists' sizes, their indices end to end, and the last squared distance in each.
    """
    queries = len(offsets) - 1
    sizes = np.zeros(queries, np.int64)
    last = np.zeros(queries)
    merged = np.empty(len(indices) + len(extra), np.int32)
    at = 0
    for q in range(queries):
        i, j = offsets[q], more[q]
        sizes[q] = min(count, offsets[q + 1] - i + more[q + 1] - j)
        for _ in range(sizes[q]):
            if j == more[q + 1]:
                take_own = True
            elif i == offsets[q + 1]:
                take_own = False
            elif squares[i] == extra[j, 1]:
                take_own = indices[i] < extra[j, 2]
            else:
                take_own = squares[i] < extra[j, 1]
            if take_own:
                merged[at], last[q] = indices[i], squares[i]
                i += 1
            else:
                merged[at], last[q] = int(extra[j, 2]), extra[j, 1]
                j += 1
            at += 1
    return sizes, merged[:at], last


def nearest(
    cloud: Cloud,
    points: Floats,
    count: int,
    radius: Floats | float = np.inf,
    earlier: tuple[Ints, NDArray[np.integer]] | None = None,
    zones: Indices | None = None,
) -> Neighbours:
    """Return up to ``count`` points of the cloud within ``radius`` of each of ``points``.

    All is in the cloud's metric, and ties go to the lower index. With ``earlier`` = (place,
    before), query i sees only points whose place is below before[i]; ``place`` has an entry for
    each of this rank's points. With ``zones`` it sees only those in zones[i].
    Collective: each rank asks its own queries, and they cost least at
    their home rank.
    """
    place, before = earlier or (np.zeros(len(cloud)), np.ones(len(points)))
    places = place.astype(np.float64)[:, None]
    if zones is not None:
        places = np.column_stack([places, cloud.own_zones, -cloud.own_zones])
    earliest = node_minima(cloud.tree.first, places)
    bounds = np.broadcast_to(np.square(radius), len(points))
    queries = np.column_stack([points, 0 * before if zones is None else zones, before, bounds])
    sizes, indices, squares = _local(cloud, places, earliest, queries, count)
    offsets = starts(sizes)
    full = sizes == count  # For these, other ranks need look only as far as the last point found.
    queries[full, -1] = squares[offsets[1:][full] - 1]

    balls, route = cloud.reach(points, queries[:, -1].copy())
    asked = route.send(balls)
    their_sizes, their_indices, their_squares = _local(
        cloud, places, earliest, route.send(queries[balls]), count
    )
    back = Route(cloud.comm, np.repeat(route.senders, their_sizes))
    finds = np.column_stack([np.repeat(asked, their_sizes), their_squares, their_indices])
    extra = back.send(finds)
    extra = extra[np.lexsort(extra.T[::-1])]  # By query, then distance, then index.
    more = np.searchsorted(extra[:, 0], np.arange(len(points) + 1))
    sizes, indices, last = _merge(offsets, indices, squares, more, extra, count)
    return Neighbours(starts(sizes), indices, np.sqrt(last))
