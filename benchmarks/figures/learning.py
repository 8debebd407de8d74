"""Empirical Bayes beside Kernel Flow (Chen, Owhadi and Stuart, 2021).

Each learns a regularity, and a PDE's lengthscale.
"""

import math

import numpy as np
import torus

import gpmpi
from figures.elliptic import problem


def draw(figure):
    figure.set_size_inches(14, 4)
    limits, bayes, flow = figure.subplots(1, 3)
    counts = (64, 256, 1024, 4096)
    runs = [torus.estimates(count, draws=50) for count in counts]
    for loss in runs[0]:
        limits.errorbar(
            counts,
            [run[loss].mean() for run in runs],
            [run[loss].std() for run in runs],
            fmt="o-",
            label=loss,
        )
        print(
            f"{loss}:",
            *(
                f"{n}: {run[loss].mean():.3f} ± {run[loss].std():.3f};"
                for n, run in zip(counts, runs, strict=True)
            ),
        )
    limits.hlines([2.5, 1], counts[0], counts[-1], "k", ":")
    limits.set(title="Regularity learnt on the torus, s = 2.5", xlabel="points", xscale="log")
    limits.legend()
    stated = problem(
        points={"count": 676, "boundary": 100, "layout": "grid"},
        kernel={"family": "gaussian", "nugget": 1e-10},
    )
    for axes, loss in ((bayes, "profiled"), (flow, "kernel-flow")):
        learnt = gpmpi.learn(stated, learning={"loss": loss, "lengthscale": [0.07, 0.4]})
        scored = sorted(
            (t.values["lengthscale"], t.loss(loss))
            for t in learnt.trials
            if t.loss(loss) < math.inf
        )
        lengths, values = np.array(scored).T
        errors = [
            gpmpi.solve(stated, kernel={"lengthscale": length}).summary["errors"]["u"]["rms"]
            for length in lengths
        ]
        axes.plot(lengths, values, "o-")
        axes.axvline(best := learnt.values["lengthscale"], color="C0", linestyle=":")
        axes.set(title=f"The {loss} loss, and the error (red)", xlabel="Gaussian lengthscale")
        axes.twinx().semilogy(lengths, errors, "s-", color="C3")
        print(
            f"{loss} chooses {best:.3f}, with error {errors[np.argmin(values)]:.1e}; "
            f"the least is {min(errors):.1e}"
        )
