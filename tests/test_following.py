"""Stepping with no settings: rough data, fronts, conservation and the error estimate."""

import known_histories
import numpy as np
import pytest
from helpers import error, poisson, rms, scattered
from known_answers import problem, true_errors

import gpmpi

ROD = gpmpi.Box(x=(0, 1))
RING = gpmpi.Box(x=(0, 1), periodic="x")
INSULATED = {"default": "dn(u) = 0"}


def stepped(equation, initial, end=1, domain=ROD, **tables):
    time = {"end": end, "initial": initial} | tables.pop("time", {})
    return poisson(equation, domain=domain, time=time, **{"points": {}} | tables)


def check(solution, bound):
    ((missed, variation),) = true_errors(solution).values()
    assert missed < bound * variation
    assert missed < 3 * solution.summary["error_estimate"]["u"] < 100 * bound * variation


@pytest.mark.parametrize("name", ["sudden_flux", "wall_switched_on", "two_bodies_touch"])
def test_rough_starts(name):
    check(gpmpi.solve(problem(name, 0)), 1e-4)


def test_the_points_follow_a_front_on_any_ranks(comm):
    solution = gpmpi.solve(problem("viscous_shock", 0), comm, time={"tolerance": 1e-5})
    check(solution, 1e-3)
    assert solution.summary["moves"] > 1 and solution.summary["points"] < 600


def test_a_front_enters_a_dry_body_and_keeps_its_mass(comm):
    """Barenblatt's solution, from the time 1 on."""
    truth = "max(0, 1 - x^2/(12*(1 + t)^(2/3)))/(1 + t)^(1/3)"
    solution = gpmpi.solve(
        stepped(
            "diff(u, t) = lap(u^2)",
            "u = truth",
            end=0.3,
            domain=gpmpi.Box(x=(0, 6)),
            define={"truth": truth},
            boundary=INSULATED,
            exact={"u": "truth"},
            outputs={"mass": "integral(u)"},
            points=100,
        ),
        comm,
    )
    check(solution, 5e-3)
    assert solution.history["mass"] == pytest.approx(4 / 3**0.5, rel=1e-3)


def test_a_narrow_heater_gives_all_its_heat():
    equation = "diff(u, t) = 0.01*lap(u) + where(abs(x - 0.3) < 0.002 and t < 0.4, 250, 0)"
    heated = stepped(equation, "u = 0", boundary=INSULATED, outputs={"heat": "integral(u)"})
    history = gpmpi.solve(heated).history
    assert history["heat"] == pytest.approx(np.minimum(history["t"], 0.4), abs=1e-4)


def travelling(**tables):
    equation = "diff(u, t) + diff(u, x) = 0"
    exact = {"u": "sin(2*pi*(x - t))"}
    return stepped(equation, "u = sin(2*pi*x)", domain=RING, end=10, exact=exact, **tables)


def test_the_estimate_covers_a_phase_that_drifts():
    solution = gpmpi.solve(travelling(points=40, time={"step": 0.125}))
    assert error(solution) > 5e-3
    assert 1 / 3 < solution.summary["error_estimate"]["u"] / error(solution) < 10


def test_a_tolerance_holds_for_the_whole_run():
    assert error(gpmpi.solve(travelling(points={"tolerance": 1e-3}))) < 1e-3


def test_a_tolerance_that_is_out_of_reach_keeps_the_result():
    slab = problem("quenched_slab", 0)
    with pytest.raises(gpmpi.ConvergenceError, match="tolerance of 1e-08 was not met") as raised:
        gpmpi.solve(slab, points={"tolerance": 1e-8, "max": 30})
    assert raised.value.solution.partial and error(raised.value.solution) < 1e-2


def test_points_that_are_laid_stay_in_place():
    solution = gpmpi.solve(problem("quenched_slab", 0), points=80, time={"adapt": False})
    gaps = np.diff(np.sort(solution.points[:, 0]))
    assert solution.summary["moves"] == 0 and gaps.max() < 4 * gaps.min()


@pytest.mark.parametrize("diffusivity", ["u - 2", "-1e-3"])
def test_a_negative_diffusivity_is_refused(diffusivity):
    backward = stepped(f"diff(u, t) = div(({diffusivity})*grad(u))", "u = sin(pi*x)")
    with pytest.raises(gpmpi.ConvergenceError, match="negative"):
        gpmpi.solve(backward)


def test_a_curvature_by_another_name_makes_up_for_a_negative_diffusivity():
    """Cahn and Hilliard's equation, in which a small ripple grows at a known rate."""
    ripple = gpmpi.Problem(
        unknowns=["u", "w"],
        equations=["diff(u, t) = lap(u^3 - u) - lap(w)/4", "w = lap(u)"],
        domain=gpmpi.Box(x=(0, 2 * np.pi), periodic="x"),
        points=40,
        time={"end": 1, "initial": "u = 1e-3*cos(x)"},
    )
    assert gpmpi.solve(ripple).evaluate([0, 1], "u")[0] == pytest.approx(1e-3 * np.exp(0.75), 1e-3)


def test_the_estimate_covers_the_early_times_of_a_quenched_block():
    sides = {"x": 1, "y": 0.6, "z": 0.4}
    block = gpmpi.Box(**{axis: (0, side) for axis, side in sides.items()})
    solution = gpmpi.solve(stepped("diff(u, t) = 0.024*lap(u)", "u = 1", domain=block))
    places = scattered(500, 3) * list(sides.values())
    for time in (0.125, 0.25, 1):
        slabs = [
            known_histories.quenched(f"{axis}/{side}").replace("D", f"(0.024/{side}^2)")
            for axis, side in sides.items()
        ]
        errors = solution.evaluate(np.c_[places, np.full(500, time)], f"u - {'*'.join(slabs)}")
        assert rms(errors) < min(4e-3, 3 * solution.summary["error_estimate"]["u"])
