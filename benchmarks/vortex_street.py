"""Schäfer and Turek's case 2D-2, beside the ranges that they publish (1996, table 4).

./run python benchmarks/vortex_street.py [--ranks 2]
"""

import argparse
import sys

import numpy as np
from common import ROOT, record, run
from scipy.interpolate import CubicSpline

RANGES = {"Strouhal number": (0.295, 0.305), "largest drag": (3.22, 3.24)}
DIAMETER = 0.1  # The mean speed is 1.
PERIODS = 2  # The last of the run, which are measured.


def measured(outputs):
    drag, lift = (outputs[name]["series"] for name in ("drag", "lift"))
    drag, lift = (CubicSpline(each["t"], each["value"]) for each in (drag, lift))
    zeros = lift.roots(extrapolate=False)
    first, last = zeros[-1 - 2 * PERIODS], zeros[-1]
    times = np.linspace(first, last, 2000)
    return {
        "Strouhal number": DIAMETER * PERIODS / (last - first),
        "largest drag": drag(times).max(),
        "largest lift": lift(times).max(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    summary = run(ROOT / "benchmarks" / "vortex_street.toml", parser.parse_args().ranks)
    figures = measured(summary["outputs"])
    print(f"{summary['points']:,} points, {summary['seconds']['solve']:.0f} s")
    for name, figure in figures.items():
        print(f"{name}: {figure:.4f}")
    record("vortex_street", figures | {"summary": summary})
    if missed := [name for name, (low, high) in RANGES.items() if not low <= figures[name] <= high]:
        sys.exit(f"Outside the published range: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
