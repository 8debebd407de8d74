import errno
import os
import signal
import socket
import ssl
import subprocess
import sys
import tomllib
from contextlib import suppress
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
from distributed import LocalCluster
from helpers import CONFIGS, ENVIRONMENT, table
from matplotlib.image import imread
from private_slurm import wait_until

import gpmpi
from gpmpi.sweep import tasks
from gpmpi.sweep.cluster import Pool, Where

BURGERS = CONFIGS / "burgers.toml"
SETTINGS = [
    "define.nu=0.02",
    "points.count=300",
    "kernel.lengthscale=1",
    "time.step=0.005",
    "time.end=0.05",
    "time.checkpoint_seconds=1e-6",
]
# For every Python of a sweep. The first run to reach its second checkpoint stays there, with the
# file half made.
HOLD = """
import os, sys, time
def hold(event, arguments):
    moves_checkpoint = event == "os.rename" and str(arguments[1]).endswith("checkpoint.h5")
    if moves_checkpoint and os.path.exists(arguments[1]):
        if not os.path.exists(os.environ["HELD"]):
            open(os.environ["HELD"], "w").close()
            time.sleep(1000)
if "run" in sys.orig_argv:
    sys.addaudithook(hold)
"""
NOISY_LAUNCHER = (
    """sh -c 'echo Welcome; mpiexec -prepend-rank "$@"; status=$?; """
    """echo Goodbye; exit $status' launcher"""
)


@pytest.fixture
def sweep(tmp_path):
    jobs = []

    def start(file, *words, held=False):
        environment = dict(ENVIRONMENT)
        if held:
            (tmp_path / "sitecustomize.py").write_text(HOLD)
            environment |= {"PYTHONPATH": str(tmp_path), "HELD": str(tmp_path / "held")}
        command = [sys.executable, "-m", "gpmpi", "sweep", file, "--out", "out", *words]
        jobs.append(
            subprocess.Popen(
                command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
            )
        )
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


def ranks_at_work(job, folder):
    """Wait until a run is held, and return its ranks."""
    wait_until(lambda: (folder / "held").exists() or job.poll() is not None)
    assert job.poll() is None, job.stderr.read()
    family = psutil.Process(job.pid).children(recursive=True)
    return [each for each in family if each.cmdline()[1:4] == ["-m", "gpmpi", "run"]]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failed_point_is_recorded_and_a_second_sweep_repeats_no_other(sweep, tmp_path):
    words = (
        CONFIGS / "series.toml",
        "--set",
        "points.count=400",
        "--set",
        'outputs.middle="at(u - truth + 1, [0.5, 0.5])"',
        "--vary",
        "define.f=-lap(truth) + truth^3,-max(x, sorce)",
        f"--launcher={NOISY_LAUNCHER}",
    )
    assert sweep(*words).wait() == 0
    good, bad = table(tmp_path / "out" / "sweep.csv")
    assert float(good["error(u)"]) < 1e-5 and (bad["status"], bad["define.f"]) == (
        "failed",
        "'-max(x, sorce)",
    )
    assert (
        "unknown name 'sorce'" in bad["reason"]
        and imread(tmp_path / "out" / "sweep.png").std() > 0.05
    )
    assert abs(float(good["output(middle)"]) - 1) < 3 * float(good["output_error(middle)"]) < 1e-2
    result = tmp_path / "out" / good["folder"] / "result.h5"
    written = result.stat().st_mtime_ns
    assert (
        "1 are already solved" in sweep(*words).communicate()[1]
        and result.stat().st_mtime_ns == written
    )


def test_a_worker_killed_mid_window_changes_nothing(sweep, tmp_path):
    job = sweep(
        BURGERS,
        "--windows",
        "2",
        "--ranks",
        "2",
        *(f"--set={each}" for each in SETTINGS),
        held=True,
    )
    ranks = ranks_at_work(job, tmp_path)
    ports = [
        c.laddr.ip
        for c in psutil.Process(job.pid).net_connections()
        if c.status == psutil.CONN_LISTEN
    ]
    assert len(ranks) == 2 and set(ports) <= {"127.0.0.1"}
    next(
        each for each in ranks[0].parents() if "gpmpi.sweep.guard" in each.cmdline()
    ).parent().kill()
    wait_until(lambda: all(map(has_ended, ranks)))
    assert job.wait() == 0, job.stderr.read()
    (result,) = tmp_path.glob("out/*/result.h5")
    unbroken = gpmpi.solve(gpmpi.read_problem(BURGERS, SETTINGS))
    np.testing.assert_allclose(gpmpi.load(result).values["u"], unbroken.values["u"], atol=1e-8)
    reached = [float(row["time"]) for row in table(result.with_name("windows.csv"))]
    assert reached == pytest.approx([0.025, 0.05], abs=6e-3)
    assert result.with_name("window-1.png").exists()


def test_an_interrupt_leaves_nothing_running(sweep, tmp_path):
    job = sweep(BURGERS, *(f"--set={each}" for each in SETTINGS), held=True)
    assert ranks_at_work(job, tmp_path)
    family = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(signal.SIGINT)
    assert job.wait() == 130
    wait_until(lambda: all(map(has_ended, family)))


@pytest.mark.parametrize("spread", [False, True])
def test_a_job_gets_its_own_identity_and_no_binding(monkeypatch, spread):
    of_a_rank = {"PMI_FD": "5", "PMIX_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}
    of_an_allocation = {
        "SLURM_JOB_ID": "7",
        "HYDRA_BOOTSTRAP": "slurm",
        "HYDRA_LAUNCHER_EXTRA_ARGS": "--x",
    }
    of_the_user = {"PMIX_MCA_gds": "hash", "OMPI_MCA_hwloc_base_binding_policy": "socket"}
    monkeypatch.setattr(os, "environ", of_a_rank | of_an_allocation | of_the_user)
    environment = tasks._environment(tasks.Launcher(("mpiexec",), 1, spread))
    assert environment["PRTE_MCA_hwloc_default_binding_policy"] == "none"
    assert of_the_user.items() <= environment.items() and not of_a_rank.keys() & environment.keys()
    assert {name in environment for name in of_an_allocation} == {spread}


def test_a_window_is_kept_where_there_are_no_hard_links(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(tasks, "_launch", lambda *_: (gpmpi.Paused.status, ""))
    (tmp_path / "result.h5.run").mkdir()
    (tmp_path / "result.h5.run" / "checkpoint.h5").write_text("so far")
    outcome = tasks.run_window(
        tasks.Point("point", (), tmp_path, tasks.Launcher(("mpiexec",), 1)), 1, 0.5, None
    )
    assert outcome["status"] == "paused" and (tmp_path / "window-1.h5").read_text() == "so far"


def test_a_launcher_that_hides_a_failure_is_not_believed(tmp_path):
    with pytest.raises(tasks.JobDied, match="did not finish"):
        tasks._outcome(0, "", tmp_path / "log.txt")


def test_no_more_ranks_than_cores(gpmpi_command):
    status, _, errors = gpmpi_command("sweep", BURGERS, "--ranks", "100000")
    assert status == 2 and "Lower --ranks" in errors


def test_a_running_scheduler_is_used_and_not_crowded(sweep, tmp_path):
    words = CONFIGS / "series.toml", "--set", "points.count=1200"
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "processes": False,
        "protocol": "tcp",
    }
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        crowded = sweep(*words, "--scheduler", cluster.scheduler_address, "--ranks", "4096")
        assert crowded.wait() == 2 and "would start 4096 ranks" in crowded.stderr.read()
        assert sweep(*words, "--scheduler", cluster.scheduler_address).wait() == 0
    (row,) = table(tmp_path / "out" / "sweep.csv")
    assert float(row["error(u)"]) < 1e-6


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
        pages = HTTPConnection(
            "127.0.0.1", port if asked else pool.client.cluster.scheduler.http_server.port
        )
        pages.request("GET", "/status")
        assert pages.getresponse().status == (200 if asked else 404)


def test_learn_spreads_its_candidates_and_resumes(tmp_path):
    settings = ["points.count=300", "kernel.nu=3.5", "learning.lengthscale=[1, 1.2]"]
    command = [
        sys.executable,
        "-m",
        "gpmpi",
        "learn",
        CONFIGS / "elliptic.toml",
        *(f"--set={s}" for s in settings),
    ]
    first, second = (
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in range(2)
    )
    alone = gpmpi.learn(gpmpi.read_problem(CONFIGS / "elliptic.toml", settings))
    assert (
        tomllib.loads(first.stdout)["kernel"] == alone.kernel and second.stdout == first.stdout
    ), first.stderr
    assert ": done" in first.stderr and ": done" not in second.stderr
    losses = [float(row["profiled"]) for row in table(tmp_path / "elliptic-learn" / "learn.csv")]
    assert sorted(losses) == pytest.approx(
        sorted(trial.losses["profiled"] for trial in alone.trials)
    )
    assert imread(tmp_path / "elliptic-learn" / "learn.png").std() > 0.05
