"""Coefficients that are infinite on an axis, and sources that are infinite at a point."""

import numpy as np
import pytest
from helpers import error, poisson
from scipy.special import erfc, exp1

import gpmpi
from gpmpi.errors import InputError

CYLINDER = "diff(u, r, 2) + diff(u, r)/r"
SPHERE = "1/r^2*diff(r^2*diff(u, r), r)"
SQUARE = gpmpi.Box(x=(-1, 1), y=(-1, 1))


def with_truth(equation, domain, truth, **tables):
    keys = {
        "define": {"truth": truth},
        "boundary": {"default": "u = truth"},
        "exact": {"u": "truth"},
    }
    return poisson(equation, domain=domain, **keys | {"points": 900} | tables)


@pytest.mark.parametrize(
    ("equation", "domain", "truth"),
    [
        (f"{SPHERE} = 20*r^2", gpmpi.Box(r=(0, 1)), "r^4"),
        ("diff(r*diff(u, r), r) = 16*r^3", gpmpi.Box(r=(0, 1)), "r^4"),
        (f"{CYLINDER} - u/r^2 + diff(u, z, 2) = 0", gpmpi.Box(r=(0, 1), z=(0, 1)), "r^3 - 4*r*z^2"),
        (
            f"{CYLINDER} + diff(u, a, 2)/r^2 = 0",
            gpmpi.Box(r=(0, 1), a=(0, 2 * np.pi), periodic=["a"]),
            "exp(r*cos(a))*cos(r*sin(a))",
        ),
        (
            f"{SPHERE} + 1/(r^2*sin(a))*diff(sin(a)*diff(u, a), a) = 0",
            gpmpi.Box(r=(0, 1), a=(0, np.pi)),
            "r^2*(3*cos(a)^2 - 1) + r*cos(a)",
        ),
    ],
)
def test_an_axis_needs_no_condition(equation, domain, truth):
    boundary = {"default": "u = truth", "r_max": "u = truth"}
    if "z" not in domain.box:
        boundary["default"] = "u = 99"  # It must not reach the axis.
    assert error(gpmpi.solve(with_truth(equation, domain, truth, boundary=boundary))) < 2e-5


def test_the_edge_of_a_polygon_may_be_the_axis(comm):
    cone = {"polygon": [[0, 0], [1, 0], [0, 1]]}
    problem = with_truth("diff(x*diff(u, x), x)/x + diff(u, y, 2) = 0", cone, "x^2 - 2*y^2")
    boundary = {"edge_1": "u = truth", "edge_2": "u = truth"}
    problem = gpmpi.Problem(**problem.as_keys() | {"boundary": boundary})
    assert error(gpmpi.solve(problem, comm)) < 1e-6


def test_data_that_are_infinite_on_an_axis_are_still_refused():
    problem = with_truth(
        f"{CYLINDER} = 0",
        gpmpi.Box(r=(0, 1)),
        "0",
        boundary={"r_min": "u = log(r)", "r_max": "u = 0"},
    )
    with pytest.raises(InputError, match="not finite"):
        gpmpi.solve(problem)


@pytest.mark.parametrize(
    ("equation", "domain", "truth", "place"),
    [
        ("-lap(u) = delta(2*x - 0.5)", gpmpi.Box(x=(0, 1)), "min(3*x, 1 - x)/8", [0.25]),
        ("-lap(u) = delta(sqrt(x^2 + y^2) - 0.5)", SQUARE, "-log(max(x^2 + y^2, 0.25))/4", [0, 0]),
        (
            "-4*diff(u, x, 2) - diff(u, y, 2) = 3*delta(x - 0.1, y)",
            SQUARE,
            "-3*log((x - 0.1)^2/4 + y^2)/(8*pi)",
            [0.101, 0],
        ),
        (
            "-lap(u) + 4*diff(u, x) = delta(x)*delta(y)*delta(z)",
            gpmpi.Box(x=(-1, 1), y=(-1, 1), z=(-1, 1)),
            "exp(2*(x - sqrt(x^2 + y^2 + z^2)))/(4*pi*sqrt(x^2 + y^2 + z^2))",
            [0.01, 0.01, 0],
        ),
    ],
)
def test_a_source_is_right_close_to_it(equation, domain, truth, place, comm):
    found, right = gpmpi.solve(with_truth(equation, domain, truth), comm).evaluate(
        [place], ["u", "truth"]
    )[0]
    assert found == pytest.approx(right, rel=1e-4)


def test_all_of_a_source_in_a_corner_goes_into_the_domain():
    boundary = {"x_min": "dn(u) = 0", "y_min": "dn(u) = 0", "default": "u = truth"}
    problem = with_truth(
        "-lap(u) = delta(x, y)",
        gpmpi.Box(x=(0, 1), y=(0, 1)),
        "-log(x^2 + y^2)/pi",
        boundary=boundary,
        exact={},
    )
    assert gpmpi.solve(problem).evaluate([0.1, 0])[0] == pytest.approx(np.log(100) / np.pi)


def test_a_point_load_on_an_edge():
    boundary = {"y_min": "dn(u) = delta(x)", "default": "u = truth"}
    half_plane = gpmpi.Box(x=(-1, 1), y=(0, 1))
    problem = with_truth(
        "lap(u) = 0", half_plane, "-log(x^2 + y^2)/(2*pi)", boundary=boundary, exact={}, points={}
    )
    assert gpmpi.solve(problem).evaluate([0, 0.1])[0] == pytest.approx(np.log(10) / np.pi, rel=1e-4)


def test_a_point_load_on_a_beam():
    supports = {"default": ["u = 0", "diff(u, x, 2) = 0"]}
    problem = poisson(
        "diff(u, x, 4) = delta(x - 0.5)", domain=gpmpi.Box(x=(0, 1)), boundary=supports, points={}
    )
    assert gpmpi.solve(problem).evaluate([0.5])[0] == pytest.approx(1 / 48, rel=1e-5)


def test_a_pumping_test_follows_theis():
    time = {"end": 0.03, "initial": "u = 0", "tolerance": 1e-4}
    equation = "diff(u, t) = lap(u) + delta(x, y)*where(t < 0.01, 1, 0.5)"
    solution = gpmpi.solve(poisson(equation, domain=SQUARE, time=time, points=2500))
    r = np.array([0.001, 0.05, 0.2])
    right = (exp1(r * r / 0.12) - exp1(r * r / 0.08) / 2) / (4 * np.pi)
    assert solution.evaluate({"x": r, "y": 0, "t": 0.03}) == pytest.approx(right, rel=2e-3)


@pytest.mark.parametrize("names", ["xy", "xyz"])
def test_a_well_is_right_before_diffusion_has_crossed_a_spacing(names):
    problem = poisson(
        f"2*diff(u, t) = 8*lap(u) + 8*delta({', '.join(names)})",
        domain=gpmpi.Box(**dict.fromkeys(names, (-1, 1))),
        time={"end": 0.004, "initial": "u = 0"},
        points=2500,
    )
    t = np.array([1e-4, 5e-4, 4e-3])
    reach = 0.03**2 / (16 * t)
    right = (exp1(reach) if names == "xy" else erfc(np.sqrt(reach)) / 0.03) / (4 * np.pi)
    found = gpmpi.solve(problem).evaluate(dict.fromkeys(names, 0.0) | {"x": 0.03, "t": t})
    assert found == pytest.approx(right, rel=5e-3)


def test_a_fit_finds_the_rate_of_a_well(tmp_path):
    (tmp_path / "heads.csv").write_text(
        f"x,y,u\n0.5,0,{3 * np.log(2) / (2 * np.pi)}\n0,0.25,{3 * np.log(2) / np.pi}\n"
    )
    problem = poisson(
        "-lap(u) = rate*delta(x, y)",
        domain={"ball": {"center": [0, 0], "radius": 1}},
        parameters={"rate": {"guess": 1}},
        observations=[
            {"file": str(tmp_path / "heads.csv"), "column": "u", "of": "u", "noise": 1e-3}
        ],
    )
    assert gpmpi.solve(problem).summary["parameters"]["rate"]["value"] == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"equations": "-lap(u) = delta(x - 2, y)"}, "outside the domain"),
        ({"equations": "-lap(u) = delta(x)"}, "as a flux in .boundary."),
        ({"equations": "-lap(u) = delta(x - u, y)"}, "fixed and known"),
        ({"equations": "-lap(u) = exp(delta(x - 0.5, y - 0.5))"}, "factor of a term"),
        ({"equations": "-lap(u) = diff(delta(x - 0.5), x)"}, "cannot be differentiated"),
        ({"equations": "-lap(u) = delta(x - 0.5, 2*x - 1)"}, "different coordinates"),
        ({"guess": {"u": "delta(x)"}}, "only in an equation"),
    ],
)
def test_a_faulty_source_is_refused(tables, message):
    with pytest.raises(InputError, match=message):
        gpmpi.solve(poisson(**tables))


def test_a_definition_named_delta_keeps_its_meaning():
    problem = poisson("-lap(u) = delta", domain=gpmpi.Box(x=(0, 1)), define={"delta": 8})
    assert gpmpi.solve(problem).evaluate([0.5])[0] == pytest.approx(1)


def test_an_output_takes_its_limit_on_the_axis():
    box = {"box": {"r": [0, 1], "z": [0, 1]}}
    equation = "diff(r*diff(u, r), r)/r + diff(u, z, 2) = 0"
    solution = gpmpi.solve(with_truth(equation, box, "r^2 - 2*z^2"), points=600)
    for text in ("at(diff(u, r)/r, [0, 0.5])", "maximum(diff(u, r)/r)"):
        assert solution.output(text).value == pytest.approx(2, abs=1e-3)
    infinite = solution.output("at(u/r, [0, 0.5])")
    assert infinite.error > 0.9 * abs(infinite.value)
