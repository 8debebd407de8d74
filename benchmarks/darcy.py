"""Darcy's inverse problem on two ranks with 50 posterior samples, beside an earlier commit.

./run python benchmarks/darcy.py [--commit 228ae9e] [--observations 2000] [POINTS ...]

The earlier commit runs on the first number of points alone.
"""

import argparse
from contextlib import chdir

import numpy as np
from common import PROBES, RESULTS, ROOT, checked_out, job, record, rms
from differences import darcy_problem, permeability


def measured(package, file, points):
    import gpmpi

    result = RESULTS / "darcy.h5"
    settings = [f"--set=points.count={points}", "--set=solver.samples=50"]
    with chdir(package):
        summary = job(2, "-m", "gpmpi", "run", file, "--json", "--out", result, *settings)
    solution = gpmpi.load(result)
    truth = permeability(*PROBES.T)
    a, spread = (solution.evaluate(PROBES, "a", std=std) for std in (False, True))
    result.unlink()
    return {
        "seconds": summary["seconds"]["solve"],
        "GB": sum(summary["peak_memory_mb"]) / 1e3,
        "steps": summary["newton_steps"],
        "error of exp(a)": rms(np.exp(a) - truth) / rms(truth),
        "within two deviations": np.mean(np.abs(a - np.log(truth)) < 2 * spread),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", nargs="*", type=int, default=[40_000, 2500, 250_000])
    parser.add_argument("--observations", type=int, default=2000)
    parser.add_argument("--commit", default="228ae9e")
    arguments = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    file = darcy_problem(RESULTS, arguments.observations, 1e-5)
    with checked_out(arguments.commit) as earlier:
        results = {"earlier": measured(earlier, file, arguments.points[0])}
    results |= {count: measured(ROOT, file, count) for count in arguments.points}
    for name, figures in results.items():
        print(f"{name}:", ", ".join(f"{key} {value:.3g}" for key, value in figures.items()))
    then, now = results["earlier"], results[arguments.points[0]]
    print(f"Gain: time {then['seconds'] / now['seconds']:.1f}, memory {then['GB'] / now['GB']:.1f}")
    record("darcy", results)


if __name__ == "__main__":
    main()
