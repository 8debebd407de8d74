"""Sorting points by the equations that hold at them."""

import itertools

import numpy as np

from gpmpi.arrays import Flags, Ints
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.samples import Samples
from gpmpi.model.model import Model
from gpmpi.model.rulebook import Contact, Kind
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
    is_boundary = np.arange(len(fixed)) < len(fixed) - len(model.region.interfaces)
    counts = np.array([len(names) for names in fixed])
    return np.array(displaces, bool) & np.outer(is_boundary, is_boundary), counts * is_boundary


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
    """Return this rank's points of each kind that any rank has, the interiors first. Collective."""
    edge = np.flatnonzero(samples.parts[:, 0] >= 0)
    _settle_corners(model, samples, edge)
    region = model.region
    parts = samples.parts[edge]
    conditions = np.array([*model.conditions_of, -1])[parts]
    across = region.across(parts)
    # On a box a normal lies along an axis, which saves functionals. Elsewhere it would only
    # multiply the kinds to tell normals apart.
    slanted = ((samples.normals[edge] != 0) | (not region.is_box)) & (parts >= 0)[..., None]
    sides = np.concatenate([conditions[..., None], across[..., None], slanted], axis=2)
    on_axes = [axis.holds(region, samples.coordinates[edge]) for axis in model.axes]
    flat = sides.reshape(len(edge), sides.shape[1] * sides.shape[2])
    table = np.column_stack([samples.zones[edge], *on_axes, flat])
    kinds, which = np.unique(table, axis=0, return_inverse=True)
    is_inside = samples.parts[:, 0] < 0
    zones = range(len(model.materials))
    mine = {Kind(zone): np.flatnonzero(is_inside & (samples.zones == zone)) for zone in zones}
    for k, row in enumerate(kinds):
        (zone,), axes, listed = np.split(row, [1, 1 + len(on_axes)])
        contacts = tuple(
            Contact(entry, other, tuple(map(bool, components)))
            for entry, other, *components in listed.reshape(sides.shape[1:]).tolist()
            if entry >= 0
        )
        mine[Kind(int(zone), contacts, tuple(np.flatnonzero(axes).tolist()))] = edge[
            which.ravel() == k
        ]
    everywhere = sorted(
        set().union(*comm.allgather(set(mine))), key=lambda kind: (kind.sides, kind)
    )
    return {kind: mine.get(kind, edge[:0]) for kind in everywhere}
