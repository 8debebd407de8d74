"""What the benchmarks share: the series problem, its error, and a solve as its own MPI job."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
SERIES = ROOT / "configs" / "series.toml"
RESULTS = ROOT / "benchmarks" / "results"
PROBES = np.random.default_rng(0).random((4000, 2))


def series(points):
    """Return the sum over k of sin(k pi x) sin(k pi y) / k^6, to 1e-16."""
    k = np.arange(1, 1501)
    return (np.sin(np.pi * points[:, :1] * k) * np.sin(np.pi * points[:, 1:] * k)) @ (
        1.0 / k.astype(float) ** 6
    )


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def oversubscribed(ranks):
    return "SLURM_JOB_ID" not in os.environ and ranks > os.cpu_count()


def job(ranks, *command, launcher="mpiexec -n {}"):
    """Run a Python command on ``ranks`` ranks, and return the JSON that it prints."""
    environment = os.environ | (
        {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"} if oversubscribed(ranks) else {}
    )
    words = [*launcher.format(ranks).split(), sys.executable, *map(str, command)]
    done = subprocess.run(
        words, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def run(file, ranks, *settings, launcher="mpiexec -n {}"):
    """Return the summary of ``gpmpi run``."""
    RESULTS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RESULTS) as folder:
        options = [word for setting in settings for word in ("--set", setting)]
        return job(
            ranks,
            "-m",
            "gpmpi",
            "run",
            file,
            "--json",
            "--out",
            f"{folder}/r.h5",
            *options,
            launcher=launcher,
        )


@contextmanager
def checked_out(commit):
    """Yield a folder with the package at that commit. It and the present one are compiled."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "gpmpi.tar"
        subprocess.run(["git", "-C", ROOT, "archive", "-o", archive, commit, "gpmpi"], check=True)
        with tarfile.open(archive) as stream:
            stream.extractall(folder, filter="data")
        for package in (folder, ROOT):
            subprocess.run([sys.executable, "-m", "gpmpi", "compile"], cwd=package, check=True)
        yield Path(folder)


def record(name, figures, folder=RESULTS):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(figures, indent=1))
