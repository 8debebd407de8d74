"""Fluxes are found as users write them, and balance rows make weakly held bodies come out right."""

import numpy as np
import pytest
from helpers import CONFIGS, error, manufactured, poisson, rms, scattered

import gpmpi

FIN_PEAK = 74.8736  # By NGSolve.
EVEN = {"count": 2000, "layout": "even"}


def fin(**tables):
    return gpmpi.read_problem(CONFIGS / "fin.toml").updated(**tables)


@pytest.mark.parametrize(
    "operator",
    [
        "-lap(u)",
        "-(2 + x)*lap(u)",
        "-div((1 + u^2)*grad(u))",
        "-diff((1 + y)*diff(u, x), x) - diff(u, y, 2) + diff(u, x)",
        "-div(dot([[2, x], [x, 3]], grad(u))) + u^3",
        "-where(x < 0.4, 1, 2)*lap(u)",
    ],
)
def test_a_true_solution_balances_however_its_equation_is_written(operator):
    solution = gpmpi.solve(manufactured(operator, points=EVEN))
    assert 0 < solution.summary["imbalance"]["equation 1"] < 1e-6


def test_an_equation_with_no_flux_reports_no_balance():
    problem = manufactured("det(hess(u))", truth="exp((x^2 + y^2)/2)", points=600)
    assert not gpmpi.solve(problem).summary.get("imbalance")


@pytest.mark.parametrize("linear", ["direct", "multigrid"])
def test_the_rows_mend_a_fin_on_even_points(comm, linear):
    solution = gpmpi.solve(fin(points=EVEN), comm, solver={"linear": linear})
    peak = solution.outputs["peak"]
    assert abs(peak.value - FIN_PEAK) < min(0.2, 3 * peak.error)


def test_without_the_rows_that_fin_is_far_off():
    try:
        solution = gpmpi.solve(fin(points=EVEN), solver={"balance": False})
    except gpmpi.ConvergenceError as refusal:
        solution = refusal.solution
    assert solution.outputs["peak"].value < FIN_PEAK - 10


def test_the_rows_leave_an_equation_alone_whose_reaction_swamps_its_flux():
    problem = manufactured("-1e-8*lap(u) + u", points={"count": 1200, "layout": "even"})
    solution = gpmpi.solve(problem)
    between = solution.evaluate(scattered(200), "u - truth")
    assert error(solution) < 1e-12 and rms(between) < 1e-7
    assert solution.summary["error_estimate"]["u"] < 1e-6


def test_a_source_with_a_jump_gets_its_right_total(comm):
    problem = poisson(
        "-lap(u) = where(x < 0.31 and y < 0.47, 1, 0)",
        boundary={"default": "dn(u) + 0.01*u = 0"},
        points=EVEN,
    )
    loss = gpmpi.solve(problem, comm).output("integral(0.01*u, boundary)")
    assert loss.value == pytest.approx(0.31 * 0.47, rel=1e-4)


def test_a_slender_beam_bends_as_far_as_it_should():
    """Shear and the clamp change the deflection by about a thousandth."""
    problem = gpmpi.Problem(
        unknowns=["u", "v"],
        equations=["div(sigma) = [0, 0]"],
        define={
            "strain": "(grad([u, v]) + transpose(grad([u, v])))/2",
            "sigma": "strain/1.3 + 0.3/0.91*trace(strain)*[[1, 0], [0, 1]]",
        },
        domain=gpmpi.Box(x=(0, 20), y=(0, 1)),
        boundary={
            "x_min": "[u, v] = [0, 0]",
            "x_max": "dot(sigma, normal) = [0, 1]",
            "default": "dot(sigma, normal) = [0, 0]",
        },
        points=EVEN,
    )
    by_beam_theory = 4 * 20**3
    tip = gpmpi.solve(problem).evaluate([20, 0.5], "v")
    np.testing.assert_allclose(tip, by_beam_theory, rtol=5e-3)


def test_a_heater_in_an_insulated_plate_puts_in_all_its_heat(comm):
    problem = poisson(
        "diff(u, t) = lap(u) + where(abs(x - 0.31) < 0.04 and abs(y - 0.47) < 0.04, 100, 0)",
        boundary={"default": "dn(u) = 0"},
        time={"end": 1, "initial": ["u = 0"], "tolerance": 1e-4},
        points=1000,
    )
    assert gpmpi.solve(problem, comm).output("mean(u)").value == pytest.approx(0.64, rel=3e-3)


def test_a_fin_warms_up_to_its_steady_state():
    time = {"end": 1500, "initial": ["T = 25"], "tolerance": 1e-4}
    problem = fin(equations=["2.4e6*diff(T, t) = div(k*grad(T))"], time=time, points=1000)
    assert gpmpi.solve(problem).outputs["peak"].value == pytest.approx(FIN_PEAK, abs=0.1)


def test_a_fins_cooling_is_fitted_as_closely_as_the_data_allow(comm, folder):
    """Five readings to 0.05 K, of a rise of 50 K, give h to about 0.02."""
    places = np.array([[2, 1], [4, 3], [0.5, 10], [0.5, 16], [0.5, 23]]) / 1000
    seen = gpmpi.solve(fin(points=EVEN), comm).evaluate(places)
    table = folder / f"seen-{comm.rank}.csv"
    np.savetxt(table, np.column_stack([places, seen]), delimiter=",", header="x,y,T", comments="")
    keys = fin().as_keys("json")
    del keys["define"]["h"]
    keys["points"] = 900
    keys["parameters"] = {"h": {"guess": 30}}
    keys["observations"] = [{"file": str(table), "column": "T", "of": "T", "noise": 0.05}]
    found = gpmpi.solve(gpmpi.Problem(**keys), comm).summary["parameters"]["h"]
    assert abs(found["value"] - 50) < 2 * found["std"] < 0.08
