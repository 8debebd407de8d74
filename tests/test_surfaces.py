"""STL and OBJ files of several bodies, and as programs other than trimesh write them."""

import numpy as np
import pytest
import trimesh
from helpers import ROOT, poisson, scattered
from mpi4py import MPI
from scipy.spatial.transform import Rotation

import gpmpi
from gpmpi.geometry.polyhedra import spans
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.surfaces import read_surface
from gpmpi.solver.discretise import prepare

BY_GMSH = ROOT / "tests" / "data" / "gmsh"


def box(low, high):
    return trimesh.creation.box(bounds=np.broadcast_arrays(low, high, np.zeros(3))[:2])


def void(low, high):
    mesh = box(low, high)
    mesh.invert()
    return mesh


def stl(*meshes):
    return trimesh.util.concatenate(meshes).export(file_type="stl")


def measures(content, kind="stl"):
    """Return the volume and the area of what a file encloses."""
    shape = read_surface("a", content, kind)
    assert shape.flaw is None
    corners = shape.body.corners
    return (spans(corners) * corners[:, 0]).sum() / 3, shape.body.sizes.sum()


ASSEMBLIES = {
    "overlapping": ([box(0, 2), box(1, 3)], 15, 42),
    "overlapping flush": ([box(0, [2, 1, 1]), box([1, 0, 0], [3, 1, 1])], 3, 14),
    "face to face": ([box(0, 1), box([1, 0, 0], [2, 1, 1])], 2, 10),
    "with unlike facets": ([box(0, 1), box([1, 0, 0], [2, 1, 1]).subdivide()], 2, 10),
    "standing on a face": ([box(0, 3), box([1, 1, 3], [2, 2, 4])], 28, 58),
    "sharing an edge": ([box(0, 1), box([1, 1, 0], [2, 2, 1])], 2, 12),
    "apart": ([box(0, 1), box(2, 3)], 2, 12),
    "repeated": ([box(0, 1), box(0, 1)], 1, 6),
    "flush within": ([box(0, 2), box(0, 1)], 8, 24),
    "one inside out": ([box(0, 2), void(1, 3)], 15, 42),
    "cavity": ([box(0, 3), void(1, 2)], 26, 60),
    "cavity, all inside out": ([void(0, 3), box(1, 2)], 26, 60),
    "filled cavity": ([box(0, 3), void(1, 2), box(1, 2)], 27, 54),
    "island": ([box(0, 5), void(1, 4), box(2, 3)], 99, 210),
    "cavity and a neighbour": ([box(0, 3), void(1, 2), box([3, 0, 0], [4, 3, 3])], 35, 72),
    "cavity half filled": ([box(0, 4), void(1, 3), box(0, [2, 4, 4])], 60, 112),
}


@pytest.mark.parametrize("name", ASSEMBLIES)
@pytest.mark.parametrize("turn", [[0, 0, 0], [0.3, 0.5, 0.7]], ids=["square", "slanted"])
def test_bodies_are_joined_and_cavities_kept(name, turn):
    meshes, volume, area = ASSEMBLIES[name]
    mesh = trimesh.util.concatenate(meshes)
    mesh.vertices = Rotation.from_rotvec(turn).apply(np.array(mesh.vertices))
    assert measures(stl(mesh)) == pytest.approx((volume, area), rel=1e-4)


def random_blocks(seed):
    """Return boxes on a grid, and which cells they fill, with a layer of empty cells all round."""
    random = np.random.default_rng(seed)
    filled = np.zeros((6, 6, 6), bool)
    meshes = []
    for low, size in zip(random.integers(0, 3, (4, 3)), random.integers(1, 3, (4, 3)), strict=True):
        filled[tuple(map(slice, low + 1, low + size + 1))] = True
        meshes.append(box(low, low + size))
    return trimesh.util.concatenate(meshes), filled


def is_filled(filled, points):
    return filled[tuple(np.floor(points + 1).astype(int).T)]


@pytest.mark.parametrize("seed", range(20))
def test_joints_leave_no_false_normals(seed):
    """Slanted and in single precision, faces that are flush differ by rounding."""
    mesh, filled = random_blocks(seed)
    turn = Rotation.from_rotvec([0.3, 0.5, 0.7])
    mesh.vertices = turn.apply(np.array(mesh.vertices)) + 10
    shape = read_surface("a", stl(mesh), "stl")
    rims = [shape.corners(), *(path.at(np.array([0.21, 0.77])) for path in shape.paths())]
    samples = Samples.joined([rim.samples for rim in rims])
    point, side = np.nonzero(samples.parts >= 0)
    places = turn.inv().apply(samples.coordinates[point] - 10)
    normals = turn.inv().apply(samples.normals[point, side]).round(2)
    on_a_face = np.zeros(len(places), bool)
    for octant in np.ndindex(2, 2, 2):
        beside = places + 0.02 * (np.array(octant) - 0.5) * (normals == 0)
        on_a_face |= is_filled(filled, beside - 0.01 * normals) & ~is_filled(
            filled, beside + 0.01 * normals
        )
    assert len(on_a_face) > 24
    assert on_a_face.all()


def test_triangles_in_any_order_give_the_right_solid_or_an_error():
    points = 4 * scattered(500, 3)
    read = 0
    for seed in range(30):
        mesh, filled = random_blocks(seed)
        mesh.faces = np.random.default_rng(seed).permutation(mesh.faces)
        try:
            shape = read_surface("a", stl(mesh), "stl")
        except gpmpi.InputError:
            continue
        if shape.flaw is None:
            assert np.array_equal(
                shape.inside(points, np.zeros(3), True), is_filled(filled, points)
            )
            read += 1
    assert read > 0


def test_touching_bodies_with_their_triangles_mixed():
    mesh = trimesh.util.concatenate(
        [box(corner, np.add(corner, 1)) for corner in np.ndindex(2, 2, 1)]
    )
    mesh.faces = np.random.default_rng(0).permutation(mesh.faces)
    assert measures(stl(mesh)) == pytest.approx((4, 16))


def test_heat_crosses_a_joint(comm, folder):
    """The bar is insulated but for its ends, so a wall at either joint would stop the flow."""
    if comm.rank == 0:
        (folder / "a.stl").write_bytes(
            stl(box(0, 1), box([1, 0, 0], [2, 1, 1]), box([1.5, 0, 0], [3, 1, 1]))
        )
    comm.Barrier()
    domain = {"file": folder / "a.stl", "parts": {"cold": "x == 0", "hot": "x == 3"}}
    boundary = {"cold": "u = 0", "hot": "u = 3", "default": "dn(u) = 0"}
    solution = gpmpi.solve(
        poisson("lap(u) = 0", domain=domain, boundary=boundary, points=600), comm
    )
    assert solution.evaluate([[1, 0.5, 0.5], [1.75, 0.2, 0.4]], "u") == pytest.approx(
        [1, 1.75], abs=1e-3
    )


@pytest.mark.parametrize(("name", "volume", "area"), [("hollow", 0.875, 7.5), ("wall", 2, 10)])
def test_surfaces_that_gmsh_exports(name, volume, area):
    """Gmsh turns the cavity's wall outward, and writes the wall between two volumes once."""
    assert measures((BY_GMSH / f"{name}.stl").read_bytes()) == pytest.approx((volume, area))


def crossed():
    """Return a closed surface with one corner pushed out through the other side."""
    mesh = box(0, 1)
    mesh.vertices[-1] = [0.5, 0.5, -1]
    return mesh


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(
            stl(box(0, 3), box(1, 2)), "could be a cavity or an overlapping body", id="nested"
        ),
        pytest.param(stl(crossed()), "crosses or touches itself", id="crossed"),
        pytest.param((BY_GMSH / "pin.stl").read_bytes(), "leaves cracks", id="cracked"),
    ],
)
def test_solids_in_doubt_are_refused(tmp_path, content, message):
    (tmp_path / "a.stl").write_bytes(content)
    with pytest.raises(gpmpi.InputError, match=message):
        prepare(MPI.COMM_SELF, poisson(domain={"file": tmp_path / "a.stl"}))


@pytest.mark.parametrize(
    ("encoding", "title"),
    [("cp1252", "Gehäuse"), ("shift_jis", "部品"), ("utf-8-sig", "Ø12"), ("utf-16", "Ø12")],
)
def test_text_in_any_encoding(encoding, title):
    mesh = box(0, [1, 2, 3])
    as_stl = mesh.export(file_type="stl_ascii").replace("solid", f"solid {title}")
    as_obj = mesh.export(file_type="obj", header=None).lstrip() + f"\n# {title}\n"
    assert measures(as_stl.encode(encoding)) == pytest.approx((6, 22))
    assert measures(as_obj.encode(encoding), "obj") == pytest.approx((6, 22))


def prism(outline, bottom):
    """Return a prism of height 1 as OBJ text, with whole faces and indices from the end."""
    count = len(outline)
    lower = np.arange(count) - 2 * count
    upper = lower + count
    faces = [
        lower[::-1],
        upper,
        *np.column_stack([lower, np.roll(lower, -1), np.roll(upper, -1), upper]),
    ]
    lines = [f"v {x} {y} {z}" for z in (bottom, bottom + 1) for x, y in outline]
    lines += ["vn 0 0 1", *("f " + " ".join(f"{index}//1" for index in face) for face in faces)]
    return "".join(f"{line}\n" for line in lines)


ELL = [(2, 0), (2, 1), (1, 1), (1, 2), (0, 2), (0, 0)]


@pytest.mark.parametrize(
    "change", [("", ""), (" ", "\t"), ("\n", " # note\r\n  "), ("f ", "f \\\n")]
)
def test_obj_with_concave_faces_and_relative_indices(change):
    text = prism(ELL, 0) + prism(ELL, 1)
    assert measures(text.replace(*change).encode(), "obj") == pytest.approx((6, 22))


@pytest.mark.parametrize("line", ["f 1 2 99", "f 1 2", "f 0 1 2", "f 1 2 x", "v 1 2"])
def test_a_damaged_obj_is_refused(line):
    with pytest.raises(gpmpi.InputError, match="cannot be read as OBJ"):
        read_surface("a", (prism(ELL, 0) + line).encode(), "obj")


@pytest.mark.parametrize(
    "meshes",
    [
        [box(0, [2, 0.7, 2]), box([0, 0.7, 0], 2)],
        [box([i, j, 0], [i + 1, j + 1, 2]) for i in (0, 1) for j in (0, 1)],
        [box(0, [400, 2, 2])],
    ],
    ids=["two bodies", "four bodies", "a long bar"],
)
def test_a_part_takes_no_side_from_the_faces_beside_it(tmp_path, meshes):
    (tmp_path / "a.stl").write_bytes(stl(*meshes))
    domain = {"file": tmp_path / "a.stl", "parts": {"top": "z == 2", "front": "y == 0"}}
    model, _, samples = prepare(MPI.COMM_SELF, poisson(domain=domain, points=1500))
    on_boundary = samples.parts >= 0
    for name, normal in {"top": [0, 0, 1], "front": [0, -1, 0]}.items():
        named = samples.parts[on_boundary] == model.region.parts.index(name)
        np.testing.assert_array_equal(named, samples.normals[on_boundary] @ normal > 0.9)
