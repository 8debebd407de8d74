"""-Δu + τ(u) = f with the Gaussian kernel (Chen, Hosseini, Owhadi and Stuart, 2021)."""

import numpy as np
from common import rms
from differences import elliptic
from mpi4py import MPI

import gpmpi
from gpmpi.solver.dense import DenseMethod
from gpmpi.solver.discretise import discretise, prepare
from gpmpi.solver.globalisers import whole_steps
from gpmpi.solver.newton import Discretisation, gauss_newton
from gpmpi.solver.stopping import FixedSteps

SIDES = (8, 12, 16, 24, 32, 48)
RANDOM = {"count": 1024, "boundary": 124, "layout": "random"}


def truth(x, y):
    return np.sin(np.pi * x) * np.sin(np.pi * y) + 4 * np.sin(4 * np.pi * x) * np.sin(4 * np.pi * y)


def problem(cubic=1, **tables):
    return gpmpi.Problem(
        unknowns="u",
        equations=f"-lap(u) + {cubic}*u^3 = -lap(truth) + {cubic}*truth^3",
        define={"truth": "sin(pi*x)*sin(pi*y) + 4*sin(4*pi*x)*sin(4*pi*y)"},
        domain=gpmpi.Box(x=(0, 1), y=(0, 1)),
        boundary={"default": "u = 0"},
        exact={"u": "truth"},
        **tables,
    )


def errors(stated, method=DenseMethod):
    """Return the points, and the errors there after seven steps.

    gpmpi.solve would refuse the coarsest as unsettled.
    """
    model, plan, samples = prepare(MPI.COMM_SELF, stated)
    level = discretise(MPI.COMM_SELF, model, plan, samples)
    points = level.cloud.coordinates
    try:
        system = Discretisation(level, method(level, plan.kernels))
        state = gauss_newton(system, level.state(), whole_steps, FixedSteps(7)).state
    except gpmpi.ConvergenceError:
        state = level.state(np.nan)
    return points, state.values[:, 0] - truth(*points.T)


def by_differences(side, cubic):
    def source(x, y):
        waves = 2 * np.sin(np.pi * x) * np.sin(np.pi * y) + 128 * np.sin(4 * np.pi * x) * np.sin(
            4 * np.pi * y
        )
        return np.pi**2 * waves + cubic * truth(x, y) ** 3

    line, u = elliptic(side, source, cubic=cubic)
    return u - truth(line[:, None], line)


def draw(figure):
    figure.set_size_inches(14, 4.2)
    first, *others = figure.subplots(1, 3)
    runs = [
        errors(problem(points=RANDOM | {"seed": seed}, kernel={"family": "gaussian"}))
        for seed in range(5)
    ]
    print(
        "900 + 124 random points, RMS over five seeds:", *(f"{rms(error):.1e}" for _, error in runs)
    )
    figure.colorbar(first.scatter(*runs[0][0].T, c=np.abs(runs[0][1]), s=12))
    first.set(title="Error at 900 + 124 random points", aspect="equal")
    for cubic, axes in enumerate(others):
        curves = {"finite differences": [by_differences(side, cubic) for side in SIDES]}
        for name, lengths in {
            "0.1": [0.1] * 6,
            "0.2": [0.2] * 6,
            "N^(-1/4)": np.power(SIDES, -0.5),
        }.items():
            curves[f"l = {name}"] = [
                errors(
                    problem(
                        cubic,
                        points={"count": side**2, "layout": "grid"},
                        kernel={"family": "gaussian", "lengthscale": length},
                    )
                )[1]
                for side, length in zip(SIDES, lengths, strict=True)
            ]
        for k, (name, found) in enumerate(curves.items()):
            axes.loglog(
                np.square(SIDES), [rms(error) for error in found], "o-", color=f"C{k}", label=name
            )
            axes.loglog(
                np.square(SIDES), [np.abs(error).max() for error in found], ":", color=f"C{k}"
            )
            print(
                f"tau = {cubic} u^3, {name}: L2 and max at N = 1024 "
                f"{rms(found[4]):.1e} {np.abs(found[4]).max():.1e}"
            )
        axes.set(
            title=f"τ(u) = {'u³' if cubic else 0}: L² (solid) and L∞ (dotted)", xlabel="points N"
        )
        axes.legend()
