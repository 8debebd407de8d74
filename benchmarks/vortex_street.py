"""Schäfer and Turek's case 2D-2, beside the ranges that they publish (1996, table 4).

./run python benchmarks/vortex_street.py [--ranks 2]
"""

import argparse
import sys

import numpy as np
from common import ROOT, record, rms, run
from scipy.interpolate import CubicSpline

RANGES = {"Strouhal number": (0.295, 0.305), "largest drag": (3.22, 3.24)}
DIAMETER = 0.1  # The mean speed is 1.
PERIODS = 4  # The last of the run, which are measured.
HARMONICS = np.arange(5)  # Of the shedding, which are fitted to smooth out a jitter.


def harmonics(times, period):
    phases = 2 * np.pi / period * times[:, None] * HARMONICS
    return np.hstack([np.cos(phases), np.sin(phases[:, 1:])])


def measured(outputs):
    series = {name: outputs[name]["series"] for name in ("drag", "lift")}
    times = np.array(series["lift"]["t"])
    zeros = CubicSpline(times, series["lift"]["value"]).roots(extrapolate=False)
    period = (zeros[-1] - zeros[-1 - 2 * PERIODS]) / PERIODS
    late = times > times[-1] - PERIODS * period
    figures = {"Strouhal number": DIAMETER / period}
    for name, each in series.items():
        values = np.array(each["value"])[late]
        basis = harmonics(times[late], period)
        weights = np.linalg.lstsq(basis, values)[0]
        fitted = harmonics(np.linspace(0, period, 1000), period) @ weights
        figures[f"largest {name}"] = fitted.max()
        figures[f"largest {name} at a step"] = values.max()
        figures[f"RMS jitter of the {name}"] = rms(values - basis @ weights)
    return figures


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
