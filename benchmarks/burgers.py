"""Burgers beside finite differences at equal error, and over time on fixed and moving points.

./run python benchmarks/burgers.py
"""

import sys
import time

import numpy as np
from common import RESULTS, ROOT, record, rms
from matplotlib.figure import Figure
from scipy.linalg import solve_banded

import gpmpi

sys.path.append(str(ROOT / "tests"))
from cole_hopf import burgers

X = np.linspace(-1, 1, 2001)[1:-1]
CHOICES = {
    "2,000 fixed points": {"points": 2000, "time": {"adapt": False}},
    "2,000 moving points": {"points": 2000},
    "no settings": {},
}


def finite_differences(cells, steps, nu=1e-3):
    """Crank-Nicolson with central differences and two Newton steps, each one banded solve."""
    began, x = time.perf_counter(), np.linspace(-1, 1, cells + 1)
    u, h, half = -np.sin(np.pi * x), 2 / cells, 0.5 / steps

    def slope(u):
        return nu * np.diff(u, 2) / h**2 - (u[2:] ** 2 - u[:-2] ** 2) / (4 * h)

    for _ in range(steps):
        known = u[1:-1] + half * slope(u)
        for _ in range(2):
            drift, spread = u[1:-1] / (2 * h), np.full(cells - 1, nu / h**2)
            bands = np.array(
                [half * (drift - spread), 1 + 2 * half * spread, -half * (drift + spread)]
            )
            u[1:-1] -= solve_banded((1, 1), bands, u[1:-1] - half * slope(u) - known)
    return time.perf_counter() - began, np.interp(X, x, u)


def speed():
    problem, truth = gpmpi.read_problem(ROOT / "configs" / "burgers.toml"), burgers(X, 1.0, 1e-3)
    solution = min(
        (gpmpi.solve(problem) for _ in range(3)), key=lambda each: each.summary["seconds"]["solve"]
    )
    ours, error = (
        solution.summary["seconds"]["solve"],
        rms(solution.evaluate({"x": X, "t": 1}) - truth),
    )
    trials = [
        finite_differences(2000 * k, steps) for k in (4, 6, 8, 12, 16, 24) for steps in (100, 200)
    ]
    theirs = min(seconds for seconds, values in trials if rms(values - truth) <= error)
    print(
        f"RMS error {error:.1e}: gpmpi {ours:.2f} s, "
        f"finite differences {theirs:.2f} s, ratio {ours / theirs:.1f}"
    )
    return {"error": error, "gpmpi": ours, "finite differences": theirs}


def adaptation():
    problem = gpmpi.read_problem(ROOT / "configs" / "burgers.toml")
    keys = problem.model_dump(include={"unknowns", "equations", "define", "domain", "boundary"})
    problem = gpmpi.Problem(**keys, time={"end": 1, "initial": problem.time.initial})
    figure, times, figures = Figure(layout="constrained"), np.arange(1, 11) / 10, {}
    axes = figure.add_subplot(xlabel="t", ylabel="RMS error", title="Burgers, viscosity 0.001")
    for label, tables in CHOICES.items():
        solution = gpmpi.solve(problem, **tables)
        figures[label] = [
            rms(solution.evaluate({"x": X, "t": t}) - burgers(X, t, 1e-3)) for t in times
        ]
        axes.semilogy(times, figures[label], "o-", label=label)
        cost = f"{solution.summary['points']} points, {solution.summary['seconds']['solve']:.1f} s:"
        print(label, cost, *(f"{error:.0e}" for error in figures[label]))
    axes.legend()
    RESULTS.mkdir(exist_ok=True)
    figure.savefig(RESULTS / "burgers.png")
    solution = gpmpi.solve(gpmpi.read_problem(ROOT / "configs" / "burgers_adaptive.toml"))
    x = np.linspace(-0.002, 0.002, 401)  # X steps over this shock.
    misses = [rms(solution.evaluate({"x": at, "t": 1}) - burgers(at, 1.0, 1e-4)) for at in (X, x)]
    figures["viscosity 1e-4"] = float(np.sqrt(2 * misses[0] ** 2 + 0.004 * misses[1] ** 2))
    print(
        f"viscosity 1e-4 on {solution.summary['points']} moving points: "
        f"L2 error {figures['viscosity 1e-4']:.1e}"
    )
    return figures


if __name__ == "__main__":
    record("burgers", {"speed": speed(), "adaptation": adaptation()})
