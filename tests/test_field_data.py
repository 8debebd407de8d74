"""Fits as they meet real data: in time, with unknown noise, and short of what would settle them."""

import numpy as np
import pandas
import pytest
from helpers import poisson, rms, scattered
from known_fits import FITS, coverage
from mpi4py import MPI
from scipy.signal import lfilter

import gpmpi

LINE = gpmpi.Box(x=(0, 1))
TIMES = np.linspace(0.003, 0.5, 60)


def noisy(values, noise, seed=0):
    return values + np.random.default_rng(seed).normal(0, noise, np.shape(values))


def cooling(noise="learn", **tables):
    """The diffusivity is 0.3, and the initial amplitude 2."""
    data = {"x": 0.5, "t": TIMES, "u": noisy(2 * np.exp(-0.3 * np.pi**2 * TIMES), 0.01)}
    keys = {
        "domain": LINE,
        "time": {"end": 0.5, "initial": "u = b*sin(pi*x)"},
        "parameters": {"D": {"guess": 5}, "b": {"guess": 0}},
        "observations": [{"data": data, "of": "u", "noise": noise}],
    }
    return poisson("diff(u, t) = D*lap(u)", **keys | tables)


def cooling_covariance():
    decay = np.exp(-0.3 * np.pi**2 * TIMES)
    slopes = np.array([-2 * np.pi**2 * TIMES * decay, decay]) / 0.01
    return np.linalg.inv(slopes @ slopes.T)


def test_constants_in_time_get_the_deviations_of_least_squares(comm):
    summary = gpmpi.solve(cooling(0.01), comm).summary
    found = summary["parameters"]
    spreads = np.sqrt(cooling_covariance().diagonal())
    assert [found[name]["std"] for name in "Db"] == pytest.approx(spreads, rel=0.05)
    assert (np.abs([found["D"]["value"] - 0.3, found["b"]["value"] - 2]) < 2.5 * spreads).all()
    correlation = cooling_covariance()[0, 1] / spreads.prod()
    assert summary["correlation"][0][1] == pytest.approx(correlation, abs=0.02)


def test_a_stored_fit_in_time_has_bars_at_every_time_and_on_its_outputs(comm, folder):
    gpmpi.solve(cooling(outputs={"heat": "integral(u)"}), comm, out=folder / "r.h5")
    solution = gpmpi.load(folder / "r.h5", comm)
    assert solution.summary["noise"] == pytest.approx([0.01], rel=0.2)

    def spread_in_the_middle(t):
        slopes = np.exp(-0.3 * np.pi**2 * t) * np.array([-2 * np.pi**2 * t, t**0])
        return np.sqrt(np.einsum("it,ij,jt->t", slopes, cooling_covariance(), slopes))

    times = np.array([0.0, 0.123, 0.5])
    spread = solution.evaluate({"x": 0.5, "t": times}, std=True)
    assert spread == pytest.approx(spread_in_the_middle(times), rel=0.3)
    history = solution.history
    right = 2 / np.pi * spread_in_the_middle(history["t"])
    assert history["error(heat)"] == pytest.approx(right, rel=0.45)
    assert solution.output("2*heat").error == pytest.approx(2 * right[-1], rel=0.45)


def test_a_coefficient_whose_guess_has_the_wrong_sign_is_found():
    x = np.linspace(0.05, 0.95, 30)
    data = {"x": x, "u": noisy(np.expm1(-3 * x) / np.expm1(-3), 1e-3)}
    problem = poisson(
        "v*diff(u, x) = lap(u)",
        domain=LINE,
        boundary={"default": "u = x"},
        parameters={"v": {"guess": 2}},
        observations=[{"data": data, "of": "u", "noise": 1e-3}],
    )
    found = gpmpi.solve(problem).summary["parameters"]["v"]
    assert abs(found["value"] + 3) < 3 * found["std"] < 0.03


@pytest.mark.parametrize(
    "name", ["rough_aquifer", "buried_heater", "open_boundary", "hot_band", "layered_wall"]
)
def test_intervals_cover_truths_that_no_prior_would_draw(name):
    draws = [FITS[name](np.random.default_rng(seed)) for seed in range(2)]
    covered = [coverage(known, gpmpi.solve(known.problem)) for known in draws]
    assert np.mean(covered) > 0.88


def test_layers_that_the_heads_cannot_see_get_wide_bars():
    known = FITS["flow_along_layers"](np.random.default_rng(0))
    solution = gpmpi.solve(known.problem)
    near, far = solution.evaluate([[0.9, 0.1], [0.5, 0.9]], "a", std=True)
    assert near < 0.3 and far > 1


def linear_heads(**tables):
    x = np.linspace(0.05, 0.95, 20)
    seen = [{"data": {"x": x, "u": noisy(x, 1e-3)}, "of": "u", "noise": 1e-3}]
    keys = {"domain": LINE, "boundary": {"default": "u = x"}, "observations": seen}
    return poisson("div(exp(a)*grad(u)) = 0", unknowns=["u", "a"], **keys | tables)


def test_a_level_that_the_data_cannot_see_stays_at_its_guess_with_wide_bars(comm, caplog):
    solution = gpmpi.solve(linear_heads(guess={"a": -7}), comm)
    assert solution.evaluate([0.5], "a") == pytest.approx(-7, abs=0.5)
    assert solution.evaluate([0.5], "a", std=True) > 10
    assert solution.summary["narrowing"]["a"] < 1.5
    assert comm.rank or "next to nothing of a" in caplog.text


def test_a_guess_that_jumps_leaves_no_jump_that_the_heads_deny():
    solution = gpmpi.solve(linear_heads(guess={"a": "where(x < 0.5, 1, 3)"}))
    assert solution.evaluate([0.3, 0.7], "a") == pytest.approx([2, 2], abs=0.1)


def test_one_flux_fixes_that_level_however_far_from_the_guess():
    flux = {"data": {"x": [0.5], "q": np.exp(6)}, "column": "q", "noise": 1.0}
    problem = linear_heads()
    seen = [*problem.as_keys()["observations"], flux | {"of": "exp(a)*diff(u, x)"}]
    solution = gpmpi.solve(problem, observations=seen)
    assert (
        abs(solution.evaluate([0.3], "a") - 6) < 3 * solution.evaluate([0.3], "a", std=True) < 0.2
    )
    assert solution.summary["narrowing"]["a"] > 30


def wells(seed=0, **tables):
    x, y = scattered(60, seed=seed).T
    frame = pandas.DataFrame({"well": [f"W{k}" for k in range(60)], "x": x, "y": y})
    frame["u"] = noisy(900 - 300 * x + 40 * np.sin(4 * y) * x, 5.0, seed)
    keys = {"unknowns": ["u", "r"], "boundary": {"default": []}, "points": 300}
    seen = [{"data": frame, "of": "u", "noise": "learn"}]
    return poisson(tables.pop("equation", "-lap(u) = r"), observations=seen, **keys | tables)


@pytest.mark.parametrize("solver", [{}, {"method": "dense"}], ids=["reduced", "joint"])
def test_cross_validation_foresees_the_error_at_new_wells(comm, solver):
    solution = gpmpi.solve(wells(9, solver=solver), comm)
    new = pandas.concat(pandas.DataFrame(wells(seed).observations[0].data) for seed in range(1, 9))
    missed = rms(solution.evaluate(new[["x", "y"]].to_numpy(), "u") - new["u"].to_numpy())
    (left_out,) = solution.summary["cross_validation"]
    assert left_out["rms"] == pytest.approx(missed, rel=0.25) and left_out["covered"] > 0.88
    assert solution.summary["noise"] == pytest.approx([5], rel=0.25)


@pytest.mark.parametrize(
    "tables",
    [
        {"equation": "-div(exp(a)*grad(u)) = r", "unknowns": ["u", "a", "r"]},
        {"equation": "-a*lap(u) = r", "parameters": {"a": {"guess": 3}}},
    ],
)
def test_a_source_and_a_conductivity_are_known_only_as_a_ratio(tables):
    with pytest.raises(gpmpi.ConvergenceError, match=r"size of r.*a change of a"):
        gpmpi.solve(wells(**tables))


def test_a_fit_that_has_not_settled_is_refused():
    with pytest.raises(gpmpi.ConvergenceError, match="stopped improving at step 2"):
        gpmpi.solve(cooling(solver={"max_steps": 1}))


def test_the_search_does_not_depend_on_the_points():
    problem = FITS["offset_aquifer"](np.random.default_rng(0)).problem
    few, many = (gpmpi.solve(problem, points=count) for count in (600, 6000))
    at = scattered(50)
    assert few.summary["newton_steps"] == many.summary["newton_steps"]
    assert many.summary["discretisation_error"]["u"] < few.summary["discretisation_error"]["u"] / 5
    change = few.evaluate(at, "a") - many.evaluate(at, "a")
    assert rms(change / many.evaluate(at, "a", std=True)) < 0.1


def test_too_few_points_widen_the_bars_and_a_tolerance_narrows_them(caplog):
    x, y = scattered(200).T
    data = {"x": x, "y": y, "u": noisy(np.sin(4 * np.pi * x) * np.sin(3 * np.pi * y), 1e-5)}
    problem = poisson(
        "-k*lap(u) = 50*pi^2*sin(4*pi*x)*sin(3*pi*y)",
        parameters={"k": {"guess": 1}},
        observations=[{"data": data, "of": "u", "noise": 1e-5}],
    )
    fine = gpmpi.solve(problem, points={"tolerance": 1e-7}).summary["parameters"]["k"]
    assert "discretisation error" not in caplog.text
    coarse = gpmpi.solve(problem, points=400).summary["parameters"]["k"]
    assert "discretisation error widens" in caplog.text
    assert all(abs(each["value"] - 2) < 3 * each["std"] for each in (fine, coarse))
    assert fine["std"] < 4e-6 < coarse["std"] / 10


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["buried_heater", "hot_band"])
def test_a_field_and_its_bars_do_not_depend_on_the_ranks(name):
    known = FITS[name](np.random.default_rng(0))
    (field,) = known.truths
    at = scattered(20) * [1, 0.05]
    alone, shared = (gpmpi.solve(known.problem, comm) for comm in (MPI.COMM_SELF, MPI.COMM_WORLD))
    spread = alone.evaluate(at, field, std=True)
    assert rms((shared.evaluate(at, field) - alone.evaluate(at, field)) / spread) < 0.01
    assert shared.evaluate(at, field, std=True) == pytest.approx(spread, rel=0.02)


def table(**columns):
    return {"observations": [{"data": columns, "of": "u", "noise": "learn"}]}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (table(x=0.5, u=TIMES), "no column 't'"),
        (table(x=0.5, t=2 * TIMES, u=TIMES), r"row 30: t = 0\.51.* outside the run"),
        (table(x=0.5, t=TIMES[:3], u=TIMES[:3]), "at least 5 readings"),
        (table(x=0.5, t=TIMES, u=TIMES[1:]), "arrays of one length"),
        (table(x=0.5, t=TIMES, u=np.where(TIMES > 0.2, np.nan, 1)), "u is missing"),
        ({"observations": [{"of": "u", "noise": 1}]}, "either a file or data"),
        ({"time": {"end": 0.5, "initial": []}}, "equal to a further unknown"),
        ({"unknowns": ["u", "w"]}, "'w' is in no equation"),
    ],
)
def test_bad_readings_are_refused(tables, message):
    with pytest.raises(gpmpi.InputError, match=message):
        gpmpi.solve(cooling(**tables))


def test_a_column_of_temperatures_is_not_taken_for_the_time():
    seen = [{"data": {"x": 0.5, "time": TIMES, "T": TIMES}, "column": "T", "of": "u", "noise": 1}]
    with pytest.raises(gpmpi.InputError, match="no column 't', but 'x, time, T'"):
        gpmpi.solve(cooling(observations=seen))


def test_a_constant_is_found_beside_an_initial_state_that_starts_at_zero():
    x, t = (each.ravel() for each in np.meshgrid(np.linspace(0.05, 0.95, 20), [0.05, 0.2]))
    frame = pandas.DataFrame({"x": x, "t": t}).set_index("t")
    frame["u"] = noisy(np.sin(np.pi * x) * np.exp(-0.3 * np.pi**2 * t), 0.01)
    problem = cooling(
        unknowns=["u", "start"],
        time={"end": 0.2, "initial": "u = start"},
        parameters={"D": {"guess": 0.6}},
        observations=[{"data": frame, "of": "u", "noise": "learn"}],
    )
    found = gpmpi.solve(problem).summary["parameters"]["D"]
    assert abs(found["value"] - 0.3) < 3 * found["std"] < 0.02


def decay(values):
    x = np.linspace(0.01, 1, len(values))
    return poisson(
        "lap(u) = k^2*u",
        domain=LINE,
        boundary={"x_min": "u = 1", "x_max": "dn(u) = -k*u"},
        parameters={"k": {"guess": 1}},
        observations=[{"data": {"x": x, "u": values}, "of": "u", "noise": "learn"}],
    )


def test_correlated_noise_widens_the_bars_to_match(caplog):
    scores = []
    for seed in range(25):
        noise = lfilter([1], [1, -0.9], noisy(np.zeros(400), 0.003, seed))[200:]
        values = np.exp(-3 * np.linspace(0.01, 1, 200)) + noise
        found = gpmpi.solve(decay(values)).summary["parameters"]["k"]
        scores.append((found["value"] - 3) / found["std"])
    assert rms(scores) == pytest.approx(1, abs=0.4)
    assert "misses neighbouring readings" in caplog.text


def test_a_fill_value_is_pointed_out(caplog):
    values = noisy(np.exp(-3 * np.linspace(0.01, 1, 100)), 0.01)
    values[49] = -9
    gpmpi.solve(decay(values))
    assert "the reading -9 at (0.5) in observations[1]" in caplog.text


def test_a_guess_that_the_readings_do_not_answer_is_left_behind():
    values = noisy(np.exp(-3 * np.linspace(0.01, 1, 30)), 0.01)
    (seen,) = decay(values).as_keys()["observations"]
    problem = poisson(
        "lap(u) = 0",
        domain=LINE,
        parameters={"k": {"guess": 3000}},
        observations=[seen | {"of": "u + exp(-k*x)", "column": "u"}],
    )
    found = gpmpi.solve(problem).summary["parameters"]["k"]
    assert abs(found["value"] - 3) < 3 * found["std"] < 0.2
