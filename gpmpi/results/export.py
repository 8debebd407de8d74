"""Results as VTK files, with the points joined into cells that stay inside the domain. All is collective."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement
from xml.sax.saxutils import escape

import meshio
import numpy as np
from scipy.spatial import Delaunay

from gpmpi.arrays import Floats, Ints, uniform
from gpmpi.errors import InputError, explained
from gpmpi.geometry.region import Region
from gpmpi.parallel.collective import together
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.results.quantities import quantities
from gpmpi.results.solution import Solution
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest

_CELLS = {1: "line", 2: "triangle", 3: "tetra"}


def _simplices(points: Floats, names: Ints, spacing: Floats) -> Ints:
    """Return Delaunay's cells. A jiggle that follows each point's global name settles ties alike on all ranks."""
    if points.shape[1] == 1:
        return np.column_stack([(order := np.argsort(points[:, 0]))[:-1], order[1:]])
    jiggle = (
        np.column_stack([uniform(names, axis) for axis in range(points.shape[1])])
        * spacing[:, None]
    )
    cells = Delaunay(points + 1e-5 * jiggle).simplices.astype(np.int64)
    volumes = np.linalg.det(
        (points[cells[:, 1:]] - points[cells[:, :1]]) / spacing[cells[:, :1], None]
    )
    cells[volumes < 0, :2] = cells[volumes < 0, 1::-1]
    return cells[np.abs(volumes) > 1e-9]


def _cells(cloud: Cloud, region: Region) -> tuple[Ghosts, Ints]:
    """Return the cells whose first point is this rank's, over its points and a halo."""
    dimension = cloud.points.shape[1]
    near = nearest(cloud, cloud.points, min(4**dimension + 8, cloud.count))
    halo = cloud.ghosts(near.indices)
    names = np.concatenate([cloud.start + np.arange(len(cloud)), halo.indices])
    points, coordinates, spacing = (
        halo.extend(each) for each in (cloud.points, cloud.coordinates, near.radius)
    )
    with together(cloud.comm):
        cells = (
            _simplices(points, names, spacing)
            if len(cloud)
            else np.empty((0, dimension + 1), np.int64)
        )
        cells = cells[(names[cells].min(axis=1) >= cloud.start) & (cells < len(cloud)).any(axis=1)]
        sides = np.linalg.norm(points[cells] - points[np.roll(cells, 1, axis=1)], axis=2)
        cells = cells[sides.max(axis=1) <= spacing[cells].max(axis=1)]
        middles = coordinates[cells].mean(axis=1)
        inside = region.contains(middles)
        for corner in cells.T:
            inside &= region.contains((middles + coordinates[corner]) / 2)
    return halo, cells[inside]


def _write_index(
    path: Path, kind: str, entries: list[tuple[str, dict[str, str]]], arrays: Sequence[str] = ()
) -> None:
    body = SubElement(root := Element("VTKFile", type=kind, version="0.1"), kind)
    if arrays:
        SubElement(
            SubElement(body, "PPoints"), "PDataArray", type="Float64", NumberOfComponents="3"
        )
        SubElement(body, "PPointData").extend(
            Element("PDataArray", type="Float64", Name=name) for name in arrays
        )
    body.extend(Element(tag, attributes) for tag, attributes in entries)
    ElementTree(root).write(path, "utf-8", xml_declaration=True)


def _write(
    solution: Solution, path: Path, coordinates: Floats, cells: Ints, arrays: dict[str, Floats]
) -> Path:
    """Write one time, as a piece from each rank if there are several, and return the file to open."""
    comm, dimension = solution.comm, coordinates.shape[1]
    pieces = [
        path.with_stem(f"{path.stem}.{rank}")
        for rank, count in enumerate(comm.allgather(len(cells)))
        if count
    ]
    own, whole = (
        (path, path)
        if comm.size == 1
        else (path.with_stem(f"{path.stem}.{comm.rank}"), path.with_suffix(".pvtu"))
    )
    # meshio writes names as they are.
    named = {
        escape(name, {'"': "&quot;"}).encode("ascii", "xmlcharrefreplace").decode(): x
        for name, x in arrays.items()
    }
    with together(comm), explained("write", path, "Choose another path."):
        if len(cells):
            points = np.pad(coordinates, [(0, 0), (0, 3 - dimension)])
            meshio.write(own, meshio.Mesh(points, [(_CELLS[dimension], cells)], named), "vtu")
        if comm.size > 1 and comm.rank == 0:
            _write_index(
                whole,
                "PUnstructuredGrid",
                [("Piece", {"Source": each.name}) for each in pieces],
                list(arrays),
            )
    return whole


def export(solution: Solution, path: Path, of: Sequence[str]) -> Path:
    """Write every saved time, and return the file to open."""
    model, written, cloud = solution.model, list[tuple[str, dict[str, str]]](), None
    if path.suffix.lower() not in (".vtu", ".pvd"):
        raise InputError(f"Cannot export to {path}. End its name with .vtu.")
    if model.dimension > 3:
        raise InputError(
            "VTK files hold at most 3 dimensions. Use gpmpi plot --at, or gpmpi eval on a slice."
        )
    for number, snapshot in enumerate(solution.snapshots):
        if snapshot.cloud is not cloud:
            halo, cells = _cells(cloud := snapshot.cloud, model.region)
        shown = quantities(solution, of, model.at_time(snapshot.cloud.coordinates, snapshot.time))
        name = path.stem + f"-{number:04}" * (len(solution.snapshots) > 1)
        arrays = {each.title: halo.extend(each.values) for each in shown}
        file = _write(
            solution,
            path.with_name(f"{name}.vtu"),
            halo.extend(snapshot.cloud.coordinates),
            cells,
            arrays,
        )
        written.append(
            ("DataSet", {"timestep": repr(float(snapshot.time or 0)), "file": file.name})
        )
    if len(written) == 1:
        return file
    with together(solution.comm), explained("write", path, "Choose another path."):
        if solution.comm.rank == 0:
            _write_index(path.with_suffix(".pvd"), "Collection", written)
    return path.with_suffix(".pvd")
