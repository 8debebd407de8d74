import logging

import numpy as np
import pytest
from helpers import error, manufactured, poisson, rms, scattered, slope
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gpmpi

RING = {
    "ball": {"center": [0, 0], "radius": 1},
    "holes": {"hole": {"ball": {"center": [0.2, 0.1], "radius": 0.3}}},
}
CONDITIONS = {
    "Dirichlet": "u = truth",
    "Neumann": "dn(u) = dn(truth)",
    "Robin": "dn(u) + 3*u = dn(truth) + 3*truth",
    "nonlinear": "dn(u) + u^3 + u = dn(truth) + truth^3 + truth",
}


@pytest.mark.parametrize("kind", [*CONDITIONS, "clamped"])
def test_convergence_rate_on_a_curved_domain(kind):
    if kind == "clamped":
        problem = manufactured(
            "lap(lap(u))", domain=RING, boundary={"default": list(CONDITIONS.values())[:2]}
        )
    else:
        problem = manufactured("-lap(u) + u", domain=RING, boundary={"default": CONDITIONS[kind]})
    counts = np.array([300, 900, 2700])
    errors = [error(gpmpi.solve(problem, points=count)) for count in counts]
    assert slope(counts**0.5, errors) > 4 and errors[-1] < 1e-6, errors


def test_pure_neumann_has_zero_mean(comm, caplog):
    problem = manufactured(
        "-lap(u)", truth="x^2*exp(y)", boundary={"default": CONDITIONS["Neumann"]}, points=900
    )
    with caplog.at_level(logging.WARNING):
        solution = gpmpi.solve(problem, comm)
    np.testing.assert_allclose(
        solution.evaluate(scattered(9), "truth - u"), (np.e - 1) / 3, atol=1e-6
    )
    assert comm.rank or "zero mean" in caplog.text


@pytest.mark.parametrize("method", ["sparse", "dense"])
def test_periodic_in_every_direction(comm, method):
    keys = {
        "domain": gpmpi.Box(x=(0, 1), y=(0, 1), periodic=["x", "y"]),
        "boundary": {},
        "points": 400,
    }
    problem = manufactured("-lap(u)", truth="sin(2*pi*x + 1)*cos(2*pi*y)", **keys)
    solution = gpmpi.solve(
        problem, comm, kernel={"family": "gaussian"} if method == "dense" else {}
    )
    assert rms(solution.evaluate(np.vstack([scattered(30), [[0, 1]]]), "u - truth")) < 2e-5


@pytest.mark.parametrize("source", ["1", "cos(2*pi*x) + 0.01"])
def test_incompatible_neumann_data_are_refused(comm, source):
    with pytest.raises(gpmpi.ConvergenceError, match="incompatible"):
        gpmpi.solve(
            poisson(f"-lap(u) = {source}", boundary={"default": "dn(u) = 0"}, points=900), comm
        )


@pytest.mark.parametrize("count", [900, 1500, 2500])
def test_compatible_but_discontinuous_neumann_data_solve(count):
    problem = poisson(
        "-lap(u) = where(x < 0.4, 3, -2)", boundary={"default": "dn(u) = 0"}, points=count
    )
    ends = gpmpi.solve(problem).evaluate([[0, 0.5], [1, 0.5]])
    assert ends[0] - ends[1] == pytest.approx(0.6, abs=0.03)


def test_neighbours_do_not_couple_across_a_slit(comm):
    """In a C whose tips nearly touch, the angle is harmonic and jumps by almost 2 pi at them."""
    angles = np.linspace(1e-3, 2 * np.pi - 1e-3, 200)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    domain = {"polygon": np.vstack([circle, circle[::-1] / 2])}
    solution = gpmpi.solve(
        manufactured("lap(u)", truth="atan2(-y, -x)", domain=domain, points=1500), comm
    )
    assert error(solution) < 2e-6
    assert rms(solution.evaluate(0.7 * circle[[0, 1, 100, -2, -1]], "u - truth")) < 1e-5


L_SHAPE = {
    "polygon": [[0, 0], [1, 0], [1, 1], [-1, 1], [-1, -1], [0, -1]],
    "parts": {"notch": "y == 0 and x > 0 or x == 0 and y < 0"},
}
HALF = {"box": {"x": [-1, 1], "y": [0, 1]}, "parts": {"notch": "y == 0 and x < 0"}}


@pytest.mark.parametrize(
    ("domain", "truth", "condition", "finest"),
    [
        (L_SHAPE, "(x^2 + y^2)^(1/3)*cos(2*atan2(-x - y, y - x)/3)", "u = truth", 2e-3),
        (L_SHAPE, "(x^2 + y^2)^(1/3)*sin(2*atan2(-x - y, y - x)/3)", "dn(u) = 0", 2e-2),
        (HALF, "(x^2 + y^2)^0.25*sin(atan2(y, x)/2)", "dn(u) = 0", 1e-2),
    ],
)
def test_corner_singularities_converge(domain, truth, condition, finest):
    boundary = {"notch": condition, "default": "u = truth"}
    problem = manufactured(truth=truth, equations=["lap(u) = 0"], domain=domain, boundary=boundary)
    coarse, fine = (error(gpmpi.solve(problem, points=count)) for count in (1000, 9000))
    assert fine < min(finest, coarse / 1.5), (coarse, fine)


def test_lid_driven_cavity():
    """Stokes flow, whose corners contradict each other. The centre's velocity is -0.20519."""
    equations = ["grad(p) = lap([u, v])", "div([u, v]) = 0"]
    boundary = {"y_max": "[u, v] = [1, 0]", "default": "[u, v] = 0"}
    solution = gpmpi.solve(
        poisson(unknowns=["u", "v", "p"], equations=equations, boundary=boundary, points=1600)
    )
    assert solution.evaluate([0.5, 0.5], "u")[0] == pytest.approx(-0.20519, abs=0.03)


def in_units(length, size, other, factor, origin):
    define = {
        "L": length,
        "U": size,
        "W": other,
        "k": factor,
        "X": f"(x - {origin * length!r})/L",
        "Y": "y/L",
    }
    problem = gpmpi.Problem(
        unknowns=["u", "w"],
        equations=["-k*L^2*lap(u/U) + k*(u/U)^3 = k*w/W", "-L^2*lap(w) + W*u/U = W*sin(3*X + Y)"],
        define=define,
        domain={"ball": {"center": [origin * length, 0], "radius": length}},
        boundary={"surface": ["L*dn(u) + u = U*X", "w = 0"]},
        points=300,
    )
    return gpmpi.solve(problem).evaluate((scattered(20) * 0.7 + [origin, 0]) * length) / [
        size,
        other,
    ]


POWERS = st.floats(-12, 12).map(lambda exponent: 10**exponent)


@settings(max_examples=8, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(POWERS, POWERS, POWERS, POWERS, st.sampled_from([0.0, 1e5]))
def test_changing_units_changes_only_the_units(length, size, other, factor, origin):
    np.testing.assert_allclose(
        in_units(length, size, other, factor, origin), in_units(1.0, 1.0, 1.0, 1.0, 0.0), atol=1e-6
    )


@pytest.mark.parametrize(
    "domain",
    [{"box": {"x": [0, 1], "y": [0, 1e-6]}}, {"polygon": [[0, 0], [1, 0], [1, 1e-6], [0, 2e-6]]}],
)
def test_thin_bodies(domain):
    assert (
        error(
            gpmpi.solve(
                manufactured("-lap(u)", truth="sin(3*x)*cos(2e6*y)", domain=domain, points=2000)
            )
        )
        < 1e-6
    )


@pytest.mark.parametrize("layout", ["grid", "scattered", "array"])
def test_coefficients_from_values(tmp_path, layout):
    lines = np.meshgrid(*[np.linspace(0, 1, 30)] * 2, indexing="ij")
    points = (
        np.column_stack([line.ravel() for line in lines])
        if layout != "scattered"
        else scattered(2000)
    )
    values = 2 + np.sin(3 * points[:, 0] * points[:, 1])
    np.savetxt(
        tmp_path / "k.csv",
        np.column_stack([points, values])[::-1],
        delimiter=",",
        header="x,y,k",
        comments="",
    )
    k = values.reshape(30, 30) if layout == "array" else {"file": tmp_path / "k.csv", "column": "k"}
    define = {"k": k, "truth": "sin(x + 2*y)", "f": "div((2 + sin(3*x*y))*grad(truth))"}
    assert error(gpmpi.solve(manufactured("div(k*grad(u))", define=define, points=600))) < 1e-5


def test_a_table_must_cover_the_domain(tmp_path):
    (tmp_path / "k.csv").write_text("x,y,k\n0,0,1\n0,0.01,2\n0.01,0,3\n0.01,0.01,4\n")
    with pytest.raises(gpmpi.InputError, match="does not cover the domain"):
        gpmpi.solve(
            poisson("lap(u) = k", define={"k": {"file": tmp_path / "k.csv", "column": "k"}})
        )


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (
            poisson(boundary={"default": ["u = 0", "dn(u) = 0"]}),
            "too many boundary conditions on x_min",
        ),
        (
            poisson(boundary={"default": "u = 0", "y_max": []}),
            "too few boundary conditions on y_max",
        ),
        (poisson("lap(lap(u)) = 1"), "too few"),
        (poisson("diff(u, x) = 1", domain=gpmpi.Box(x=(0, 1))), "too many"),
        (
            poisson(domain=gpmpi.Box(x=(0, 1), y=(0, 1), parts={"inlet": "x == 2"})),
            "'inlet' selects no points",
        ),
        (
            poisson(domain=RING | {"ball": {"center": [5, 5], "radius": 1}}),
            "'hole' selects no points",
        ),
        (
            poisson(domain=gpmpi.Box(x=(0, 1), periodic="x"), boundary={"x_min": "u = 0"}),
            "periodic",
        ),
        (poisson(domain={"polygon": [[0, 0], [1, 1], [1, 0], [0, 1]]}), "not a simple polygon"),
        (poisson(points={"density": "x - 0.5"}), "must be positive"),
        (poisson("div((2 + tanh(1e5*(y - 0.513)))*grad(u)) = 1"), "jumps near"),
        (poisson(unknowns=["u", "v"]), "1 scalar equations for 2 unknowns"),
    ],
)
def test_what_has_no_answer_is_refused(comm, problem, message):
    with pytest.raises(gpmpi.InputError, match=message):
        gpmpi.solve(problem, comm)


def test_an_initial_value_problem_has_both_conditions_at_one_end():
    boundary = {"x_min": ["u = 0", "diff(u, x) = 1"], "x_max": []}
    problem = poisson(
        "lap(u) + u = 0", domain=gpmpi.Box(x=(0, 9)), boundary=boundary, exact={"u": "sin(x)"}
    )
    assert error(gpmpi.solve(problem)) < 1e-7
