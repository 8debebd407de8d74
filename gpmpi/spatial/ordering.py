"""The exact max-min ordering of points that are spread over ranks.

Each next point is the one farthest from those already chosen, and that distance is its scale. A point
may be chosen out of turn once it beats every unchosen point within its distance, provided that it then
lowers distances only within its own scale. So each rank goes ahead wherever its balls stay at home,
and asks its neighbours about the rest in rounds. Sorting by scale then gives the serial order.
Ties go to the larger hash of a point's global index.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints, scramble
from gpmpi.compiled import inline, jit
from gpmpi.parallel.collective import anywhere
from gpmpi.parallel.sorting import sorted_places
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.tree import STACK, Tree, box_separation, reaches, separation

_CHOSEN = -1.0


@dataclass(frozen=True)
class Ordering:
    """For each of this rank's points: its place in the global order, and its scale in the metric."""

    place: Ints
    scale: Floats

    def subset(self, keep: Flags) -> "Ordering":
        return Ordering(self.place[keep], self.scale[keep])


class _State(NamedTuple):
    points: Floats
    distance: Floats  # Squared, to the chosen points; _CHOSEN for those.
    tie: Ints
    scale: Floats  # Squared.
    best: Ints  # For each node, the point that would be chosen first.
    farthest: Floats  # And its distance.
    stack: Ints


@inline
def _beats(distance: float, tie: int, other_distance: float, other_tie: int) -> bool:
    return (distance > other_distance) | ((distance == other_distance) & (tie > other_tie))


@inline
def _refresh(tree: Tree, state: _State, node: int) -> None:
    best, farthest, tie = state.best, state.farthest, state.tie
    if node < tree.leaves:
        left, right = 2 * node, 2 * node + 1
        child = (
            left
            if _beats(farthest[left], tie[best[left]], farthest[right], tie[best[right]])
            else right
        )
        best[node], farthest[node] = best[child], farthest[child]
        return
    winner, distance = 0, _CHOSEN
    for i in range(tree.first[node - tree.leaves], tree.first[node - tree.leaves + 1]):
        if _beats(state.distance[i], tie[i], distance, tie[winner]):
            winner, distance = i, state.distance[i]
    best[node], farthest[node] = winner, distance


@inline
def _lower(tree: Tree, state: _State, centres: Floats, k: int, square: float) -> None:
    """Lower distances inside the ball about centres[k], and refresh the nodes that it touches."""
    stack, distance = state.stack, state.distance
    top, stack[0] = 1, 1
    while top:
        top -= 1
        node = stack[top]
        if node < 0:
            _refresh(tree, state, -node)
            continue
        gap = box_separation(tree.low, tree.high, node, centres, k, tree.period)
        if gap > 0 and gap >= min(square, state.farthest[node]):
            continue
        if node < tree.leaves:
            stack[top], stack[top + 1], stack[top + 2] = -node, 2 * node, 2 * node + 1
            top += 3
            continue
        for i in range(tree.first[node - tree.leaves], tree.first[node - tree.leaves + 1]):
            gap = separation(state.points, i, centres, k, tree.period)
            distance[i] = min(distance[i], gap if gap < square else np.inf)
        _refresh(tree, state, node)


@inline
def _beaten(tree: Tree, state: _State, centres: Floats, k: int, square: float, tie: int) -> bool:
    """Tell whether an unchosen point inside the ball about centres[k] would be chosen before it."""
    stack = state.stack
    top, stack[0] = 1, 1
    while top:
        top -= 1
        node = stack[top]
        if not _beats(state.farthest[node], state.tie[state.best[node]], square, tie):
            continue
        if box_separation(tree.low, tree.high, node, centres, k, tree.period) >= square:
            continue
        if node < tree.leaves:
            stack[top], stack[top + 1] = 2 * node, 2 * node + 1
            top += 2
            continue
        for i in range(tree.first[node - tree.leaves], tree.first[node - tree.leaves + 1]):
            near = separation(state.points, i, centres, k, tree.period) < square
            if near and _beats(state.distance[i], state.tie[i], square, tie):
                return True
    return False


@jit
def _advance(tree: Tree, others: Tree, state: _State, proposals: Ints) -> int:
    """Choose what can be chosen without other ranks; list the winners that need their consent."""
    points, nodes, found = state.points, np.empty(STACK, np.int64), np.empty(1, np.int64)
    count, top, nodes[0] = 0, 1, 1
    while top:
        node = nodes[top - 1]
        i, square = state.best[node], state.farthest[node]
        if square == _CHOSEN:
            top -= 1
            continue
        if not _beaten(tree, state, points, i, square, state.tie[i]):
            if not reaches(others, points, i, square, state.stack, found):
                state.scale[i], state.distance[i] = square, _CHOSEN
                _lower(tree, state, points, i, square)
                continue
            if state.scale[i] == 0:  # Marks it as proposed.
                state.scale[i], proposals[count] = -1.0, i
                count += 1
        top -= 1
        diagonal = 0.0
        for axis in range(points.shape[1]):
            diagonal += (tree.high[node, axis] - tree.low[node, axis]) ** 2
        if (
            node < tree.leaves and diagonal >= square
        ):  # Otherwise this point beats all others in the node.
            left_first = state.farthest[2 * node] >= state.farthest[2 * node + 1]
            nodes[top], nodes[top + 1] = 2 * node + left_first, 2 * node + 1 - left_first
            top += 2
    return count


@jit
def _object(tree: Tree, state: _State, centres: Floats, squares: Floats, ties: Ints) -> Flags:
    objections = np.empty(len(centres), np.bool_)
    for k in range(len(centres)):
        objections[k] = _beaten(tree, state, centres, k, squares[k], ties[k])
    return objections


@jit
def _lower_all(tree: Tree, state: _State, centres: Floats, squares: Floats) -> None:
    for k in range(len(centres)):
        _lower(tree, state, centres, k, squares[k])


def _start(cloud: Cloud) -> _State:
    """Return the state after choosing the point nearest to the middle of the points' bounding box."""
    comm, tree, points = cloud.comm, cloud.tree, cloud.points
    tie = scramble(cloud.start + np.arange(len(cloud)))
    low, high = zip(*comm.allgather((tree.low[1], tree.high[1])), strict=True)
    offset = np.square(points - (np.min(low, axis=0) + np.max(high, axis=0)) / 2).sum(axis=1)
    nearest = [
        (offset[i], cloud.start + i, points[i]) for i in np.argsort(offset, kind="stable")[:1]
    ]
    _, index, first = min(
        (entry for found in comm.allgather(nearest) for entry in found), key=lambda e: e[:2]
    )
    state = _State(
        points,
        np.full(len(cloud), np.inf),
        np.append(tie, 0),  # A rank without points still reads one.
        np.zeros(len(cloud)),
        np.zeros(2 * tree.leaves, np.int64),
        np.full(2 * tree.leaves, np.inf if len(cloud) else _CHOSEN),
        np.empty(3 * STACK, np.int64),
    )
    if 0 <= index - cloud.start < len(cloud):
        state.distance[index - cloud.start], state.scale[index - cloud.start] = _CHOSEN, np.inf
    _lower_all(tree, state, first[None].copy(), np.array([np.inf]))
    return state


def maximin(cloud: Cloud) -> Ordering:
    """Return the ordering; the first point's scale is the diameter of the metric's cube. Collective."""
    comm, tree, state = cloud.comm, cloud.tree, _start(cloud)
    proposals = np.empty(len(cloud), np.int64)
    while anywhere(comm, state.farthest[1] != _CHOSEN):
        mine = proposals[: _advance(tree, cloud.others, state, proposals)]
        centres, squares = cloud.points[mine], state.distance[mine]
        balls, route = cloud.reach(centres, squares)
        asked = route.send(
            np.column_stack([centres, squares, state.tie[mine].view(np.float64)])[balls]
        )
        their_centres, their_squares = asked[:, :-2].copy(), asked[:, -2].copy()
        objections = _object(
            tree, state, their_centres, their_squares, asked[:, -1].copy().view(np.int64)
        )
        granted = np.ones(len(mine), bool)
        granted[balls[route.answer(objections)]] = False
        theirs = route.send(granted[balls])
        state.scale[mine], state.distance[mine[granted]] = squares * granted, _CHOSEN
        _lower_all(tree, state, centres[granted], squares[granted])
        _lower_all(tree, state, their_centres[theirs], their_squares[theirs])
    place = sorted_places(comm, -state.scale, ~state.tie[:-1])
    return Ordering(
        place, np.sqrt(np.minimum(state.scale, cloud.points.shape[1] * cloud.metric.side**2))
    )
