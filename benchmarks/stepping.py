"""Time stepping on one core, beside an earlier commit of gpmpi in the same run.

    ./run python benchmarks/stepping.py [--commit 228ae9e] [NAME ...]

Each solve is a process of its own, and is timed as the command reports it. The error is the RMS at
random points at the last time.
"""

import argparse
import json
import os
import subprocess
import sys

import numpy as np
from common import PROBES, ROOT, checked_out, record, rms

sys.path.append(str(ROOT / "tests"))
from cole_hopf import burgers

FRONT = "1/(1 + exp((x + y - t)/0.1))"
PROBLEMS = {
    "front": {
        "equations": "diff(u, t) + u*(diff(u, x) + diff(u, y)) = 0.05*lap(u)",
        "domain": {"box": {"x": [0, 1], "y": [0, 1]}},
        "boundary": {"default": f"u = {FRONT}"},
        "points": 4000,
        "time": {"end": 1, "initial": f"u = {FRONT}"},
        "exact": {"u": FRONT},
    },
    "small steps": {
        "equations": "diff(u, t) + diff(u, x) = 0",
        "domain": {"box": {"x": [0, 1]}, "periodic": ["x"]},
        "points": 200,
        "time": {"end": 2, "step": 1e-4, "initial": "u = exp(sin(2*pi*x))"},
        "exact": {"u": "exp(sin(2*pi*(x - t)))"},
    },
    "reference": None,  # configs/burgers.toml
}


def measure(name):
    """Print the figures of whichever gpmpi is first on the path."""
    import gpmpi

    if keys := PROBLEMS[name]:
        problem = gpmpi.Problem(unknowns="u", **keys)
    else:
        problem = gpmpi.read_problem(ROOT / "configs" / "burgers.toml")
    solution = gpmpi.solve(problem)
    low, high = np.array(list(problem.domain.box.values()), float).T
    places = low + (high - low) * PROBES[:, : len(low)]
    probes = np.column_stack([places, np.full(len(places), problem.time.end)])
    truth = (
        solution.evaluate(probes, keys["exact"]["u"]) if keys else burgers(places[:, 0], 1, 1e-3)
    )
    error = rms(solution.evaluate(probes, "u") - truth)
    print(json.dumps({"seconds": solution.summary["seconds"]["solve"], "error": error}))


def run(package, name):
    environment = os.environ | {"PYTHONPATH": str(package)}
    command = [sys.executable, __file__, "--measure", name]
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*PROBLEMS], metavar="NAME")
    parser.add_argument("--commit", default="228ae9e")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    results = {}
    with checked_out(arguments.commit) as earlier:
        for name in arguments.names or PROBLEMS:
            results[name] = runs = {"earlier": run(earlier, name), "now": run(ROOT, name)}
            figures = (
                f"{label} {own['seconds']:.2f} s, error {own['error']:.1e}"
                for label, own in runs.items()
            )
            gain = runs["earlier"]["seconds"] / runs["now"]["seconds"]
            print(f"{name}:", "; ".join(figures), f"; gain {gain:.1f}", flush=True)
    record("stepping", results)


if __name__ == "__main__":
    main()
