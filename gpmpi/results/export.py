"""Results as VTK files, with the points joined into cells that stay inside the domain."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement
from xml.sax.saxutils import escape

import meshio
import numpy as np
from scipy.spatial import Delaunay

from gpmpi.arrays import Floats, Indices, Ints, uniform
from gpmpi.errors import InputError, explained
from gpmpi.geometry.region import Region
from gpmpi.parallel.collective import Comm, together
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.results.quantities import quantities
from gpmpi.results.solution import Solution
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest

_CELLS = {1: "line", 2: "triangle", 3: "tetra"}
# In units of the local spacing. The jiggle breaks the ties of a grid without changing which points
# are near; a cell that only the jiggle gave any volume is flat without it, up to rounding.
_JIGGLE = 1e-5
_FLAT = 1e-9

type _Entry = tuple[str, dict[str, str]]  # An XML tag and its attributes.


def _halo_size(dimension: int) -> int:
    """Return how many neighbours a point's cells may use: more than a grid's 3^d round it."""
    return 4**dimension + 8


def _simplices(points: Floats, names: Indices, spacing: Floats) -> Ints:
    """Return Delaunay's cells, shape (cells, d + 1), each with a positive volume.

    A jiggle that follows each point's global name settles ties alike on all ranks.
    """
    dimension = points.shape[1]
    if dimension == 1:
        order = np.argsort(points[:, 0])
        return np.column_stack([order[:-1], order[1:]])
    draws = np.column_stack([uniform(names.astype(np.int64), axis) for axis in range(dimension)])
    jiggled = points + _JIGGLE * (draws * spacing[:, None])
    cells = Delaunay(jiggled).simplices.astype(np.int64)
    edges = points[cells[:, 1:]] - points[cells[:, :1]]
    volumes = np.linalg.det(edges / spacing[cells[:, :1], None])
    inverted = volumes < 0
    cells[inverted, :2] = cells[inverted, 1::-1]
    return cells[np.abs(volumes) > _FLAT]


def _cells(cloud: Cloud, region: Region) -> tuple[Ghosts, Ints]:
    """Return a halo, and the cells whose first point is this rank's, in its extended numbering.

    Each lies in one zone, so that jumps stay sharp.

    Collective.
    """
    dimension = cloud.points.shape[1]
    near = nearest(cloud, cloud.points, min(_halo_size(dimension), cloud.count), zones=cloud.zones)
    halo = cloud.ghosts(near.indices)
    names = halo.names
    points = halo.extend(cloud.points)
    coordinates = halo.extend(cloud.coordinates)
    spacing = halo.extend(near.radius)
    zones = halo.extend(cloud.own_zones)
    with together(cloud.comm):
        by_zone = [np.empty((0, dimension + 1), np.int64)]
        for zone in np.unique(cloud.own_zones):
            own = np.flatnonzero(zones == zone)
            if len(own) > dimension:
                by_zone.append(own[_simplices(points[own], names[own], spacing[own])])
        cells = np.concatenate(by_zone)
        has_own_point = (cells < len(cloud)).any(axis=1)
        has_earlier_point = names[cells].min(axis=1) < cloud.start
        cells = cells[has_own_point & ~has_earlier_point]
        # Delaunay fills the convex hull, with long cells where no points are.
        sides = np.linalg.norm(points[cells] - points[np.roll(cells, 1, axis=1)], axis=2)
        cells = cells[sides.max(axis=1) <= spacing[cells].max(axis=1)]
        middles = coordinates[cells].mean(axis=1)
        inside = region.contains(middles) & (region.zones.plainly(middles) == zones[cells[:, 0]])
        for corner in cells.T:
            inside &= region.contains((middles + coordinates[corner]) / 2)
    return halo, cells[inside]


def _write_index(path: Path, kind: str, entries: list[_Entry], arrays: dict[str, Floats]) -> None:
    """Write a file that lists others. For pieces of one grid, it must describe their ``arrays``."""
    root = Element("VTKFile", type=kind, version="0.1")
    body = SubElement(root, kind)
    if arrays:
        points = SubElement(body, "PPoints")
        SubElement(points, "PDataArray", type="Float64", NumberOfComponents="3")
        point_data = SubElement(body, "PPointData")
        for name, values in arrays.items():
            width = {"NumberOfComponents": str(values.shape[1])} if values.ndim > 1 else {}
            SubElement(point_data, "PDataArray", width, type="Float64", Name=name)
    body.extend(Element(tag, attributes) for tag, attributes in entries)
    ElementTree(root).write(path, "utf-8", xml_declaration=True)


def _escaped(name: str) -> str:
    """Return a name that is fit for an XML attribute, since meshio writes names as they are."""
    return escape(name, {'"': "&quot;"}).encode("ascii", "xmlcharrefreplace").decode()


def _write(
    comm: Comm, path: Path, coordinates: Floats, cells: Ints, arrays: dict[str, Floats]
) -> Path:
    """Write one time, in a piece from each rank, and return the file to open. Collective."""

    def piece(rank: int) -> Path:
        return path if comm.size == 1 else path.with_stem(f"{path.stem}.{rank}")

    dimension = coordinates.shape[1]
    whole = path if comm.size == 1 else path.with_suffix(".pvtu")
    counts = comm.allgather(len(cells))
    with together(comm), explained("write", path, "Choose another path."):
        if len(cells):
            points = np.pad(coordinates, [(0, 0), (0, 3 - dimension)])
            named = {_escaped(name): values for name, values in arrays.items()}
            mesh = meshio.Mesh(points, [(_CELLS[dimension], cells)], named)
            meshio.write(piece(comm.rank), mesh, "vtu")
        if comm.size > 1 and comm.rank == 0:
            sources = [piece(rank).name for rank, count in enumerate(counts) if count]
            entries = [("Piece", {"Source": source}) for source in sources]
            _write_index(whole, "PUnstructuredGrid", entries, arrays)
    return whole


def _joined(solution: Solution, of: Sequence[str], arrays: dict[str, Floats]) -> dict[str, Floats]:
    """Return the arrays with each vector and matrix as one, padded to the three axes of VTK."""
    joined = dict(arrays)
    for text in of:
        sizes = solution.shape_of(text)
        if sizes and max(sizes) <= 3:
            titles = solution.components(text)
            tensor = np.column_stack([arrays[title] for title in titles]).reshape(-1, *sizes)
            padded = np.pad(tensor, [(0, 0), *((0, 3 - size) for size in sizes)])
            joined = {
                name: each for name, each in joined.items() if name in of or name not in titles
            }
            joined[text] = padded.reshape(len(padded), 3 ** len(sizes))
    return joined


def export(solution: Solution, path: Path, of: Sequence[str]) -> Path:
    """Write the expressions ``of`` at every saved time, and return the file to open. Collective.

    That is a .vtu, or a .pvtu that lists each rank's piece, or a .pvd that lists several times.
    Raises InputError if ``path`` is unfit or there are more than three dimensions.
    """
    comm = solution.comm
    model = solution.model
    if path.suffix.lower() not in (".vtu", ".pvd"):
        raise InputError(f"Cannot export to {path}. End its name with .vtu.")
    if model.dimension > 3:
        raise InputError(
            "VTK files hold at most 3 dimensions. Use gpmpi plot --at, or gpmpi eval on a slice."
        )
    several = len(solution.snapshots) > 1
    written: list[_Entry] = []
    cloud = None
    for number, snapshot in enumerate(solution.snapshots):
        if snapshot.cloud is not cloud:
            cloud = snapshot.cloud
            halo, cells = _cells(cloud, model.region)
        coordinates = snapshot.cloud.coordinates
        places = model.region.zones.within(coordinates, snapshot.cloud.zones)
        shown = quantities(solution, of, model.at_time(places, snapshot.time))
        scalars = {each.title: each.values for each in shown}
        arrays = {name: halo.extend(each) for name, each in _joined(solution, of, scalars).items()}
        stem = f"{path.stem}-{number:04}" if several else path.stem
        file = _write(comm, path.with_name(f"{stem}.vtu"), halo.extend(coordinates), cells, arrays)
        time = float(snapshot.time or 0)
        written.append(("DataSet", {"timestep": repr(time), "file": file.name}))
    if not several:
        return file
    collection = path.with_suffix(".pvd")
    with together(comm), explained("write", path, "Choose another path."):
        if comm.rank == 0:
            _write_index(collection, "Collection", written, {})
    return collection
