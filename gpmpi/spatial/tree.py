"""A tree of bounding boxes over items that are stored along a space-filling curve. Not collective.

Node 1 is the root and node n has children 2n and 2n + 1. Leaves hold equal runs of items, so
building the tree sorts nothing. Distances wrap around where ``period`` is finite.
"""

import math
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import inline, jit

STACK = 128  # Deeper than any search goes.


class Tree(NamedTuple):
    """Node n's box has the corners low[n] and high[n]. An empty node has low > high."""

    low: Floats
    high: Floats
    first: Ints  # Leaf k, which is node k + leaves, holds items first[k] to first[k + 1].
    leaves: int
    period: Floats


@jit
def node_minima(first: Ints, values: Floats) -> Floats:
    """Return, for each node, the least of its items' ``values`` in each column."""
    leaves = len(first) - 1
    least = np.full((2 * leaves, values.shape[1]), np.inf)
    for node in range(2 * leaves - 1, 0, -1):
        for k in range(values.shape[1]):
            if node < leaves:
                least[node, k] = min(least[2 * node, k], least[2 * node + 1, k])
            else:
                for item in range(first[node - leaves], first[node - leaves + 1]):
                    least[node, k] = min(least[node, k], values[item, k])
    return least


def build_tree(low: Floats, high: Floats, period: Floats, leaf_size: int = 16) -> Tree:
    """Return the tree over boxes with these corners; a point is a box with equal corners."""
    needed = max(math.ceil(len(low) / leaf_size), 1)
    leaves = 1 << (needed - 1).bit_length()  # The next power of 2.
    first = np.arange(leaves + 1) * len(low) // leaves
    return Tree(node_minima(first, low), -node_minima(first, -high), first, leaves, period)


@inline
def separation(a: Floats, i: int, b: Floats, j: int, period: Floats) -> float:
    """Return the squared distance from a[i] to b[j]; every rank rounds it alike."""
    square = 0.0
    for axis in range(len(period)):
        gap = abs(a[i, axis] - b[j, axis])
        gap = min(gap, period[axis] - gap)
        square += gap * gap
    return square


@inline
def box_separation(
    low: Floats, high: Floats, node: int, points: Floats, i: int, period: Floats
) -> float:
    """Return a lower bound, up to rounding, on ``separation`` from points[i] to a node's items."""
    square = 0.0
    for axis in range(len(period)):
        under = low[node, axis] - points[i, axis]
        over = points[i, axis] - high[node, axis]
        direct = max(under, over)
        wrapped = period[axis] + min(under, over)
        gap = max(min(direct, wrapped), 0.0)
        square += gap * gap
    return square


@inline
def reaches(tree: Tree, points: Floats, i: int, square: float, stack: Ints, found: Ints) -> int:
    """Find the leaves within this squared distance of points[i], until ``found`` is full.

    List their first items there, in order, and return how many there are.
    """
    count = 0
    stack[0] = 1
    top = 1
    while top and count < len(found):
        top -= 1
        node = stack[top]
        if tree.low[node, 0] > tree.high[node, 0]:
            continue
        if box_separation(tree.low, tree.high, node, points, i, tree.period) > square:
            continue
        if node < tree.leaves:
            stack[top], stack[top + 1] = 2 * node + 1, 2 * node
            top += 2
        else:
            found[count] = tree.first[node - tree.leaves]
            count += 1
    return count


@jit
def reached_groups(
    tree: Tree, group_size: int, points: Floats, squares: Floats
) -> tuple[Ints, Ints]:
    """Return the pairs (ball, group) that meet, as two arrays.

    The tree has one box in each leaf, and each run of ``group_size`` boxes is a group.
    """
    stack = np.empty(STACK, np.int64)
    found = np.empty(tree.leaves, np.int64)
    balls, groups = np.empty(0, np.int64), np.empty(0, np.int64)
    for filling in (False, True):  # The first sweep only counts.
        pairs = 0
        for i in range(len(points)):
            last = -1
            for k in range(reaches(tree, points, i, squares[i], stack, found)):
                group = found[k] // group_size
                if group != last:
                    last = group
                    if filling:
                        balls[pairs], groups[pairs] = i, group
                    pairs += 1
        if not filling:
            balls, groups = np.empty(pairs, np.int64), np.empty(pairs, np.int64)
    return balls, groups
