"""Problems on which plain Gauss-Newton fails, and starts from an earlier result."""

import json
import logging

import numpy as np
import pytest
from helpers import CONFIGS, error, manufactured, poisson
from mpi4py import MPI
from scipy.integrate import solve_ivp

import gpmpi

LINE = gpmpi.Box(x=(0, 1))


def bratu(strength, **tables):
    return poisson(f"-lap(u) = {strength}*exp(u)", **{"domain": LINE, "points": 200} | tables)


@pytest.mark.parametrize(
    ("leak", "way"), [(1 / 150, "continuation: 100 % of the way"), (1 / 1000, "zero was used")]
)
def test_a_start_far_up_an_exponential(comm, caplog, leak, way):
    """The Gouy-Chapman layer. From the usual start each step gains one unit, or sinh overflows."""
    problem = poisson(
        "lap(u) = sinh(u)",
        domain=gpmpi.Box(x=(0, 12)),
        boundary={"x_min": f"dn(u) + {leak}*(u - 4) = 2*sinh(2)", "x_max": "u = 0"},
        exact={"u": "4*atanh(tanh(1)*exp(-x))"},
        points=600,
    )
    with caplog.at_level(logging.INFO):
        assert error(gpmpi.solve(problem, comm)) < 2e-5
    assert comm.rank or way in caplog.text


def test_pseudo_time_passes_the_folds_that_stop_continuation(comm, caplog):
    """A reactor that has ignited: its cool branch ends at a source of about a fifth of this."""
    problem = poisson("-lap(u) = 20*exp(u/(1 + 0.2*u))", domain=LINE, points=400)
    with caplog.at_level(logging.INFO):
        top = gpmpi.solve(problem, comm).evaluate([0.5])[0]
    assert comm.rank or "pseudo-time" in caplog.text

    def slopes(x, y):
        return y[1], -20 * np.exp(y[0] / (1 + 0.2 * y[0]))

    assert abs(solve_ivp(slopes, (0, 0.5), [top, 0], rtol=1e-10).y[0, -1]) < 1e-3 * top


@pytest.mark.parametrize(("sign", "end"), [("", "x_min"), ("-", "x_max")])
def test_a_first_order_equation_from_either_end(sign, end):
    problem = poisson(
        f"{sign}diff(u, x) = 2*sqrt(u)",
        domain=gpmpi.Box(x=(-3, 3)),
        boundary={end: "u = 1", "default": []},
        exact={"u": f"(4 + {sign}x)^2"},
        points=200,
    )
    assert error(gpmpi.solve(problem)) < 1e-5


@pytest.mark.parametrize("terms", ["u^3", "u^3 + u*diff(u, x)"])
def test_a_solution_of_zero_is_reached_from_a_guess(terms):
    solution = gpmpi.solve(poisson(f"lap(u) = {terms}", guess={"u": "x*y"}))
    assert np.abs(solution.values["u"]).max() < 1e-100


def test_a_problem_with_no_solution_says_how_far_one_exists():
    with pytest.raises(gpmpi.ConvergenceError, match=r"no solution.*got \d\d.?\d? % of the way"):
        gpmpi.solve(bratu(5))


def test_an_earlier_result_picks_the_branch(comm, folder):
    upper = gpmpi.solve(bratu(2), comm, guess={"u": "3*sin(pi*x)"}, out=folder / "upper.h5")
    assert gpmpi.solve(bratu(2.2), comm).evaluate([0.5])[0] < 0.5
    for guess in (upper, folder / "upper.h5"):
        solution = gpmpi.solve(bratu(2.2, points=300), comm, guess=guess)
        theta = 4 * np.arccosh(np.exp(solution.evaluate([0.5])[0] / 2))
        assert theta == pytest.approx(np.sqrt(2 * 2.2) * np.cosh(theta / 4), rel=1e-6)
        assert theta > 7


def test_a_branch_that_coarser_levels_cannot_hold_is_kept():
    """Liouville's spike on a disc narrows as the source falls: u(0) = log(8b/λ), 8b = λ(1 + b)²."""
    disc = {"ball": {"center": [0, 0], "radius": 1}}
    solution = gpmpi.solve(bratu(1.5, domain=disc, points=1500), guess={"u": "3*(1 - x^2 - y^2)"})
    for strength in (1.1, 0.8, 0.6):
        solution = gpmpi.solve(bratu(strength, domain=disc, points=1500), guess=solution)
    b = max(np.roots([0.6, 2 * 0.6 - 8, 0.6]))
    assert solution.evaluate([0, 0])[0] == pytest.approx(np.log(8 * b / 0.6), rel=0.02)


def test_an_earlier_result_may_lack_unknowns_and_cover_less():
    earlier = gpmpi.solve(bratu(2), guess={"u": "3*sin(pi*x)"})
    problem = gpmpi.Problem(
        unknowns=["v", "u"],
        equations=["lap(v) = u", "-lap(u) = 2*exp(u)"],
        domain=gpmpi.Box(x=(-0.02, 1.02)),
        boundary={"default": ["u = 0", "v = 0"]},
        points=200,
    )
    assert gpmpi.solve(problem, guess=earlier).evaluate([0.5], "u")[0] > 2


def test_the_command_starts_from_the_result_that_it_replaces(gpmpi_command, tmp_path):
    one_step = ("--set", "solver.steps=1", "--set", "points.count=400", "--json", "--out", "r.h5")
    errors = []
    for guess in ((), ("--guess", "r.h5")):
        status, output, _ = gpmpi_command("run", CONFIGS / "elliptic.toml", *one_step, *guess)
        assert status == 0
        errors.append(json.loads(output)["errors"]["u"]["rms"])
    assert errors[1] < errors[0] / 3
    status, _, errors = gpmpi_command("run", CONFIGS / "elliptic.toml", "--guess", "absent.h5")
    assert status == 2 and "absent.h5" in errors


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (manufactured(points=50), "has the coordinates x, and the problem has x, y"),
        (
            poisson("-lap(w) = 1", unknowns="w", domain=LINE, boundary={"default": "w = 0"}),
            "none of the unknowns w",
        ),
        (
            poisson("diff(u, t) = lap(u)", domain=LINE, time={"end": 1, "initial": "u = 0"}),
            "starts from time.initial",
        ),
    ],
)
def test_a_result_that_cannot_be_a_guess(problem, cause):
    with pytest.raises(gpmpi.InputError, match=cause):
        gpmpi.solve(problem, guess=gpmpi.solve(bratu(1, points=30)))


@pytest.mark.mpi
def test_a_guess_from_other_ranks_is_refused():
    alone = gpmpi.solve(bratu(1, points=30), MPI.COMM_SELF)
    with pytest.raises(gpmpi.InputError, match="other ranks"):
        gpmpi.solve(bratu(1), guess=alone)


@pytest.mark.parametrize("curvature", [1.9, 2.2])
def test_a_soap_film_exists_only_up_to_the_hemisphere(comm, curvature):
    """Least squares finds a dome in either case, by means of a false source."""
    problem = poisson(
        f"-div(grad(u)/sqrt(1 + dot(grad(u), grad(u)))) = {curvature}",
        domain={"ball": {"center": [0, 0], "radius": 1}},
        points=1500,
    )
    if curvature > 2:
        with pytest.raises(gpmpi.ConvergenceError, match="no solution"):
            gpmpi.solve(problem, comm)
    else:
        radius = 2 / curvature
        top = gpmpi.solve(problem, comm).evaluate([0, 0])[0]
        assert top == pytest.approx(radius - np.sqrt(radius**2 - 1), rel=0.01)


def test_a_ramp_starts_an_equation_that_needs_a_slope():
    problem = poisson(
        "div(dot(grad(u), grad(u))^1.5*grad(u)) = 0",
        define={"truth": "((x + 0.5)^2 + (y + 0.4)^2)^0.375"},
        boundary={"default": "u = truth"},
        exact={"u": "truth"},
    )
    assert error(gpmpi.solve(problem)) < 1e-6
