"""Data that switch or pulse in time. Heat put into an insulated rod is all there at the end."""

import numpy as np
import pytest
from helpers import poisson, scattered
from mpi4py import MPI
from scipy.special import erf, erfc
from sympy import Symbol

import gpmpi
from gpmpi.language.formula import Formula
from gpmpi.language.intervals import Interval, enclose
from gpmpi.language.symbols import nodes
from gpmpi.model.reading import read_model
from gpmpi.solver.discretise import prepare
from gpmpi.stepping.timetable import make_timetable

ROOT_PI = np.sqrt(np.pi)


def rod(source, define=None, points=20, **time):
    return poisson(
        f"diff(u, t) = 1e-5*lap(u) + {source}",
        define=define or {},
        domain=gpmpi.Box(x=(0, 1)),
        boundary={"default": "dn(u) = 0"},
        points=points,
        time={"end": 1000, "initial": "u = 0"} | time,
    )


def assert_heat(solution, heat):
    assert solution.evaluate([0.5, 1000])[0] == pytest.approx(heat, rel=1e-5)


SOURCES = {
    "where(t > 600 and t < 630, 1, 0)": 30,
    "where(abs(t - 700) < 1e-4, 1e4, 0)": 2,
    "where(cos(2*pi*t/200) < -0.999999, 1, 0)": 1000 * np.arccos(0.999999) / np.pi,
    "max(0, 1 - abs(t - 613)/2)": 2,
    "min(1, max(0, (t - 500)/3))*min(1, max(0, 510 - t))": 8,
    "exp(-((t - 610)/1e-5)^2)/1e-5": ROOT_PI,
    "0.001 + exp(-((t - 610)/0.01)^2)": 1 + 0.01 * ROOT_PI,
    "tanh((t - 600)/0.01) - tanh((t - 601)/0.01)": 2,
    "1/(1 + exp(-(t - 300)/0.1)) - 1/(1 + exp(-(t - 305)/0.1))": 5,
    "cos(2*(t - 500))*exp(-(t - 500)^2)": ROOT_PI / np.e,
}


@pytest.mark.parametrize("source", SOURCES)
def test_no_switch_or_pulse_is_stepped_over(source):
    assert_heat(gpmpi.solve(rod(source, tolerance=1e-5)), SOURCES[source])


@pytest.mark.parametrize("source", list(SOURCES)[::2])
def test_nor_by_a_fixed_step(source):
    assert_heat(gpmpi.solve(rod(source, step=100)), SOURCES[source])


def test_a_fixed_step_that_follows_the_data_is_kept():
    assert gpmpi.solve(rod("sin(t/200)", step=100)).summary["time_steps"] == 10


def test_a_python_function_that_switches(comm):
    assert_heat(gpmpi.solve(rod("f", {"f": lambda x, t: 1.0 * (abs(t - 400.3) < 0.5)}), comm), 1)


@pytest.mark.parametrize("header", ["t,power", "x,t,power"])
def test_a_table_in_time(comm, folder, header):
    rows = [(0, 0), (400, 0), (400.000001, 2), (403, 2), (403.000001, 0), (1000, 0)]
    rows = [(x, *row) for x in (0, 0.5, 1) for row in rows] if "x" in header else rows
    if comm.rank == 0:
        np.savetxt(folder / "log.csv", rows, delimiter=",", header=header, comments="")
    comm.Barrier()
    assert_heat(
        gpmpi.solve(rod("q", {"q": {"file": str(folder / "log.csv"), "column": "power"}}), comm), 6
    )


def test_a_table_must_cover_the_run(tmp_path):
    (tmp_path / "log.csv").write_text("t,power\n0,1\n10,2\n")
    with pytest.raises(gpmpi.InputError, match="from t = 0 to 10, and the run from 0 to 1000"):
        gpmpi.solve(rod("q", {"q": {"file": str(tmp_path / "log.csv"), "column": "power"}}))


def test_a_source_that_crosses_the_rod_in_a_moment(comm):
    problem = rod("exp(-((x - 2*(t - 700))/0.5)^2)", tolerance=1e-5)
    assert_heat(gpmpi.solve(problem, comm), ROOT_PI / 4)


def test_a_boundary_value_that_is_raised_for_a_while(comm):
    problem = poisson(
        "diff(u, t) = lap(u)",
        domain=gpmpi.Box(x=(0, 3)),
        boundary={"x_min": "u = where(t > 0.9 and t < 0.95, 1, 0)", "x_max": "u = 0"},
        points=200,
        time={"end": 1, "initial": "u = 0", "tolerance": 1e-4},
    )
    x = np.linspace(0.1, 1, 5)
    exact = erfc(x / (2 * np.sqrt(0.1))) - erfc(x / (2 * np.sqrt(0.05)))
    np.testing.assert_allclose(
        gpmpi.solve(problem, comm).evaluate({"x": x, "t": 1}), exact, atol=1e-4
    )


def test_a_kick_sets_an_oscillator_going():
    problem = rod("0").updated(
        equations="diff(u, t, 2) = 0.01*lap(u) - u + where(abs(t - 7) < 0.01, 1, 0)",
        time={"end": 8, "initial": ["u = 0", "diff(u, t) = 0"]},
    )
    assert gpmpi.solve(problem).evaluate([0.5, 8])[0] == pytest.approx(
        np.cos(0.99) - np.cos(1.01), rel=1e-5
    )


def test_a_pulse_costs_as_much_from_nothing_as_from_a_warm_state():
    problem = rod("sin(pi*x)*exp(-((t - 500)/5)^2)").updated(boundary={"default": "u = 0"})
    cold = gpmpi.solve(problem).summary["time_steps"]
    warm = gpmpi.solve(problem, time={"initial": "u = 5*sin(pi*x)"}).summary["time_steps"]
    assert cold < 1.6 * warm


def test_a_pause_inside_a_pulse_changes_nothing(tmp_path):
    problem = rod("where(abs(t - 500) < 5, 1, 0)*exp(-((t - 500)/5)^2)")
    with pytest.raises(gpmpi.Paused):
        gpmpi.solve(problem, out=tmp_path / "r.h5", until=495)
    assert_heat(gpmpi.solve(problem, out=tmp_path / "r.h5", resume=True), 5 * ROOT_PI * erf(1))


def test_every_switch_of_a_square_wave_is_found():
    model, _, samples = prepare(MPI.COMM_SELF, rod("where(sin(pi*(t - 0.25)) > 0, 1, 0)"))
    np.testing.assert_allclose(
        make_timetable(MPI.COMM_SELF, model, samples).before, np.arange(1000) + 0.25, rtol=1e-13
    )


@pytest.mark.parametrize(
    "text",
    [
        "sin(5*x)*cos(7*x) - tan(x)",
        "exp(-x^2)/(1 + x^4) + cosh(x)^-3",
        "where(x > 0.2 or x < -1, abs(x)^1.5, max(x, -0.5))",
        "atan2(x, x - 1) + erf(x) + log(1 + x^2) + 2^x",
    ],
)
def test_interval_bounds_hold_every_value(text):
    expression = read_model(poisson()).scope.expression("it", text)
    low, high = np.sort(4 * scattered(300) - 2).T
    bounds = enclose(list(nodes([expression])), {Symbol("x"): Interval(low, high)})[expression]
    for share in np.linspace(0, 1, 30):
        values = Formula([expression])({Symbol("x"): low + share * (high - low)}, len(low))[:, 0]
        assert (values >= bounds.low - 1e-9).all() and (values <= bounds.high + 1e-9).all()
    assert np.isfinite(bounds.high - bounds.low).mean() > 0.3
