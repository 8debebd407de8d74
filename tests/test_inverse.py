import csv
import io
import json
import re

import numpy as np
import pytest
from helpers import CONFIGS, launch, manufactured, poisson, rms, scattered
from mpi4py import MPI

import gpmpi

LINE = gpmpi.Box(x=(0, 1))
KERNEL = {"nu": 3.5, "lengthscale": 0.4, "amplitude": 1.0}
ONE_OPEN = {"x_max": [], "default": "u = 0"}  # With a kernel, it takes the joint fit.


def observed(folder, points, values, noise, of="u"):
    header = ",".join([*"xy"[: points.shape[1]], "seen"])
    np.savetxt(
        folder / "o.csv",
        np.column_stack([points, values]),
        delimiter=",",
        header=header,
        comments="",
    )
    return [{"file": folder / "o.csv", "column": "seen", "of": of, "noise": noise}]


def unknown_source(folder, at, values, noise, **tables):
    keys = {
        "unknowns": ["u", "f"],
        "observations": observed(folder, at, values, noise),
        "kernel": KERNEL,
    }
    return poisson("-lap(u) = 20*f", **keys | tables)


def test_sparse_and_dense_agree(comm, tmp_path):
    points = scattered(25)[[*range(25), 3, 3]]  # Some are repeated.
    problem = unknown_source(
        tmp_path, points, np.sin(np.pi * points).prod(axis=1), 0.01, points=200, boundary=ONE_OPEN
    )
    sparse, dense = (
        gpmpi.solve(problem, comm, solver={"method": m, "samples": 600})
        for m in ("sparse", "dense")
    )
    at, of = scattered(20, seed=1), ["u", "f", "diff(u, x)*exp(f)"]
    spread = dense.evaluate(at, of, std=True)
    np.testing.assert_allclose(sparse.evaluate(at, of, std=True), spread, rtol=0.15)
    assert rms((sparse.evaluate(at, of) - dense.evaluate(at, of)) / spread) < 0.15


def test_sparse_darcy_on_any_ranks(comm, tmp_path):
    points = scattered(150) * 0.9 + 0.05
    head = np.sin(np.pi * points).prod(axis=1)
    problem = poisson(
        "-div(exp(a)*grad(u)) = -div(exp(truth)*grad(sin(pi*x)*sin(pi*y)))",
        unknowns=["u", "a"],
        define={"truth": "0.5*sin(2*x + y)"},
        observations=observed(tmp_path, points, head, 1e-4),
        kernel={"amplitude": 1.0, "lengthscale": 0.8},
        solver={"samples": 30},
        points=500,
    )
    at = scattered(50, seed=2) * 0.6 + 0.2
    solution = gpmpi.solve(problem, comm)
    miss, spread = (solution.evaluate(at, "a - truth", std=std) for std in (False, True))
    assert solution.summary["method"] == "sparse"
    assert rms(miss) < 0.01 and rms(miss / spread) < 2 and rms(spread) < 0.05
    alone = gpmpi.solve(problem, MPI.COMM_SELF).evaluate(at, "a - truth") if comm.size > 1 else miss
    assert rms((miss - alone) / spread) < 0.05


def test_both_likelihoods_choose_like_kernels(tmp_path):
    points = scattered(40, 1)
    problem = unknown_source(
        tmp_path, points, np.sin(3 * np.pi * points) * points, 0.01, points=40, domain=LINE
    )
    problem = problem.updated(
        kernel={"amplitude": None, "u": {"amplitude": 1}, "f": {"nu": 1.5}}, boundary=ONE_OPEN
    )
    sparse, dense = (
        gpmpi.solve(problem, solver={"method": m}).summary["kernel"]["f"]
        for m in ("sparse", "dense")
    )
    assert (
        sparse["amplitude"] == pytest.approx(dense["amplitude"], rel=0.15)
        and not 0.8 < dense["amplitude"] < 1.2
    )


def test_intervals_cover_truths_from_the_prior(tmp_path):
    points, covered = np.vstack([scattered(8, 1) * 0.6, np.linspace(0, 1, 12)[:, None]]), []
    prior = gpmpi.SparseFactor(points, nu=3.5, lengthscale=0.4, amplitude=1.0, neighbours=20)
    for seed in range(60):
        truth = prior.sample(seed)
        seen = observed(
            tmp_path, points[:8], truth[:8] + np.random.default_rng(seed).normal(0, 0.05, 8), 0.05
        )
        keys = {
            "domain": LINE,
            "boundary": {"default": []},
            "points": 25,
            "kernel": KERNEL,
            "solver": {"samples": 60},
        }
        solution = gpmpi.solve(poisson("u = f", unknowns=["u", "f"], observations=seen, **keys))
        spread = solution.evaluate(points[8:], "f", std=True)
        covered += [*(np.abs(solution.evaluate(points[8:], "f") - truth[8:]) < 1.96 * spread)]
    assert 0.90 < np.mean(covered) < 0.99
    assert spread[-1] > 5 * spread[3]  # There are no data near x = 1.


def test_fitted_kernels_give_honest_intervals(tmp_path):
    """The source is not a draw from any prior, and a dozen noisy readings say little of it."""
    at, covered = scattered(100, 1), []
    for seed in range(5):
        points = scattered(12, 1, seed)
        values = np.sin(np.pi * points[:, 0]) + np.random.default_rng(seed).normal(0, 0.02, 12)
        solution = gpmpi.solve(
            unknown_source(tmp_path, points, values, 0.02, points=60, domain=LINE, kernel={})
        )
        spread = solution.evaluate(at, "f", std=True)
        covered.append(np.abs(solution.evaluate(at, "f - pi^2*sin(pi*x)/20")) < 2 * spread)
        assert rms(spread) < 0.25
    assert np.mean(covered) > 0.9


def test_a_fitted_kernel_does_not_bias_the_constants(comm, tmp_path):
    points, truths = scattered(60), {"D": 0.5, "k": 4}
    values = 2 * np.sin(np.pi * points[:, 0]) * np.sin(2 * points[:, 1]) + np.random.default_rng(
        0
    ).normal(0, 0.01, 60)
    problem = manufactured("-0.5*lap(u) + 4*u^3", truth="2*sin(pi*x)*sin(2*y)", points=600).updated(
        equations="-D*lap(u) + k*u^3 = f",
        parameters={"D": {"guess": 2}, "k": {"guess": 1}},
        observations=observed(tmp_path, points, values, 0.01),
    )
    for name, found in gpmpi.solve(problem, comm).summary["parameters"].items():
        assert abs(found["value"] - truths[name]) < 2.5 * found["std"] < 0.05 * truths[name]


@pytest.mark.parametrize("kernel", [{}, {"nu": 4.5}], ids=["reduced", "joint"])
def test_data_stand_in_for_a_missing_condition(tmp_path, kernel):
    points, truth = scattered(30), "sinh(pi*x)*sin(pi*y)/10 + sinh(3*pi*x)*sin(3*pi*y)/20000"
    values = sum(
        np.sinh(k * points[:, 0]) * np.sin(k * points[:, 1]) / n
        for k, n in ((np.pi, 10), (3 * np.pi, 20000))
    )
    seen = observed(tmp_path, points, values + np.random.default_rng(0).normal(0, 0.01, 30), 0.01)
    solution = gpmpi.solve(
        poisson("lap(u) = 0", boundary=ONE_OPEN, observations=seen, kernel=kernel)
    )
    miss, spread = (
        solution.evaluate(scattered(300, seed=1), f"u - ({truth})", std=std)
        for std in (False, True)
    )
    assert np.mean(np.abs(miss) < 2 * spread) > 0.9 and rms(spread) < 0.03


def test_far_more_points_than_the_data_need(tmp_path):
    points = scattered(30, 1)
    problem = unknown_source(
        tmp_path, points, np.sin(np.pi * points[:, 0]), 1e-3, points=2500, domain=LINE, kernel={}
    )
    solution = gpmpi.solve(problem, solver={"samples": 10})
    assert (
        rms(solution.evaluate(points, "f - pi^2*sin(pi*x)/20"))
        < 3 * solution.summary["error_estimate"]["f"]
        < 0.1
    )


def decay(folder, seed, equation="lap(u) = k^2*u", noise=0.01, parameters="kb"):
    points = scattered(20, 1)
    values = 2 * np.exp(-3 * points[:, 0]) + np.random.default_rng(seed).normal(0, 0.01, 20)
    return poisson(
        equation,
        domain=LINE,
        boundary={"x_min": "u = b", "x_max": "dn(u) = -3*u"},
        parameters={name: {"guess": 1.5} for name in parameters},
        observations=observed(folder, points, values, noise),
        points=30,
        kernel={"lengthscale": 2, "amplitude": 100},
        solver={"samples": 10},
    )


def test_the_deviation_of_a_constant_matches_its_spread(tmp_path):
    found = [gpmpi.solve(decay(tmp_path, seed)).summary["parameters"] for seed in range(50)]
    for name, truth in (("k", 3), ("b", 2)):
        assert rms(
            [(each[name]["value"] - truth) / each[name]["std"] for each in found]
        ) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"equation": "lap(u) = k*m*u", "parameters": "kmb"}, "k, m: it is not identifiable"),
        ({"noise": 1e-4}, r"cannot explain .*o\.csv"),
    ],
)
def test_what_the_data_cannot_support_is_refused(comm, tmp_path, keys, message):
    with pytest.raises(gpmpi.ConvergenceError, match=message):
        gpmpi.solve(decay(tmp_path, 0, **keys), comm)


@pytest.mark.parametrize(
    ("equation", "boundary", "truth", "message"),
    [
        (
            "-lap(u) = k",
            "u = 0",
            lambda x, y: np.sin(np.pi * x) * np.sin(np.pi * y),
            "cannot explain",
        ),
        ("-k*lap(u) = 0", "u = x*y", lambda x, y: x * y, "k: it is not identifiable"),
    ],
)
def test_a_fitted_kernel_hides_nothing(comm, tmp_path, equation, boundary, truth, message):
    points = scattered(60)
    seen = observed(
        tmp_path, points, truth(*points.T) + np.random.default_rng(0).normal(0, 1e-3, 60), 1e-3
    )
    problem = poisson(
        equation, boundary={"default": boundary}, parameters={"k": {"guess": 1}}, observations=seen
    )
    with pytest.raises(gpmpi.ConvergenceError, match=message):
        gpmpi.solve(problem, comm, points=1000)


def test_too_many_observations_for_the_dense_method_are_refused(tmp_path):
    problem = unknown_source(
        tmp_path, scattered(300_000), np.zeros(300_000), 0.1, solver={"method": "dense"}
    )
    with pytest.raises(gpmpi.InputError, match="a few thousand points and observations"):
        gpmpi.solve(problem)


def test_bad_observations(tmp_path):
    with pytest.raises(gpmpi.InputError, match=r"o\.csv, line 3: x = 1\.5 is outside"):
        gpmpi.solve(unknown_source(tmp_path, np.array([[0.5], [1.5]]), [0, 0], 0.1, domain=LINE))


def test_forward_error_bars_are_of_the_size_of_the_error(comm):
    solution = gpmpi.solve(manufactured(points=400, solver={"samples": 50}), comm)
    error, spread = (
        rms(solution.evaluate(scattered(200), "u - truth", std=std)) for std in (False, True)
    )
    assert 0.5 < spread / error < 50


def test_forward_error_bars_cover_an_equation_without_a_source():
    solution = gpmpi.solve(
        manufactured("lap(u)", truth="exp(3*x)*sin(3*y)", points=400, solver={"samples": 50})
    )
    error, spread = (
        solution.evaluate(scattered(500), "u - truth", std=std) for std in (False, True)
    )
    assert np.mean(np.abs(error) < 2 * spread) > 0.9 and rms(spread) < 10 * rms(error)


def test_fitting_a_kernel_leaves_only_the_summary_on_standard_output(tmp_path):
    done = launch(1, "-m", "gpmpi", "run", CONFIGS / "diffusivity.toml", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["misfit"] == pytest.approx([1], abs=0.3)


def test_eval_std_on_a_saved_result(gpmpi_command, tmp_path):
    (tmp_path / "at.csv").write_text("x,t\n0.5,0.5\n")
    gpmpi_command("run", CONFIGS / "diffusivity.toml", "--out", "r.h5")
    (row,) = csv.DictReader(
        io.StringIO(gpmpi_command("eval", "r.h5", "at.csv", "--of", "u", "--of", "D", "--std")[1])
    )
    assert abs(float(row["u"]) - np.exp(-0.1 * np.pi**2)) < 3 * float(row["std(u)"]) < 3e-3
    assert float(row["std(D)"]) == pytest.approx(
        gpmpi.load(tmp_path / "r.h5").summary["parameters"]["D"]["std"], rel=0.25
    )


@pytest.mark.mpi
def test_draws_do_not_depend_on_the_ranks(tmp_path):
    points = scattered(60)
    problem = poisson(
        "-k*lap(u) = 20*sin(pi*x)*sin(pi*y)",
        parameters={"k": {"guess": 1.2, "prior_std": 0.01}},
        observations=observed(tmp_path, points, np.sin(np.pi * points).prod(axis=1), 0.1),
        solver={"samples": 10},
        kernel=KERNEL,
    )
    alone, shared = (gpmpi.solve(problem, comm) for comm in (MPI.COMM_SELF, MPI.COMM_WORLD))
    np.testing.assert_allclose(
        shared.summary["parameter_samples"], alone.summary["parameter_samples"], atol=1e-5
    )
    at = scattered(5, seed=1)
    np.testing.assert_allclose(
        shared.evaluate(at, std=True), alone.evaluate(at, std=True), rtol=1e-2
    )


def test_the_memory_that_check_gives_counts_observations(gpmpi_command, tmp_path):
    points = scattered(100_000)
    (keys,) = observed(tmp_path, points, np.sin(np.pi * points).prod(axis=1), 0.1)
    (tmp_path / "p.toml").write_text(f"""
        unknowns = ["u"]
        equations = ["-k*lap(u) = 2*pi^2*sin(pi*x)*sin(pi*y)"]
        domain.box = {{ x = [0, 1], y = [0, 1] }}
        boundary.default = "u = 0"
        points.count = 300
        parameters.k.guess = 1.1
        observations = [{{ file = "{keys["file"].name}", column = "seen", of = "u", noise = 0.1 }}]
        kernel = {{ lengthscale = 1, amplitude = 1 }}
        solver.samples = 10
    """)
    said = float(re.search(r"about (\S+) GB", gpmpi_command("check", "p.toml")[1])[1])
    (took,) = json.loads(launch(1, "-m", "gpmpi", "run", "p.toml", "--json", cwd=tmp_path).stdout)[
        "peak_memory_mb"
    ]
    assert 1000 * said == pytest.approx(took, rel=0.35)
