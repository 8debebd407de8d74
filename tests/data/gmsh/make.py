"""Have Gmsh write the meshes in this folder: `python make.py`, with its Python package (4.15.2).

A file is named after its model and its format: 2 or 4, then b if it is binary. Some surfaces are
written as STL.
"""

import os
from pathlib import Path

import gmsh

occ = gmsh.model.occ
geo = gmsh.model.geo
mesh = gmsh.model.mesh
ALL = ("2", "2b", "4", "4b")
PARTITIONS = 3
GHOSTS = {"PartitionCreateGhostCells": 1}
INCOMPLETE = {"SecondOrderIncomplete": 1}


def at(dimension, axis, value):
    """Return the entities that lie in a plane."""
    low = [value - 1e-3 if k == axis else -9 for k in range(3)]
    high = [value + 1e-3 if k == axis else 9 for k in range(3)]
    return [tag for _, tag in gmsh.model.getEntitiesInBoundingBox(*low, *high, dimension)]


def group(dimension, tags, name="", tag=-1):
    number = gmsh.model.addPhysicalGroup(dimension, tags, tag)
    gmsh.model.setPhysicalName(dimension, number, name)


def name_ends(dimension, cells=True):
    """Group the ends x = 0 (reversed) and x = 2, and both again under one more name."""
    left = at(dimension - 1, 0, 0)
    right = at(dimension - 1, 0, 2)
    group(dimension - 1, [-tag for tag in left] if dimension > 1 else left, "left", 1)
    group(dimension - 1, right, "right side", 2)
    group(dimension - 1, left + right, "ends", 3)
    if cells:
        group(dimension, [tag for _, tag in gmsh.model.getEntities(dimension)], "body", 1)


def blocks(dimension, second=(1, 0, 1, 1), joined=True):
    """Draw a unit square or cube, and another from (x, y) with this width and height."""
    for x, y, width, height in [(0, 0, 1, 1), second]:
        if dimension == 2:
            occ.addRectangle(x, y, 0, width, height)
        else:
            occ.addBox(x, y, y, width, height, height)
    if joined:
        occ.removeAllDuplicates()
    occ.synchronize()


def rod():
    points = [occ.addPoint(x, 0, 0) for x in (2, 1, 0)]
    occ.addLine(*points[:2])
    occ.addLine(*points[1:])
    occ.synchronize()
    name_ends(1)
    mesh.generate(1)


def plate():
    """Triangles and quadrangles on [0, 2] x [0, 1], an inner group and a point off the plane."""
    blocks(2)
    occ.addPoint(5, 5, 5)
    occ.synchronize()
    name_ends(2)
    group(1, at(1, 0, 1), "interface")
    mesh.setTransfiniteAutomatic([(2, 2)])
    mesh.generate(2)


def bar():
    """Hexahedra, prisms, pyramids and tetrahedra on [0, 2] x [0, 1] x [0, 1]."""
    origin = geo.addPoint(0, 0, 0)
    edge = geo.extrude([(0, origin)], 0, 1, 0, [1])[1]
    for recombine in (True, False):
        edge, face, *_ = geo.extrude([edge], 0, 0, 0.5, [1], recombine=recombine)
        geo.extrude([face], 1, 0, 0, [1], recombine=True)
    geo.synchronize()
    geo.extrude([(2, tag) for tag in at(2, 0, 1)], 1, 0, 0)
    geo.synchronize()
    name_ends(3)
    gmsh.option.setNumber("Mesh.MeshSizeMax", 9)
    gmsh.option.setNumber("Mesh.MeshSizeMin", 9)
    mesh.generate(3)


def skin(dimension):
    """Only the boundary and the interface are in groups, so no cells are saved."""
    blocks(dimension)
    name_ends(dimension, cells=False)
    sides = [
        tag
        for axis in range(1, dimension)
        for end in (0, 1)
        for tag in at(dimension - 1, axis, end)
    ]
    group(dimension - 1, sides, "surface")
    group(dimension - 1, at(dimension - 1, 0, 1), "interface")
    mesh.generate(dimension)


def ring():
    """Circles about a centre that is no part of the mesh.

    They are in groups with no name and with a name in common.
    """
    centre = geo.addPoint(0, 0, 0)
    loops = []
    for radius in (1, 0.5):
        points = [
            geo.addPoint(radius * x, radius * y, 0) for x, y in [(1, 0), (0, 1), (-1, 0), (0, -1)]
        ]
        loops.append(
            geo.addCurveLoop([geo.addCircleArc(points[k - 1], centre, points[k]) for k in range(4)])
        )
    geo.addPlaneSurface(loops)
    geo.synchronize()
    group(1, [1, 2, 3, 4], tag=7)
    group(1, [5, 6], "bore")
    group(1, [7, 8], "böre")
    mesh.generate(2)


def outline():
    occ.addRectangle(0, 0, 0, 2, 1)
    occ.synchronize()
    name_ends(2, cells=False)
    group(1, at(1, 1, 0) + at(1, 1, 1), "walls")
    mesh.generate(2)


def ends_only():
    blocks(2)
    name_ends(2, cells=False)
    mesh.generate(2)


def periodic():
    blocks(2)
    name_ends(2)
    mesh.setPeriodic(1, at(1, 0, 2), at(1, 0, 0), [1, 0, 0, 2, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1])
    mesh.generate(2)


def sparse():
    plate()
    tags = mesh.getNodes()[0].tolist()
    mesh.renumberNodes(tags, [10**9 - 1000 * tag for tag in tags])


def pair(dimension, second, joined=False):
    blocks(dimension, second, joined)
    mesh.generate(dimension)


def hollow():
    occ.cut([(3, occ.addBox(0, 0, 0, 1, 1, 1))], [(3, occ.addBox(0.25, 0.25, 0.25, 0.5, 0.5, 0.5))])
    occ.synchronize()
    mesh.generate(2)


def pin():
    """A pin in a bore that it fills, each cut into its own facets."""
    occ.cut(
        [(3, occ.addBox(0, 0, 0, 1, 1, 0.5))], [(3, occ.addCylinder(0.5, 0.5, 0, 0, 0, 0.5, 0.3))]
    )
    cylinder = occ.addCylinder(0.5, 0.5, 0, 0, 0, 1, 0.3)
    occ.rotate([(3, cylinder)], 0.5, 0.5, 0, 0, 0, 1, 0.3)
    occ.synchronize()
    mesh.generate(2)


def cored():
    occ.addDisk(0, 0, 0, 0.5, 0.5)
    occ.addDisk(0, 0, 0, 1, 1)
    occ.removeAllDuplicates()
    occ.synchronize()
    group(2, [1], "core", 1)
    group(2, [2], "sheath", 2)
    mesh.generate(2)


def write_stl(name, model, size):
    gmsh.initialize(readConfigFiles=False)
    gmsh.option.setNumber("General.Verbosity", 1)
    for key, value in {"MeshSizeMax": size, "MeshSizeMin": size, "Binary": 1}.items():
        gmsh.option.setNumber(f"Mesh.{key}", value)
    model()
    gmsh.write(f"{name}.stl")
    gmsh.finalize()


def write(name, model, formats, order=1, partitions=0, data=False, **options):
    gmsh.initialize(readConfigFiles=False)
    gmsh.option.setNumber("General.Verbosity", 1)
    for key, value in ({"MeshSizeMax": 0.6, "MeshSizeMin": 0.6} | options).items():
        gmsh.option.setNumber(f"Mesh.{key}", value)
    model()
    if order > 1:
        mesh.setOrder(order)
    if partitions:
        mesh.partition(partitions)
    for code in formats:
        gmsh.option.setNumber("Mesh.MshFileVersion", {"2": 2.2, "4": 4.1}[code[0]])
        gmsh.option.setNumber("Mesh.Binary", code.endswith("b"))
        gmsh.write(path := f"{name}-{code}.msh")
        if data:
            view = gmsh.view.add("$Nodes")
            tags, coordinates, _ = mesh.getNodes()
            gmsh.view.addHomogeneousModelData(view, 0, "", "NodeData", tags, coordinates[::3])
            gmsh.view.write(view, path, append=True)
    gmsh.finalize()


def main():
    os.chdir(Path(__file__).parent)
    write("rod", rod, ["2", "4b"], order=2)
    write("plate", plate, ALL)
    write("plate-order2", plate, ["2b"], order=2)
    write("plate-order2-incomplete", plate, ["4"], order=2, **INCOMPLETE)
    write("plate-order3", plate, ["4b"], order=3)
    write("plate-all", plate, ["4", "4b"], SaveAll=1)
    write("plate-parametric", plate, ALL, SaveParametric=1)
    write("plate-partitioned", plate, ["2", "4b"], partitions=PARTITIONS)
    write("plate-ghosts", plate, ALL, partitions=PARTITIONS, **GHOSTS)
    write("plate-periodic", periodic, ["2", "4b"])
    write("plate-data", plate, ["2b", "4"], data=True)
    write("plate-sparse", sparse, ["2", "4b"], Renumber=0, PreserveNumberingMsh2=1)
    write("bar", bar, ["2", "4b"])
    write("bar-order2", bar, ["2"], order=2)
    write("bar-order2-incomplete", bar, ["2b", "4"], order=2, **INCOMPLETE)
    write("bar-order3", bar, ["2b"], order=3)
    write("bar-ghosts", bar, ["4"], partitions=2, SaveAll=1, **GHOSTS)
    write("skin2", lambda: skin(2), ["2", "4"])
    write("skin3", lambda: skin(3), ["4b"], MeshSizeMax=9, MeshSizeMin=9)
    write("outline", outline, ["2"])
    write("cored-order2", cored, ["4"], order=2, MeshSizeMax=0.2, MeshSizeMin=0.1)
    write("ring", ring, ["4"], SaveAll=1)
    write("emptied", plate, ["2"], SaveAll=1)
    write("ends", ends_only, ["4"])
    write("split", plate, ["2", "4"], partitions=2, PartitionSplitMeshFiles=1, **GHOSTS)
    for path in Path().glob("split-*_2.msh"):
        path.unlink()
    write("pinched", lambda: pair(2, (1, 1, 1, 1), joined=True), ["2"])
    seconds = {"matching": (1, 0, 1, 1), "touching": (1, 0.3, 1, 0.5), "crossing": (0.9, 0.3, 1, 1)}
    for name, second in (seconds | {"nested": (0.3, 0.3, 0.4, 0.4)}).items():
        write(f"unjoined-{name}2", lambda second=second: pair(2, second), ["2"])
        write(
            f"unjoined-{name}3",
            lambda second=second: pair(3, second),
            ["2b"],
            MeshSizeMax=9,
            MeshSizeMin=9,
        )
    write_stl("hollow", hollow, 9)
    write_stl("wall", lambda: pair(3, (1, 0, 1, 1), joined=True), 9)
    write_stl("pin", pin, 0.25)


if __name__ == "__main__":
    main()
