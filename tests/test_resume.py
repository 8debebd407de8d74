import json
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
from helpers import CONFIGS, ENVIRONMENT, launch, launcher
from mpi4py import MPI

import gpmpi

SETTINGS = [
    "define.nu=0.01",
    "points.count=300",
    "time.end=0.6",
    "time.save_every=0.1",
    "time.checkpoint_seconds=0",
]
FILE = CONFIGS / "burgers_adaptive.toml"
PROBLEM = gpmpi.read_problem(FILE, SETTINGS)
COMMAND = [
    "-m",
    "gpmpi",
    "run",
    FILE,
    "--out",
    "r.h5",
    *(word for each in SETTINGS for word in ("--set", each)),
]


def history(solution):
    return solution.evaluate({"x": np.linspace(-1, 1, 41)[:, None], "t": np.arange(7) / 10})


@pytest.fixture(scope="module")
def unbroken():
    return history(gpmpi.solve(PROBLEM, MPI.COMM_SELF))


def test_a_pause_and_other_ranks_change_nothing(comm, folder, unbroken):
    if comm.rank == 0:
        with pytest.raises(gpmpi.Paused):
            gpmpi.solve(PROBLEM, MPI.COMM_SELF, out=folder / "r.h5", until=0.25)
    comm.Barrier()
    with pytest.raises(gpmpi.InputError, match="unfinished run"):
        gpmpi.solve(PROBLEM, comm, out=folder / "r.h5")
    with pytest.raises(gpmpi.InputError, match="has changed, in define"):
        gpmpi.solve(PROBLEM, comm, out=folder / "r.h5", resume=True, define={"nu": 1})
    np.testing.assert_allclose(
        history(gpmpi.solve(PROBLEM, comm, out=folder / "r.h5", resume=True)), unbroken, atol=3e-5
    )


def test_a_finished_run_goes_on_to_a_later_end(tmp_path, unbroken):
    gpmpi.solve(PROBLEM, out=tmp_path / "r.h5", time={"end": 0.3})
    np.testing.assert_allclose(
        history(gpmpi.solve(PROBLEM, out=tmp_path / "r.h5", resume=True)), unbroken, atol=1e-4
    )


def started(folder, ranks, *words):
    """Return a job once it has written a checkpoint of its own."""
    checkpoint = folder / "r.h5.run" / "checkpoint.h5"
    before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
    job = subprocess.Popen(
        [*launcher(ranks), *map(str, COMMAND), *words],
        cwd=folder,
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
    )
    while not checkpoint.exists() or checkpoint.stat().st_mtime_ns == before:
        assert job.poll() is None
        time.sleep(0.005)
    return job


def test_kill_during_a_write_and_signals(tmp_path, unbroken):
    job = started(tmp_path, 2)
    ranks = [
        each
        for each in psutil.Process(job.pid).children(recursive=True)
        if "gpmpi" in each.cmdline()
    ]
    while not list((tmp_path / "r.h5.run").glob(".*.part")):
        assert job.poll() is None
    for rank in ranks:
        rank.kill()
    assert job.wait() != 0
    for number in (signal.SIGUSR1, signal.SIGTERM):
        job = started(tmp_path, 1, "--resume")
        (rank,) = (
            each
            for each in psutil.Process(job.pid).children(recursive=True)
            if "gpmpi" in each.cmdline()
        )
        rank.send_signal(number)
        assert job.wait() == 75
    done = launch(2, *COMMAND, "--resume", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["time"] == 0.6 and "Resuming" in done.stderr
    np.testing.assert_allclose(history(gpmpi.load(tmp_path / "r.h5")), unbroken, atol=3e-5)
