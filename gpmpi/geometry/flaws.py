"""Checks that the solid made from an STL or OBJ file is the one that was meant."""

import numpy as np

from gpmpi.errors import InputError
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.polyhedra import Polyhedron, Ridges, components, enclosed_beside, place
from gpmpi.geometry.shells import MERGE
from gpmpi.geometry.slivers import Slivers

_MOST_TANGLED = 1e-3  # Of the area. Scans often have a few crossed triangles, which do no harm.
_PROBE_DEPTH = (
    4  # In contact gaps, so that a probe beside a face is clear of any face that touches it.
)
# Three places in a triangle, as weights of its corners. They are not round, since other faces cross at round ones.
_PROBE_WEIGHTS = np.array([np.roll([0.6137, 0.2291, 0.1572], turn) for turn in range(3)])


def tangle(name: str, body: Polyhedron) -> str | None:
    """Tell of a surface that has the body on both its sides."""
    centres = body.corners.mean(axis=1)
    tangled = body.sizes * enclosed_beside(body.corners, centres)
    if tangled.sum() <= _MOST_TANGLED * body.sizes.sum():
        return None
    return f"A surface in {name} crosses or touches itself near {place(centres[tangled.argmax()])}. {MERGE}"


def crack(name: str, body: Polyhedron) -> str | None:
    """Tell of cracks between bodies that touch along a curved face, which each has cut into other facets.

    Such a crack is a lens. Its two walls are nearly flat, and they are joined by folds along most of their rims.
    """
    normals = Slivers(body).normals
    sides = Ridges(body.cells).opposed()
    pairs = sides // 3
    first, second = pairs.T
    agreement = (normals[first] * normals[second]).sum(axis=1)
    centres = body.corners.mean(axis=1)
    concave = ((centres[second] - centres[first]) * (normals[first] - normals[second])).sum(
        axis=1
    ) > 0
    folded = concave & (agreement < -SMOOTH)
    wall = components(pairs[agreement >= SMOOTH], len(normals))
    lengths = body.side_lengths.ravel()[sides[:, 0]]
    folds_less_edges = np.zeros(wall.max() + 1)
    np.add.at(
        folds_less_edges,
        wall[pairs],
        (lengths * np.where(folded, 1, -1) * (agreement < SMOOTH))[:, None],
    )
    directed_areas = np.zeros((wall.max() + 1, 3))
    np.add.at(directed_areas, wall, normals * body.sizes[:, None])
    is_flat = np.linalg.norm(directed_areas, axis=1) > SMOOTH * np.bincount(wall, body.sizes)
    cracks = folded & (is_flat & (folds_less_edges > 0))[wall[pairs]].all(axis=1)
    if body.sizes[np.isin(wall, wall[pairs[cracks]])].sum() <= _MOST_TANGLED * body.sizes.sum():
        return None
    return (
        f"{name} has bodies that touch along a curved face with unlike facets, which leaves cracks between them, "
        f"such as near {place(centres[first[cracks][0]])}. {MERGE}"
    )


def require_same_solid(name: str, drawn: Polyhedron, body: Polyhedron, gap: float) -> None:
    """Refuse a body that has lost some ``drawn`` triangles, or kept a wall, or is not what they wind around."""
    both = Polyhedron.joined([drawn, body])
    places = _PROBE_WEIGHTS @ both.corners
    step = _PROBE_DEPTH * gap * both.normals[:, None]
    probes = np.concatenate([places + step, places - step]).reshape(-1, 3)
    shape = (2, *places.shape[:2])  # In front and behind, by facet, by place.
    inside = Facets(body.corners, body.normals).encloses(probes).reshape(shape)
    wrong = ~inside.any(axis=0)
    wrong[len(drawn.cells) :] |= inside[0, len(drawn.cells) :]
    if Ridges(drawn.cells).balanced:
        wound = Facets(drawn.corners, drawn.normals).windings(probes).reshape(shape) != 0
        wrong |= (wound != inside).any(axis=0)
    if both.sizes @ wrong.mean(axis=1) > _MOST_TANGLED * body.sizes.sum():
        raise InputError(
            f"{name} has bodies that share edges and cannot be told apart, near {place(places[wrong][0])}. {MERGE}"
        )
