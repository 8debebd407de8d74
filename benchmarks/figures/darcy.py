"""Recovering a permeability from noisy heads.

First in the setting of 2021, and then with more data by the sparse method.
"""

import tempfile
from pathlib import Path

import numpy as np
from common import rms
from differences import darcy_problem, permeability

import gpmpi

GAUSSIAN = {
    "kernel": {"family": "gaussian", "lengthscale": 0.2, "amplitude": 1},
    "points": {"count": 500, "boundary": 100},
}
SETTINGS = {
    "50 heads, Gaussian": (50, 1e-3, GAUSSIAN),
    "500 heads, sparse, fitted": (500, 1e-5, {}),
}


def draw(figure):
    figure.set_size_inches(14, 6.6)
    x, y = np.meshgrid(*[np.linspace(0.005, 0.995, 100)] * 2)
    truth = np.log(permeability(x, y))
    for row, (name, (count, noise, tables)) in zip(
        figure.subplots(2, 4), SETTINGS.items(), strict=True
    ):
        with tempfile.TemporaryDirectory() as folder:
            solution = gpmpi.solve(
                gpmpi.read_problem(darcy_problem(Path(folder), count, noise)), **tables
            )
        a, spread = (
            solution.evaluate({"x": x, "y": y}, "a", std=std).reshape(x.shape)
            for std in (False, True)
        )
        print(
            f"{name}: relative error of exp(a) "
            f"{rms(np.exp(a) - np.exp(truth)) / rms(np.exp(truth)):.2%}, "
            f"{np.mean(np.abs(a - truth) < 2 * spread):.0%} within two deviations, "
            f"{solution.summary['seconds']['solve']:.1f} s"
        )
        panels = {
            "True a": truth,
            name: a,
            "Error": np.abs(a - truth),
            "Two deviations": 2 * spread,
        }
        for k, (axes, (title, values)) in enumerate(zip(row, panels.items(), strict=True)):
            limits = (truth.min(), truth.max()) if k < 2 else (0, np.quantile(2 * spread, 0.99))
            figure.colorbar(
                axes.pcolormesh(x, y, values, clim=limits, cmap="viridis" if k < 2 else "magma")
            )
            axes.set(title=title, aspect="equal")
        row[3].plot(*solution.model.observations[0].coordinates.T, "w.", markersize=2)
