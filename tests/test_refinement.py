"""Points go where they are needed, until a tolerance is met, and the estimate tells the truth."""

import numpy as np
import pytest
from helpers import error, gathered, manufactured, poisson
from known_answers import problem, true_errors
from mpi4py import MPI

import gpmpi

QUICK = [
    "waves",
    "graded_rod",
    "periodic_strip",
    "insulated_notch",
    "change_along_a_side",
    "step_in_a_wall",
    "outflow_layer",
    "narrow_source",
    "thin_wire",
    "barely_cooled_notch",
    "insulated_plate",
    "drift_to_a_wall",
    "long_fin",
    "cantilever",
    "first_mode",
    "string",
    "smooth_cube",
]


@pytest.mark.parametrize("name", QUICK)
def test_a_tolerance_is_met_and_the_estimate_covers_the_error(name):
    solution = gpmpi.solve(problem(name), points={"tolerance": 1e-3})
    for unknown, (true, variation) in true_errors(solution).items():
        assert true < 3 * solution.summary["error_estimate"][unknown]
        assert true < 3e-3 * variation


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["insulated_notch", "narrow_source", "outflow_layer"])
def test_refinement_places_the_same_points_on_any_ranks(name):
    stated = problem(name).updated(points={"tolerance": 1e-3})
    alone = gpmpi.solve(stated, MPI.COMM_SELF)
    comm = MPI.COMM_WORLD
    shared = gpmpi.solve(stated, comm)
    np.testing.assert_allclose(gathered(comm, shared.points), alone.points, atol=1e-6)
    np.testing.assert_allclose(gathered(comm, shared.values["u"]), alone.values["u"], atol=1e-5)
    assert len(shared.points) < 1.1 * len(alone.points) / comm.size


@pytest.mark.parametrize(
    ("keys", "truth"),
    [
        ({"left": "dn(u) = 0"}, "(x^2 + y^2)^0.25*sin(atan2(y, x)/2)"),
        ({"y_min": "u = where(x < 0, 1, 0)", "left": "u = 1"}, "atan2(y, x)/pi"),
    ],
)
def test_a_change_at_the_very_middle_of_a_side_is_found(keys, truth):
    domain = gpmpi.Box(x=(-1, 1), y=(0, 1), parts={"left": "y == 0 and x < 0"})
    boundary = keys | {"default": "u = truth"}
    stated = manufactured(truth=truth, equations=["lap(u) = 0"], domain=domain, boundary=boundary)
    assert true_errors(gpmpi.solve(stated))["u"][0] < 1e-4


def test_a_tight_tolerance_raises_the_order_of_a_smooth_problem():
    stated = manufactured(truth="sin(9*x)*cos(7*y)", points={"tolerance": 1e-8})
    solution = gpmpi.solve(stated)
    assert solution.summary["kernel"]["nu"] > 5.5 and solution.summary["points"] < 12_000
    assert error(solution) < 1e-8


def test_a_faint_imbalance_is_mended_where_weak_cooling_magnifies_it():
    solution = gpmpi.solve(problem("cooled_ball", seed=1), points={"tolerance": 1e-3})
    assert error(solution) < 3 * solution.summary["error_estimate"]["u"]


def test_a_given_order_stays():
    stated = manufactured(points={"tolerance": 1e-6}, kernel={"nu": 3.5})
    solution = gpmpi.solve(stated)
    assert solution.summary["kernel"]["nu"] == 3.5 and error(solution) < 1e-6


def test_a_count_of_points_is_placed_where_it_is_needed():
    stated = problem("insulated_notch")
    placed = gpmpi.solve(stated, points=4000)
    even = gpmpi.solve(stated, points={"count": 4000, "layout": "even"})
    assert placed.summary["points"] == pytest.approx(4000, rel=0.1)
    assert error(placed) < error(even) / 30


def test_a_given_layout_grows_to_a_tolerance():
    solution = gpmpi.solve(manufactured(points={"count": 200, "layout": "grid", "tolerance": 1e-6}))
    assert len(np.unique(solution.points[:, 0])) < 60 and solution.summary["points"] > 500
    assert error(solution) < 1e-6


def test_a_missed_tolerance_is_a_failure_that_keeps_the_result(comm, folder):
    points = {"tolerance": 1e-9, "max": 4000}
    with pytest.raises(gpmpi.ConvergenceError, match=r"1e-09 was not met.*near x = ") as caught:
        gpmpi.solve(problem("held_notch"), comm, points=points, out=folder / "r.h5")
    kept = gpmpi.load(folder / "r.partial.h5", comm)
    assert "tolerance" in kept.partial and not (folder / "r.h5").exists()
    assert kept.summary["points"] == caught.value.solution.summary["points"] <= 4000
    assert error(kept) < 1e-3


def test_the_estimate_counts_a_corner_that_can_be_graded_no_deeper():
    points = {"tolerance": 3e-7, "max": 25_000}
    with pytest.raises(gpmpi.ConvergenceError, match="was not met") as caught:
        gpmpi.solve(problem("change_along_a_side", seed=1), points=points)
    kept = caught.value.solution
    assert true_errors(kept)["u"][0] < 3 * kept.summary["error_estimate"]["u"]


def test_a_peak_far_narrower_than_the_spacing_is_found():
    peak = "exp(-((x - 0.3137)^2 + (y - 0.6541)^2)/1e-3^2)/(pi*1e-3^2)"
    solution = gpmpi.solve(poisson(f"-lap(u) = {peak}", points={"tolerance": 1e-3}))
    assert solution.output("integral(-dn(u), boundary)").value == pytest.approx(1, abs=1e-3)
