"""Inverse problems with known answers that no prior of gpmpi's would draw.

Each takes a random generator, which places the readings and draws their noise. The readings come
from closed forms or finite differences.
"""

from typing import NamedTuple

import numpy as np
from differences import elliptic
from scipy.interpolate import RectBivariateSpline, RegularGridInterpolator
from scipy.linalg import expm
from scipy.special import erfc

import gpmpi

SQUARE = gpmpi.Box(x=(0, 1), y=(0, 1))
LINE = gpmpi.Box(x=(0, 1))
PROBES = 300
FITS = {}


class Known(NamedTuple):
    """``truths`` has each constant's value, or a field's as a function of the coordinates."""

    problem: gpmpi.Problem
    truths: dict


def fit(make):
    FITS[make.__name__] = make
    return make


def observed(random, places, values, noise, of="u", stated=True):
    data = places | {of: values + random.normal(0, noise, len(values))}
    return [{"data": data, "of": of, "noise": noise if stated else "learn"}]


def scattered(random, count, names="xy"):
    return dict(zip(names, random.random((len(names), count)), strict=True))


def darcy(random, log_conductivity, count=150, noise=0.01, stated=True):
    """The noise is a share of the heads' spread."""
    line, heads = elliptic(161, lambda x, y: 1 + 0 * x, lambda *at: np.exp(log_conductivity(*at)))
    places = scattered(random, count)
    values = RectBivariateSpline(line, line, heads).ev(places["x"], places["y"])
    problem = gpmpi.Problem(
        unknowns=["u", "a"],
        equations="-div(exp(a)*grad(u)) = 1",
        domain=SQUARE,
        boundary={"default": "u = 0"},
        observations=observed(random, places, values, noise * values.std(), stated=stated),
    )
    return Known(problem, {"a": log_conductivity})


def rough_field(random):
    """Return a sum of plane waves, whose increments are those of a Brownian motion."""
    numbers = np.exp(random.uniform(np.log(2), np.log(100), 200))
    angles, phases = random.uniform(0, 2 * np.pi, (2, 200))
    line = np.linspace(0, 1, 321)
    along_x = np.exp(1j * (np.outer(line, numbers * np.cos(angles)) + phases))
    along_y = np.exp(1j * np.outer(line, numbers * np.sin(angles)))
    grid = RegularGridInterpolator((line, line), (along_x / np.sqrt(numbers) @ along_y.T).real / 7)
    return lambda x, y: grid((x, y))


@fit
def layered_aquifer(random):
    return darcy(random, lambda x, y: np.where((y > 0.3) & (y < 0.6), 1.0, -0.5) + 0 * x)


@fit
def rough_aquifer(random):
    return darcy(random, rough_field(random), stated=False)


@fit
def offset_aquifer(random):
    return darcy(random, lambda x, y: 5 + np.tanh(6 * (x + y - 1)) / 2, count=60)


@fit
def buried_heater(random):
    def source(x, y):
        return 40 + 300 * ((np.abs(x - 0.6) < 0.153) & (np.abs(y - 0.4) < 0.203))

    line, temperatures = elliptic(161, source)
    places = scattered(random, 100)
    values = RectBivariateSpline(line, line, temperatures).ev(places["x"], places["y"])
    problem = gpmpi.Problem(
        unknowns=["u", "f"],
        equations="-lap(u) = f",
        domain=SQUARE,
        boundary={"default": "u = 293"},
        observations=observed(random, places, 293 + values, 0.05),
    )
    return Known(problem, {"f": source})


@fit
def flow_along_layers(random):
    """The heads are the same whatever the layers are."""
    places = scattered(random, 60)
    problem = gpmpi.Problem(
        unknowns=["u", "a"],
        equations="div(exp(a)*grad(u)) = 0",
        domain=SQUARE,
        boundary={"x_min": "u = 0", "x_max": "u = 1", "default": "dn(u) = 0"},
        observations=observed(random, places, places["x"], 1e-3)
        + observed(random, {"x": [0.5], "y": [0.1]}, np.array([-1.0]), 0.01, of="a"),
    )
    return Known(problem, {"a": lambda x, y: np.where(y < 0.4, -1.0, 1.0) + 0 * x})


@fit
def open_boundary(random):
    def head(x, y):
        return 500 - 80 * x + 10 * np.exp(2 * y) * np.sin(2 * x) + 30 * np.abs(x - y) ** 3

    places = scattered(random, 80)
    problem = gpmpi.Problem(
        unknowns=["u", "r"],
        equations="-lap(u) = r",
        domain=SQUARE,
        boundary={"default": []},
        points=900,
        observations=observed(random, places, head(**places), 0.5, stated=False),
    )
    return Known(problem, {"u": head, "r": lambda x, y: -360 * np.abs(x - y)})


def in_time(random, sensors, end, count):
    x, t = np.meshgrid(sensors, np.sort(random.uniform(0.02 * end, end, count)))
    return {"x": x.ravel(), "t": t.ravel()}


@fit
def quenched_wall(random):
    """A half-space that is cooled through a film, as in Carslaw and Jaeger (1959), section 2.7."""
    diffusivity, film = 1.2e-5, 60.0
    places = in_time(random, [0.002, 0.01], 30, 12)
    spread = np.sqrt(diffusivity * places["t"])
    depth = places["x"] / (2 * spread)
    kept = np.exp(film * places["x"] + (film * spread) ** 2) * erfc(depth + film * spread)
    problem = gpmpi.Problem(
        unknowns="u",
        equations="diff(u, t) = a*lap(u)",
        domain=gpmpi.Box(x=(0, 0.2)),
        boundary={"x_min": "dn(u) = h*(20 - u)", "x_max": "dn(u) = 0"},
        time={"end": 30, "initial": "u = 820"},
        parameters={"a": {"guess": 1e-4}, "h": {"guess": 10}},
        observations=observed(random, places, 820 - 800 * (erfc(depth) - kept), 2.0, stated=False),
    )
    return Known(problem, {"a": diffusivity, "h": film})


@fit
def hot_band(random):
    """The initial state is a top hat."""
    places = in_time(random, np.linspace(0.1, 0.9, 9), 0.05, 10)
    k = np.pi * np.arange(1, 200)
    weights = 2 * (np.cos(0.3 * k) - np.cos(0.55 * k)) / k
    values = np.sin(np.outer(places["x"], k)) * np.exp(-np.outer(places["t"], k**2)) @ weights
    problem = gpmpi.Problem(
        unknowns=["u", "start"],
        equations="diff(u, t) = lap(u)",
        domain=LINE,
        boundary={"default": "u = 0"},
        time={"end": 0.05, "initial": "u = start"},
        observations=observed(random, places, values, 0.005),
    )
    return Known(problem, {"start": lambda x: 1.0 * ((x > 0.3) & (x < 0.55))})


@fit
def layered_wall(random):
    def conductivity(x):
        return np.where(x < 0.4, 2.0, 0.7)

    line = np.linspace(0, 1, 201)
    faces = conductivity((line[1:] + line[:-1]) / 2) * 200**2
    rates = np.diag(faces, 1) + np.diag(faces, -1)
    rates -= np.diag(rates.sum(axis=1))
    rates[[0, -1]] = 0.0
    places = in_time(random, line[20:-1:20], 0.3, 10)
    profiles = {t: expm(t * rates)[:, 0] for t in set(places["t"])}
    values = [profiles[t][round(200 * x)] for x, t in zip(*places.values(), strict=True)]
    problem = gpmpi.Problem(
        unknowns=["u", "k"],
        equations="diff(u, t) = div(k*grad(u))",
        domain=LINE,
        boundary={"x_min": "u = 1", "x_max": "u = 0"},
        time={"end": 0.3, "initial": "u = 0"},
        guess={"k": 1},
        observations=observed(random, places, np.array(values), 0.005),
    )
    return Known(problem, {"k": conductivity})


def scores(known, solution):
    """Return, by name, the errors and their posterior deviations."""
    names = known.problem.domain.box
    places = scattered(np.random.default_rng(0), PROBES, names)
    found = {}
    for name, truth in known.truths.items():
        if callable(truth):
            at = places | ({"t": 0.0} if known.problem.time else {})
            errors = solution.evaluate(at, name) - truth(**places)
            spreads = solution.evaluate(at, name, std=True)
        else:
            fitted = solution.summary["parameters"][name]
            errors, spreads = np.array([[fitted["value"] - truth], [fitted["std"]]])
        found[name] = errors, spreads
    return found


def coverage(known, solution):
    """Return the share of 95 % intervals that hold the truth, each name counting alike."""
    pairs = scores(known, solution).values()
    return np.mean([np.mean(np.abs(errors) < 1.96 * spreads) for errors, spreads in pairs])
