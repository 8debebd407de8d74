"""Systems of equations on one core, beside an earlier commit of gpmpi in the same run.

    ./run python benchmarks/systems.py [--commit 228ae9e] [NAME ...]

Each solve is a process of its own, and is run twice: the first time is as the command takes it,
and the second as in a warm process. The error is the RMS of u at random points. This version gets
as many points as it needs to be as accurate as the earlier one is with the file's.
"""

import argparse
import json
import os
import subprocess
import sys

import numpy as np
from common import ROOT, SERIES, checked_out, record, rms

FILES = {path.stem: path for path in sorted((ROOT / "benchmarks" / "systems").glob("*.toml"))}
FILES |= {"convection": ROOT / "configs" / "convection.toml", "series": SERIES}
REFERENCE_POINTS = 12_000  # For a problem with no closed form.
SHARES = (0.6, 0.7, 0.85, 1.0, 1.1, 1.2, 1.4, 2.0, 4.0)  # Of the file's points.
USUAL_POINTS = 2500  # For a file that gives none.
PROBES = 2000
REPEATS = 3
LONG = 15.0  # Seconds, beside which the noise is small.
_ROW = (
    "  {label:12} {points:6,} points, error {error:.1e}: "
    "{cold:5.2f} s, warm {warm:5.2f} s, {memory:5.0f} MB;"
)


def measure(file, points):
    """Print the figures of whichever gpmpi is first on the path."""
    import gpmpi

    problem = gpmpi.read_problem(file)
    problem = problem.updated(points=int(points) or problem.points.count or USUAL_POINTS)
    cold = gpmpi.solve(problem).summary
    warm = gpmpi.solve(problem)
    low, high = np.array(list(problem.domain.box.values()), float).T
    probes = low + (high - low) * np.random.default_rng(0).random((PROBES, len(low)))
    figures = {
        "points": cold["points"],
        "cold": cold["seconds"]["solve"],
        "warm": warm.summary["seconds"]["solve"],
        "memory": cold["peak_memory_mb"][0],
        "values": warm.evaluate(probes, "u").tolist(),
        "truth": warm.evaluate(probes, problem.exact["u"]).tolist() if problem.exact else None,
    }
    print(json.dumps(figures))


def run(package, file, points=0):
    command = [sys.executable, __file__, "--measure", str(file), str(points)]
    environment = os.environ | {"PYTHONPATH": str(package)}
    return json.loads(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


def quickest(package, file, points=0):
    """Return the figures with the least times of a few runs, or of one that is long."""
    runs = [run(package, file, points)]
    while len(runs) < REPEATS and runs[0]["cold"] < LONG:
        runs.append(run(package, file, points))
    return runs[0] | {key: min(each[key] for each in runs) for key in ("cold", "warm")}


def compare(earlier, file):
    """Return the earlier figures, those on the same points, and those at the same error."""
    theirs = quickest(earlier, file)
    truth = theirs["truth"] or run(ROOT, file, REFERENCE_POINTS)["values"]

    def scored(figures):
        error = rms(np.subtract(figures["values"], truth))
        return {key: figures[key] for key in ("points", "cold", "warm", "memory")} | {
            "error": error
        }

    theirs = scored(theirs)
    runs = {"earlier": theirs, "same points": scored(quickest(ROOT, file))}
    for share in SHARES:
        points = round(share * theirs["points"])
        ours = runs["same points"] if share == 1 else scored(run(ROOT, file, points))
        if ours["error"] <= 1.01 * theirs["error"]:
            return runs | {
                "same error": ours if share == 1 else scored(quickest(ROOT, file, points))
            }
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*FILES], metavar="NAME")
    parser.add_argument("--commit", default="228ae9e")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)
    results = {}
    with checked_out(arguments.commit) as earlier:
        for name in arguments.names or FILES:
            results[name] = runs = compare(earlier, FILES[name])
            print(name)
            for label, own in runs.items():
                gains = [runs["earlier"][key] / own[key] for key in ("cold", "warm", "memory")]
                figures = _ROW.format(label=label, **own)
                print(figures, "gains", *(f"{gain:.1f}" for gain in gains), flush=True)
    record("systems", results)


if __name__ == "__main__":
    main()
