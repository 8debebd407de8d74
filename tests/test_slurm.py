"""The scripts in jobs/, gpmpi submit and sweeps, under a real SLURM."""

import json
import math
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from helpers import CONFIGS, ROOT, table
from private_slurm import PATIENCE, missing, private_slurm, wait_until

import gpmpi
from gpmpi.slurm import Allocation, job_script
from gpmpi.sweep.cluster import Pool, Where

GPMPI = sys.executable, "-m", "gpmpi"
SERIES = CONFIGS / "series.toml"
TWO_STEPS = ["define.nu=0.05", "points.count=100", "kernel.lengthscale=1", "time.end=0.02"]
# What a user's or a site's profile may hold. Each would send a job astray, or hide it.
PROFILE = {
    "SBATCH_PARTITION": "other",
    "SBATCH_NO_REQUEUE": "1",
    "SBATCH_ARRAY_INX": "1-2",
    "SBATCH_EXPORT": "NONE",
    "SBATCH_OUTPUT": "elsewhere.log",
    "SBATCH_ERROR": "elsewhere.log",
    "SQUEUE_PARTITION": "other",
    "SCANCEL_PARTITION": "other",
}


@pytest.fixture(scope="module")
def slurm():
    if missing() and not os.environ.get("GPMPI_REQUIRE_SLURM"):
        pytest.skip(f"a private SLURM needs {', '.join(missing())}")
    with private_slurm() as running:
        yield running


@pytest.fixture
def sbatch(slurm, tmp_path):
    def run(options, script, *words):
        log = tmp_path / "job.log"
        command = (
            "sbatch",
            "--parsable",
            f"--output={log}",
            *options.split(),
            f"jobs/{script}.sbatch",
            *words,
        )
        job = slurm.run(*command, cwd=ROOT, env={"SQUEUE_PARTITION": "other"})
        record = slurm.finish(job.stdout.strip())
        assert record["JobState"] == "COMPLETED", log.read_text()
        return record

    return run


def settings(texts):
    return [f"--set={text}" for text in texts]


def working_in(folder):
    return [
        each
        for each in psutil.process_iter(["cwd"])
        if (each.info["cwd"] or "").startswith(str(folder))
    ]


def assert_unbroken(result):
    unbroken = gpmpi.solve(gpmpi.read_problem(CONFIGS / "burgers.toml", TWO_STEPS))
    np.testing.assert_allclose(gpmpi.load(result).values["u"], unbroken.values["u"], atol=1e-8)


def test_every_script_is_tested():
    assert {path.stem for path in (ROOT / "jobs").iterdir()} == {
        "solve",
        "requeue",
        "sweep",
        "weak",
        "strong",
    }


def test_one_solve_on_two_nodes(sbatch, tmp_path):
    sbatch("--nodes=2", "solve", SERIES, "--set=points.count=1500", "--out", tmp_path / "r.h5")
    summary = gpmpi.load(tmp_path / "r.h5").summary
    assert summary["ranks"] == 2 and summary["errors"]["u"]["rms"] < 2e-7


def test_a_run_short_of_time_pauses_and_is_requeued(sbatch, tmp_path):
    record = sbatch(
        "--time=2",
        "requeue",
        CONFIGS / "burgers.toml",
        *settings(TWO_STEPS),
        "--out",
        tmp_path / "r.h5",
    )
    assert (
        record["Restarts"] == "1" and "Resuming at t = 0.01" in (tmp_path / "job.log").read_text()
    )
    assert_unbroken(tmp_path / "r.h5")


def test_a_sweep_in_one_job(sbatch, tmp_path):
    sbatch("", "sweep", SERIES, "--vary=points.count=300,1200", "--out", tmp_path / "out")
    coarse, fine = (float(row["error(u)"]) for row in table(tmp_path / "out" / "sweep.csv"))
    assert fine < coarse / 4


@pytest.mark.parametrize(("kind", "growth"), [("weak", 2), ("strong", 1)])
def test_scaling(sbatch, tmp_path, kind, growth):
    sbatch("", kind, "--points", 1250, "--out", tmp_path)
    one, two = json.loads((tmp_path / f"{kind}.json").read_text())
    assert (one["ranks"], two["ranks"]) == (1, 2) and two["points"] == pytest.approx(
        growth * one["points"], rel=0.05
    )
    assert two["errors"]["u"]["rms"] < 1.01 * one["errors"]["u"]["rms"] < 1e-6


def test_submit_keeps_awkward_names_as_text(slurm, tmp_path):
    (folder := tmp_path / "it's $(touch a) `touch b`\n#SBATCH --hold").mkdir()
    (folder / "-; touch c.toml").write_bytes((CONFIGS / "burgers.toml").read_bytes())
    options = (
        "--nodes=2",
        "--time=1",
        "--margin=60",
        "--partition=all",
        "--out=$HOME x.h5",
        *settings(TWO_STEPS),
    )
    done = slurm.run(*GPMPI, "submit", *options, "--", "-; touch c.toml", cwd=folder, env=PROFILE)
    record = slurm.finish(job := re.search(r"job (\d+)", done.stdout + done.stderr)[1])
    assert (record["JobState"], record["NumNodes"], record["Restarts"]) == ("COMPLETED", "2", "1")
    assert {path.name for path in folder.iterdir()} == {
        "-; touch c.toml",
        "$HOME x.h5",
        f"slurm-{job}.out",
        f"slurm-{job}.sbatch",
    }
    assert_unbroken(folder / "$HOME x.h5")


def test_plain_srun_is_caught_before_anything_is_written(slurm, tmp_path):
    done = slurm.run("srun", "--mpi=none", "-n2", *GPMPI, "run", SERIES, cwd=tmp_path)
    assert (
        done.returncode == 2
        and done.stderr.count("sees each one alone") == 1
        and not list(tmp_path.iterdir())
    )


def test_the_prompt_of_srun_pty_is_one_process_and_keeps_the_guard(slurm, tmp_path):
    command = shlex.join(GPMPI)
    file = shlex.quote(str(SERIES))
    typed = {
        "submit": f"{command} submit --dry-run {file}",
        "start": (
            f"{shlex.quote(sys.executable)} -c "
            "'from gpmpi.parallel.launch import world; print(world().size)'"
        ),
        "nested": (
            f"(unset ${{!PMI_@}}; srun --overlap --mpi=none -n2 {command} run {file} < /dev/null)"
        ),
    }
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w") as keys, open(terminal) as attached:
        step = (
            "srun",
            "--pty",
            "--mpi=pmi2",
            "-n2",
            "bash",
            "--norc",
            "--noediting",
            "+o",
            "history",
        )
        shell = slurm.start(*step, cwd=tmp_path, stdin=attached, stdout=attached)
        lines = [f"{line} &> {name}; echo status $? >> {name}" for name, line in typed.items()]
        wait_until(slurm.queue)
        print("; ".join([*lines, "exit"]), file=keys, flush=True)
        shell.communicate(timeout=PATIENCE)
    assert re.fullmatch("#!/bin/bash.*status 0\n", (tmp_path / "submit").read_text(), re.DOTALL)
    assert (tmp_path / "start").read_text() == "1\nstatus 0\n"
    assert re.search(
        "sees each one alone.*status 2\n", (tmp_path / "nested").read_text(), re.DOTALL
    )


def test_workers_as_jobs(slurm, tmp_path):
    options = "--slurm", "--interface=lo", "--ranks=2", "--nodes=2", "--partition=all", "--out=$x y"
    (launcher := tmp_path / "launcher").write_text(
        '#!/bin/sh\nenv > environment\nexec mpiexec "$@"\n'
    )
    launcher.chmod(0o755)
    words = "sweep", SERIES, "--set=points.count=1200", f"--launcher={launcher}", *options
    done = slurm.run(
        *GPMPI, *words, cwd=tmp_path, env=PROFILE | {"HYDRA_LAUNCHER_EXTRA_ARGS": "--quiet"}
    )
    assert done.returncode == 0, done.stderr
    (result,) = tmp_path.glob("$x y/*/result.h5")
    summary = gpmpi.load(result).summary
    assert summary["ranks"] == 2 and summary["errors"]["u"]["rms"] < 1e-6
    environment = (tmp_path / "$x y" / "environment").read_text()
    assert (
        "HYDRA_LAUNCHER_EXTRA_ARGS=--quiet" in environment
        and "SLURM_CPUS_PER_TASK" not in environment
    )
    assert "tls://127.0.0." in next(tmp_path.glob("*/worker-*.log")).read_text() and not list(
        tmp_path.glob("*/.dask*")
    )
    wait_until(lambda: not slurm.queue() and not working_in(tmp_path))


def test_a_lost_worker_is_replaced_and_an_interrupt_cancels_it(slurm, tmp_path):
    words = (
        "sweep",
        CONFIGS / "burgers.toml",
        *settings([*TWO_STEPS, "time.end=1e4"]),
        "--slurm",
        "--interface=lo",
    )
    sweep = slurm.start(*GPMPI, *words, "--partition=all", cwd=tmp_path, env=PROFILE)
    wait_until(lambda: list(tmp_path.glob("*/*/log.txt")))
    slurm.run("scancel", first := slurm.queue()[0])
    wait_until(lambda: set(slurm.queue()) - {first})
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait() == 130, sweep.communicate()
    wait_until(lambda: not slurm.queue() and not working_in(tmp_path))


def test_jobs_that_keep_ending_are_not_replaced_for_ever(tmp_path):
    class Jobs:
        def __init__(self):
            self.workers = {"one": SimpleNamespace(job_id="0")}

        def scale(self, jobs):
            self.workers["one"].job_id += "0"

    pool = Pool(Where(1), tmp_path)
    pool.client, pool._jobs = SimpleNamespace(nthreads=lambda: {"one": 1}), Jobs()
    for finished in (0, 0, 0, 1, 1, 1, 1):
        pool._checked = -math.inf
        pool.tend(finished)
    pool._checked = -math.inf
    with pytest.raises(gpmpi.InputError, match="Raise --time"):
        pool.tend(1)


@pytest.mark.parametrize("command", [["submit"], ["sweep", "--slurm", "--interface=lo"]])
def test_what_slurm_refuses_is_explained(slurm, tmp_path, command):
    done = slurm.run(*GPMPI, *command, SERIES, "--partition=none", cwd=tmp_path)
    assert done.returncode == 2 and re.fullmatch(
        "error: sbatch refused: .*nvalid partition.*\n", done.stderr
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["submit", "--account", "a\n#SBATCH --hold"], "a name without spaces"),
        (["submit", "--time", "1h"], "2:30:00"),
        (["submit", "--nodes", "3", "--tasks", "2"], "Raise --tasks"),
        (["submit", "--out", "no/r.h5"], "folder does not exist"),
        (["sweep", "--slurm"], "needs the --interface"),
        (["sweep", "--partition", "all"], "Add --slurm"),
    ],
)
def test_bad_options(gpmpi_command, words, message):
    status, _, errors = gpmpi_command(*words, SERIES)
    assert status == 2 and message in errors


def test_a_dry_run_only_prints(gpmpi_command, tmp_path):
    status, script, _ = gpmpi_command(
        "submit", SERIES, "--tasks=8", "--account=lab", "--launcher=srun --mpi=pmix", "--dry-run"
    )
    assert (
        status == 0
        and not list(tmp_path.iterdir())
        and subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    )
    assert (
        "#SBATCH --ntasks=8\n" in script
        and "#SBATCH --account=lab\n" in script
        and "\nsrun --mpi=pmix -n " in script
    )


@pytest.fixture
def mock_job(tmp_path):
    """Run a script that requeues itself, among commands that do nothing.

    Its ranks print their environment.
    """

    def run(source, end):
        mocks = {"run": '[ "$1" != srun ] || env', "srun": "env", "squeue": f"echo {end}"}
        for name, body in mocks.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        written = job_script([], ["srun"], ["true"], [], margin=60)
        script = written if source == "submit" else (ROOT / "jobs" / "requeue.sbatch").read_text()
        job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "2"}
        return subprocess.run(
            ["bash", "-c", script], cwd=tmp_path, env=job, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize("source", ["submit", "jobs"])
@pytest.mark.parametrize("end", ["", "NONE"])
def test_a_job_that_cannot_learn_its_end_stops(mock_job, source, end):
    done = mock_job(source, end)
    assert (done.returncode, done.stdout) == (2, "") and "as this job's end" in done.stderr


@pytest.mark.parametrize("source", ["submit", "jobs"])
def test_srun_is_told_to_end_the_ranks_that_outlive_one(mock_job, source):
    done = mock_job(source, "2000000000")
    assert done.returncode == 0 and {"SLURM_WAIT=60", "SLURM_KILL_BAD_EXIT=0"} <= set(
        done.stdout.splitlines()
    )


def test_a_killed_job_leaves_no_shared_memory_for_its_next_start(slurm):
    """Under pmi2, MPICH names it after the job and the step, which a requeued job repeats."""
    script = (
        "from gpmpi.parallel.launch import world; import os; "
        "world().Barrier(); print('up', flush=True); os._exit(9)"
    )
    done = slurm.run("srun", "--mpi=pmi2", "--nodes=1", "-n2", sys.executable, "-c", script)
    assert "up" in done.stdout and "mpich" not in slurm.run("ls", "/dev/shm").stdout


def test_time_limits_are_read_as_slurm_reads_them():
    forms = {
        "90": 5400,
        "1:30": 90,
        "2:00:05": 7205,
        "1-2": 93600,
        "1-2:03": 93780,
        "1-0:0:7": 86407,
    }
    assert {text: Allocation(1, text).seconds for text in forms} == forms


def test_another_mpis_launcher_is_caught(gpmpi_command, monkeypatch, tmp_path):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    status, _, errors = gpmpi_command("run", SERIES)
    assert status == 2 and "4 processes were started" in errors and not list(tmp_path.iterdir())
    with pytest.raises(gpmpi.InputError, match="sees each one alone"):
        gpmpi.solve(gpmpi.read_problem(SERIES))
