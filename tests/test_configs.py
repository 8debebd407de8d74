"""Every example in configs/ runs, and gives the right value."""

import runpy
import shutil

import numpy as np
import pytest
from cole_hopf import burgers
from helpers import CONFIGS, error, rms, scattered
from scipy.optimize import brentq

import gpmpi


def pipe(solution):
    outside = brentq(
        lambda t: (
            15 * (900 - t) / (0.05 * np.log(2.5)) - 40 * (t - 300) - 5.67e-8 * (t**4 - 300**4)
        ),
        300,
        900,
    )
    return abs(solution.evaluate([0.03, 0.04])[0] - outside)


def series(solution):
    points, k = scattered(200), np.arange(1, 400)
    waves = np.sin(np.pi * points[:, :1] * k) * np.sin(np.pi * points[:, 1:] * k)
    return np.abs(solution.evaluate(points) - waves @ k**-6.0).max()


def shock(solution):
    x, nu = np.linspace(-1, 1, 600), float(solution.problem.define["nu"])
    x = np.concatenate([x, 3 * nu * x[::100]])
    return rms(solution.evaluate({"x": x, "t": 1.0}) - burgers(x, 1.0, nu))


def worst(solution):
    return max(error(solution, name) for name in solution.summary["errors"])


def output(name, right):
    return lambda solution: abs(solution.outputs[name].value - right)


CHECKS = {
    "contact": (output("centre", 20 + 1.25 * np.log(5) + 20 + 25 / 3), 3e-3),
    "convection": (lambda solution: abs(solution.evaluate([0.5, 0.823], "u")[0] - 16.18), 0.01),
    "darcy": (lambda solution: error(solution, "a"), 0.05),
    "diffusivity": (lambda solution: abs(solution.summary["parameters"]["D"]["value"] - 0.2), 2e-3),
    "burgers": (shock, 1e-4),
    "burgers_adaptive": (shock, 1e-4),
    "burgers_space_time": (shock, 2e-3),
    "channel": (worst, 1e-6),
    "cube": (worst, 1e-4),
    "elasticity": (worst, 5e-10),
    "elliptic": (worst, 1e-6),
    "fin": (lambda solution: abs(solution.outputs["peak"].value - 74.8736), 1e-3),  # By NGSolve.
    "four_dimensions": (worst, 1e-4),
    "heated_wall": (worst, 1e-5),
    "l_shape": (worst, 2e-5),
    "layers": (worst, 1e-7),
    "learning": (worst, 2e-5),
    "pellet": (output("effectiveness", 0.6 * (1 / np.tanh(5) - 0.2)), 1e-7),
    "pipe": (pipe, 0.01),
    "plate": (lambda solution: abs(solution.evaluate([0.5, 0.5])[0] - 0.00126532), 3e-6),
    "sensors": (output("warming", 160 * np.sqrt(1.2e-6 * 120 / np.pi)), 2e-3),
    "series": (series, 5e-9),
    "torsion": (output("J", 1.6 * np.pi), 1e-6),
    "wedge": (worst, 1e-5),
    "well": (output("centre", 20 - 10 / np.pi * np.log(2)), 1e-5),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("*.toml")))
def test_example(name):
    measure, bound = CHECKS[name]
    assert measure(gpmpi.solve(gpmpi.read_problem(CONFIGS / f"{name}.toml"))) < bound


def test_the_observations_are_those_that_the_script_makes(tmp_path):
    runpy.run_path(shutil.copy(CONFIGS / "make_observations.py", tmp_path), run_name="__main__")
    for name in ("darcy.csv", "diffusivity.csv", "sensors.csv"):
        made, kept = (
            np.loadtxt(folder / name, delimiter=",", skiprows=1) for folder in (tmp_path, CONFIGS)
        )
        np.testing.assert_allclose(made, kept, atol=1e-6)
