"""Shapes from STL and OBJ files: the union of the bodies that their triangles enclose."""

import io
from typing import Any

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.booleans import difference, union
from gpmpi.geometry.faceted import Faceted
from gpmpi.geometry.flaws import crack, require_same_solid, tangle
from gpmpi.geometry.obj import read_obj
from gpmpi.geometry.patches import patched
from gpmpi.geometry.polyhedra import (
    NO_SURFACE,
    Polyhedron,
    components,
    is_proper,
    place,
    require_finite,
    welded,
)
from gpmpi.geometry.shells import WATERTIGHT, Shell, hulls, listed_shells
from gpmpi.geometry.smoothing import estimated

_PRECISION = 1e-6  # Of a coordinate in single precision, after a few operations.
# Of the coordinates' size: how far apart two faces that touch can be, if written with six digits.
_CONTACT = 1e-5
# Of the domain's size: a wider gap is meant, however large the coordinates.
_WIDEST_CONTACT = 2e-4
# Relative. A shell within another, and as large as it to this, is a copy of it.
_SAME_VOLUME = 1e-3
# Of the size: a shell with less volume for its area is two sheets that lie on each other.
_THINNEST = 1e-7
_TITLE_BYTES = 80  # An STL file starts with a title, in which programs name themselves.
_LONGEST_CAUSE = 80  # Characters. A reader's error may quote much of a damaged file.
_NESTED = (
    "{name} has a closed surface inside another, around {place}, and both face the same way, "
    "so it could be a cavity or an overlapping body. "
    "For a cavity, reverse its normals or give it under [domain.holes]; a body can be deleted."
)


def _bodies(
    name: str, shells: list[Shell], gap: float, by_gmsh: bool
) -> tuple[list[Polyhedron], str | None]:
    """Return the solids, each less its cavities, and any doubt about which is which.

    A shell within a solid is a cavity if it faces the other way, and another solid if it meets any
    surface. One that does neither is in doubt, unless the file's orientation means nothing: Gmsh
    turns a cavity's wall either way.
    """
    shells = sorted(shells, key=lambda shell: -shell.volume)
    volumes = np.array([shell.volume for shell in shells])
    facings = np.array([0 if by_gmsh else shell.facing for shell in shells])
    low, high = np.array([shell.body.bounds for shell in shells]).transpose(1, 0, 2)
    cavities: dict[int, list[Polyhedron]] = {}
    doubt = None
    for k, shell in enumerate(shells):
        boxed = ((low < low[k] + gap) & (high > high[k] - gap)).all(axis=1)
        larger = np.flatnonzero(boxed & (volumes > volumes[k] * (1 + _SAME_VOLUME)))
        around = [j for j in larger.tolist() if shells[j].holds(shell, -gap)]
        tightest = [j for j in around if volumes[j] <= volumes[around[-1]] * (1 + _SAME_VOLUME)]
        hosts = [j for j in tightest if j in cavities]
        agreement = facings[hosts] * facings[k]
        if hosts and (agreement >= 0).all():
            near = np.flatnonzero(((low < high[k] + gap) & (high > low[k] - gap)).all(axis=1))
            if any(shell.meets(shells[j], gap) for j in near if j != k):
                hosts = []
            elif agreement.all():
                doubt = _NESTED.format(name=name, place=place((low[k] + high[k]) / 2))
        for host in hosts:
            cavities[host].append(shell.body)
        if not hosts:
            cavities[k] = []
    bodies = [
        difference(shells[k].body, own, gap) if own else shells[k].body
        for k, own in cavities.items()
    ]
    return bodies, doubt


def _triangles(name: str, content: bytes, kind: str) -> tuple[Floats, Ints]:
    """Return the file's vertices and triangles, with those together that share vertices."""
    import trimesh

    try:
        if kind == "obj":
            vertices, cells = read_obj(trimesh.util.decode_text(content))
        else:
            mesh: Any = trimesh.load_mesh(io.BytesIO(content), file_type=kind, process=False)
            vertices = np.array(mesh.vertices, float).reshape(-1, 3)
            cells = np.array(mesh.faces, np.int64).reshape(-1, 3)
    except Exception as error:  # The readers raise whatever a damaged file leads them to.
        cause = f" ({str(error)[:_LONGEST_CAUSE]})" if str(error) else ""
        raise InputError(
            f"{name} cannot be read as {kind.upper()}{cause}. "
            "Check that it is whole, or export it again."
        ) from None
    if len(cells) == 0:
        raise InputError(NO_SURFACE.format(name=name))
    require_finite(name, vertices)
    piece = components(np.vstack([cells[:, :2], cells[:, 1:]]), len(vertices))
    return vertices, cells[np.argsort(piece[cells[:, 0]], kind="stable")]


def read_surface(
    name: str, content: bytes, kind: str, domain_size: float = np.inf, smooth: bool = False
) -> Faceted:
    """Return the solid in the file ``name``, whose ``kind`` is "stl" or "obj". It has one part.

    For a hole, ``domain_size`` keeps tolerances small beside what it is cut from. Raises InputError
    if the file is damaged or encloses nothing definite. Surfaces that cross, leave cracks or nest
    ambiguously give the solid a flaw. If it may be ``smooth``, slight bends stand for curves.
    """
    vertices, cells = _triangles(name, content, kind)
    size = min(np.ptp(vertices, axis=0).max(), domain_size)
    gap = min(_CONTACT * max(size, np.abs(vertices).max()), _WIDEST_CONTACT * size)
    vertices, numbers = welded(vertices, _PRECISION * size)
    cells = numbers[cells]
    cells = cells[is_proper(cells)]
    listed = listed_shells(vertices, cells)
    shells = listed or hulls(name, vertices, cells)
    shells = [shell for shell in shells if shell.volume > _THINNEST * size * shell.body.sizes.sum()]
    if not shells:
        raise InputError(f"{name} is not a closed surface around any volume. {WATERTIGHT}")
    bodies, doubt = _bodies(name, shells, gap, by_gmsh=b"Gmsh" in content[:_TITLE_BYTES])
    body = bodies[0] if len(bodies) == 1 else union(bodies, gap / 2)
    if not listed:
        require_same_solid(name, Polyhedron.of(vertices, cells), body, gap)
    flaw = doubt or tangle(name, body)
    if flaw is None and len(bodies) > 1:
        flaw = crack(name, body)
    if flaw or not smooth:
        return Faceted(body, ["surface"], _PRECISION, flaw)
    return patched(body, ["surface"], estimated(body.vertices, body.cells), _PRECISION)
