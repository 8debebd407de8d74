"""The exact max-min ordering of points that are spread over ranks.

Each next point is the one farthest from those already chosen, and that distance is its scale. A
point may be chosen out of turn once it beats every unchosen point within its distance, provided
that it then lowers distances only within its own scale. So each rank goes ahead wherever its balls
stay at home, and asks its neighbours about the rest in rounds. Sorting by scale then gives the
serial order. Ties go to the larger hash of a point's global index.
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

_CHOSEN = -1.0  # In place of a distance, so that any unchosen point beats it.
_PROPOSED = -1.0  # In place of a scale, while other ranks are asked for their consent.


@dataclass(frozen=True)
class Ordering:
    """For each of this rank's points: its place in the global order and its scale in the metric."""

    place: Ints
    scale: Floats

    def subset(self, keep: Flags) -> "Ordering":
        """Return the ordering of some points, which keep their places. Not collective."""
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
    """Find a node's best point again, from its children or its items."""
    best, farthest, tie = state.best, state.farthest, state.tie
    if node < tree.leaves:
        left, right = 2 * node, 2 * node + 1
        left_wins = _beats(farthest[left], tie[best[left]], farthest[right], tie[best[right]])
        child = left if left_wins else right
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
    stack = state.stack
    distance = state.distance
    stack[0] = 1
    top = 1
    while top:
        top -= 1
        node = stack[top]
        if node < 0:  # Both its children are done.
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
    """Tell whether an unchosen point in the ball about centres[k] would be chosen before it."""
    stack = state.stack
    stack[0] = 1
    top = 1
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
    points = state.points
    found = np.empty(1, np.int64)
    count = 0
    nodes = np.empty(STACK, np.int64)
    nodes[0] = 1
    top = 1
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
            if state.scale[i] == 0:
                state.scale[i] = _PROPOSED
                proposals[count] = i
                count += 1
        top -= 1
        diagonal = 0.0
        for axis in range(points.shape[1]):
            diagonal += (tree.high[node, axis] - tree.low[node, axis]) ** 2
        # In a node that is smaller than its ball, this point beats all the others.
        if node < tree.leaves and diagonal >= square:
            left_first = state.farthest[2 * node] >= state.farthest[2 * node + 1]
            nodes[top], nodes[top + 1] = 2 * node + left_first, 2 * node + 1 - left_first
            top += 2
    return count


@jit
def _object(tree: Tree, state: _State, centres: Floats, squares: Floats, ties: Ints) -> Flags:
    """Tell which of other ranks' proposals one of this rank's points beats."""
    objections = np.empty(len(centres), np.bool_)
    for k in range(len(centres)):
        objections[k] = _beaten(tree, state, centres, k, squares[k], ties[k])
    return objections


@jit
def _lower_all(tree: Tree, state: _State, centres: Floats, squares: Floats) -> None:
    for k in range(len(centres)):
        _lower(tree, state, centres, k, squares[k])


def _most_central(cloud: Cloud) -> tuple[int, Floats]:
    """Return the global index and position of the point nearest to the bounding box's middle."""
    corners = cloud.comm.allgather((cloud.tree.low[1], cloud.tree.high[1]))
    lows, highs = zip(*corners, strict=True)
    middle = (np.min(lows, axis=0) + np.max(highs, axis=0)) / 2
    squares = np.square(cloud.points - middle).sum(axis=1)
    own = None
    if len(cloud):
        i = int(np.argmin(squares))
        own = squares[i], cloud.start + i, cloud.points[i]
    candidates = [each for each in cloud.comm.allgather(own) if each is not None]
    _, index, point = min(candidates, key=lambda each: each[:2])
    return index, point


def _start(cloud: Cloud) -> _State:
    """Return the state after choosing the most central point."""
    tree = cloud.tree
    tie = scramble(cloud.start + np.arange(len(cloud)))
    index, first = _most_central(cloud)
    state = _State(
        points=cloud.points,
        distance=np.full(len(cloud), np.inf),
        tie=np.append(tie, 0),  # A rank without points still reads one.
        scale=np.zeros(len(cloud)),
        best=np.zeros(2 * tree.leaves, np.int64),
        farthest=np.full(2 * tree.leaves, np.inf if len(cloud) else _CHOSEN),
        stack=np.empty(3 * STACK, np.int64),  # _lower pushes three entries at a time.
    )
    local = index - cloud.start
    if 0 <= local < len(cloud):
        state.distance[local] = _CHOSEN
        state.scale[local] = np.inf
    _lower_all(tree, state, first[None].copy(), np.array([np.inf]))
    return state


def _negotiate(cloud: Cloud, state: _State, proposed: Ints) -> None:
    """Choose the ``proposed`` points to which no rank objects, and lower distances round them."""
    centres = cloud.points[proposed]
    squares = state.distance[proposed]
    ties = state.tie[proposed].view(np.float64)  # Bit for bit, so that one array holds all.
    balls, route = cloud.reach(centres, squares)
    asked = route.send(np.column_stack([centres, squares, ties])[balls])
    their_centres = asked[:, :-2].copy()
    their_squares = asked[:, -2].copy()
    their_ties = asked[:, -1].copy().view(np.int64)
    objections = _object(cloud.tree, state, their_centres, their_squares, their_ties)

    granted = np.ones(len(proposed), bool)
    granted[balls[route.answer(objections)]] = False
    theirs_granted = route.send(granted[balls])
    state.scale[proposed] = np.where(granted, squares, 0.0)
    state.distance[proposed[granted]] = _CHOSEN
    _lower_all(cloud.tree, state, centres[granted], squares[granted])
    _lower_all(cloud.tree, state, their_centres[theirs_granted], their_squares[theirs_granted])


def maximin(cloud: Cloud) -> Ordering:
    """Return the max-min ordering, which is the same on any number of ranks. Collective.

    The first point's scale is the diameter of the metric's cube.
    """
    state = _start(cloud)
    proposals = np.empty(len(cloud), np.int64)
    while anywhere(cloud.comm, state.farthest[1] != _CHOSEN):
        count = _advance(cloud.tree, cloud.others, state, proposals)
        _negotiate(cloud, state, proposals[:count])
    place = sorted_places(cloud.comm, -state.scale, ~state.tie[:-1])  # Both descending.
    squared_diameter = cloud.points.shape[1] * cloud.metric.side**2
    return Ordering(place, np.sqrt(np.minimum(state.scale, squared_diameter)))
