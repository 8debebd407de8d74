"""From the tables [domain] and [domain.holes] to shapes. A file's reader is imported on use."""

from collections.abc import Callable
from pathlib import PurePath

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.ball import Ball
from gpmpi.geometry.box import Box, face_names
from gpmpi.geometry.faceted import Faceted, polygon
from gpmpi.geometry.polyhedra import cuboid
from gpmpi.geometry.shapes import Shape, Solid
from gpmpi.inputs.problem import Domain, Outline

type Files = Callable[[str], bytes]  # The content of the file that the problem calls by a name.
# For each name that [boundary] may use, its places in a list of parts.
type Groups = dict[str, list[int]]

_MOST_SOLID_DIMENSIONS = 3
_TEXT_CLOUDS = ("csv", "tsv", "txt")
_HDF5_CLOUDS = ("h5", "hdf5")


def _bounds(spans: dict[str, list[float]], names: list[str]) -> tuple[Floats, Floats]:
    low, high = np.array([spans[name] for name in names], float).T.copy()
    return low, high


def _suffix(outline: Outline) -> str:
    return PurePath(outline.file or "").suffix.lower().lstrip(".")


def names_a_cloud(domain: Domain) -> bool:
    """Tell whether the domain is given as a file of points."""
    return _suffix(domain) in (*_TEXT_CLOUDS, *_HDF5_CLOUDS)


def _solid_box(low: Floats, high: Floats, names: list[str], frame: Floats | None) -> Solid:
    if frame is not None:
        # Beyond the frame a hole removes nothing, and its length would only cost digits.
        extent = np.ptp(frame, axis=0)
        low = np.maximum(low, np.minimum(high, frame[0]) - extent)
        high = np.minimum(high, np.maximum(low, frame[1]) + extent)
    if len(names) == 1:
        return Ball((low + high) / 2, (high - low)[0] / 2, face_names(names), np.arange(2))
    return Faceted(cuboid(low, high), face_names(names))


def read_solid(
    key: str, outline: Outline, files: Files, names: list[str], frame: Floats | None = None
) -> Solid:
    """Return the solid that the table at ``key`` describes, or raise InputError.

    ``names`` are the coordinates. For a hole, ``frame`` holds the lowest and the highest corner of
    the outer shape.
    """
    if outline.ball:
        return Ball(np.array(outline.ball.center, float), outline.ball.radius)
    if outline.polygon:
        return polygon(f"{key}.polygon", np.array(outline.polygon, float))
    if outline.box:
        if sorted(outline.box) != sorted(names) or len(names) > _MOST_SOLID_DIMENSIONS:
            raise InputError(
                f"{key}.box must give a range for each of {', '.join(names)}, "
                f"in at most {_MOST_SOLID_DIMENSIONS} dimensions."
            )
        low, high = _bounds(outline.box, names)
        return _solid_box(low, high, names, frame)
    name = str(outline.file)
    suffix = _suffix(outline)
    if suffix in ("stl", "obj"):
        from gpmpi.geometry.surfaces import read_surface

        domain_size = np.inf if frame is None else np.ptp(frame, axis=0).max()
        return read_surface(name, files(name), suffix, domain_size)
    if suffix == "msh":
        from gpmpi.geometry.meshes import read_gmsh

        return read_gmsh(name, files(name)).shape
    raise InputError(
        f"Cannot use {key}.file = {name!r}. "
        "Give an .stl, .obj or .msh shape, or a .csv or .h5 point cloud."
    )


def read_outer(domain: Domain, files: Files) -> tuple[Shape, Groups]:
    """Return the outer shape and its groups of parts, or raise InputError.

    Each part is a group of its own, except in a Gmsh mesh.
    """
    name = str(domain.file)
    shape: Shape
    if domain.box:
        names = list(domain.box)
        low, high = _bounds(domain.box, names)
        faces = None
        if len(names) <= _MOST_SOLID_DIMENSIONS:
            faces = _solid_box(low, high, names, None)
        shape = Box(low, high, face_names(names), np.isin(names, domain.periodic), faces)
    elif _suffix(domain) == "msh":
        from gpmpi.geometry.meshes import read_gmsh

        return read_gmsh(name, files(name))
    elif names_a_cloud(domain):
        from gpmpi.geometry.point_cloud import PointCloud

        shape = PointCloud(name, files(name), hdf5=_suffix(domain) in _HDF5_CLOUDS)
    else:
        shape = read_solid("domain", domain, files, names=[])
    return shape, {part: [k] for k, part in enumerate(shape.parts)}
