"""Darcy's inverse problem on two ranks, with 50 posterior samples, beside the forward solve.

Both use the same points.

./run python benchmarks/darcy.py [POINTS] [OBSERVATIONS]
"""

import sys

import numpy as np
from common import PROBES, RESULTS, job, record, rms, run
from differences import darcy_problem, permeability


def main(points=40_000, observations=2000):
    RESULTS.mkdir(exist_ok=True)
    file, result, count = (
        darcy_problem(RESULTS, observations, 1e-5),
        RESULTS / "darcy.h5",
        f"points.count={points}",
    )
    inverse = job(
        2,
        "-m",
        "gpmpi",
        "run",
        file,
        "--json",
        "--out",
        result,
        "--set",
        count,
        "--set=solver.samples=50",
    )
    known = "define.a=log(2*cosh(sin(2*pi*x) + sin(2*pi*y)))"
    forward = run(file, 2, count, "observations=[]", "unknowns=['u']", known, "exact={}")
    import gpmpi

    solution, truth = gpmpi.load(result), permeability(*PROBES.T)
    a, spread = (solution.evaluate(PROBES, "a", std=std) for std in (False, True))
    seconds = [each["seconds"]["solve"] for each in (inverse, forward)]
    print(
        f"{seconds[0]:.0f} s, {seconds[0] / seconds[1]:.1f} times the forward solve; "
        f"{sum(inverse['peak_memory_mb']) / 1e3:.1f} GB; "
        f"relative error of exp(a) {rms(np.exp(a) - truth) / rms(truth):.2%}; "
        f"{np.mean(np.abs(a - np.log(truth)) < 2 * spread):.0%} within two deviations\n",
        ", ".join(
            f"{phase} {time:.0f} s" for phase, time in inverse["seconds"].items() if time > 1
        ),
    )
    record("darcy", {"inverse": inverse, "forward": forward})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
