import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import gpmpi
from gpmpi.parallel.collective import share
from gpmpi.spatial.cloud import Metric, Partition

ROOT = Path(__file__).resolve().parent.parent
CONFIGS = ROOT / "configs"
TRUTHS = {1: "sin(3*x + 1)", 2: "sin(3*x + 1)*cos(2*y)", 3: "sin(3*x + 1)*cos(2*y)*exp(z)"}


def manufactured(operator="-lap(u) + u^3", dimension=2, truth=None, **tables):
    """Return operator(u) = operator(truth) on the unit box, with the truth on its boundary."""
    keys = {
        "unknowns": ["u"],
        "equations": [f"{operator} = f"],
        "define": {"truth": truth or TRUTHS[dimension], "f": re.sub(r"\bu\b", "truth", operator)},
        "domain": gpmpi.Box(**dict.fromkeys("xyzw"[:dimension], (0, 1))),
        "boundary": {"default": "u = truth"},
        "exact": {"u": "truth"},
    }
    return gpmpi.Problem(**keys | tables)


def poisson(equation="-lap(u) = 1", **tables):
    keys = {
        "unknowns": ["u"],
        "equations": [equation],
        "domain": gpmpi.Box(x=(0, 1), y=(0, 1)),
        "points": 400,
    }
    return gpmpi.Problem(**keys | {"boundary": {"default": "u = 0"}} | tables)


def error(solution, name="u"):
    return solution.summary["errors"][name]["rms"]


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def slope(sizes, errors):
    """Return the fitted p in error ~ size^-p."""
    return -np.polyfit(np.log(sizes), np.log(errors), 1)[0]


def scattered(count, dimension=2, seed=0):
    return np.random.default_rng(seed).random((count, dimension))


def grid(side, dimension=2):
    return np.stack(np.meshgrid(*[np.linspace(0, 1, side)] * dimension), axis=-1).reshape(
        -1, dimension
    )


def cloud_of(comm, points, periodic=None):
    ones, mine = np.ones(points.shape[1]), share(comm, len(points))
    metric = Metric.of_box(0 * ones, ones, ones, periodic)
    return Partition(comm, metric, points[mine], np.arange(len(points))[mine]).cloud


def gathered(comm, rows):
    return np.concatenate(comm.allgather(rows))


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def launcher(ranks):
    return ["mpiexec", "-n", str(ranks), sys.executable]


ENVIRONMENT = os.environ | {"MPIEXEC_TIMEOUT": "200"}


def launch(ranks, *words, **options):
    """Run Python with these arguments as a job of its own."""
    command = [*launcher(ranks), *map(str, words)]
    crowded = ENVIRONMENT | {"MPIR_CVAR_ENABLE_HEAVY_YIELD": str(int(ranks > os.cpu_count()))}
    return subprocess.run(
        command, capture_output=True, text=True, env=crowded, stdin=subprocess.DEVNULL, **options
    )
