import signal
import socket
import ssl
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
from distributed import LocalCluster
from helpers import CONFIGS, ENVIRONMENT, table
from matplotlib.image import imread

import gpmpi
from gpmpi.sweep.cluster import Pool, Where

BURGERS = CONFIGS / "burgers.toml"
SETTINGS = [
    "define.nu=0.02",
    "points.count=300",
    "kernel.lengthscale=1",
    "time.step=0.005",
    "time.checkpoint_seconds=0.05",
]


@pytest.fixture
def sweep(tmp_path):
    jobs = []

    def start(file, *words):
        command = [sys.executable, "-m", "gpmpi", "sweep", file, "--out", "out", *words]
        jobs.append(subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def ranks_at_work(job, folder):
    """Wait for a checkpoint, and return the ranks that are running."""
    while not list(folder.glob("out/*/result.h5.run/checkpoint.h5")):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    family = psutil.Process(job.pid).children(recursive=True)
    return [each for each in family if each.cmdline()[1:4] == ["-m", "gpmpi", "run"]]


def gone(processes):
    return all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, timeout=5)[1])


def test_a_failed_point_is_recorded_and_a_second_sweep_repeats_no_other(sweep, tmp_path):
    words = (
        CONFIGS / "series.toml",
        "--set",
        "points.count=400",
        "--vary",
        "define.f=-lap(truth) + truth^3,-max(x, sorce)",
    )
    assert sweep(*words).wait() == 0
    good, bad = table(tmp_path / "out" / "sweep.csv")
    assert float(good["error(u)"]) < 1e-5 and (bad["status"], bad["define.f"]) == ("failed", "'-max(x, sorce)")
    assert "unknown name 'sorce'" in bad["reason"] and imread(tmp_path / "out" / "sweep.png").std() > 0.05
    result = tmp_path / "out" / good["folder"] / "result.h5"
    written = result.stat().st_mtime_ns
    assert "1 are already solved" in sweep(*words).communicate()[1] and result.stat().st_mtime_ns == written


def test_a_worker_killed_mid_window_changes_nothing(sweep, tmp_path):
    job = sweep(BURGERS, "--windows", "2", "--ranks", "2", *(f"--set={each}" for each in SETTINGS))
    ranks = ranks_at_work(job, tmp_path)
    ports = [c.laddr.ip for c in psutil.Process(job.pid).net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(ranks) == 2 and set(ports) <= {"127.0.0.1"}
    next(each for each in ranks[0].parents() if "gpmpi.sweep.guard" in each.cmdline()).parent().kill()
    assert gone(ranks) and job.wait() == 0, job.stderr.read()
    (result,) = tmp_path.glob("out/*/result.h5")
    unbroken = gpmpi.solve(gpmpi.read_problem(BURGERS, SETTINGS))
    np.testing.assert_allclose(gpmpi.load(result).values["u"], unbroken.values["u"], atol=1e-8)
    assert [float(row["time"]) for row in table(result.with_name("windows.csv"))] == pytest.approx([0.5, 1], abs=6e-3)
    assert result.with_name("window-1.png").exists()


def test_an_interrupt_leaves_nothing_running(sweep, tmp_path):
    job = sweep(BURGERS, *(f"--set={each}" for each in [*SETTINGS, "time.end=100"]))
    assert ranks_at_work(job, tmp_path)
    family = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(signal.SIGINT)
    assert job.wait() == 130 and gone(family)


def test_no_more_ranks_than_cores(gpmpi_command):
    status, _, errors = gpmpi_command("sweep", BURGERS, "--ranks", "100000")
    assert status == 2 and "Lower --ranks" in errors


def test_a_running_scheduler_is_used_and_not_crowded(sweep, tmp_path):
    words = CONFIGS / "series.toml", "--vary", "points.count=300,1200"
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False, "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        crowded = sweep(*words, "--scheduler", cluster.scheduler_address, "--ranks", "4096")
        assert crowded.wait() == 2 and "would start 4096 ranks" in crowded.stderr.read()
        assert sweep(*words, "--scheduler", cluster.scheduler_address).wait() == 0
    coarse, fine = (float(row["error(u)"]) for row in table(tmp_path / "out" / "sweep.csv"))
    assert fine < coarse / 4


@pytest.mark.parametrize("asked", [False, True])
def test_the_local_cluster_is_private(tmp_path, asked):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Pool(Where(1, 1, dashboard=port if asked else None), tmp_path) as pool:
        address, (worker,) = pool.client.scheduler.address, pool.client.nthreads()
        assert address.startswith("tls://127.0.0.1:") and worker.startswith("tls://127.0.0.1:")
        stranger = ssl.create_default_context()
        stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
        with socket.create_connection(("127.0.0.1", int(address.split(":")[2])), 5) as plain:
            greeting = b""
            with suppress(ssl.SSLError, ConnectionError):
                greeting = stranger.wrap_socket(plain).recv(1)
        assert greeting == b""  # A client with the credentials is greeted at once.
        pages = HTTPConnection("127.0.0.1", port if asked else pool.client.cluster.scheduler.http_server.port)
        pages.request("GET", "/status")
        assert pages.getresponse().status == (200 if asked else 404)


def test_learn_spreads_its_candidates_and_resumes(tmp_path):
    settings = ["points.count=300", "kernel.nu=3.5", "learning.lengthscale=[1, 1.5]"]
    command = [sys.executable, "-m", "gpmpi", "learn", CONFIGS / "elliptic.toml", *(f"--set={s}" for s in settings)]
    first, second = (subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in range(2))
    alone = gpmpi.learn(gpmpi.read_problem(CONFIGS / "elliptic.toml", settings))
    assert tomllib.loads(first.stdout)["kernel"] == alone.kernel and second.stdout == first.stdout, first.stderr
    assert ": done" in first.stderr and ": done" not in second.stderr
    losses = [float(row["profiled"]) for row in table(tmp_path / "elliptic-learn" / "learn.csv")]
    assert sorted(losses) == pytest.approx(sorted(trial.losses["profiled"] for trial in alone.trials))
    assert imread(tmp_path / "elliptic-learn" / "learn.png").std() > 0.05
