"""Stepped problems whose equations without a time derivative are unsolvable, and solvable twins."""

import numpy as np
import pytest

import gpmpi

PROFILE = "4*y*(1 - y)*(1 - exp(-10*t))"


def channel(outflow, inflow=PROFILE):
    return gpmpi.Problem(
        unknowns=["u", "v", "p"],
        equations=["diff(w, t) + grad(p) = lap(w)", "div(w) = 0"],
        define={"w": "[u, v]"},
        domain=gpmpi.Box(x=(0, 2), y=(0, 1)),
        boundary={
            "x_min": [f"u = {inflow}", "v = 0"],
            "x_max": [f"u = {outflow}", "v = 0"],
            "default": "w = 0",
        },
        points=200,
        time={"end": 1, "step": 0.125, "initial": "w = 0"},
    )


def potential(equation, condition, initial="cos(pi*x)", source="0", points=200):
    return gpmpi.Problem(
        unknowns=["c", "f"],
        equations=[f"diff(c, t) = 0.1*lap(c) + {source}", equation],
        domain=gpmpi.Box(x=(0, 1)),
        boundary={"default": ["dn(c) = 0", condition]},
        points=points,
        time={"end": 1, "initial": f"c = {initial}", "tolerance": 1e-4},
    )


def plasma(background):
    return gpmpi.Problem(
        unknowns=["n", "u", "E"],
        equations=["diff(n, t) = -diff(u, x)", "diff(u, t) = -E", f"diff(E, x) = {background} - n"],
        domain=gpmpi.Box(x=(0, 2 * np.pi), periodic="x"),
        points=400,
        time={"end": 0.2, "step": 0.05, "initial": ["n = 1 + 0.02*cos(x)", "u = 0"]},
    )


def test_more_inflow_than_outflow(comm):
    with pytest.raises(gpmpi.ConvergenceError, match="must balance"):
        gpmpi.solve(channel(f"0.5*{PROFILE}"), comm)


def test_an_imbalance_that_begins_later_keeps_the_steps_before():
    with pytest.raises(gpmpi.ConvergenceError, match=r"must balance.*after t = 0\.5") as failure:
        gpmpi.solve(channel(f"{PROFILE}*min(1, 1.5 - t)"))
    assert failure.value.solution.evaluate([1, 0.5, 0.5], "u")[0] == pytest.approx(
        1 - np.exp(-5), abs=0.01
    )


@pytest.mark.parametrize("inflow", ["5/6*(1 - (2*y - 1)^4)", "pi/3*sin(pi*y)"])
def test_flows_of_other_shapes_that_balance(inflow):
    solution = gpmpi.solve(channel(PROFILE, f"{inflow}*(1 - exp(-10*t))"))
    assert solution.evaluate([1.5, 0.5, 1], "u")[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "problem",
    [
        potential("-lap(f) = c", "dn(f) = 0", initial="0.01 + cos(pi*x)"),
        potential("-lap(f) = c", "dn(f) = 0", source="where(t > 0.5, 1, 0)"),
        potential("-lap(f) = c - 300", "dn(f) = 0", initial="300 + cos(pi*x)", source="t"),
        potential("lap(f) = 0", "dn(f) = where(abs(t - 0.5) < 0.001, 1, 0)"),
        potential("-lap(f) - pi^2*f = 1 + c", "f = 0"),
        potential("-lap(f) - pi^2*f = 1 + c", "f = 0", points=2500),
        plasma(0),
        plasma(1.01),
    ],
    ids=[
        "net charge",
        "charge injected",
        "offset",
        "brief",
        "resonance",
        "resonance on many points",
        "plasma",
        "nearly neutral",
    ],
)
def test_no_solution(problem):
    with pytest.raises(gpmpi.ConvergenceError, match="no solution"):
        gpmpi.solve(problem)


def test_an_unknown_that_runs_away(comm):
    with pytest.raises(gpmpi.ConvergenceError, match="f grows with their number"):
        gpmpi.solve(potential("-lap(f) - pi^2*f = 1 + c", "f = 0", points=400), comm)


FADED = np.exp(-0.1 * np.pi**2)


@pytest.mark.parametrize(
    ("problem", "of", "value"),
    [
        (potential("-lap(f) = c", "dn(f) = 0"), "f", FADED * np.cos(np.pi / 4) / np.pi**2),
        (
            potential("-lap(f) = c + exp(-((x - 0.37)/0.02)^2)", "dn(f) = -1e-4*f"),
            "f",
            100 * np.sqrt(np.pi),
        ),
        (
            potential("-lap(f) - 9.869*f = sin(pi*x)", "f = 0"),
            "f",
            np.sqrt(0.5) / (np.pi**2 - 9.869),
        ),
        (plasma(1), "n - 1", 0.02 * np.cos(0.25) * np.cos(0.2)),
    ],
    ids=["neutral", "narrow source and weak leak", "near resonance", "plasma"],
)
def test_their_twins_are_solved(problem, of, value):
    assert gpmpi.solve(problem).evaluate([0.25, problem.time.end], of)[0] == pytest.approx(
        value, rel=2e-3
    )


def test_a_potential_inherits_the_error_of_its_charge():
    problem = potential("-lap(f) = c", "dn(f) = 0").updated(
        exact={"f": "exp(-0.1*pi^2*t)*cos(pi*x)/pi^2"}
    )
    summary = gpmpi.solve(problem).summary
    assert 1 / 3 < summary["error_estimate"]["f"] / summary["errors"]["f"]["rms"] < 100
