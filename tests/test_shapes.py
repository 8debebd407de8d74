"""Shapes with curved faces: conditions, cylinders, unions, and facets that stand for curves."""

import subprocess
import sys

import numpy as np
import pytest
import trimesh
from helpers import ROOT, error, poisson

import gpmpi
from gpmpi.errors import InputError
from gpmpi.geometry.compression import compressed
from gpmpi.geometry.sampling import sample
from gpmpi.model.reading import read_model

MESHES = ROOT / "tests" / "data" / "gmsh"


def tube(start, end, radius):
    return {"cylinder": {"start": start, "end": end, "radius": radius}}


def ellipse(corners):
    angles = 2 * np.pi * np.arange(corners) / corners
    return {"polygon": np.column_stack([2 * np.cos(angles), np.sin(angles)])}


def harmonic(domain, count=600):
    """Its Robin condition holds only if the normals are those of the shape that is solved on."""
    return poisson(
        "lap(u) = 0",
        define={"truth": "exp(x)*sin(y)"},
        domain=domain,
        boundary={"default": "dn(u) + u = dn(truth) + truth"},
        exact={"u": "truth"},
        points={"count": count, "layout": "even"},
        solver={"balance": False},
    )


def points_of(comm, domain, count=600):
    model = read_model(poisson(domain=domain, points=count))
    return sample(comm, model.region, model.problem.points, None, model.selectors)


LENS = {"inside": "(x - 0.5)^2 + y^2 < 1 and (x + 0.5)^2 + y^2 < 1"}
KEYHOLE = [{"ball": {"center": [0, 0], "radius": 1}}, {"box": {"x": [0, 2], "y": [-0.6, 0.6]}}]


@pytest.mark.parametrize(
    ("domain", "size", "closeness"),
    [
        ({"inside": "x^2 + x*y + y^2 < 1"}, 2 * np.pi / np.sqrt(3), 1e-8),
        (LENS, 2 * np.pi / 3 - np.sqrt(3) / 2, 1e-8),
        ({"inside": "abs(x - 100) + abs(y) < 1"}, 2, 1e-8),
        ({"box": {"x": [0, np.pi], "y": [0, 3]}, "inside": "y < 1 + sin(x)"}, np.pi + 2, 1e-8),
        ({"union": KEYHOLE}, np.pi + 2.4 - 0.48 - np.arcsin(0.6), 1e-8),
        ({"inside": "x^2 + y^2 < 1 and x^2 + y^2 > 0.99"}, 0.01 * np.pi, 1e-6),
        (ellipse(62), 2 * np.pi, 2e-5),
        (ellipse(62) | {"smooth": False}, 62 * np.sin(2 * np.pi / 62), 1e-12),
        (ellipse(12), 6, 1e-12),
        (tube([0, 0, 0], [1, 2, 2], 0.8), 1.92 * np.pi, 1e-5),
    ],
)
def test_a_shape_has_its_true_size(domain, size, closeness):
    solution = gpmpi.solve(harmonic(domain).updated(define={"truth": "1 + y"}))
    assert solution.output("integral(1)").value == pytest.approx(size, rel=closeness)
    assert error(solution) < 1e-5


def test_a_condition_gives_exact_points_normals_and_corners(comm):
    places, _, parts, normals, _ = points_of(comm, LENS)
    point, side = np.nonzero(parts >= 0)
    centres = np.column_stack([-0.5 * np.sign(normals[point, side, 0]), 0 * point])
    assert np.abs(places[point] - centres - normals[point, side]).max(initial=0) < 1e-12
    assert comm.allreduce(int((parts[:, 1] >= 0).sum())) == 2


def test_a_condition_in_three_dimensions(comm):
    domain = {
        "box": {"x": [-1, 1], "y": [-1, 1], "z": [0, 1]},
        "holes": {"pit": {"inside": "x^2 + 2*y^2 + z^2 < 0.3"}},
    }
    assert error(gpmpi.solve(harmonic(domain, 1200), comm)) < 1e-4


def test_the_members_of_a_union_name_its_parts():
    domain = {"union": dict(zip(["head", "shank"], KEYHOLE, strict=True))}
    solution = gpmpi.solve(harmonic(domain))
    assert solution.output("integral(1, shank)").value == pytest.approx(3.6)


def test_a_thin_pipe_has_points_within_its_wall(comm):
    """With values on both faces, the source acts only on the points between them."""
    domain = tube([0, 0, 0], [0, 0, 1], 1) | {"holes": {"bore": tube([0, 0, -1], [0, 0, 2], 0.98)}}
    truth = f"(1 - r2 - {(1 - 0.98**2) / np.log(0.98**2)}*log(r2))/4"
    problem = poisson(
        domain=domain,
        define={"r2": "x^2 + y^2"},
        boundary={"bore": "u = 0", "side": "u = 0", "default": "dn(u) = 0"},
        exact={"u": truth},
        points={"count": 900, "layout": "even"},
        solver={"balance": False},
    )
    assert error(gpmpi.solve(problem, comm)) < 0.01 * 0.02**2 / 8


def test_a_polygon_of_many_corners_is_its_curve():
    problem = poisson(
        "-lap(u) = 2.5", domain=ellipse(62), exact={"u": "1 - x^2/4 - y^2"}, points={}
    )
    solution = gpmpi.solve(problem)
    assert error(solution) < min(3e-5, 3 * solution.summary["error_estimate"]["u"])


def test_the_flats_beside_a_fillet_stay_flat():
    angles = np.linspace(0, np.pi / 2, 9)
    fillet = 1.5 + 0.5 * np.column_stack([np.cos(angles), np.sin(angles)])
    solution = gpmpi.solve(harmonic({"polygon": [[0, 0], [2, 0], *fillet.tolist(), [0, 2]]}))
    assert solution.output("integral(1)").value == pytest.approx(3.75 + np.pi / 16, abs=2e-6)


@pytest.mark.parametrize(
    ("mesh", "true_distance"),
    [
        (trimesh.creation.icosphere(2), lambda p: np.linalg.norm(p, axis=1)),
        (
            trimesh.creation.cylinder(1, 2, 20),
            lambda p: np.maximum(np.hypot(*p.T[:2]), abs(p[:, 2])),
        ),
    ],
)
def test_the_facets_of_a_file_stand_for_their_surface(mesh, true_distance, comm, folder):
    if comm.rank == 0:
        mesh.export(folder / "part.stl")
    comm.barrier()
    samples = points_of(comm, {"file": str(folder / "part.stl")}, 1500)
    on_surface = samples.coordinates[samples.parts[:, 0] >= 0]
    assert np.abs(true_distance(on_surface) - 1).max() < 3e-4  # The facets are 1.2e-2 or more away.


def test_a_step_file_gives_faces_and_regions_in_metres(tmp_path):
    script = (
        "import gmsh; gmsh.initialize(); occ = gmsh.model.occ;"
        "occ.addCylinder(0, 0, 0, 0, 0, 10, 10); occ.addCylinder(0, 0, 10, 0, 0, 10, 10);"
        "occ.synchronize(); gmsh.write('rod.step')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    problem = poisson(
        "div(where(solid_1, 1, 3)*grad(u)) = 0",
        domain={
            "file": str(tmp_path / "rod.step"),
            "parts": {"foot": "z == 0", "top": "z == 0.02"},
        },
        boundary={"foot": "u = 0", "top": "u = 1", "default": "dn(u) = 0"},
        points={"count": 700, "layout": "even"},
        solver={"balance": False},
    )
    gpmpi.solve(problem, out=tmp_path / "rod.h5")
    found = gpmpi.load(tmp_path / "rod.h5").evaluate([[0.00999, 0, 0.01], [0, 0.00999, 0.015]])
    assert found == pytest.approx([0.75, 0.875], abs=1e-4)


def test_a_damaged_step_file_is_refused(tmp_path):
    (tmp_path / "part.stp").write_text("ISO-10303-21;\nHEADER;\n")
    with pytest.raises(InputError, match=r"Gmsh cannot make a shape of .*part.stp"):
        read_model(poisson(domain={"file": str(tmp_path / "part.stp")}))


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ({"inside": "y < x^2"}, "without end"),
        ({"inside": "x^2 + y^2 < -1"}, "holds nowhere"),
        ({"inside": "x^2 + y^2 - 1"}, "where a condition is needed"),
        ({"inside": "x^2 + y^2 < u"}, "unknown name 'u'"),
        ({"union": [KEYHOLE[0], tube([0, 0, 0], [0, 0, 1], 1)]}, "dimensions"),
        ({"inside": " or ".join(f"(x - {k})^2 + y^2 < 1" for k in range(70))}, "limit of 64"),
        (tube([1, 2, 3], [1, 2, 3], 1), "must differ"),
    ],
)
def test_a_faulty_shape_is_refused(domain, message):
    with pytest.raises(InputError, match=message):
        read_model(poisson(domain=domain))


def test_check_gives_a_polygon_one_line(tmp_path, gpmpi_command):
    corners = ellipse(62)["polygon"].tolist()
    text = "unknowns = 'u'\nequations = 'lap(u) = 1'\nboundary.default = 'u = 0'\n"
    text += f"domain.polygon = {corners}"
    (tmp_path / "ellipse.toml").write_text(text)
    _, printed, _ = gpmpi_command("check", "ellipse.toml")
    assert "edge_1 to edge_62:" in printed and printed.count("edge_") == 2


def test_a_thin_solid_of_a_step_file_keeps_to_itself(tmp_path):
    script = (
        "import gmsh; gmsh.initialize(); occ = gmsh.model.occ;"
        "rod = lambda radius: [(3, occ.addCylinder(0, 0, 0, 0, 0, 20, radius))];"
        "occ.cut(rod(26), rod(25)); occ.cut(rod(46), rod(26));"
        "occ.synchronize(); gmsh.write('pipe.step')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    problem = poisson(
        equations="div(where(solid_1, 16, 0.04)*grad(u)) = 0",
        domain={"file": str(tmp_path / "pipe.step")},
    )
    steel, lagging = read_model(problem).region.zones.bodies
    assert (steel.high[0], lagging.high[0]) == pytest.approx((0.026, 0.046), rel=0.02)
    assert len(steel.paths()) == len(lagging.paths()) == 4


def test_a_compressed_rule_keeps_its_integrals():
    random = np.random.default_rng(0)
    points = random.uniform(size=(6000, 3))
    weights = random.uniform(-0.2, 1, len(points)) / len(points)
    halves = (points[:, 0] > 0.4).astype(np.int64)
    values = np.exp(points @ [0.3, -0.5, 0.4]) * (1 + halves)
    kept, fewer = compressed(points, weights, halves, most=100)
    assert len(kept) < 200
    assert values[kept] @ fewer == pytest.approx(values @ weights, rel=1e-7)
