"""Runs that end early keep what they reached, and say that it is not the answer."""

import json

import numpy as np
import pytest
from helpers import CONFIGS, error, manufactured, poisson

import gpmpi
from gpmpi.solver.failures import NewtonFailure
from gpmpi.stepping.stepper import Stepper

FRONT = gpmpi.read_problem(
    CONFIGS / "burgers_adaptive.toml", ["define.nu=0.01", "points.count=200"]
)
BLOW_UP = poisson(
    "diff(u, t) = lap(u) + u^2",
    domain=gpmpi.Box(x=(0, 1), periodic="x"),
    points=20,
    time={"end": 2, "initial": "u = 1", "step": 0.05},
)


def test_a_failure_just_after_the_points_moved(tmp_path, monkeypatch):
    original = Stepper.attempt

    def failing(self, *arguments):
        if self.level.is_refined:
            raise NewtonFailure("It failed")
        return original(self, *arguments)

    with (
        monkeypatch.context() as patch,
        pytest.raises(gpmpi.ConvergenceError, match="steps so far"),
    ):
        patch.setattr(Stepper, "attempt", failing)
        gpmpi.solve(FRONT, out=tmp_path / "r.h5")
    partial = gpmpi.load(tmp_path / "r.h5")
    at = {"x": np.linspace(-1, 1, 41), "t": partial.times[-1]}
    whole = gpmpi.solve(FRONT, time={"end": at["t"]})
    np.testing.assert_allclose(partial.evaluate(at), whole.evaluate(at), atol=1e-4)


def test_every_reader_says_that_a_result_is_partial(tmp_path, gpmpi_command, caplog):
    with pytest.raises(gpmpi.ConvergenceError) as failure:
        gpmpi.solve(BLOW_UP, out=tmp_path / "r.h5")
    stored = gpmpi.load(tmp_path / "r.h5")
    assert (
        stored.partial
        == failure.value.solution.partial
        == f"its run stopped at t = {stored.times[-1]:g} of 2"
    )
    assert "r.h5 is partial" in caplog.text and str(stored).startswith("Partial")
    (tmp_path / "at.csv").write_text(f"x,t\n0.5,{stored.times[-1]}\n")
    for words in (
        ["eval", "r.h5", "at.csv"],
        ["export", "r.h5", "r.vtu"],
        ["plot", "r.h5", "--json"],
    ):
        status, printed, said = gpmpi_command(*words)
        assert status == 0 and "r.h5 is partial: its run stopped" in said
    assert json.loads(printed)["partial"] == stored.partial


def test_a_finished_result_is_not_partial(tmp_path, caplog):
    gpmpi.solve(BLOW_UP, out=tmp_path / "r.h5", time={"end": 0.3})
    gpmpi.solve(
        manufactured(points=200, solver={"method": "dense", "samples": 10}),
        out=tmp_path / "steady.h5",
    )
    assert [gpmpi.load(path).partial for path in tmp_path.iterdir()] == [None, None]
    assert "partial" not in caplog.text


@pytest.mark.parametrize(
    "step", ["gpmpi.solver.forward._check_closely", "gpmpi.inference.error_bars.with_error_bars"]
)
def test_a_solve_outlives_an_interruption_after_it(comm, folder, monkeypatch, step):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        gpmpi.solve(
            manufactured(points=200, solver={"method": "dense", "samples": 10}),
            comm,
            out=folder / "r.h5",
        )
    kept = gpmpi.load(folder / "r.partial.h5", comm)
    assert kept.partial and error(kept) < min(1e-3, 3 * kept.summary["error_estimate"]["u"])
    assert not (folder / "r.h5").exists()


def test_a_solve_that_fails_its_check_is_kept(tmp_path):
    with pytest.raises(
        gpmpi.ConvergenceError, match=r"(?s)does not settle.*r\.partial\.h5"
    ) as failure:
        gpmpi.solve(poisson("-lap(u) = sin(70*x)*sin(70*y)"), out=tmp_path / "r.h5")
    kept = gpmpi.load(tmp_path / "r.partial.h5")
    assert kept.partial == "it has not passed its error check"
    np.testing.assert_array_equal(kept.values["u"], failure.value.solution.values["u"])


@pytest.mark.parametrize("method", ["sparse", "dense"])
@pytest.mark.parametrize("steps", [1, 2, 4, 6])
def test_the_estimate_counts_what_given_steps_leave(method, steps):
    problem = manufactured("-lap(u) + 100*u^5", truth="2*sin(pi*x)*sin(pi*y)", points=300)
    solution = gpmpi.solve(problem, solver={"steps": steps, "method": method})
    assert solution.summary["newton_steps"] == steps
    assert 0.7 < solution.summary["error_estimate"]["u"] / error(solution) < 3
    assert str(solution).startswith("Stopped short of convergence")


def test_enough_given_steps_solve(comm):
    for problem, steps in ((manufactured(points=300), 4), (manufactured("-lap(u)", points=300), 1)):
        solution = gpmpi.solve(problem, comm, solver={"steps": steps})
        assert (
            str(solution).startswith("Solved")
            and error(solution) < solution.summary["error_estimate"]["u"] < 1e-3
        )


def test_given_steps_on_a_problem_with_no_solution():
    with pytest.raises(gpmpi.ConvergenceError, match="no solution"):
        gpmpi.solve(poisson("-lap(u) = 7*exp(u)"), solver={"steps": 3})


def test_an_interrupted_command_says_what_it_kept(gpmpi_command, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gpmpi.solver.forward._check_closely", interrupted)
    words = ["--set", "points.count=200", "--set", "solver.method=dense", "--out", "r.h5"]
    status, _, said = gpmpi_command("run", CONFIGS / "elliptic.toml", *words)
    assert status == 130 and said.endswith("The solution as it stands is in r.partial.h5.\n")
