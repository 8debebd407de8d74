"""Holes that cut the domain's boundary, however large they are."""

import numpy as np
import pytest
import trimesh
from helpers import gathered, poisson, scattered
from mpi4py import MPI
from scipy.spatial import KDTree

import gpmpi
from gpmpi.solver.discretise import prepare

HUGE = 1e5


def unit_box(dimension):
    return {"box": dict.fromkeys("xyz"[:dimension], (0, 1))}


def cutter(kind, dimension, folder):
    """Return a hole that takes all beyond x = 0.6 from the unit box, or does so to within 1e-5."""
    if kind == "ball":
        return {"ball": {"center": [0.6 + HUGE, 0.5, 0.5][:dimension], "radius": HUGE}}
    if kind == "box":
        return {"box": dict.fromkeys("xyz"[:dimension], (-HUGE, HUGE)) | {"x": (0.6, HUGE)}}
    if dimension == 2:
        return {"polygon": [[0.6, -HUGE], [HUGE, 0], [0.6, HUGE]]}
    trimesh.creation.box(bounds=[[0.6, -HUGE, -HUGE], [HUGE] * 3]).export(folder / "cutter.stl")
    return {"file": folder / "cutter.stl"}


def points_of(domain, comm=MPI.COMM_SELF, count=800):
    model, _, samples = prepare(comm, poisson(domain=domain, points=count))
    samples = samples.map(lambda column: gathered(comm, column))
    return model.region, samples.subset(np.argsort(samples.identity))


def on_part(region, samples, name):
    return (samples.parts == region.parts.index(name)).any(axis=1)


@pytest.mark.parametrize("kind", ["ball", "box", "faceted"])
@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("outer", ["box", "ball"])
def test_a_cut_face_gets_its_share_of_points(tmp_path, outer, dimension, kind):
    shape = (
        unit_box(dimension)
        if outer == "box"
        else {"ball": {"center": [0.5] * dimension, "radius": 0.5}}
    )
    region, samples = points_of(shape | {"holes": {"cut": cutter(kind, dimension, tmp_path)}})
    face = samples.coordinates[on_part(region, samples, "cut")]
    assert face[:, 0] == pytest.approx(0.6, abs=1e-5)
    assert samples.normals[samples.parts == region.parts.index("cut"), 0] == pytest.approx(1)
    spacing = np.median(KDTree(samples.coordinates).query(samples.coordinates, [2])[0])
    probes = scattered(300, dimension)
    probes[:, 0] = 0.59
    assert KDTree(face).query(probes[region.contains(probes)])[0].max() < 1.5 * spacing


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_the_condition_on_a_cut_face_holds(comm, dimension):
    domain = unit_box(dimension) | {"holes": {"cut": cutter("box", dimension, None)}}
    boundary = {"x_min": "u = 0", "cut": "dn(u) = 2", "default": "dn(u) = 0"}
    solution = gpmpi.solve(
        poisson("lap(u) = 0", domain=domain, boundary=boundary, points=500), comm
    )
    assert solution.evaluate([[0.6, 0.3, 0.4][:dimension]], "u") == pytest.approx(1.2, abs=1e-3)


def test_an_edge_of_a_cut_has_both_its_sides():
    domain = {
        "ball": {"center": [0, 0, 0], "radius": 1},
        "holes": {"cut": {"ball": {"center": [0, 0, 3], "radius": 3}}},
    }
    samples = points_of(domain)[1]
    edge = samples.subset(np.isclose(np.linalg.norm(samples.coordinates, axis=1), 1, atol=1e-9))
    edge = edge.subset(
        np.isclose(edge.coordinates[:, 2], 1 / 6, atol=1e-9)
    )  # Where the two spheres meet.
    assert len(edge.parts) > 20
    assert (np.sort(edge.parts[:, :2], axis=1) == [0, 1]).all()


def test_a_small_remainder_is_the_whole_domain():
    holes = {
        "above": {"polygon": [[-HUGE, 1e-3], [HUGE, 1e-3], [0, HUGE]]},
        "beside": {"box": {"x": [1e-3, 9], "y": [-9, 1e-3]}},
    }
    region, samples = points_of(unit_box(2) | {"holes": holes})
    assert len(samples.parts) == pytest.approx(800, rel=0.1)
    assert samples.coordinates.max(axis=0) == pytest.approx(1e-3)
    assert not region.contains(0.01 + 0.9 * scattered(100)).any()


def test_an_array_spans_the_outer_shape_whatever_the_holes_leave():
    domain = unit_box(2) | {"holes": {"cut": {"box": {"x": [0.25, 9], "y": [-9, 9]}}}}
    ramp = np.tile(np.linspace(0, 1, 9)[:, None], 9)
    problem = poisson(
        "lap(u) = 0", domain=domain, define={"ramp": ramp}, boundary={"default": "u = ramp"}
    )
    assert gpmpi.solve(problem).evaluate([0.2, 0.5], "u") == pytest.approx(0.2, abs=1e-4)


def test_axes_may_differ_greatly_in_length():
    domain = {
        "box": {"x": [0, 1e-6], "y": [0, 3600]},
        "holes": {"cut": {"box": {"x": [5e-7, 1], "y": [1000, 1e4]}}},
    }
    region, samples = points_of(domain)
    assert all(on_part(region, samples, name).sum() >= 4 for name in region.parts)


@pytest.mark.parametrize(
    ("centre", "message"), [(0.5, "domain is empty"), (2 * HUGE, "selects no points")]
)
def test_a_hole_that_takes_all_or_nothing_is_refused(centre, message):
    with pytest.raises(gpmpi.InputError, match=message):
        points_of(
            unit_box(2) | {"holes": {"cut": {"ball": {"center": [centre, 0.5], "radius": HUGE}}}}
        )


@pytest.mark.mpi
def test_cut_points_are_the_same_on_any_ranks():
    holes = {
        "cut": cutter("ball", 3, None),
        "bite": {"ball": {"center": [0.6, 1, 1], "radius": 0.4}},
    }
    shared = points_of(unit_box(3) | {"holes": holes}, MPI.COMM_WORLD)[1]
    alone = points_of(unit_box(3) | {"holes": holes})[1]
    assert all(np.array_equal(a, b) for a, b in zip(shared, alone, strict=True))
