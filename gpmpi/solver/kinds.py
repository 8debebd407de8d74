"""Sorting points by the equations that hold at them."""

import itertools

import numpy as np

from gpmpi.arrays import Flags, Ints
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.samples import Samples
from gpmpi.model.model import Kind, Model
from gpmpi.parallel.collective import Comm


def _precedence(model: Model) -> tuple[Flags, Ints]:
    """Return, for the lists of conditions, which displaces which, and how many values each fixes.

    Where one side fixes every value that another's conditions differentiate, the slope along it is
    fixed already.
    """
    fixed = [model.fixed_by(conditions) for conditions in model.conditions]
    sloped = [
        {name for name in model.unknowns if model.order(conditions, [name]) > 0}
        for conditions in model.conditions
    ]
    displaces = [
        [bool(theirs) and theirs <= values and not own for theirs in sloped]
        for values, own in zip(fixed, sloped, strict=True)
    ]
    return np.array(displaces), np.array([len(names) for names in fixed])


def _settle_corners(model: Model, samples: Samples, edge: Ints) -> None:
    """Drop sides whose conditions would fight another side's, in place.

    Where the boundary barely turns, two conditions on the normal slope would also fix the
    tangential one, so one side stands for both.
    """
    listed = np.array([*model.conditions_of, -1])
    displaces, fixes = _precedence(model)
    for a, b in itertools.combinations(range(samples.parts.shape[1]), 2):
        points = edge[(samples.parts[edge, a] >= 0) & (samples.parts[edge, b] >= 0)]
        if len(points) == 0:
            continue
        first = listed[samples.parts[points, a]]
        second = listed[samples.parts[points, b]]
        normals = samples.normals[points]
        flat = (normals[:, a] * normals[:, b]).sum(axis=1) > SMOOTH
        merged = flat & (first == second)
        middle = (normals[:, a] + normals[:, b])[merged]
        samples.normals[points[merged], a] = middle / np.linalg.norm(middle, axis=1, keepdims=True)
        first_yields = displaces[second, first] | (flat & (fixes[second] > fixes[first]))
        second_yields = ~first_yields & (flat | displaces[first, second])
        samples.parts[points[first_yields], a] = -1
        samples.parts[points[second_yields], b] = -1
    samples.tidied()


def sort_by_kind(comm: Comm, model: Model, samples: Samples) -> dict[Kind, Ints]:
    """Return this rank's points of each kind that any rank has, in one order. Collective."""
    edge = np.flatnonzero(samples.parts[:, 0] >= 0)
    _settle_corners(model, samples, edge)
    parts = samples.parts[edge]
    conditions = np.array([*model.conditions_of, -1])[parts]
    # On a box a normal lies along an axis, which saves functionals. Elsewhere it would only
    # multiply the kinds to tell normals apart.
    slanted = ((samples.normals[edge] != 0) | (not model.region.is_box)) & (parts >= 0)[..., None]
    sides = np.concatenate([conditions[..., None], slanted], axis=2)
    kinds, which = np.unique(sides, axis=0, return_inverse=True)
    mine: dict[Kind, Ints] = {(): np.flatnonzero(samples.parts[:, 0] < 0)}
    for k, row in enumerate(kinds):
        kind = tuple((int(side[0]), tuple(map(bool, side[1:]))) for side in row if side[0] >= 0)
        mine[kind] = edge[which.ravel() == k]
    everywhere = sorted(set().union(*comm.allgather(set(mine))))
    return {kind: mine.get(kind, edge[:0]) for kind in everywhere}
