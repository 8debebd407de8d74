"""How true the error estimate is, over problems with known answers.

    ./run python benchmarks/estimates.py [--seed 0] [--tolerances 1e-3 1e-4 1e-6] [NAME_OR_KIND ...]

Steady ones run at three tolerances, and stepped ones with no settings, which is a tolerance of 0.
A run that misses its tolerance on the points allowed counts too, with the result that it keeps.
"""

import argparse
import logging

import known_histories  # noqa: F401 - It adds its kinds.
import numpy as np
from known_answers import KINDS, problem, true_errors

import gpmpi

MOST_POINTS = {1: 20_000, 2: 30_000, 3: 12_000}
TOLERANCES = [1e-3, 1e-4, 1e-6]
MOST_ABOVE = 3.0  # The true error over the estimate must never pass this,
LEAST_BELOW = 1 / 20  # and should seldom fall below this.


def run(name, seed, tolerance):
    """Return the ratio of the error to its estimate, for the unknown where it is largest."""
    stated = problem(name, seed)
    dimension = len(stated.domain.box or (stated.domain.ball and stated.domain.ball.center) or "xy")
    outcome = "met"
    try:
        points = {"tolerance": tolerance, "max": MOST_POINTS[dimension]} if tolerance else {}
        solution = gpmpi.solve(stated, points=points)
    except gpmpi.GpmpiError as error:
        solution = error.solution
        outcome = "missed"
        if solution is None or "stopped" in solution.partial:
            print(f"{name:22} {tolerance:.0e} refused: {error}", flush=True)
            return np.nan, "refused"
    summary = solution.summary
    errors = true_errors(solution)
    ratio = max(error / summary["error_estimate"][name] for name, (error, _) in errors.items())
    relative = max(error / variation for error, variation in errors.values())
    print(
        f"{name:22} {tolerance:.0e} {outcome:6} {summary['points']:6,} points "
        f"{summary['seconds']['solve']:5.1f} s, error {relative:.1e}, {ratio:.2g} of its estimate",
        flush=True,
    )
    return ratio, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tolerances", type=float, nargs="+")
    arguments = parser.parse_args()
    logging.getLogger("gpmpi").setLevel(logging.ERROR)
    wanted = set(arguments.names)
    names = [
        name for kind, each in KINDS.items() for name in each if not wanted or wanted & {kind, name}
    ]
    runs = [
        run(name, arguments.seed, tolerance)
        for name in names
        for tolerance in arguments.tolerances or ([0] if problem(name).time else TOLERANCES)
    ]
    ratios = np.array([ratio for ratio, _ in runs])
    outcomes = [outcome for _, outcome in runs]
    print(*(f"{outcomes.count(each)} {each}" for each in ("met", "missed", "refused")), sep=", ")
    print(f"The error is at most {np.nanmax(ratios):.2g} times its estimate.")
    print(f"It is above {MOST_ABOVE:g} times in {(ratios > MOST_ABOVE).sum()} runs of {len(runs)},")
    print(f"and below {LEAST_BELOW:g} times in {(ratios < LEAST_BELOW).sum()}.")


if __name__ == "__main__":
    main()
