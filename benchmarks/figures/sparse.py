"""Error and time against N and ρ, in three Gauss-Newton steps (Chen, Owhadi and Schäfer, 2025)."""

from common import SERIES

import gpmpi

SIDES, RHOS = (26, 51, 101, 201), (2, 3, 4, 5, 6)


def solved(side, nu=None, rho=None):
    """With ``nu``, in the paper's setting; else with the defaults."""
    paper = (
        {"kernel": {"nu": nu, "lengthscale": 0.3}, "solver": {"rho": rho, "steps": 3}} if nu else {}
    )
    summary = gpmpi.solve(
        gpmpi.read_problem(SERIES), points={"count": side**2, "layout": "grid"}, **paper
    ).summary
    return summary["errors"]["u"]["rms"], summary["seconds"]["solve"]


def draw(figure):
    figure.set_size_inches(11, 7.5)
    by_size, by_rho = figure.subplots(2, 2)
    solved(SIDES[0])
    runs = {
        f"ν = {nu}, ρ = {rho}": [solved(side, nu, rho) for side in SIDES]
        for nu, rho in ((2.5, 4), (3.5, 3), (3.5, 4), (4.5, 4))
    }
    runs["defaults"] = [solved(side) for side in SIDES]
    for name, found in runs.items():
        print(
            f"{name}:",
            *(
                f"{side**2}: {error:.1e}, {seconds:.2f} s;"
                for side, (error, seconds) in zip(SIDES, found, strict=True)
            ),
        )
        for axes, values in zip(by_size, zip(*found, strict=True), strict=True):
            axes.loglog([side**2 for side in SIDES], values, "o-", label=name)
    for nu in (2.5, 3.5, 4.5):
        found = [solved(101, nu, rho) for rho in RHOS]
        print(f"ν = {nu}, 10,201 points, by rho:", *(f"{error:.1e}" for error, _ in found))
        for axes, values in zip(by_rho, zip(*found, strict=True), strict=True):
            axes.semilogy(RHOS, values, "o-", label=f"ν = {nu}")
    for (errors, seconds), label in ((by_size, "points"), (by_rho, "ρ, on 10,201 points")):
        errors.set(xlabel=label, ylabel="RMS error")
        seconds.set(xlabel=label, ylabel="seconds")
        errors.legend()
