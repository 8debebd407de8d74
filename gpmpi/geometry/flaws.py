"""Checks that the solid made from an STL or OBJ file is the one that was meant."""

import numpy as np

from gpmpi.errors import InputError
from gpmpi.geometry.faceted import SMOOTH
from gpmpi.geometry.facets import Facets
from gpmpi.geometry.polyhedra import Polyhedron, Ridges, components, enclosed_beside, place
from gpmpi.geometry.shells import MERGE
from gpmpi.geometry.slivers import Slivers

_MOST_TANGLED = 1e-3  # Of the area. Scans often have a few crossed triangles, which do no harm.
# In contact gaps, so that a probe beside a face is clear of any face that touches it.
_PROBE_DEPTH = 4
# Three places in a triangle, as weights of its corners. They are not round, since other faces cross
# at round ones.
_PROBE_WEIGHTS = np.array([np.roll([0.6137, 0.2291, 0.1572], turn) for turn in range(3)])


def tangle(name: str, body: Polyhedron) -> str | None:
    """Return a message if a surface has the body on both its sides, and else None."""
    centres = body.corners.mean(axis=1)
    tangled = body.sizes * enclosed_beside(body.corners, centres)
    if tangled.sum() <= _MOST_TANGLED * body.sizes.sum():
        return None
    example = place(centres[tangled.argmax()])
    return f"A surface in {name} crosses or touches itself near {example}. {MERGE}"


def crack(name: str, body: Polyhedron) -> str | None:
    """Return a message if bodies that touch along a curved face leave cracks, and else None.

    That happens where each has cut the face into other facets. Such a crack is a lens. Its two
    walls are nearly flat, and they are joined by folds along most of their rims.
    """
    normals = Slivers(body).normals
    sides = Ridges(body.cells).opposed()
    pairs = sides // 3
    first, second = pairs.T
    agreement = (normals[first] * normals[second]).sum(axis=1)
    centres = body.corners.mean(axis=1)
    closing = (centres[second] - centres[first]) * (normals[first] - normals[second])
    concave = closing.sum(axis=1) > 0
    folded = concave & (agreement < -SMOOTH)

    wall = components(pairs[agreement >= SMOOTH], len(normals))
    rim_lengths = body.side_lengths.ravel()[sides[:, 0]] * (agreement < SMOOTH)
    folds_less_edges = np.zeros(wall.max() + 1)
    np.add.at(folds_less_edges, wall[pairs], np.where(folded, rim_lengths, -rim_lengths)[:, None])
    directed_areas = np.zeros((wall.max() + 1, 3))
    np.add.at(directed_areas, wall, normals * body.sizes[:, None])
    is_flat = np.linalg.norm(directed_areas, axis=1) > SMOOTH * np.bincount(wall, body.sizes)
    is_lens_wall = is_flat & (folds_less_edges > 0)

    cracks = folded & is_lens_wall[wall[pairs]].all(axis=1)
    in_a_crack = np.isin(wall, wall[pairs[cracks]])
    if body.sizes[in_a_crack].sum() <= _MOST_TANGLED * body.sizes.sum():
        return None
    example = place(centres[first[cracks][0]])
    return (
        f"{name} has bodies that touch along a curved face with unlike facets, "
        f"which leaves cracks between them, such as near {example}. {MERGE}"
    )


def require_same_solid(name: str, drawn: Polyhedron, body: Polyhedron, gap: float) -> None:
    """Raise InputError unless ``body`` is the solid that the ``drawn`` triangles bound.

    It must not have lost some of them, or kept a wall, or differ from what they wind around. Faces
    within ``gap`` of each other count as touching.
    """
    both = Polyhedron.joined([drawn, body])
    of_body = slice(len(drawn.cells), None)
    places = _PROBE_WEIGHTS @ both.corners
    step = _PROBE_DEPTH * gap * both.normals[:, None]
    probes = np.concatenate([places + step, places - step]).reshape(-1, 3)
    shape = (2, *places.shape[:2])  # In front and behind, by facet, by place.
    inside = Facets(body.corners, body.normals).encloses(probes).reshape(shape)
    wrong = ~inside.any(axis=0)
    wrong[of_body] |= inside[0, of_body]
    if Ridges(drawn.cells).balanced:
        wound = Facets(drawn.corners, drawn.normals).windings(probes).reshape(shape) != 0
        wrong |= (wound != inside).any(axis=0)
    if both.sizes @ wrong.mean(axis=1) > _MOST_TANGLED * body.sizes.sum():
        raise InputError(
            f"{name} has bodies that share edges and cannot be told apart, "
            f"near {place(places[wrong][0])}. {MERGE}"
        )
