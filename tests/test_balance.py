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
