import numpy as np
import pytest
from helpers import error, poisson, rms, scattered, slope

import gpmpi
from gpmpi.stepping import filter as hyperviscosity
from gpmpi.stepping.schemes import SCHEMES


def evolving(operator, truth, dimension=1, initial=("u = truth",), periodic=(), points=60, **time):
    keys = {"box": dict.fromkeys("xyz"[:dimension], (0, 1)), "periodic": list(periodic)}
    return poisson(
        f"{operator.format(u='u')} = {operator.format(u='truth')}",
        define={"truth": truth},
        domain=keys,
        boundary={"default": "u = truth"},
        exact={"u": "truth"},
        points=points,
        time={"end": 1, "initial": initial} | time,
    )


HEAT, WAVE = "diff({u}, t) - 0.1*lap({u}) + {u}^3", "diff({u}, t, 2) - lap({u})"
MOVING = ("u = truth", "diff(u, t) = diff(truth, t)")


def test_the_default_scheme_is_l_stable():
    table = SCHEMES["esdirk4"].table
    growth = [
        abs(np.linalg.solve(np.eye(6) - z * table, np.ones(6))[-1])
        for z in (*1j * np.logspace(-2, 4, 99), -1e7)
    ]
    assert max(growth) <= 1 + 1e-12 and growth[-1] < 1e-5


@pytest.mark.parametrize(("scheme", "order"), [("crank-nicolson", 2), ("esdirk4", 4)])
@pytest.mark.parametrize(("operator", "initial"), [(HEAT, MOVING[:1]), (WAVE, MOVING)])
def test_order_of_each_scheme(scheme, order, operator, initial):
    steps, keys = (
        np.array([10, 20, 40]),
        {"initial": initial, "periodic": "x", "scheme": scheme, "points": 300},
    )
    errors = [
        error(gpmpi.solve(evolving(operator, "sin(2*pi*x - 3*t)", step=1 / n, **keys)))
        for n in steps
    ]
    assert slope(steps, errors) == pytest.approx(order, abs=0.4), errors


@pytest.mark.parametrize(("dimension", "points"), [(1, 60), (2, 500), (3, 700)])
def test_tolerance_controls_the_error_with_moving_boundary_data(comm, dimension, points):
    truth = f"sin({' + '.join('xyz'[:dimension])} - 3*t)"
    loose, tight = (
        gpmpi.solve(evolving(HEAT, truth, dimension, points=points, tolerance=t), comm)
        for t in (1e-3, 1e-5)
    )
    assert (
        error(loose) < 1e-3
        and error(tight) < 2e-5
        and tight.summary["time_steps"] > loose.summary["time_steps"]
    )
    assert error(tight) < 3 * tight.summary["error_estimate"]["u"]


ADVECTION = evolving(
    "diff({u}, t) + diff({u}, x)", "sin(2*pi*(x - t))", periodic="x", points=40, end=50, step=0.04
)
STANDING = evolving(
    WAVE, "sin(pi*x)*sin(pi*y)*cos(sqrt(2)*pi*t)", 2, MOVING, points=300, end=50 * 2**0.5, step=0.07
)


@pytest.mark.parametrize("problem", [ADVECTION, STANDING], ids=["advection", "wave"])
def test_fifty_periods(problem):
    assert error(gpmpi.solve(problem)) < 5e-3


def test_waves_blow_up_without_the_filter(monkeypatch):
    monkeypatch.setattr("gpmpi.stepping.stepper.STRENGTH", 0 * hyperviscosity.STRENGTH)
    with pytest.raises(gpmpi.ConvergenceError, match="blew up"):
        gpmpi.solve(STANDING, time={"step": 0.02, "adapt": False})


def test_a_system_with_a_constraint():
    """The Taylor-Green vortex."""
    define = {"w": "[u, v]", "fade": "exp(-0.2*t)", "w0": "[-cos(x)*sin(y), sin(x)*cos(y)]*fade"}
    problem = gpmpi.Problem(
        unknowns=["u", "v", "p"],
        equations=["diff(w, t) + dot(grad(w), w) + grad(p) = 0.1*lap(w)", "div(w) = 0"],
        define=define,
        domain=gpmpi.Box(x=(0, 2 * np.pi), y=(0, 2 * np.pi), periodic=["x", "y"]),
        points=300,
        exact={"u": "dot(w0, [1, 0])", "p": "-(cos(2*x) + cos(2*y))/4*fade^2"},
        time={"end": 0.5, "step": 0.125, "initial": ["w = w0"]},
    )
    solution = gpmpi.solve(problem)
    assert error(solution) < 1e-3 and error(solution, "p") < 1e-2


def test_a_start_from_nothing():
    problem = poisson(
        "diff(u, t) = lap(u) + 1",
        domain=gpmpi.Box(x=(0, 1)),
        points=50,
        time={"end": 3, "initial": "u = 0"},
    )
    assert gpmpi.solve(problem).evaluate([0.5, 3])[0] == pytest.approx(1 / 8, abs=1e-6)


def test_a_wave_driven_from_rest_with_a_free_end():
    time, boundary = (
        {"end": 0.9, "initial": ["u = 0", "diff(u, t) = 0"]},
        {"x_min": "u = sin(4*t)^6", "x_max": "dn(u) = 0"},
    )
    problem = poisson(
        "diff(u, t, 2) = lap(u)",
        domain=gpmpi.Box(x=(0, 1)),
        boundary=boundary,
        points=200,
        time=time,
    )
    assert error(gpmpi.solve(problem, exact={"u": "sin(4*max(t - x, 0))^6"})) < 1e-4


def test_snapshots(comm, folder):
    gpmpi.solve(evolving(HEAT, "sin(x - t)", save_every=0.3), comm, out=folder / "r.h5")
    stored = gpmpi.load(folder / "r.h5", comm)
    assert stored.times == pytest.approx([0, 0.3, 0.6, 0.9, 1]) and [
        p.name for p in folder.iterdir()
    ] == ["r.h5"]
    assert (
        rms(stored.evaluate({"x": scattered(9, 1), "t": stored.times}, "diff(u - truth, x)")) < 1e-4
    )
    between = {"x": scattered(40, 1)[:, 0], "t": scattered(40, 1, seed=1)[:, 0]}
    assert np.abs(stored.evaluate(between, "u - truth")).max() < 3e-6
    with pytest.raises(gpmpi.InputError, match=r"t = 1\.5 is outside the run"):
        stored.evaluate([0.5, 1.5])


@pytest.mark.parametrize("stepping", [{"step": 0.02}, {"tolerance": 1e-3}])
def test_a_blow_up_keeps_the_steps_so_far(tmp_path, stepping):
    time = {"end": 2, "initial": "u = 1", "save_every": 0.5} | stepping
    problem = poisson(
        "diff(u, t) = lap(u) + u^2", domain=gpmpi.Box(x=(0, 1), periodic="x"), points=20, time=time
    )
    for name in ("r.h5", "r.partial.h5"):
        with pytest.raises(gpmpi.ConvergenceError, match=rf"blew up.* t = (0\.9|1).*{name}"):
            gpmpi.solve(problem, out=tmp_path / "r.h5")
        assert gpmpi.load(tmp_path / name).evaluate([0.3, 0.5])[0] == pytest.approx(2, abs=2e-3)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (evolving(WAVE, "x*t"), r"does not give diff\(u, t\)"),
        (evolving(HEAT, "x*t", initial=["u^2 = 1"]), "must give one of u"),
        (evolving(HEAT, "x*t", initial=["u = 1/x"]), "initial is not finite"),
        (evolving("lap({u})", "x*t"), "No equation has a time derivative"),
        (evolving("diff({u}, t, x) - {u}", "x*t"), "mixed"),
        (evolving(HEAT, "x*t").updated(kernel={"family": "gaussian"}), "sparse method"),
    ],
)
def test_bad_time_input(problem, message):
    with pytest.raises(gpmpi.InputError, match=message):
        gpmpi.solve(problem)
