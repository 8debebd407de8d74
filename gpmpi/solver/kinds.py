"""Sorting points by the equations that hold at them."""

import itertools

import numpy as np

from gpmpi.arrays import Ints
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.samples import Samples
from gpmpi.model.model import Kind, Model
from gpmpi.parallel.collective import Comm


def _settle_corners(model: Model, samples: Samples, edge: Ints) -> None:
    """Drop sides whose conditions would fight another side's, in place.

    Where the boundary barely turns, two conditions on the normal slope would also fix the tangential one,
    so one side stands for both. Where one side fixes every value that another's conditions read, the slope
    along it is fixed already.
    """
    listed = np.array([*model.conditions_of, -1])
    fixed = [model.fixed_by(conditions) for conditions in model.conditions]
    sloped = [
        {name for name in model.unknowns if model.order(conditions, [name]) > 0}
        for conditions in model.conditions
    ]
    prevails = np.array(
        [
            [bool(b) and b <= a and not own for b in sloped]
            for a, own in zip(fixed, sloped, strict=True)
        ]
    )
    fixes = np.array([len(names) for names in fixed])
    for a, b in itertools.combinations(range(samples.parts.shape[1]), 2):
        points = edge[(samples.parts[edge, a] >= 0) & (samples.parts[edge, b] >= 0)]
        if len(points) == 0:
            continue
        first, second, normals = (
            listed[samples.parts[points, a]],
            listed[samples.parts[points, b]],
            samples.normals[points],
        )
        flat = (normals[:, a] * normals[:, b]).sum(axis=1) > SMOOTH
        middle = (normals[:, a] + normals[:, b])[flat & (first == second)]
        samples.normals[points[flat & (first == second)], a] = middle / np.linalg.norm(
            middle, axis=1, keepdims=True
        )
        yields = prevails[second, first] | (flat & (fixes[second] > fixes[first]))
        samples.parts[points[yields], a] = -1
        samples.parts[points[~yields & (flat | prevails[first, second])], b] = -1
    samples.tidied()


def sort_by_kind(comm: Comm, model: Model, samples: Samples) -> dict[Kind, Ints]:
    """Return this rank's points of each kind that any rank has, in the same order on all. Collective."""
    edge = np.flatnonzero(samples.parts[:, 0] >= 0)
    _settle_corners(model, samples, edge)
    parts = samples.parts[edge]
    conditions = np.array([*model.conditions_of, -1])[parts]
    # On a box a normal lies along an axis, which saves functionals. Elsewhere that would only multiply the kinds.
    slanted = ((samples.normals[edge] != 0) | (not model.region.is_box)) & (parts >= 0)[..., None]
    rows, which = np.unique(
        np.concatenate([conditions[..., None], slanted], axis=2), axis=0, return_inverse=True
    )
    mine: dict[Kind, Ints] = {(): np.flatnonzero(samples.parts[:, 0] < 0)}
    for k, row in enumerate(rows):
        kind = tuple((int(side[0]), tuple(map(bool, side[1:]))) for side in row if side[0] >= 0)
        mine[kind] = edge[which.ravel() == k]
    return {
        kind: mine.get(kind, edge[:0]) for kind in sorted(set().union(*comm.allgather(set(mine))))
    }
