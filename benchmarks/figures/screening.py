"""The max-min ordering, and the exact factor's decay under it (Chen, Owhadi and Schäfer, 2025)."""

import numpy as np
import scipy.linalg
from matplotlib.colors import LogNorm
from mpi4py import MPI

import gpmpi
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.kernels import Functional, Kernel

SIDE, RHOS = 33, np.arange(1, 9)
FUNCTIONALS = Functional.value(2), Functional((((2, 0), 1.0), ((0, 2), 1.0)))
# The functionals in the order in which they come, each at every point.
ORDERINGS = {
    "Values alone": [0],
    "Values, then Laplacians": [0, 1],
    "Laplacians, then values": [1, 0],
}


def ordered_grid(side):
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, side)] * 2), axis=-1).reshape(-1, 2)
    return points[
        np.argsort(gpmpi.SparseFactor(points, nu=1.5, lengthscale=1, comm=MPI.COMM_SELF).order)
    ]


def conditional_correlations(points, kinds):
    """Return, by column, each functional's correlation with the earlier ones.

    Each correlation is conditional on all the others before that functional.
    """
    rows = np.full((len(points), 2), -1)
    rows[:, kinds] = np.arange(len(points) * len(kinds)).reshape(len(kinds), -1).T
    gram = gram_matrix(Kernel("matern", (0.3, 0.3), 2.5), FUNCTIONALS, points, rows, points, rows)
    factor = scipy.linalg.solve_triangular(scipy.linalg.cholesky(gram), np.eye(len(gram)))
    return np.abs(factor) / np.sqrt(np.maximum(np.cumsum(factor**2, axis=1), 1e-300))


def decay(points, kinds):
    """Return the last kind's largest correlation beyond each rho.

    A second kind has the finest scale.
    """
    sites = np.tile(points, (len(kinds), 1))
    distances = np.linalg.norm(sites[:, None] - sites, axis=2)
    scales = np.where(np.tri(len(sites), k=-1, dtype=bool).T, distances, np.inf).min(axis=0)
    scales[len(points) :] = scales[: len(points)].min()
    correlations = conditional_correlations(points, kinds)
    last = np.arange(len(sites)) >= len(sites) - len(points)
    return correlations, [
        correlations[(distances > 1.001 * rho * scales) & last].max() for rho in RHOS
    ]


def draw(figure):
    figure.set_size_inches(13, 7.5)
    (order, scale, rate), maps = figure.subplots(2, 3)
    scattered = np.random.default_rng(0).random((2000, 2))
    scattered = scattered[np.argsort(gpmpi.SparseFactor(scattered, nu=1.5, lengthscale=1).order)]
    for count, size in ((2000, 1), (256, 10), (64, 35), (16, 100)):
        order.scatter(*scattered[:count].T, s=size)
    order.set(title="The first 16, 64 and 256 of 2,000", aspect="equal")
    k = np.arange(1, 2000)
    scale.loglog(
        k, [np.linalg.norm(scattered[:i] - scattered[i], axis=1).min() for i in k], label="scale"
    )
    scale.loglog(k, k**-0.5, ":", label="k^(-1/2)")
    scale.set(title="Each point's distance from those before", xlabel="place k")
    points = ordered_grid(SIDE)
    middle = len(points) // 2 + np.argmin(np.linalg.norm(points[len(points) // 2 :] - 0.5, axis=1))
    for (name, kinds), axes in zip(ORDERINGS.items(), maps, strict=True):
        correlations, largest = decay(points, kinds)
        rate.semilogy(RHOS, largest, "o-", label=name)
        print(
            f"{name}: largest correlation beyond rho = 2, 4, 8:",
            *(f"{largest[i]:.1e}" for i in (1, 3, 7)),
        )
        # After the Laplacians, it is the first few values that depend on everything.
        column = correlations[:, -len(points) + (2 if kinds[0] else middle)]
        shown = column.reshape(len(kinds), -1).max(axis=0)
        marks = axes.scatter(
            *points[shown > 0].T, c=shown[shown > 0], s=40, marker="s", norm=LogNorm(1e-8, 1)
        )
        axes.set(title=f"{name}: one column", aspect="equal")
    figure.colorbar(marks, ax=maps, label="conditional correlation")
    rate.set(title="Largest correlation beyond ρ scales", xlabel="ρ")
    for axes in (scale, rate):
        axes.legend()
