"""Time to an RMS error between the points on the series problem, on one core, beside DOLFINx.

./run bench python benchmarks/time_to_accuracy.py
"""

from functools import partial

import finite_elements
from common import PROBES, SERIES, record, rms, series

import gpmpi

TRUTH = series(PROBES)


def collocation(side):
    solution = gpmpi.solve(gpmpi.read_problem(SERIES), points=side * side)
    error = rms(solution.evaluate(PROBES) - TRUTH)
    return {
        "seconds": solution.summary["seconds"]["solve"],
        "error": error,
        "unknowns": side * side,
    }


def quickest(solve, target):
    """Refine by 6 % a side until the error is below the target; return the best of five runs."""
    side = 8
    while (error := solve(side)["error"]) > target:
        side = round(side * (1.4 if error > 12 * target else 1.06)) + (side < 10)
    return min((solve(side) for _ in range(5)), key=lambda run: run["seconds"])


def main():
    figures = {}
    for target, degrees in ((1e-7, (2, 3, 4)), (1e-9, (3, 4))):
        runs = {"gpmpi": quickest(collocation, target)}
        for degree in degrees:
            each = [
                quickest(partial(finite_elements.solve, degree, solver=s), target)
                for s in finite_elements.SOLVERS
            ]
            runs[f"DOLFINx P{degree}"] = min(each, key=lambda run: run["seconds"])
        print(f"RMS error {target:g}")
        for name, run in runs.items():
            ratio = run["seconds"] / runs["DOLFINx P3"]["seconds"]
            print(
                f"  {name:12} {run['unknowns']:8,} {run['error']:.1e}  "
                f"{run['seconds']:.3f} s  {ratio:5.2f} x P3"
            )
        figures[target] = runs
    record("time_to_accuracy", figures)


if __name__ == "__main__":
    main()
