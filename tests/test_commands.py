import csv
import io
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import CONFIGS, ENVIRONMENT, ROOT, launch, poisson

import gpmpi

ELLIPTIC = CONFIGS / "elliptic.toml"
SMALL = "--set", "points.count=900"


def test_the_main_job(monkeypatch, tmp_path):
    monkeypatch.setitem(
        ENVIRONMENT, "UCX_NET_DEVICES", "absent0:1,lo"
    )  # UCX warns of this on standard output.
    done = launch(
        2,
        "-m",
        "gpmpi",
        "run",
        ELLIPTIC,
        "--json",
        "--set",
        "solver.petsc=-ksp_monitor",
        cwd=tmp_path,
    )
    summary = json.loads(done.stdout)
    assert (
        done.returncode == 0
        and "step 1" in done.stderr
        and "KSP Residual" in done.stderr
        and (tmp_path / "elliptic.h5").exists()
    )
    assert (summary["ranks"], summary["points"], len(summary["peak_memory_mb"])) == (2, 10000, 2)
    assert summary["errors"]["u"]["rms"] < 1e-6 and summary["kernel"]["lengthscale"] == 2

    (tmp_path / "at.csv").write_text("y,x\n0.125,0.125\n")
    done = launch(
        3,
        "-m",
        "gpmpi",
        "eval",
        "elliptic.h5",
        "at.csv",
        "--of",
        "u",
        "--of",
        "diff(u, x)",
        cwd=tmp_path,
    )
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    assert float(row["u"]) == pytest.approx(4 + np.sin(np.pi / 8) ** 2, abs=2e-6)
    assert float(row["diff(u, x)"]) == pytest.approx(np.pi * np.sin(np.pi / 4) / 2, abs=1e-4)


def test_a_terminal_gets_nothing_but_the_json(tmp_path):
    """Open MPI gives each rank a terminal, whatever its own output is."""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as attached:
        command = [sys.executable, "-m", "gpmpi", "run", ELLIPTIC, *SMALL, "--json"]
        subprocess.run(command, stdout=attached, cwd=tmp_path, check=True)
        os.write(terminal, b"\nEND\n")
        printed = b"".join(iter(shown.readline, b"END\r\n"))
    assert json.loads(printed)["points"] == 900


@pytest.mark.parametrize(("source", "status"), [("sqrt(0.9 - x*y)", 2), ("u^3 + 8*exp(u)", 3)])
def test_a_failure_is_one_message_and_keeps_the_result(gpmpi_command, tmp_path, source, status):
    assert gpmpi_command("run", ELLIPTIC, *SMALL)[0] == 0
    before = (tmp_path / "elliptic.h5").read_bytes()
    done = launch(
        3, "-m", "gpmpi", "run", ELLIPTIC, *SMALL, "--set", f"define.f={source}", cwd=tmp_path
    )
    assert done.returncode == status and done.stdout == "" and "Traceback" not in done.stderr
    assert done.stderr.count("error:") == 1 and done.stderr.splitlines()[-1].startswith("error:")
    assert (tmp_path / "elliptic.h5").read_bytes() == before


def test_a_crash_on_one_rank_ends_the_job(tmp_path):
    script = (
        "from mpi4py import MPI; from gpmpi.solver import discretise; "
        "from gpmpi.cli.main import main\n"
        "if MPI.COMM_WORLD.rank == 1: discretise.zoned_maximin = None\n"
        "main()"
    )
    done = launch(2, "-c", script, "run", ELLIPTIC, cwd=tmp_path)
    assert done.returncode == 1 and "error: Rank 1 failed unexpectedly" in done.stderr


@pytest.mark.parametrize(
    ("command", "message"), [("submit", "runs as one process"), ("solve", "invalid choice")]
)
def test_a_command_that_several_ranks_cannot_run_is_refused(tmp_path, command, message):
    done = launch(2, "-m", "gpmpi", command, ELLIPTIC, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and not list(tmp_path.iterdir())


def test_check_explains_without_solving(gpmpi_command, tmp_path):
    status, output, _ = gpmpi_command("check", ELLIPTIC)
    assert status == 0 and not list(tmp_path.iterdir())
    for line in (
        "u; diff(u, x, 2) + diff(u, y, 2)",
        "y_max: 100 points, u = 0",
        "Method: sparse",
        "GB in all",
    ):
        assert line in output
    assert gpmpi_command("check", ELLIPTIC, "--set", "define.f=log(x - 0.5)")[0] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["solve"], "invalid choice"),
        (["run", "absent.toml"], "Cannot read absent.toml"),
        (["run", ELLIPTIC, "--out", "no/folder.h5"], "Cannot write"),
        (["run", ELLIPTIC, "--out", "at.csv"], "is not a gpmpi result, so it is kept"),
        (["eval", "elliptic.h5", "at.csv"], "at.csv, line 3: The point x = 2, y = 0 is outside"),
        (["eval", "elliptic.h5", "at.csv", "--of", "v"], "unknown name 'v'"),
        (["eval", "elliptic.h5", "at.csv", "--of", "diff(u, x, 6)"], "nu of at least 6.5"),
    ],
)
def test_bad_arguments(gpmpi_command, tmp_path, words, message):
    gpmpi_command("run", ELLIPTIC, *SMALL)
    (tmp_path / "at.csv").write_text("x,y\n0,0\n2,0\n")
    status, output, errors = gpmpi_command(*words)
    assert (status, output) == (2, "") and errors.startswith("error:") and message in errors


def test_importing_gpmpi_starts_nothing():
    script = (
        "import sys, gpmpi; "
        "print(sorted({'mpi4py', 'numba', 'sympy', 'petsc4py'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_compile_covers_every_loop_that_a_run_needs(tmp_path):
    script = (
        "import gc, sys, numba, gpmpi; from gpmpi.cli.compile import _exercise\n"
        "def loaded(): return {(f.py_func, s) for f in gc.get_objects() "
        "if type(f) is numba.core.registry.CPUDispatcher"
        " for s in f.signatures}\n"
        "_exercise(); before = loaded()\n"
        "gpmpi.solve(gpmpi.read_problem(sys.argv[1], ['time.end=0.05']), points=1300)\n"
        "for name in sys.argv[2:]: gpmpi.solve(gpmpi.read_problem(name), points=1300)\n"
        "assert len(before) > 20 and loaded() == before, loaded() - before"
    )
    done = launch(
        2,
        "-c",
        script,
        *(CONFIGS / f"{name}.toml" for name in ("burgers", "wedge", "channel", "pipe")),
    )
    assert done.returncode == 0, done.stderr


def test_init_writes_a_problem_that_runs_and_replaces_nothing(gpmpi_command, tmp_path):
    assert (
        gpmpi_command("init", "my plate")[0] == 0 and gpmpi_command("init", "my plate.toml")[0] == 2
    )
    text = (tmp_path / "my plate.toml").read_text().replace("-div(", "diff(u, t) - div(")
    (tmp_path / "stepped.toml").write_text(re.sub(r"(?m)^# (\[time\]|\w+ =)", r"\1", text))
    settings = (
        "--set=points.count=500",
        "--set=time.end=3",
        "--set=time.step=0.5",
        "--set=time.save_every=3",
    )
    assert (
        gpmpi_command("run", "my plate.toml")[0]
        == gpmpi_command("run", "stepped.toml", *settings)[0]
        == 0
    )
    steady, late = (
        gpmpi.load("my plate.h5").evaluate([1.5, 0.5]),
        gpmpi.load("stepped.h5").evaluate([1.5, 0.5, 3]),
    )
    assert late == pytest.approx(steady, abs=2e-3) and 0.2 < steady[0] < 1


def test_a_solve_leaves_the_signal_handlers_alone():
    script = (
        "import signal, gpmpi; signal.signal(signal.SIGTERM, lambda *_: print('caught'))\n"
        "gpmpi.SparseFactor([[0], [1]], nu=1.5, lengthscale=1)\n"
        "signal.raise_signal(signal.SIGPIPE); signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "caught\n"


def test_run_says_how_to_get_a_package_manager(tmp_path):
    for name in ("run", "environment.yml"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    (tools := tmp_path / "bin").mkdir()
    for name in ("dirname", "cat", "cksum", "mkdir"):
        (tools / name).symlink_to(subprocess.check_output(["which", name], text=True).strip())
    done = subprocess.run(
        ["/bin/bash", tmp_path / "run", "true"], env={"PATH": tools}, capture_output=True, text=True
    )
    assert done.returncode == 2 and "needs micromamba, mamba or conda" in done.stderr


def test_eval_writes_headers_that_a_spreadsheet_leaves_as_text(gpmpi_command, tmp_path):
    gpmpi.solve(poisson(), out=tmp_path / "r.h5")
    (tmp_path / "at.csv").write_text("x,y\n0.5,0.5\n")
    header, row = gpmpi_command("eval", "r.h5", "at.csv", "--of=-u", "--of=+u", "--of", "u")[
        1
    ].splitlines()
    assert header == "x,y,'-u,'+u,u" and row.startswith("0.5,0.5,-0.073")
