"""The scale-aware nugget beside a plain one, and a nugget's floor under the sparse method."""

from dataclasses import replace

import numpy as np
from common import SERIES, rms

import gpmpi
from figures.elliptic import RANDOM, errors, problem
from gpmpi.solver.dense import DenseMethod

NUGGETS = 10.0 ** -np.arange(1, 14)
COUNTS = (625, 2500, 10_000, 40_000)


class Plain(DenseMethod):
    """Θ + η I, in place of Θ + η diag(Θ)."""

    def __init__(self, level, kernels):
        super().__init__(level, [replace(kernel, nugget=0.0) for kernel in kernels])
        for kernel, (_, gram) in zip(kernels, self._grams, strict=True):
            gram[np.diag_indices_from(gram)] += kernel.nugget


def draw(figure):
    figure.set_size_inches(10, 4)
    dense, sparse = figure.subplots(1, 2)
    for name, method in (("Θ + η diag(Θ)", DenseMethod), ("Θ + η I", Plain)):
        found = [
            rms(
                errors(problem(points=RANDOM, kernel={"family": "gaussian", "nugget": n}), method)[
                    1
                ]
            )
            for n in NUGGETS
        ]
        dense.loglog(NUGGETS, found, "o-", label=name)
        print(
            name,
            *(f"{nugget:.0e}: {error:.1e}" for nugget, error in zip(NUGGETS, found, strict=True)),
        )
    dense.set(
        title="Dense, Gaussian; no mark where Cholesky fails", xlabel="nugget η", ylabel="RMS error"
    )
    for nugget in (1e-10, 1e-13, 1e-16, 0):
        runs = [
            gpmpi.solve(
                gpmpi.read_problem(SERIES), points=n, kernel={"nugget": nugget}, solver={"steps": 3}
            )
            for n in COUNTS
        ]
        found = [run.summary["errors"]["u"]["rms"] for run in runs]
        sparse.loglog(
            COUNTS, found, "o-", label=f"η = {nugget:g}" if nugget else "none, in double-double"
        )
        print(f"sparse, nugget {nugget:g}:", *(f"{error:.1e}" for error in found))
    sparse.set(title="Sparse, default kernel", xlabel="points")
    for axes in (dense, sparse):
        axes.legend()
