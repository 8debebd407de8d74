"""Integrals of known functions, through the outputs of a problem whose solution does not matter."""

import numpy as np
import pytest
from helpers import poisson

import gpmpi

PI = np.pi
SQUARE = {"x": [0, 1], "y": [0, 1]}
CUBE = SQUARE | {"z": [0, 1]}


def ball(centre, radius):
    return {"ball": {"center": centre, "radius": radius}}


def on(domain, comm=None, count=800):
    points = {"count": count, "layout": "even"}
    problem = poisson("u - 1e-3*lap(u) = 1", domain=domain, boundary={"default": "u = 1"})
    return gpmpi.solve(problem, comm, points=points, solver={"balance": False})


def assert_brackets(output, truth, bound):
    assert abs(output.value - truth) <= 3 * output.error + 1e-12 and output.error < bound * truth


@pytest.mark.parametrize(
    ("domain", "volume", "area", "bound"),
    [
        ({"box": {"x": [1, 3]}}, 2, 2, 1e-12),
        (ball([0, 0], 1), PI, 2 * PI, 1e-7),
        ({"polygon": [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]}, 3, 8, 1e-12),
        ({"box": SQUARE, "holes": {"a": ball([0, 0], 0.2)}}, 1 - 0.01 * PI, 3.6 + 0.1 * PI, 1e-7),
        (ball([0, 0, 0], 1), 4 * PI / 3, 4 * PI, 1e-5),
        (
            {"box": CUBE, "holes": {"a": {"box": {"x": [0.3, 0.6], "y": [-1, 2], "z": [0.2, 2]}}}},
            0.76,
            7.12,
            1e-12,
        ),
        (
            {"box": CUBE, "holes": {"a": ball([0, 0, 0], 0.4)}},
            1 - 0.064 * PI / 6,
            6 - 0.04 * PI,
            3e-3,
        ),
        ({"box": CUBE | {"w": [0, 2]}}, 2, 14, 1e-12),
    ],
)
def test_volumes_and_areas(comm, domain, volume, area, bound):
    solution = on(domain, comm)
    assert_brackets(solution.output("integral(1)"), volume, bound)
    assert_brackets(solution.output("integral(1, boundary)"), area, bound)


def test_a_smooth_integrand_gets_many_digits(comm):
    solution = on({"box": SQUARE}, comm)
    assert_brackets(
        solution.output("integral(sin(3*x)*exp(y))"), (1 - np.cos(3)) / 3 * (np.e - 1), 1e-7
    )
    flux = solution.output("integral(dot([x^3, sin(y)], normal), boundary)")
    assert_brackets(flux, 1 + np.sin(1), 1e-9)


def test_a_jump_in_the_integrand_is_followed(comm):
    solution = on({"box": SQUARE, "parts": {"patch": "y == 0 and x > 0.37"}}, comm)
    disc = solution.output("integral(where((x - 0.5)^2 + (y - 0.4)^2 < 0.09, 1, 0))")
    assert_brackets(disc, 0.09 * PI, 1e-4)
    assert_brackets(solution.output("integral(x, patch)"), (1 - 0.37**2) / 2, 1e-8)


def test_a_solid_of_too_many_facets_is_filled_with_cubes(monkeypatch):
    monkeypatch.setattr("gpmpi.geometry.tiling.columns", lambda *_: None)
    solution = on({"polygon": [[0, 0], [3, 0.5], [1, 2]]})
    assert_brackets(solution.output("integral(x)"), 2.75 * 4 / 3, 1e-3)
