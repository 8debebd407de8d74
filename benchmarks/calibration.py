"""How often the 95 % intervals of a fit hold the truth, over many draws of the readings.

./run python benchmarks/calibration.py [--draws 20] [--first 0] [NAME ...]
"""

import argparse
import logging
import sys

import numpy as np
from common import record, rms
from known_fits import FITS, coverage, scores

import gpmpi

WANTED = (0.88, 0.99)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*FITS], metavar="NAME")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    logging.getLogger("gpmpi").setLevel(logging.ERROR)
    results = {}
    for name in arguments.names or FITS:
        rows = []
        for seed in range(arguments.first, arguments.first + arguments.draws):
            known = FITS[name](np.random.default_rng(seed))
            solution = gpmpi.solve(known.problem)
            errors, spreads = next(iter(scores(known, solution).values()))
            left_out = solution.summary["cross_validation"][0]["covered"]
            seconds = solution.summary["seconds"]["solve"]
            rows.append([coverage(known, solution), left_out, rms(errors), rms(spreads), seconds])
        keys = ("covered", "left out", "error", "deviation", "seconds")
        results[name] = dict(zip(keys, np.mean(rows, axis=0).tolist(), strict=True))
        print(f"{name}:", ", ".join(f"{k} {v:.3g}" for k, v in results[name].items()), flush=True)
    record("calibration", results)
    low, high = WANTED
    if missed := [name for name, own in results.items() if not low <= own["covered"] <= high]:
        sys.exit(f"Outside {low:.0%} to {high:.0%}: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
