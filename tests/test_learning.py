import json
import math

import numpy as np
import pytest
import torus
from helpers import error, launch, manufactured, poisson, scattered
from mpi4py import MPI

import gpmpi
from gpmpi.gp.search import Axis, Search
from gpmpi.learning.api import in_full
from gpmpi.learning.search import Range, Trial, search
from gpmpi.parallel.collective import share

WAVY = "sin(pi*x)*sin(pi*y) + 4*sin(4*pi*x)*sin(4*pi*y)"
LINE = gpmpi.Box(x=(0, 1))


def field(count, seed=1, **kernel):
    points = scattered(count)
    return points, gpmpi.SparseFactor(points, neighbours=60, comm=MPI.COMM_SELF, **kernel).sample(
        seed
    )


def losses_at(learnt, values):
    return next(trial.losses for trial in learnt.trials if trial.values.items() >= values.items())


def test_the_consistency_result_on_the_torus():
    coarse, fine = (torus.estimates(count, draws=8) for count in (512, 4096))
    assert (
        coarse["bayes"].mean() == pytest.approx(2.5, abs=0.01)
        and fine["bayes"].std() < coarse["bayes"].std()
    )
    assert fine["profiled"].mean() == pytest.approx(2.5, abs=0.02)
    assert 1 < fine["kernel-flow"].mean() < coarse["kernel-flow"].mean() < 1.1
    louder = 10 * torus.draw(512, 2.5, 0)
    assert (
        torus.regularity(louder, "bayes") < 2.2
        and torus.regularity(louder, "profiled") == coarse["profiled"][0]
    )


def test_the_search_follows_a_valley_and_passes_over_failures():
    def evaluate(batch):
        return [
            Trial(
                v,
                {
                    "it": 50 * (v["lengthscale"] + v["nugget"] - 60) ** 2
                    + (v["nugget"] - 21 - 2 * v["nu"]) ** 2
                    + (v["nu"] - 3) ** 2
                },
            )
            if v["lengthscale"] < 50
            else Trial(v, reason="no")
            for v in batch
        ]

    ranges = [
        Range("lengthscale", [*range(65)], 0, 8),
        Range("nugget", [*range(65)], 5, 8),
        Range("nu", [1, 2, 3, 4]),
    ]
    best, trials = search(ranges, "it", evaluate)
    assert best.values == {"lengthscale": 33, "nugget": 27, "nu": 3} and len(trials) < 400
    with pytest.raises(gpmpi.ConvergenceError, match=r"None of the 4 kernels.*singular"):
        search(
            ranges[2:],
            "it",
            lambda batch: [Trial(values, reason="It is singular.") for values in batch],
        )


@pytest.mark.parametrize(
    "boundary",
    [
        {"default": "u = truth"},
        {"x_min": "3*dn(u) + u = 3*dn(truth) + truth", "default": "u = truth"},
    ],
)
def test_a_full_pattern_gives_the_dense_losses(comm, boundary):
    keys = {
        "kernel": {"nu": 3.5, "lengthscale": 0.3, "amplitude": 2, "nugget": 0},
        "learning": {"loss": "kernel-flow"},
    }
    problem = manufactured("-(2 + x)*lap(u) + u^3", points=60, boundary=boundary, **keys)
    sparse, dense = (
        in_full(comm, problem.updated(solver=solver)).trial({}).losses
        for solver in (
            {"neighbours": 70, "tolerance": 1e-8},
            {"method": "dense", "tolerance": 1e-8},
        )
    )
    assert sparse == pytest.approx(dense, rel=1e-5) and 0 < dense["kernel-flow"] < 1


def test_the_dense_losses_are_the_formulas():
    points, values = field(40, nu=1.5, lengthscale=0.5)
    s, centred = (
        math.sqrt(3) * np.linalg.norm(points[:, None] - points, axis=2) / 0.5,
        values - values.mean(),
    )
    gram = 4 * (1 + s) * np.exp(-s)
    norm, volume = centred @ np.linalg.solve(gram, centred), np.linalg.slogdet(gram)[1]
    kernel = {"nu": 1.5, "amplitude": 2, "nugget": 0}
    learnt = gpmpi.learn_scattered(
        points,
        values,
        kernel=kernel,
        solver={"method": "dense"},
        learning={"lengthscale": [0.5, 0.6]},
    )
    found = losses_at(learnt, {"lengthscale": 0.5})
    assert (found["bayes"], found["profiled"]) == pytest.approx(
        (norm + volume, 40 * math.log(norm / 40) + volume)
    )


@pytest.mark.parametrize("loss", ["profiled", "bayes", "kernel-flow"])
def test_sparse_and_dense_minimisers_agree_for_equations(comm, loss):
    learning = {"loss": loss, "subsamples": 2, "lengthscale": [0.125, 2]}
    problem = manufactured(
        truth=WAVY, points=250, kernel={"nu": 5.5, "amplitude": 30}, learning=learning
    )
    sparse, dense = (
        gpmpi.learn(problem, comm, solver={"method": method}) for method in ("sparse", "dense")
    )
    assert sparse.values["lengthscale"] == pytest.approx(dense.values["lengthscale"], rel=0.2)
    assert not dense.on_bound


@pytest.mark.parametrize("loss", ["profiled", "bayes", "kernel-flow"])
def test_sparse_and_dense_minimisers_agree_for_data(comm, loss):
    points, mine = scattered(300), share(comm, 300)
    values = np.sin(9 * points[:, 0]) * np.cos(7 * points[:, 1])
    keys = {
        "kernel": {"nu": 3.5, "amplitude": 1},
        "learning": {"loss": loss, "lengthscale": [0.06, 2], "subsamples": 2},
    }
    sparse, dense = (
        gpmpi.learn_scattered(points[mine], values[mine], comm, solver={"method": method}, **keys)
        for method in ("sparse", "dense")
    )
    assert sparse.values["lengthscale"] == pytest.approx(dense.values["lengthscale"], rel=0.2)
    assert not dense.on_bound


def test_a_field_gives_back_its_kernel():
    points, values = field(1500, nu=2.5, lengthscale=(0.06, 0.2), amplitude=3)
    kernel = {"nu": "learn", "lengthscale": {"x": "learn", "y": "learn"}}
    found = gpmpi.learn_scattered(
        points, 300 + values, kernel=kernel, learning={"nu": [1.5, 3.5]}
    ).kernel
    assert found["nu"] == 2.5 and found["lengthscale"] == pytest.approx(
        {"x": 0.06, "y": 0.2}, rel=0.25
    )
    assert found["amplitude"] == pytest.approx(3, rel=0.4)


def test_noise_is_learnt_as_a_nugget_from_a_table(tmp_path):
    points, values = field(800, nu=2.5, lengthscale=0.3)
    rows = np.column_stack([points, values + np.random.default_rng(0).normal(0, 0.05, 800)])
    np.savetxt(tmp_path / "d.CSV", rows, delimiter=";", header="X;Y;height", comments="")
    done = launch(
        2,
        "-m",
        "gpmpi",
        "learn",
        "d.CSV",
        "--column=height",
        "--json",
        "--set=kernel.lengthscale=learn",
        "--set=kernel.nugget=learn",
        cwd=tmp_path,
    )
    kernel = json.loads(done.stdout)["kernel"]
    assert kernel["amplitude"] * math.sqrt(kernel["nugget"]) == pytest.approx(0.05, rel=0.15)


def test_a_run_learns_on_a_coarse_subset(comm, folder):
    problem = manufactured(truth=WAVY, points=2500)
    solution = gpmpi.solve(problem, comm, kernel={"lengthscale": "learn"}, out=folder / "r.h5")
    learning = solution.summary["learning"]
    assert (
        learning["points"] == 1000
        and solution.summary["kernel"]["lengthscale"] == learning["values"]["lengthscale"]
    )
    assert error(solution) < 1.5 * error(gpmpi.solve(problem, comm))
    assert gpmpi.load(folder / "r.h5", comm).problem.kernel.lengthscale == "learn"


def test_the_subset_grows_until_it_resolves_the_solution():
    problem = manufactured(
        dimension=1, truth="sin(2000*x)", points=6000, kernel={"lengthscale": "learn"}
    )
    assert gpmpi.solve(problem).summary["learning"]["points"] == 6000


def test_lengthscales_by_coordinate_follow_the_solution():
    problem = manufactured(truth="sin(14*x)*exp(y/2)", points=500, solver={"balance": False})
    learnt = gpmpi.solve(problem, kernel={"lengthscale": {"x": "learn", "y": "learn"}})
    lengths = learnt.summary["kernel"]["lengthscale"]
    assert lengths["y"] > 5 * lengths["x"] and error(learnt) < error(gpmpi.solve(problem)) / 5


def test_the_choice_does_not_depend_on_units_and_the_amplitude_does():
    kernel = {"lengthscale": "learn", "amplitude": "learn", "nu": 3.5}
    one, other = (
        gpmpi.learn(manufactured("-lap(u)", truth=f"{size}*({WAVY})", points=300, kernel=kernel))
        for size in (1, 1000)
    )
    assert other.values == pytest.approx(one.values | {"amplitude": 1000 * one.values["amplitude"]})


def test_each_unknown_of_a_system_gets_its_own():
    problem = poisson(
        unknowns=["u", "v"],
        equations=["-lap(u) + v/100 = -lap(a) + b/100", "-lap(v) = -lap(b)"],
        define={"a": "sin(3*x)", "b": "100*sin(25*x)"},
        domain=LINE,
        boundary={"default": ["u = a", "v = b"]},
        points=120,
        kernel={
            "nu": 3.5,
            "amplitude": "learn",
            "u": {"lengthscale": "learn"},
            "v": {"lengthscale": 0.3},
        },
        exact={"u": "a", "v": "b"},
    )
    solution = gpmpi.solve(problem)
    u, v = solution.summary["kernel"].values()
    assert u["lengthscale"] > 1 and v["lengthscale"] == 0.3 and v["amplitude"] > 100
    assert error(solution) < 1e-3


def test_a_stepped_run_learns_from_its_first_step():
    time = {"end": 0.01, "initial": "u = sin(6*pi*x)"}
    keys = {"domain": LINE, "points": 80, "exact": {"u": "exp(-36*pi^2*t)*sin(6*pi*x)"}}
    solution = gpmpi.solve(
        poisson("diff(u, t) = lap(u)", time=time, kernel={"lengthscale": "learn"}, **keys)
    )
    assert 0.2 < solution.summary["kernel"]["lengthscale"] < 2 and error(solution) < 1e-6


def test_an_inverse_problem_learns_its_regularity(tmp_path):
    x = scattered(30, 1)[:, 0]
    rows = np.column_stack([x, np.sinh(3 * x) + np.random.default_rng(0).normal(0, 0.01, 30)])
    np.savetxt(tmp_path / "o.csv", rows, delimiter=",", header="x,u", comments="")
    keys = {
        "domain": LINE,
        "boundary": {"default": "u = sinh(3*x)"},
        "parameters": {"k": {"guess": 2}},
        "points": 40,
    }
    seen = [{"file": tmp_path / "o.csv", "column": "u", "of": "u", "noise": 0.01}]
    kernel = {"nu": "learn", "lengthscale": "learn"}
    summary = gpmpi.solve(
        poisson("lap(u) = k^2*u", observations=seen, kernel=kernel, **keys)
    ).summary
    assert summary["learning"]["values"] == {"nu": 6.5} and summary["kernel"]["nu"] == 6.5
    assert (
        abs(summary["parameters"]["k"]["value"] - 3) < 3 * summary["parameters"]["k"]["std"] < 0.02
    )


def test_an_optimum_on_a_bound_is_reported(caplog):
    problem = manufactured(
        points=200, kernel={"lengthscale": "learn"}, learning={"lengthscale": [0.2, 0.3]}
    )
    assert gpmpi.solve(problem).summary["learning"]["on_bound"] == ["lengthscale"]
    assert "kernel.lengthscale is best at the end of its range, 0.3" in caplog.text


def test_candidates_that_do_not_converge_are_dropped():
    learnt = gpmpi.learn(manufactured(truth=WAVY, points=400, kernel={"family": "gaussian"}))
    dropped = [trial.values["lengthscale"] for trial in learnt.trials if trial.reason]
    assert dropped and 0.15 < learnt.values["lengthscale"] < min(dropped)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"kernel": {"lengthscale": "lern"}}, 'lengthscale.*"learn"'),
        ({"kernel": {"nu": "learn"}, "learning": {"nu": [1.5, 3.5]}}, "must start above 2"),
        ({"kernel": {"nu": "learn", "family": "gaussian"}}, "belongs to the Matérn family"),
        ({"learning": {"lengthscale": [2, 1]}}, "low below high"),
        ({"learning": {"lengthscale": [1e-200, 1e200]}}, "nine decades"),
    ],
)
def test_bad_keys(tables, message):
    with pytest.raises(gpmpi.InputError, match=message):
        gpmpi.learn(poisson(points=50), **tables)


def test_bad_data():
    with pytest.raises(gpmpi.InputError, match="one finite value for each"):
        gpmpi.learn_scattered(scattered(20), np.full(20, np.nan))
    with pytest.raises(gpmpi.ConvergenceError, match="say nothing of a kernel"):
        gpmpi.learn_scattered(scattered(20), np.ones(20))
    with pytest.raises(gpmpi.ConvergenceError, match=r"coincide.*kernel\.nugget"):
        gpmpi.learn_scattered(np.tile(scattered(10), (2, 1)), np.arange(20))


def test_the_search_keeps_to_its_budget_and_finds_a_slanted_valley():
    def losses(spots):
        return [(x - y - 7) ** 2 + (x + y - 120) ** 2 / 30 for x, y in spots]

    axes = [Axis(200, stride=10)] * 2
    hurried = Search(axes, losses, budget=9)
    hurried.descend((20, 150), [0, 1])
    assert len(hurried.losses) == 9
    assert losses([Search(axes, losses).descend((20, 150), [0, 1])])[0] < 0.04
