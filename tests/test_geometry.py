import h5py
import meshio
import numpy as np
import pytest
import trimesh
from helpers import CONFIGS, error, gathered, grid, manufactured, poisson, rms
from mpi4py import MPI
from scipy.spatial import Delaunay, KDTree

import gpmpi
from gpmpi.solver.discretise import prepare

FLUX = {"default": "dn(u) + u = dn(truth) + truth"}
DOMAINS = {
    "disc": {"ball": {"center": [3, 0], "radius": 2}},
    "ball": {"ball": {"center": [0, 0, 0], "radius": 1}},
    "star": {
        "polygon": [
            [np.cos(a) * (1 + 0.3 * np.cos(5 * a)), np.sin(a)] for a in np.arange(500) * np.pi / 250
        ]
    },
    "notched": {
        "box": {"x": [0, 1], "y": [0, 1]},
        "holes": {"notch": {"box": {"x": [0.5, 1], "y": [0.5, 1]}}},
    },
    "bitten": {
        "box": dict.fromkeys("xyz", (0, 1)),
        "holes": {"bite": {"ball": {"center": [1, 1, 1], "radius": 0.6}}},
    },
}


def points_of(comm, domain, **points):
    model, _, samples = prepare(comm, poisson(domain=domain, points=points))
    samples = samples.map(lambda column: gathered(comm, column))
    return model.region, samples.subset(np.argsort(samples.identity))


@pytest.mark.parametrize("name", DOMAINS)
def test_points_are_even_and_normals_point_outward(name):
    region, samples = points_of(MPI.COMM_SELF, DOMAINS[name], count=3000)
    gaps = KDTree(samples.coordinates).query(samples.coordinates, [2])[0]
    assert len(gaps) == pytest.approx(3000, rel=0.06) and gaps.min() > 0.35 * np.median(gaps)
    assert region.contains(samples.coordinates).all()
    edge = samples.subset(samples.parts[:, 0] >= 0)
    assert np.mean(region.contains(edge.coordinates + 1e-3 * edge.normals[:, 0])) < 0.02


@pytest.mark.parametrize("name", DOMAINS)
def test_solves_on_each_shape(name):
    dimension = 3 if name in ("ball", "bitten") else 2
    problem = manufactured(dimension=dimension, domain=DOMAINS[name], boundary=FLUX, points=2000)
    assert error(gpmpi.solve(problem)) < (1e-3 if dimension == 3 else 1e-5)


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["star", "bitten"])
def test_points_are_the_same_on_any_ranks(name):
    shared, alone = (
        points_of(comm, DOMAINS[name], count=1500, density="2 + x")[1]
        for comm in (MPI.COMM_WORLD, MPI.COMM_SELF)
    )
    assert all(np.array_equal(a, b) for a, b in zip(shared, alone, strict=True))


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("layout", ["even", "random"])
def test_points_follow_the_density(dimension, layout):
    box = {"box": dict.fromkeys("xyz"[:dimension], (0, 1))}
    samples = points_of(MPI.COMM_SELF, box, count=8000, density="exp(3*x)", layout=layout)[1]
    middle = samples.coordinates[(np.abs(samples.coordinates[:, 1:] - 0.5) < 0.35).all(axis=1), 0]
    low, high = np.histogram(middle, [0.15, 0.5, 0.85])[0]
    assert high / low == pytest.approx(np.exp(1.05), rel=0.15)


@pytest.mark.parametrize("name", ["disc", "ball"])
def test_boundary_count(name):
    samples = points_of(MPI.COMM_SELF, DOMAINS[name], count=2000, boundary=600)[1]
    assert (samples.parts[:, 0] >= 0).sum() == pytest.approx(600, rel=0.12)


@pytest.mark.parametrize(
    ("name", "kind"), [("a.stl", "stl"), ("a.STL", "stl_ascii"), ("a.obj", "obj")]
)
def test_surface_files(tmp_path, name, kind):
    mesh = trimesh.creation.annulus(0.4, 1.0, 0.6, sections=24)
    mesh.faces[::3] = mesh.faces[::3, ::-1]  # The orientation is not relied on.
    mesh.export(tmp_path / name, file_type=kind)
    solution = gpmpi.solve(
        manufactured(dimension=3, domain={"file": tmp_path / name}, boundary=FLUX, points=2000)
    )
    gpmpi.save(solution, tmp_path / "r.h5")
    (tmp_path / name).unlink()
    stored = gpmpi.load(tmp_path / "r.h5")
    assert rms(stored.evaluate(mesh.vertices, "u - truth")) < 1e-3
    with pytest.raises(gpmpi.InputError, match="outside"):
        stored.evaluate([0, 0, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "not a closed surface"), (b"solid\n", "no surface|cannot be read")],
)
def test_bad_surfaces(tmp_path, content, message):
    box = trimesh.creation.box()
    (tmp_path / "a.stl").write_bytes(
        content or trimesh.Trimesh(box.vertices, box.faces[1:]).export(file_type="stl")
    )
    with pytest.raises(gpmpi.InputError, match=message):
        gpmpi.solve(poisson(domain={"file": tmp_path / "a.stl"}))


@pytest.mark.parametrize("version", ["2.2", "4.1"])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("dimension", [2, 3])
def test_gmsh_files(tmp_path, version, binary, dimension):
    corners = np.vstack([np.zeros(dimension), np.eye(dimension)])
    mesh = Delaunay(points := np.vstack([corners, np.full(dimension, 0.2)]))
    left = mesh.convex_hull[(points[mesh.convex_hull, 0] == 0).all(axis=1)]
    kinds = ["line", "triangle", "tetra"][dimension - 2 :]
    tags = [np.full(len(left), 7), np.full(len(mesh.simplices), 1)]
    owners = np.where(points[:, :1] == 0, [dimension - 1, 7], [dimension, 1])
    data = {"gmsh:physical": tags, "gmsh:geometrical": tags}
    cells, names = (
        list(zip(kinds, [left, mesh.simplices], strict=False)),
        {"left": np.array([7, dimension - 1])},
    )
    padded = np.pad(points, [(0, 0), (0, 3 - dimension)])
    meshio.gmsh.write(
        tmp_path / "a.msh",
        meshio.Mesh(padded, cells, {"gmsh:dim_tags": owners}, data, names),
        version,
        binary,
    )
    boundary = {"left": "u = 0", "surface": "dn(u) = dn(truth)"}
    problem = manufactured(
        truth="sin(x)*exp(y)", domain={"file": tmp_path / "a.msh"}, boundary=boundary, points=500
    )
    assert error(gpmpi.solve(problem)) < 1e-5


def square_cloud():
    """Return rows for the unit square, with each corner listed for both its sides."""
    points = grid(25)
    sides = [(axis, end, points[points[:, axis] == end]) for axis in (0, 1) for end in (0, 1)]
    inside = points[((points > 0) & (points < 1)).all(axis=1)]
    parts = [""] * len(inside) + [("wall", "lid")[axis] for axis, _, own in sides for _ in own]
    normals = [0 * inside] + [
        np.tile(np.eye(2)[axis] * (2 * end - 1), (len(own), 1)) for axis, end, own in sides
    ]
    return np.vstack([inside, *(own for _, _, own in sides)]), parts, np.vstack(normals)


def write_cloud(path, points, parts, normals):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(points=points, part=parts, normals=normals)
        return
    rows = [
        f"{x},{y},{p},{n if p else ''},{m if p else ''}"
        for (x, y), p, (n, m) in zip(points, parts, normals, strict=True)
    ]
    path.write_text("\n".join(["x,y,part,nx,ny", *rows]))


@pytest.mark.parametrize("name", ["cloud.csv", "cloud.h5"])
def test_point_clouds(comm, tmp_path, name):
    points, parts, normals = square_cloud()
    write_cloud(tmp_path / name, points, parts, normals)
    problem = manufactured(
        domain={"file": tmp_path / name}, boundary={"wall": "u = truth", "lid": "dn(u) = dn(truth)"}
    )
    solution = gpmpi.solve(problem, comm)
    assert solution.summary["points"] == 625 and rms(solution.evaluate(grid(7), "u - truth")) < 1e-5
    write_cloud(tmp_path / name, points, parts, -normals)
    with pytest.raises(gpmpi.InputError, match="point into the domain"):
        gpmpi.solve(problem, comm)


@pytest.mark.parametrize("name", ["pipe", "wedge"])
def test_check_draws_the_points(gpmpi_command, tmp_path, name):
    from matplotlib.image import imread

    assert gpmpi_command("check", CONFIGS / f"{name}.toml", "--plot", "p.png")[0] == 0
    pixels = (imread(tmp_path / "p.png")[..., :3].reshape(-1, 3) * 255).round()
    for colour in ([31, 119, 180], [255, 127, 14]):  # One for each part.
        assert (np.abs(pixels - colour).sum(axis=1) < 60).sum() > 300
